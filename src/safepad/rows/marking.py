"""From `Rows` to `Marks`: each rule about a row is written here once, as array arithmetic.

Tokens are read in a few whole passes; all else works on the rare positions that those find.
"""

from dataclasses import dataclass, replace

import numpy as np

from safepad.core.objective import GENERATING, Task
from safepad.core.schema import IGNORE
from safepad.model.limits import ModelLimits
from safepad.model.tokens import Tokens
from safepad.rows.endings import Stops, mark_stops
from safepad.rows.facts import Fact, Marks
from safepad.rows.ragged import Flags, Ints, Rows, outer_bounds, row_at, runs


@dataclass(frozen=True)
class RowContext:
    """What rows are judged against."""

    tokens: Tokens
    limits: ModelLimits
    task: Task | None


def mark(rows: Rows, context: RowContext) -> Marks:
    supervised = None if rows.labels is None else rows.labels != IGNORE
    targets, differing = rows.ids, None
    if context.task == "causal" and rows.labels is not None:
        differing = rows.labels != rows.ids
        differing &= supervised
        if differing.any():
            targets = np.where(differing, rows.labels, rows.ids)
    stops = Stops(targets, context.tokens)
    marks = Marks(rows, *_given_extent(rows, supervised, stops, context))
    given = marks.start.copy(), marks.end.copy()
    _shed_attended_padding(marks, stops, context)

    lengths = marks.end - marks.start
    if (
        context.tokens.pad_is_stop
    ):  # A block may well start or end on one text's EOS and the next BOS.
        lengths = np.where(given[1] - given[0] - lengths <= 1, given[1] - given[0], lengths)
    marks.add_rows(Fact.ROW, lengths >= 0)
    marks.add_rows(Fact.LONGEST, lengths == lengths.max(initial=0))
    _mark_attention(marks, supervised, context)
    _mark_limits(marks, context, context.task == "causal" and targets is rows.ids)
    _mark_start(marks, given[0], context)
    if supervised is not None:
        _mark_labelled_padding(marks, supervised, given, stops, context)
    if context.task in GENERATING or (
        context.task == "token-classification" and supervised is not None
    ):
        spans = _spans(marks, supervised, context)
        if context.task in GENERATING:
            mark_stops(marks, spans, supervised, stops, given[1], context.task == "causal")
    if targets is not rows.ids and differing is not None:
        _mark_misaligned(marks, differing)
    if rows.unequal is not None:
        marks.add_rows(Fact.LABELS_UNEQUAL, rows.unequal)
    _mark_unknown(marks, supervised if context.task in GENERATING else None, context.tokens)
    if rows.source is not None:
        limits = replace(
            context.limits, positions=context.limits.source_positions, decoder_start=None
        )
        marks.source = mark(rows.source, RowContext(context.tokens, limits, None))
        marks.source.found.pop(Fact.LONGEST, None)
    return marks


def _given_extent(
    rows: Rows, supervised: Flags | None, stops: Stops, context: RowContext
) -> tuple[Ints, Ints]:
    """Where the real tokens are, going by the mask and by the dataset's own row."""
    first, last = rows.offsets[:-1], rows.offsets[1:]
    if rows.attended is None or rows.attended.all():
        start, end = first.copy(), last.copy()
    else:
        start, end = outer_bounds(rows.attended, rows.offsets)
    if rows.own is not None:
        known, own_end = rows.own[:, 0] >= 0, first + rows.own[:, 1]
        if rows.attended is None:
            start, end = (
                np.where(known, first + rows.own[:, 0], start),
                np.where(known, own_end, end),
            )
        else:  # A mask made by id hides the row's own last stop.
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


