"""Telling a row's real tokens from the padding that it arrived with."""

from typing import Any

import numpy as np

from safepad.collate.columns import TARGET_COLUMNS, Columns
from safepad.core.schema import IGNORE
from safepad.model.tokens import MAX_BLANKS, Tokens


def strip_padding(
    columns: Columns, per_token: list[str], tokens: Tokens, restore_stops: bool
) -> tuple[dict[int, int], bool]:
    """Replace padded rows in `columns` by their real part, and drop a mask that is all ones.

    Return how far each such row moved, and whether a row's own mask was overridden.
    """
    rows, masks = columns["input_ids"], columns.get("attention_mask")
    if masks is None:
        suspects = _padded_by_id(rows, tokens)
    else:
        suspects = [index for index, mask in enumerate(masks) if not _all_ones(mask)]
    moved, overridden, holes = {}, False, False
    for index in suspects:
        ids = np.asarray(rows[index])
        if masks is None:
            start, end = _extent_by_id(ids, tokens, keep_bos=True)
        else:
            mask = np.asarray(masks[index])
            start, end = _extent(mask)
            if restore_stops and tokens.pad_is_stop and np.array_equal(mask, ids != tokens.pad):
                start, end = _extent_by_id(ids, tokens, keep_bos=tokens.adds_bos)
                overridden |= not mask[start:end].all()
                masks[index] = np.ones_like(mask)
            else:
                holes |= bool((mask[start:end] != 1).any())
        moved[index] = start
        for name in ("input_ids", *per_token):
            columns[name][index] = columns[name][index][start:end]
    if masks is not None and not holes:
        del columns["attention_mask"]
        per_token.remove("attention_mask")
    return moved, overridden


def strip_target_padding(columns: Columns, tokens: Tokens, ignore: int) -> None:
    """Seq2seq labels have no mask: their padding is their own trailing pads and ignored labels."""
    fillers = (tokens.pad, ignore, IGNORE)
    on_the_left = tokens.tokenizer.padding_side == "left" and not tokens.pad_has_other_uses
    for index, labels in enumerate(columns["labels"]):
        start, end = 0, len(labels)
        while on_the_left and start < end and labels[start] == tokens.pad:
            start += 1
        while end and labels[end - 1] in fillers:
            end -= 1
        if end - start == len(labels):
            continue
        if (
            end < len(labels)
            and labels[end] in tokens.stops
            and not tokens.ends_on_stop(labels, end)
        ):
            end += 1
        for name in TARGET_COLUMNS:
            if name in columns:
                columns[name][index] = columns[name][index][start:end]


def restore_stop_labels(batch: dict[str, Any], ignored: Any, padding: int, tokens: Tokens) -> bool:
    """Give back, in place, the label of each real pad-id stop that closes an open span."""
    ids, restored = batch["input_ids"], False
    lost = ids == tokens.pad
    lost &= ignored
    if np.count_nonzero(lost) == padding:  # All of it is the batch's own padding.
        return False
    lost &= batch["attention_mask"] != 0
    for row, last in np.argwhere(lost[:, 1:] > ignored[:, :-1]):
        if not tokens.ends_on_stop(ids[row, max(last - MAX_BLANKS, 0) : last + 1].tolist()):
            batch["labels"][row, last + 1] = tokens.pad
            restored = True
    return restored


def _all_ones(mask: Any) -> bool:
    if type(mask) is list:
        return mask.count(1) == len(mask)
    return bool(np.count_nonzero(np.equal(mask, 1)) == len(mask))


def _padded_by_id(rows: list[Any], tokens: Tokens) -> list[int]:
    pad = tokens.pad
    if pad is None:
        return []
    if not tokens.pad_is_stop:
        return [i for i, ids in enumerate(rows) if len(ids) and (ids[0] == pad or ids[-1] == pad)]
    no_stop_in, near_end = tokens.stops.isdisjoint, slice(-MAX_BLANKS - 2, -1)
    return [
        i
        for i, ids in enumerate(rows)
        if len(ids) and (ids[0] == pad or (ids[-1] == pad and not no_stop_in(ids[near_end])))
    ]


def _extent(real: Any) -> tuple[int, int]:
    positions = np.flatnonzero(real)
    return (int(positions[0]), int(positions[-1]) + 1) if len(positions) else (0, 0)


def _extent_by_id(ids: Any, tokens: Tokens, keep_bos: bool) -> tuple[int, int]:
    start, end = _extent(ids != tokens.pad)
    if start and keep_bos and tokens.pad == tokens.bos:
        start -= 1
    if end < len(ids) and tokens.pad_is_stop and not tokens.ends_on_stop(ids[start:end]):
        end += 1
    return start, end
