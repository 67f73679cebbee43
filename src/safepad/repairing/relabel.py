"""Corrections that change labels and attention masks, and move no token."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from safepad.model.tokens import Tokens
from safepad.repairing.block import Block
from safepad.rows.facts import Fact, Marks
from safepad.rows.marking import mark
from safepad.rows.ragged import Flags, Ints, positions_between
from safepad.rows.schema import IGNORE


def restore_prompt_mask(block: Block) -> None:
    """Whatever the stored row leaves out of the loss stays out of it."""
    rows, stored = block.marks.rows, block.stored
    if stored is None or stored.labels is None or rows.labels is None or len(stored) != len(rows):
        return
    labels = rows.labels.copy()
    begins, ends = stored.attended_bounds()
    for row, (start, end) in enumerate(zip(block.marks.start, block.marks.end, strict=True)):
        # The collator may have cut the row's end, or put BOS before it.
        for at in (start, start + 1):
            size = min(end - at, ends[row] - begins[row])
            own = slice(begins[row], begins[row] + size)
            if size > 0 and np.array_equal(rows.ids[at : at + size], stored.ids[own]):
                labels[at : at + size][stored.labels[own] == IGNORE] = IGNORE
                break
    block.write_labels(labels)


def mask_padding(block: Block) -> None:
    marks, rows, tokens = block.marks, block.marks.rows, block.context.tokens
    if rows.labels is None:
        return
    padding = ~_real_positions(marks)
    if rows.own is not None and rows.attended is not None:
        # Where pad is a stop token, the first pad would pass for a stop, even after a cut.
        past_own = (rows.offsets[:-1] + rows.own[:, 1])[rows.own[:, 0] >= 0]
        past_own = past_own[past_own < marks.end[rows.own[:, 0] >= 0]]
        padding[past_own[~rows.attended[past_own]]] = True
    # A prompt may have been padded before its answer was joined on.
    if not tokens.pad_has_other_uses:
        padding |= rows.ids == tokens.pad
    elif rows.attended is not None and not tokens.pad_is_stop:
        padding |= (rows.ids == tokens.pad) & ~rows.attended
    if block.context.task == "causal":  # Padding would be what predicts the row's first token.
        padding[marks.start[marks.flags(Fact.PADDED_LEFT)]] = True
    block.write_labels(np.where(padding, IGNORE, rows.labels))


def mask_placeholders(block: Block) -> None:
    rows = block.marks.rows
    if rows.labels is not None:
        is_placeholder = np.isin(rows.ids, [*block.context.limits.placeholders])
        block.write_labels(np.where(is_placeholder, IGNORE, rows.labels))


def label_stops(block: Block) -> None:
    """Label each masked stop token, and any whitespace between it and its answer."""
    rows, stops = block.marks.rows, block.marks.positions(Fact.STOP_MASKED)
    if rows.labels is None or not len(stops):
        return
    labels = rows.labels.copy()
    for stop in stops.tolist():
        begin = stop
        while labels[begin - 1] == IGNORE and block.context.tokens.is_blank(rows.ids[begin - 1]):
            begin -= 1
        labels[begin : stop + 1] = rows.ids[begin : stop + 1]
    block.write_labels(labels)
    if not (rows.attended is None or block.holds_targets or block.has_packing_mask):
        attended = rows.attended.copy()
        attended[stops] = True
        block.write("attention_mask", attended)


def with_other_stop(labels: Ints, old: int, new: int, tokens: Tokens) -> Ints:
    """Make `new` the label of each `old`, and mask the separator between it and the next turn.

    The model never writes past its stop. And since it hardly tells an untrained `old` from the word
    before it, a newline that is trained after `old` would compete with the stop token.
    """
    flat = labels.flatten()
    for stop in np.flatnonzero(flat == old).tolist():
        end = stop + 1
        while end < len(flat) and tokens.is_blank(int(flat[end])):
            end += 1
        end += end < len(flat) and flat[end] in tokens.template.prompt_markers - tokens.stops
        flat[stop], flat[stop + 1 : end] = new, IGNORE
    return flat.reshape(labels.shape)


def header_positions(ids: Ints, headers: Sequence[Sequence[int]]) -> Flags:
    """True where a token belongs to one of `headers`.

    >>> header_positions(np.array([[1, 5, 9, 1, 6]]), [(1, 5)]).tolist()
    [[True, True, False, False, False]]
    """
    flat, found = ids.flatten(), np.zeros(ids.size, bool)
    for header in headers:
        for start in np.flatnonzero(flat == header[0]).tolist():
            place = slice(start, start + len(header))
            found[place] |= np.array_equal(flat[place], header)
    return found.reshape(ids.shape)


def correct_attention(block: Block) -> None:
    marks, rows = block.marks, block.marks.rows
    hidden, attends = marks.flags(Fact.REAL_TOKENS_HIDDEN), marks.flags(Fact.PADDING_ATTENDED)
    is_packed = len(rows) != len(block.ids) or block.has_packing_mask
    if block.holds_targets or is_packed or not (hidden | attends).any():
        return
    start, end = marks.start.copy(), marks.end.copy()
    if hidden.any():  # In these rows the mask is wrong about where the text is, so go by the ids.
        by_ids = mark(replace(rows, attended=None, own=None), block.context)
        start[hidden], end[hidden] = by_ids.start[hidden], by_ids.end[hidden]
    block.write("attention_mask", _real_positions(replace(marks, start=start, end=end)))


def _real_positions(marks: Marks) -> Flags:
    real = np.zeros(len(marks.rows.ids), bool)
    real[positions_between(marks.start, marks.end)] = True
    return real
