"""Where the padding of each row lies, and whether it is attended to or trained."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from safepad.model.objective import GENERATING
from safepad.rows.endings import Stops
from safepad.rows.facts import Fact, Marks
from safepad.rows.layouts import TARGET_TASKS
from safepad.rows.ragged import Flags, Ints, Rows, runs

if TYPE_CHECKING:
    from safepad.rows.marking import RowContext

#: This many copies of one id at a row's edge may be padding. Three can still be a tripled BOS.
_PADDING_RUN = 4


def given_extent(
    rows: Rows, supervised: Flags | None, stops: Stops, context: RowContext
) -> tuple[Ints, Ints]:
    """Where the real tokens are, going by the attention mask and by the dataset's own row."""
    first, last = rows.offsets[:-1], rows.offsets[1:]
    start, end = rows.attended_bounds()
    if rows.own is not None:
        known, own_end = rows.own[:, 0] >= 0, first + rows.own[:, 1]
        if rows.attended is None:
            start = np.where(known, first + rows.own[:, 0], start)
            end = np.where(known, own_end, end)
        else:  # A mask that was made by comparing with the pad id hides the row's own last stop.
            hidden = np.flatnonzero(known & (own_end == end + 1))
            end[hidden] += stops.at(end[hidden])
    if supervised is not None and context.task == "causal":
        # A stop that is trained is real even if the mask hides it: nothing attends to it anyway.
        room = np.flatnonzero((end < last) & (end > start))
        room = room[supervised[end[room]] & stops.at(end[room])]
        if rows.attended is not None:
            room = room[stops.closing(start[room], end[room]) < 0]
        end[room] += 1
    return start, end


def strip_unmasked_padding(marks: Marks, stops: Stops, context: RowContext) -> Flags:
    """Move `marks.start` and `marks.end` past padding that no mask shows.

    Returns the rows that were padded with another id than the tokenizer's pad id.
    """
    tokens, ids, start, end = context.tokens, marks.rows.ids, marks.start, marks.end
    filled = end > start
    inner_end = np.maximum(end - 1 - tokens.pad_is_stop, start)
    edges = ids[np.concatenate([start[filled], inner_end[filled]])]
    # Most data has no pad id at the edge of a row, and then needs no pass over its tokens.
    if tokens.pad is not None and (edges == tokens.pad).any():
        either = tokens.pad_has_other_uses
        _strip(marks, stops, context, tokens.pad, may_start=either, may_end=either)
    lengths = end - start
    for token in _other_pad_ids(marks, stops, context):
        _strip(marks, stops, context, token, may_start=token == tokens.bos, may_end=True)
    guessed: Flags = end - start < lengths
    return guessed


def _other_pad_ids(marks: Marks, stops: Stops, context: RowContext) -> list[int]:
    """The ids that rows were padded with by hand, such as BOS or 0."""
    if context.task == "masked":  # Its rows hold runs of the mask token.
        return []
    tokens, ids, found = context.tokens, marks.rows.ids, set()
    row = np.flatnonzero(marks.end - marks.start > _PADDING_RUN)
    for edge in (marks.start[row], marks.end[row] - _PADDING_RUN):
        repeats = np.arange(len(row))
        for step in range(_PADDING_RUN - 1, 0, -1):
            repeats = repeats[ids[edge[repeats] + step] == ids[edge[repeats]]]
        for token, own in dict(zip(ids[edge[repeats]].tolist(), row[repeats], strict=True)).items():
            if token < 0 or token == tokens.pad or token in context.limits.placeholders:
                continue
            is_special = token in tokens.markers and token != tokens.unk
            is_zero = token == 0 and not tokens.emits_unk
            if is_special or is_zero or _follows_last_stop(marks, stops, own, token):
                found.add(token)
    return sorted(found)


def _follows_last_stop(marks: Marks, stops: Stops, row: int, token: int) -> bool:
    """Text may repeat an ordinary token too, but not from its stop token to its end."""
    last_stop = stops.last_in(marks.start[[row]], marks.end[[row]])[0]
    rest = marks.rows.ids[last_stop + 1 : marks.end[row]]
    return bool(last_stop >= 0 and len(rest) and (rest == token).all())