def _shed_attended_padding(marks: Marks, stops: Stops, context: RowContext) -> None:
    """Take runs of the pad id off both ends, but for one that may be a real BOS or stop."""
    tokens, rows, start, end = context.tokens, marks.rows, marks.start, marks.end
    if tokens.pad is None:
        return
    filled = end > start
    inner_end = np.maximum(end - 1 - tokens.pad_is_stop, start)
    if not (rows.ids[np.concatenate([start[filled], inner_end[filled]])] == tokens.pad).any():
        return  # As in most data, which this spares a pass.
    row, begins, ends = runs(rows.ids == tokens.pad, rows.offsets)
    trailing = (begins < end[row]) & (ends >= end[row]) & (end[row] > start[row])
    leading = (begins <= start[row]) & (ends > start[row]) & ~trailing
    tail, first_pad = row[trailing], np.maximum(begins[trailing], start[row[trailing]])
    keep = np.full(len(tail), tokens.pad_has_other_uses)
    if not tokens.pad_is_stop:
        keep &= stops.closing(start[tail], first_pad) < 0
    end[tail] = first_pad + keep
    if context.task != "seq2seq":  # There a leading pad is the decoder's start.
        start[row[leading]] = ends[leading] - tokens.pad_has_other_uses


def _mark_attention(marks: Marks, supervised: Flags | None, context: RowContext) -> None:
    rows, start, end = marks.rows, marks.start, marks.end
    if context.task == "seq2seq" or not len(rows.ids):
        return
    first, last = rows.offsets[:-1], rows.offsets[1:]
    marks.add_rows(Fact.PADDED_LEFT, start > first, first)
    marks.add_rows(Fact.PADDED_RIGHT, (end < last) & (end > start), end)
    # Beside a kept pad, one more may be a doubled BOS or stop, so look past it.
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
    text = text[
        ~np.isin(text + 1, rows.offsets) & ~np.isin(rows.ids[text], [*context.tokens.stops])
    ]
    marks.add_positions(Fact.REAL_TOKENS_HIDDEN, text)
    if supervised is not None and context.task == "causal":
        row, begins, ends = runs(hidden & supervised, rows.offsets)
        inner = (ends - begins == 1) & (begins > start[row]) & (ends < end[row])
        marks.add(Fact.REAL_TOKENS_HIDDEN, row[inner], begins[inner])


def _mark_limits(marks: Marks, context: RowContext, labels_are_ids: bool) -> None:
    rows, limits = marks.rows, context.limits
    bounded = []
    outputs = limits.output_rows or limits.input_rows
    covered = labels_are_ids and outputs == limits.input_rows and not limits.multimodal
    if context.task in GENERATING and not covered:
        bounded.append((rows.labels, outputs))
    if context.task != "seq2seq":
        bounded.append((rows.ids, limits.input_rows))
    for values, limit in bounded:
        if values is None or limit is None or not len(values):
            continue
        is_labels = values is rows.labels
        lowest = values.min()
        if values.max() < limit and lowest >= (IGNORE if is_labels else 0):
            continue
        wrong = np.flatnonzero((values >= limit) | (values < (IGNORE if is_labels else 0)))
        if not is_labels:
            media = np.isin(values[wrong], [*limits.placeholders])
            wrong = wrong[~(media | ((values[wrong] < 0) & limits.multimodal))]
        marks.add_positions(Fact.OUT_OF_RANGE, wrong)
    if limits.positions is not None:
        marks.add_rows(Fact.TOO_LONG, marks.end - marks.start > limits.positions)
        if limits.padding_takes_positions:
            marks.add_rows(Fact.TOO_WIDE, np.diff(rows.offsets) > limits.positions)


def _mark_start(marks: Marks, given_start: Ints, context: RowContext) -> None:
    tokens, ids, template = context.tokens, marks.rows.ids, context.tokens.template
    row = np.flatnonzero(marks.end - marks.start > 1)
    start = marks.start[row]
    if context.limits.decoder_start is not None:
        doubled = ids[start] == context.limits.decoder_start
        marks.add(Fact.DECODER_START_DOUBLED, row[doubled], start[doubled])
    if tokens.bos is None:
        return
    has_bos = ids[start] == tokens.bos
    twice = (start - given_start[row] == 1) if tokens.pad == tokens.bos else False
    doubled = has_bos & ((ids[start + 1] == tokens.bos) | twice)
    marks.add(Fact.BOS_DOUBLED, row[doubled], start[doubled])
    if context.task != "causal" or has_bos.all():
        return
    if tokens.adds_bos:  # Unless the row starts as a template that has no BOS does.
        missing = ~has_bos & (ids[start] != template.first_token)
    elif template.first_token == tokens.bos and template.reply_header:
        chats = np.flatnonzero(ids == template.reply_header[0])
        chats = chats[Stops(ids, tokens).opens_reply(chats)]
        missing = ~has_bos & np.isin(row, row_at(chats, marks.rows.offsets))
    else:
        return
    marks.add(Fact.BOS_MISSING, row[missing], start[missing])


