"""Which task a batch is for. A wrong guess would train the wrong thing, so doubt is an error."""

from typing import Any, cast

import numpy as np

from safepad.collate.arrays import Matrix
from safepad.collate.columns import Columns, require_lengths
from safepad.core.objective import Task
from safepad.model.structure import task_of

_TASKS = ("causal", "seq2seq", "classification", "token-classification")
_NAME_THE_TASK = (
    "Say what the labels are: pass model=model, or task='seq2seq', 'token-classification', "
    "'classification' or 'causal'."
)


def stated_task(task: str | None, model: Any, mlm: bool | None) -> Task | None:
    if task is not None and task not in _TASKS:
        raise ValueError(f"task must be one of {_TASKS}, not {task!r}.")
    if mlm and task is not None:
        raise ValueError(f"mlm=True is a task of its own. Drop either it or task={task!r}.")
    if mlm:
        return "masked"
    return task_of(model) if task is None else cast(Task, task)


def guess_task(columns: Columns, lengths: list[int]) -> Task:
    """A guess of "causal" for rows with labels stands only if `require_labels_are_ids` passes."""
    if "start_positions" in columns:
        return "classification"
    if "labels" not in columns:
        return "causal"
    first = columns["labels"][0]
    first = first[0] if type(first) is list and first else first
    if type(columns["labels"][0]) is not list and np.ndim(first) == 0:
        return "classification"
    if type(first) is not int and np.size(first) and np.asarray(first).dtype.kind == "f":
        return "classification"
    require_lengths(columns, "labels", lengths, _NAME_THE_TASK)
    return "causal"


def require_labels_are_ids(ids: Matrix, labels: Matrix, ignored: Any) -> None:
    sound = labels == ids
    sound |= ignored
    if np.count_nonzero(sound) < sound.size:
        row, position = np.argwhere(~sound)[0]
        raise ValueError(
            f"Row {row} has label {labels[row, position]} on id {ids[row, position]}, so its "
            f"'labels' are not those of a causal language model. {_NAME_THE_TASK}"
        )
