"""How rows begin: with no BOS, with two, or with one more further on."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from safepad.rows.endings import Stops
from safepad.rows.facts import Fact, Marks
from safepad.rows.ragged import Ints, rare_positions, row_at

if TYPE_CHECKING:
    from safepad.rows.marking import RowContext


def mark_beginnings(marks: Marks, stops: Stops, context: RowContext) -> None:
    tokens, ids, template = context.tokens, marks.rows.ids, context.tokens.template
    row = np.flatnonzero(marks.end - marks.start > 1)
    start = marks.start[row]
    if context.limits.decoder_start is not None:
        doubled = ids[start] == context.limits.decoder_start
        marks.add(Fact.DECODER_START_DOUBLED, row[doubled], start[doubled])
    if tokens.bos is None:
        return
    has_bos = ids[start] == tokens.bos
    # Where pad is BOS, the first of two was taken for padding.
    twice = (start - marks.given_start[row] == 1) if tokens.pad == tokens.bos else False
    doubled = has_bos & ((ids[start + 1] == tokens.bos) | twice)
    marks.add(Fact.BOS_DOUBLED, row[doubled], start[doubled])
    # A classifier's two texts each start with BOS, in training and in use alike.
    if context.task in (None, "causal") and not context.limits.bidirectional:
        _mark_inner_bos(marks, row[has_bos], stops)
    if context.task != "causal" or has_bos.all():
        return
    if tokens.adds_bos:  # A row may also start as a template that has no BOS does.
        missing = ~has_bos & (ids[start] != template.first_token)
    elif template.first_token == tokens.bos and template.reply_header:
        chats = rare_positions(ids == template.reply_header[0])
        chats = chats[stops.opens_reply(chats)]
        missing = ~has_bos & np.isin(row, row_at(chats, marks.rows.offsets))
    else:
        return
    # BLIP-2 and PaliGemma put a run of image placeholders before BOS.
    repeats = missing & (ids[start] == ids[start + 1])
    missing[repeats] = ~np.isin(ids[start[repeats]], [*tokens.added, *context.limits.placeholders])
    marks.add(Fact.BOS_MISSING, row[missing], start[missing])


def _mark_inner_bos(marks: Marks, opened: Ints, stops: Stops) -> None:
    """A BOS inside a text, as when a prompt and its answer are each tokenized with one.

    `opened` are the rows that start with BOS.
    """
    tokens, ids = stops.tokens, marks.rows.ids
    has_other_uses = tokens.bos in (*tokens.stops, tokens.pad, *tokens.template.reply_header)
    if has_other_uses or not len(marks.rows):
        return
    is_bos = ids == tokens.bos
    if np.count_nonzero(is_bos) == len(opened):
        return
    position = rare_positions(is_bos)
    row = row_at(position, marks.rows.offsets)
    # Where no stop token follows, BOS may be all that keeps two documents apart.
    inside = (position > marks.start[row]) & (stops.last_in(position, marks.end[row]) >= 0)
    position, row = position[inside], row[inside]
    opens_document = stops.closing(marks.start[row], position) >= 0
    # In a packed row, a document that was cut is followed by BOS with no stop token between.
    is_one_text = np.isin(row, opened) & ~np.isin(row, row[opens_document])
    stray = is_one_text | is_bos[position - 1]
    marks.add(Fact.BOS_DOUBLED, row[stray], position[stray])
