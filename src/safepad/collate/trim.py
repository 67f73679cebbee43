"""Telling a row's real tokens from the padding that it arrived with."""

import re
from contextlib import suppress
from typing import Any

import numpy as np

from safepad.collate.columns import Arrays, ColumnValues
from safepad.model.tokens import Tokens
from safepad.rows.schema import IGNORE, TARGET_COLUMNS

#: Up to this length, one NumPy call for all rows is faster than one for each.
_SHORT_ROW = 1024
_END_IN_NAME = re.compile(r"end|eo[st]|</s>", re.IGNORECASE)


def strip_padding(
    columns: ColumnValues, per_token: list[str], tokens: Tokens, restore_stops: bool
) -> tuple[dict[int, int], bool]:
    """Replace padded rows in `columns` by their real part, and drop a mask that is all ones.

    Return the position at which each such row's real part started, and whether stop tokens that a
    row's own mask had hidden were put back.
    """
    rows, masks = columns["input_ids"], columns.get("attention_mask")
    suspects = _padded_by_id(rows, tokens) if masks is None else _not_all_ones(masks)
    starts, stops_restored, holes = {}, False, False
    for index in suspects:
        ids = np.asarray(rows[index])
        if masks is None:
            start, end = _extent_by_id(ids, tokens, keep_bos=True)
        else:
            mask = np.asarray(masks[index])
            start, end = _extent(mask)
            if restore_stops and tokens.pad_is_stop and np.array_equal(mask, ids != tokens.pad):
                start, end = _extent_by_id(ids, tokens, keep_bos=tokens.adds_bos)
                stops_restored |= not mask[start:end].all()
                masks[index] = np.ones_like(mask)
            else:
                holes |= bool((mask[start:end] != 1).any())
        starts[index] = start
        for name in ("input_ids", *per_token):
            columns[name][index] = columns[name][index][start:end]
    if masks is not None and not holes:
        del columns["attention_mask"]
        per_token.remove("attention_mask")
    return starts, stops_restored


def strip_target_padding(
    columns: ColumnValues, tokens: Tokens, ignore: int, keep_stop: bool
) -> None:
    """Targets have no mask, so their padding is their trailing pad ids and ignored labels.

    With `keep_stop`, the first trailing pad stays where it is the stop token that ends the row.
    """
    rows = columns["labels"]
    padded = range(len(rows)) if _only_pads(tokens) else _padded_by_id(rows, tokens)
    on_the_left = tokens.tokenizer.padding_side == "left" and not tokens.pad_has_other_uses
    for index, labels in enumerate(rows):
        start, end = 0, len(labels)
        pad = tokens.pad if index in padded else None
        while on_the_left and start < end and labels[start] == pad:
            start += 1
        while end and labels[end - 1] in (pad, ignore, IGNORE):
            end -= 1
        if keep_stop and end < len(labels) and int(labels[end]) in tokens.stops:
            end += not tokens.ends_on_stop(labels, end)
        if end - start < len(labels):
            for name in TARGET_COLUMNS:
                if name in columns:
                    columns[name][index] = columns[name][index][start:end]


def restore_stop_labels(batch: Arrays, ignored: Any, padding: int, tokens: Tokens) -> bool:
    """Where pad is a stop token, restore its label after trained tokens that end on no stop.

    It edits the batch, and returns whether it restored any. `padding` counts the batch's padding.
    """
    ids, restored = batch["input_ids"], False
    lost = ids == tokens.pad
    lost &= ignored
    if np.count_nonzero(lost) == padding:  # All of it is the batch's own padding.
        return False
    lost &= batch["attention_mask"] != 0
    for row, last in np.argwhere(lost[:, 1:] > ignored[:, :-1]):
        if not tokens.ends_on_stop(ids[row], last + 1):
            batch["labels"][row, last + 1] = tokens.pad
            restored = True
    return restored


def _not_all_ones(masks: list[Any]) -> list[int]:
    if type(masks[0]) is np.ndarray and masks[0].size < _SHORT_ROW:
        with suppress(ValueError):  # Rows of other shapes get their error later.
            ones = np.concatenate(masks) == 1
            if ones.ndim == 1 and np.count_nonzero(ones) == len(ones):
                return []
    return [
        index
        for index, mask in enumerate(masks)
        if len(mask)
        != (mask.count(1) if type(mask) is list else np.count_nonzero(np.equal(mask, 1)))
    ]


def _padded_by_id(rows: list[Any], tokens: Tokens) -> list[int]:
    """The rows that were padded, where no mask says so.

    A token such as `<pad>` is never text. Any other pad token may really start or end a row, as
    Qwen's `<|endoftext|>` does. It is padding only where it is repeated, or where the rows have
    one length and another of them shows such a run.
    """
    pad = tokens.pad
    if pad is None:
        return []
    suspects = [i for i, ids in enumerate(rows) if len(ids) and (ids[0] == pad or ids[-1] == pad)]
    if not suspects or _only_pads(tokens):
        return suspects
    repeated = [i for i in suspects if _starts_or_ends_on_a_run(rows[i], pad)]
    if repeated and len(set(map(len, rows))) == 1:
        return suspects
    # Text may repeat an ordinary or an unknown token too.
    return repeated if tokens.pad_is_stop or (pad in tokens.added and pad != tokens.unk) else []


def _only_pads(tokens: Tokens) -> bool:
    return not (tokens.pad_has_other_uses or _pad_ends_texts(tokens))


def _pad_ends_texts(tokens: Tokens) -> bool:
    """With no model, only its name shows that Qwen's pad token also ends a document."""
    return tokens.pad_is_stop or bool(_END_IN_NAME.search(str(tokens.tokenizer.pad_token)))


def _starts_or_ends_on_a_run(ids: Any, pad: int) -> bool:
    return len(ids) > 1 and bool(ids[-2] == pad == ids[-1] or ids[1] == pad == ids[0])


def _extent(real: Any) -> tuple[int, int]:
    positions = np.flatnonzero(real)
    return (int(positions[0]), int(positions[-1]) + 1) if len(positions) else (0, 0)


def _extent_by_id(ids: Any, tokens: Tokens, keep_bos: bool) -> tuple[int, int]:
    start, end = _extent(ids != tokens.pad)
    if start and keep_bos and tokens.pad == tokens.bos:
        start -= 1
    if end < len(ids) and _pad_ends_texts(tokens) and not tokens.ends_on_stop(ids[start:end]):
        end += 1
    return start, end
