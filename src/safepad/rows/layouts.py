"""Reading each trainer's columns, stored or collated, as `Rows`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from safepad.model.objective import Task
from safepad.rows.attention_masks import document_numbers, document_starts
from safepad.rows.ragged import (
    Flags,
    Ints,
    Ragged,
    Rows,
    as_array,
    offsets_of,
    positions_between,
    row_at,
)
from safepad.rows.schema import AUDIO_INPUTS, IGNORE, LOSS_MASKS
from safepad.rows.settings import Settings

Columns = dict[str, Ragged]

#: The tasks whose labels are a sequence of their own, and do not line up with the input.
TARGET_TASKS = ("seq2seq", "ctc")
#: A column that `token_columns` adds to a batch of audio: one number for each row.
AUDIO_LENGTHS = "audio_lengths"
_ANSWERS = ("chosen_", "rejected_", "completion_")
TOKEN_COLUMNS = frozenset(
    [
        *("input_ids", "labels", "attention_mask", "position_ids", "seq_lengths", *LOSS_MASKS),
        "decoder_input_ids",
        *(
            part + name
            for part in ("prompt_", *_ANSWERS)
            for name in ("ids", "input_ids", "attention_mask", "labels")
        ),
    ]
)


def column_names(batch: object) -> list[str]:
    """A column of None is left out: DataCollatorForSeq2Seq gives one to rows with no labels."""
    return [name for name in batch if batch[name] is not None] if isinstance(batch, Mapping) else []


def token_columns(batch: Any) -> Columns:
    """The columns of `batch` that hold tokens. Empty if its attention mask cannot be read.

    A mask of queries by keys becomes one number for each token: that of its document, or 0.

    >>> list(token_columns({"input_ids": [[5, 2]], "text": ["a"]}))
    ['input_ids']
    """
    given = {name: batch[name] for name in column_names(batch) if _holds_tokens(name)}
    if "input_ids" not in given:
        given |= _audio_lengths(batch, given.pop("attention_mask", None))
    elif "attention_mask" in given:
        shape = tuple(getattr(given["input_ids"], "shape", ()))
        if (numbers := document_numbers(given["attention_mask"], shape)) is not None:
            given["attention_mask"] = numbers
    columns = {name: found for name in given if (found := Ragged.of(given[name])) is not None}
    if "attention_mask" in given and "input_ids" in columns:
        mask = columns.get("attention_mask")
        if mask is None or not mask.lines_up_with(columns["input_ids"]):
            return {}
    return columns


def _holds_tokens(name: object) -> bool:
    """Sentence-transformers names each text's columns after it, as in `anchor_input_ids`."""
    return name in TOKEN_COLUMNS or str(name).endswith(("_input_ids", "_attention_mask"))


def _audio_lengths(batch: Any, mask: Any) -> dict[str, Ints]:
    """A CTC model reads as much of each row's audio as the mask covers, or all of it."""
    names = [name for name in column_names(batch) if name in AUDIO_INPUTS]
    shape = tuple(getattr(batch[names[0]], "shape", ())) if names else ()
    if len(shape) < 2:
        return {}
    lengths = as_array(mask.sum(-1)) if hasattr(mask, "sum") else np.full(shape[0], shape[1])
    return {AUDIO_LENGTHS: lengths.astype(np.int64).reshape(-1, 1)}


def read_rows(columns: Columns, index: Ints, task: Task | None, settings: Settings) -> Rows | None:
    """The rows that `columns` hold, or None if their layout is not known."""
    if task in TARGET_TASKS:
        return _targets(columns, index)
    if "input_ids" in columns:
        rows = _plain(columns, index, task)
    else:
        answers = [_answer(columns, part, index, task) for part in _ANSWERS]
        found = [answer for answer in answers if answer is not None]
        texts = [name.removesuffix("input_ids") for name in columns if name.endswith("_input_ids")]
        texts = [part for part in texts if part not in ("prompt_", "decoder_")]
        found = found or [_plain(_named(columns, part), index, None) for part in texts]
        if not found:
            return None
        rows = Rows.joined(found)
    if settings.cuts_batches and settings.max_length:
        rows = _cut(rows, settings.max_length, settings.keeps_end)
    return rows


def _spread(index: Ints, count: int) -> Ints:
    """Preference batches hold each row twice: every chosen answer, then every rejected one."""
    return np.resize(index, count) if count in (len(index), 2 * len(index)) else np.full(count, -1)


def _lined_up(columns: Columns, name: str, ids: Ragged) -> Ints | None:
    column = columns.get(name)
    return column.values if column is not None and column.lines_up_with(ids) else None