def _mark_labelled_padding(
    marks: Marks, supervised: Flags, given: tuple[Ints, Ints], stops: Stops, context: RowContext
) -> None:
    rows, tokens = marks.rows, context.tokens
    first, last = rows.offsets[:-1] + (context.task == "causal"), rows.offsets[1:]

    def trained(position: Ints) -> Flags:
        inside = (position >= first) & (position < last)
        inside[inside] = supervised[position[inside]]
        return inside

    if not len(supervised):
        return
    before, after = trained(marks.start - 1), trained(marks.end)
    twice = trained(marks.start - 2) & before | trained(marks.end + 1) & after
    sure = trained(given[0] - 1) | trained(given[1])
    if tokens.pad_has_other_uses:
        likely = twice
    else:
        sure |= twice
        likely = after & (stops.closing(marks.start, marks.end) < 0)
    where = np.where(after, marks.end, np.where(before, marks.start - 1, given[1]))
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


def _spans(marks: Marks, supervised: Flags | None, context: RowContext) -> tuple[Ints, Ints, Ints]:
    """The runs of supervised real tokens. Nothing predicts a causal row's first token."""
    start = marks.start + (context.task == "causal")
    if supervised is None:
        row, begins, ends = np.arange(len(start)), start, marks.end
    else:
        row, begins, ends = runs(supervised, marks.rows.offsets)
    begins, ends = np.maximum(begins, start[row]), np.minimum(ends, marks.end[row])
    row, begins, ends = (part[begins < ends] for part in (row, begins, ends))
    first_trained = np.full(len(start), -1)
    first_trained[row[::-1]] = begins[::-1]
    labelled = first_trained >= 0
    marks.add_rows(Fact.LABELLED, labelled)
    marks.add_rows(Fact.UNLABELLED, ~labelled)
    masked = np.where(labelled, first_trained, marks.end) > start
    marks.add_rows(Fact.PROMPT_MASKED, masked, marks.start)
    return row, begins, ends


def _mark_misaligned(marks: Marks, differing: Flags) -> None:
    labels, ids = marks.rows.labels, marks.rows.ids
    assert labels is not None

    def per_row(flags: Flags) -> Ints:
        totals = np.concatenate([[0], np.cumsum(flags)])
        counts: Ints = totals[np.maximum(marks.end - 1, marks.start)] - totals[marks.start]
        return counts

    trained, wrong = per_row(labels != IGNORE), per_row(differing)
    mostly = (wrong > 0) & (2 * wrong >= trained)
    shifted = mostly & (per_row(labels == np.roll(ids, -1)) >= 0.9 * trained)
    marks.add_rows(Fact.LABELS_SHIFTED, shifted)
    marks.add_rows(Fact.LABELS_UNRELATED, mostly & ~shifted)


def _mark_unknown(marks: Marks, supervised: Flags | None, tokens: Tokens) -> None:
    if not tokens.emits_unk:
        return
    unknown = np.flatnonzero(marks.rows.ids == tokens.unk)
    row = row_at(unknown, marks.rows.offsets)
    real = (unknown >= marks.start[row]) & (unknown < marks.end[row])
    total = int((marks.end - marks.start).sum())
    if supervised is not None:
        real &= supervised[unknown]
        total = min(total, int(np.count_nonzero(supervised)))
    marks.add(Fact.UNKNOWN_TOKEN, row[real], unknown[real])
    marks.sums.update(unknown=int(real.sum()), judged=total)