def _strip(
    marks: Marks, stops: Stops, context: RowContext, pad: int, *, may_start: bool, may_end: bool
) -> None:
    """Take runs of `pad` off both ends. One stays where that id may also start or end a text."""
    start, end = marks.start, marks.end
    row, begins, ends = runs(marks.rows.ids == pad, marks.rows.offsets)
    filled = end[row] > start[row]
    trailing = filled & (begins < end[row]) & (ends >= end[row])
    leading = filled & (begins <= start[row]) & (ends > start[row]) & ~trailing
    if pad != context.tokens.pad:
        sizes = ends - start[row]
        leading &= sizes >= _PADDING_RUN  # A shorter run at the start is a doubled BOS, or text.
        # Padding differs from row to row. An image's placeholders and a soft prompt do not.
        leading &= len(set(sizes[leading].tolist())) > 1
    tail, first_pad = row[trailing], np.maximum(begins[trailing], start[row[trailing]])
    keep = np.full(len(tail), may_end)
    if pad not in context.tokens.stops:
        keep &= stops.closing(start[tail], first_pad) < 0
    end[tail] = first_pad + keep
    if context.task != "seq2seq":  # There a leading pad is the decoder's start.
        start[row[leading]] = ends[leading] - may_start


def mark_attention(marks: Marks, context: RowContext) -> None:
    rows, start, end, supervised = marks.rows, marks.start, marks.end, marks.supervised
    if context.task in TARGET_TASKS or not len(rows.ids):
        return
    first, last = rows.offsets[:-1], rows.offsets[1:]
    marks.add_rows(Fact.PADDED_LEFT, start > first, first)
    marks.add_rows(Fact.PADDED_RIGHT, (end < last) & (end > start), end)
    # Next to a pad id that was kept, one more may be a doubled BOS or stop, so look past it.
    reach = 1 + context.tokens.pad_has_other_uses
    beside = [(start - reach)[start - reach >= first]]
    if context.limits.bidirectional:
        beside.append((end + reach - 1)[end + reach <= last])
    padding = np.concatenate(beside)
    if rows.attended is not None:
        padding = padding[rows.attended[padding]]
    marks.add_positions(Fact.PADDING_ATTENDED, padding)
    if rows.attended is None or rows.attended.all():
        return
    hidden = ~rows.attended
    # Padding is one id over and over, so two different hidden tokens in a row are text.
    text = np.flatnonzero(hidden[:-1] & hidden[1:] & (rows.ids[:-1] != rows.ids[1:]))
    not_text = [*context.tokens.stops, *context.limits.placeholders]
    text = text[~np.isin(text + 1, rows.offsets) & ~np.isin(rows.ids[text], not_text)]
    marks.add_positions(Fact.REAL_TOKENS_HIDDEN, text)
    if supervised is not None and context.task == "causal":
        row, begins, ends = runs(hidden & supervised, rows.offsets)
        inner = (ends - begins == 1) & (begins > start[row]) & (ends < end[row])
        marks.add(Fact.REAL_TOKENS_HIDDEN, row[inner], begins[inner])


def mark_labelled_padding(
    marks: Marks, pad_is_guessed: Flags, stops: Stops, context: RowContext
) -> None:
    rows, supervised, tokens = marks.rows, marks.supervised, context.tokens
    if supervised is None or not len(supervised):
        return
    first, last = rows.offsets[:-1] + (context.task == "causal"), rows.offsets[1:]

    def trained(position: Ints) -> Flags:
        inside = (position >= first) & (position < last)
        inside[inside] = supervised[position[inside]]
        return inside

    before, after = trained(marks.start - 1), trained(marks.end)
    twice = trained(marks.start - 2) & before | trained(marks.end + 1) & after
    sure = trained(marks.given_start - 1) | trained(marks.given_end)
    if tokens.pad_has_other_uses:
        likely = twice
    else:
        sure |= twice & ~pad_is_guessed
        unclosed = after & (stops.closing(marks.start, marks.end) < 0)
        likely = np.where(pad_is_guessed, twice, unclosed)
    where = np.where(after, marks.end, np.where(before, marks.start - 1, marks.given_end))
    marks.add_rows(Fact.PAD_LABELLED, before | after | sure, where)
    marks.add_rows(Fact.PAD_LABELLED_SURELY, sure, where)
    marks.add_rows(Fact.PAD_LABELLED_LIKELY, likely, where)
    if tokens.pad is None or context.task not in GENERATING:
        return
    if tokens.pad_has_other_uses and rows.attended is None:
        return
    inner = rows.ids == tokens.pad  # A prompt that was padded before its answer was joined on.
    if tokens.pad_has_other_uses and rows.attended is not None:
        inner &= ~rows.attended
    if inner.any():
        row, begins, ends = runs(inner & supervised, rows.offsets)
        for fact in (Fact.PAD_LABELLED, Fact.PAD_LABELLED_SURELY):
            marks.add(fact, row[ends - begins > 1], begins[ends - begins > 1])