def _plain(columns: Columns, index: Ints, task: Task | None) -> Rows:
    ids = columns["input_ids"]
    mask = _lined_up(columns, "attention_mask", ids)
    labels, unequal = _labels(columns, ids, task)
    rows = Rows(
        ids=ids.values,
        offsets=ids.offsets,
        index=_spread(index, len(ids.lengths)),
        labels=labels,
        attended=None if mask is None else mask != 0,
        unequal=unequal,
    )
    positions = _lined_up(columns, "position_ids", ids)
    if "seq_lengths" in columns and columns["seq_lengths"].values.sum() == len(ids.values):
        return _documents(rows, offsets_of(columns["seq_lengths"].values))
    if positions is not None and mask is None and len(positions):
        return _documents(rows, np.flatnonzero(positions == positions.min()))
    if task == "causal" and mask is not None and mask.max(initial=0) > 1:
        return _documents(rows, document_starts(mask, ids.offsets))
    return rows


def _labels(columns: Columns, ids: Ragged, task: Task | None) -> tuple[Ints | None, Flags | None]:
    """A label for each id, and the rows that came with another number of labels than ids."""
    labels = columns.get("labels")
    if task in (None, "classification"):
        return None, None
    if labels is None:
        masks = [_lined_up(columns, name, ids) for name in LOSS_MASKS]
        kept = [mask != 0 for mask in masks if mask is not None]
        return (np.where(np.all(kept, axis=0), ids.values, IGNORE) if kept else None), None
    if labels.lines_up_with(ids):
        return labels.values, None
    if len(labels.lengths) != len(ids.lengths):
        return None, None
    equal = labels.lengths == ids.lengths
    values = ids.values.astype(np.int64)
    values[np.repeat(equal, ids.lengths)] = labels.values[np.repeat(equal, labels.lengths)]
    return values, ~equal


def _documents(rows: Rows, starts: Ints) -> Rows:
    offsets = np.union1d(starts, rows.offsets)
    owner = row_at(offsets[:-1], rows.offsets)
    unequal = None if rows.unequal is None else rows.unequal[owner]
    return replace(rows, offsets=offsets, index=rows.index[owner], unequal=unequal)


def _targets(columns: Columns, index: Ints) -> Rows | None:
    """The labels as rows. Under a preference trainer, each answer is a target of its prompt."""
    if "labels" in columns:
        return _target(columns["labels"], columns, index)
    prompt, found = _named(columns, "prompt_"), []
    for part in _ANSWERS:
        if (labels := columns.get(f"{part}labels")) is not None:
            found.append(_target(labels, prompt, index))
        elif (answer := _part(columns, part, index, None)) is not None:
            found.append(_target(Ragged(answer.ids, answer.offsets), prompt, index))
    return Rows.joined(found) if found else None


def _target(labels: Ragged, inputs: Columns, index: Ints) -> Rows:
    supervised, given = labels.values != IGNORE, None
    if (decoder_ids := _lined_up(inputs, "decoder_input_ids", labels)) is not None:
        same = np.diff(offsets_of(decoder_ids == labels.values)[labels.offsets])
        given = (same > 1) & (same == np.diff(offsets_of(supervised)[labels.offsets]))
    return Rows(
        ids=labels.values,
        offsets=labels.offsets,
        index=_spread(index, len(labels.lengths)),
        labels=labels.values,
        attended=supervised,
        given_to_decoder=given,
        source=_plain(inputs, index, None) if "input_ids" in inputs else None,
    )


def _named(columns: Columns, part: str) -> Columns:
    """The columns whose names start with `part`, under the rest of their names."""
    return {name.removeprefix(part): columns[name] for name in columns if name.startswith(part)}


def _part(columns: Columns, part: str, index: Ints, task: Task | None) -> Rows | None:
    """The rows of a prompt or of one of its answers, without their padding."""
    own = _named(columns, part)
    ids = own.get("input_ids") or own.get("ids")
    if ids is None:
        return None
    rows = _plain({**own, "input_ids": ids}, index, task)
    if rows.attended is None:
        return rows
    return replace(rows.between(*rows.attended_bounds()), attended=None)


def _answer(columns: Columns, part: str, index: Ints, task: Task | None) -> Rows | None:
    """A prompt and one of its answers as a single row, with the loss on the answer."""
    answer, prompt = _part(columns, part, index, task), _part(columns, "prompt_", index, None)
    if answer is None or prompt is None or answer.labels is not None:
        return answer
    begins = np.stack([prompt.offsets[:-1], answer.offsets[:-1] + len(prompt.ids)], 1).ravel()
    ends = np.stack([prompt.offsets[1:], answer.offsets[1:] + len(prompt.ids)], 1).ravel()
    order = positions_between(begins, ends)
    ids = np.concatenate([prompt.ids, answer.ids])[order]
    labels = np.where(order >= len(prompt.ids), ids, IGNORE) if task == "causal" else None
    return Rows(ids, prompt.offsets + answer.offsets, answer.index, labels)


def _cut(rows: Rows, length: int, keep_end: bool) -> Rows:
    if np.diff(rows.offsets).max(initial=0) <= length:
        return rows
    begins, ends = rows.attended_bounds()
    if keep_end:
        return rows.between(np.maximum(begins, ends - length), ends)
    return rows.between(begins, np.minimum(ends, begins + length))
