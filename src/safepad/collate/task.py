"""Which task a batch is for. A wrong guess would train the wrong thing, so doubt is an error."""

from typing import Any, cast

import numpy as np

from safepad.collate.arrays import Matrix
from safepad.collate.columns import ColumnValues, require_lengths
from safepad.model.encoding import id_of
from safepad.model.objective import Task
from safepad.model.protocols import Model, Tokenizer
from safepad.model.structure import task_of, unwrap
from safepad.model.tokens import Tokens

_TASKS = ("causal", "seq2seq", "ctc", "classification", "token-classification")
_WHISPER_START = "<|startoftranscript|>"
_NAME_THE_TASK = (
    "Say what the labels are: pass model=model, or task='seq2seq', 'token-classification', "
    "'classification' or 'causal'."
)


def stated_task(task: str | None, model: Model | None, mlm: bool | None) -> Task | None:
    if task is not None and task not in _TASKS:
        raise ValueError(f"task must be one of {_TASKS}, not {task!r}.")
    if mlm and task is not None:
        raise ValueError(f"mlm=True is a task of its own. Drop either it or task={task!r}.")
    if mlm:
        return "masked"
    return task_of(model) if task is None else cast(Task, task)


def task_of_text(
    stated: Task | None, columns: ColumnValues, lengths: list[int], tokens: Tokens
) -> Task:
    """The task of rows that have `input_ids`, of these `lengths`."""
    task = stated or _guess_task(columns, lengths)
    if task == "classification":
        require_pad(tokens)
    elif task == "ctc":
        raise ValueError(
            "Row 0 has 'input_ids', which a CTC model does not read. Put the transcript's ids in "
            "'labels', and the audio in 'input_values' or 'input_features'."
        )
    return task


def task_without_labels(task: Task, is_causal: bool, is_encoder: bool) -> Task:
    """A language model's labels can be made from its ids only if it is known to be causal."""
    if task not in ("causal", "masked"):
        return task
    if not is_causal and (task == "masked" or is_encoder):
        raise ValueError(
            "The rows have no labels, and this is an encoder's tokenizer. Pass mlm=True for masked "
            "language modelling, mlm=False to predict each next token, or task='classification' "
            "for rows that need no labels."
        )
    return "causal"


def _guess_task(columns: ColumnValues, lengths: list[int]) -> Task:
    """A guess of "causal" for rows with labels stands only if `require_labels_are_ids` passes."""
    if "start_positions" in columns:
        return "classification"
    if "labels" not in columns:
        return "causal"
    if _are_classes(columns["labels"][0]):
        return "classification"
    require_lengths(columns, "labels", lengths, _NAME_THE_TASK)
    return "causal"


def task_without_text(
    stated: Task | None, columns: ColumnValues, tokenizer: Tokenizer
) -> Task | None:
    """The task of rows whose only input is audio or an image. None if they have no labels."""
    if "labels" not in columns:
        return None
    if stated in ("seq2seq", "ctc", "classification"):
        return stated
    if stated is not None:
        raise ValueError(
            f"Row 0 has no 'input_ids', which the task {stated!r} needs. Run the processor on the "
            "row's text too, and keep all that it returns."
        )
    if _are_classes(columns["labels"][0]):
        return "classification"
    if id_of(tokenizer, _WHISPER_START) is not None:
        return "seq2seq"
    if "CTC" in type(tokenizer).__name__:
        return "ctc"
    raise ValueError(
        "The rows have no 'input_ids', and their labels could be for a decoder or for CTC. "
        "Use SafePadCollator(processor, model)."
    )


def decoder_start(model: Model | None, tokenizer: Tokenizer) -> int | None:
    """The token that the model puts in front of the labels, to make its decoder's inputs."""
    config = getattr(unwrap(model), "config", None)
    start: int | None = getattr(config, "decoder_start_token_id", None)
    return id_of(tokenizer, _WHISPER_START) if start is None else start


def _are_classes(labels: Any) -> bool:
    """Whether a row's labels are one number or a vector of floats, and so not token ids."""
    if type(labels) is not list:
        return np.ndim(labels) == 0 or (
            np.size(labels) > 0 and np.asarray(labels).dtype.kind == "f"
        )
    return bool(labels) and type(labels[0]) is not int and np.asarray(labels[0]).dtype.kind == "f"


def require_pad(tokens: Tokens) -> None:
    if tokens.pad is None:
        raise ValueError(
            "A classifier finds the end of a row by its pad id, and this tokenizer has no pad "
            "token. Call safepad.repair(tokenizer, model) first."
        )


def require_labels_are_ids(ids: Matrix, labels: Matrix, ignored: Any, tokens: Tokens) -> None:
    """One stop token may be the label of another."""
    sound = labels == ids
    sound |= ignored
    if np.count_nonzero(sound) == sound.size:
        return
    sound |= np.isin(ids, [*tokens.stops]) & np.isin(labels, [*tokens.special])
    if not sound.all():
        row, position = np.argwhere(~sound)[0]
        raise ValueError(
            f"Row {row} has label {labels[row, position]} on id {ids[row, position]}, so its "
            f"'labels' are not those of a causal language model. {_NAME_THE_TASK}"
        )
