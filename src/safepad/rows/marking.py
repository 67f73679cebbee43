"""From `Rows` to `Marks`. Each rule about a row is written once, as array arithmetic.

The scan marks every row of a dataset, so the tokens are read in only a few whole passes. All
other work is done on the rare positions that those passes find.
"""

from dataclasses import dataclass, replace

import numpy as np

from safepad.model.limits import ModelLimits
from safepad.model.objective import GENERATING, Task
from safepad.model.tokens import Tokens
from safepad.rows.beginnings import mark_beginnings
from safepad.rows.endings import Stops, mark_stops
from safepad.rows.facts import Fact, Marks
from safepad.rows.layouts import TARGET_TASKS
from safepad.rows.ragged import Flags, Rows, rare_positions, row_at
from safepad.rows.row_padding import (
    given_extent,
    mark_attention,
    mark_labelled_padding,
    strip_unmasked_padding,
)
from safepad.rows.schema import IGNORE
from safepad.rows.supervision import mark_misaligned, mark_placeholders, mark_spans


@dataclass(frozen=True)
class RowContext:
    """What rows are judged against."""

    tokens: Tokens
    limits: ModelLimits
    task: Task | None

    @property
    def of_source(self) -> "RowContext":
        """For the input of an encoder-decoder."""
        limits = replace(self.limits, positions=self.limits.source_positions, decoder_start=None)
        return RowContext(self.tokens, limits, None)


def mark(rows: Rows, context: RowContext) -> Marks:
    """Find the real tokens of each row, and the facts that are true of it."""
    task, tokens, limits = context.task, context.tokens, context.limits
    rows = _without_ignored_label(rows, limits.ignored_label)
    supervised = None if rows.labels is None else rows.labels != IGNORE
    differing = _labels_unlike_ids(rows, supervised) if task == "causal" else None
    stops = Stops(rows, differing, tokens)
    start, end = given_extent(rows, supervised, stops, context)
    marks = Marks(rows, start.copy(), end.copy(), start, end, supervised, rows.ids)
    pad_is_guessed = strip_unmasked_padding(marks, stops, context)

    _mark_longest(marks, tokens)
    _mark_limits(marks, context, labels_are_ids=task == "causal" and differing is None)
    mark_attention(marks, context)
    mark_beginnings(marks, stops, context)
    mark_labelled_padding(marks, pad_is_guessed, stops, context)
    if task in GENERATING:
        mark_stops(marks, stops, task == "causal")
    elif task == "token-classification" and supervised is not None:
        mark_spans(marks, causal=False)
    if task == "causal":
        mark_placeholders(marks, limits.media_tokens)
    if differing is not None:
        # One stop token may stand for another: the model reads the one and writes the other.
        swapped = stops.flags & np.isin(rows.ids, [*tokens.stops])
        marks.targets = np.where(swapped, stops.ids, rows.ids)
        mark_misaligned(marks, differing & ~swapped)
    if rows.unequal is not None:
        marks.add_rows(Fact.LABELS_UNEQUAL, rows.unequal)
    if rows.given_to_decoder is not None and not limits.shifts_targets:
        marks.add_rows(Fact.LABELS_GIVEN_TO_DECODER, rows.given_to_decoder, marks.start)
    _mark_unknown(marks, supervised if task in (*GENERATING, "ctc") else None, tokens)
    if rows.source is not None:
        marks.source = mark(rows.source, context.of_source)
        marks.source.found.pop(Fact.LONGEST, None)
    return marks


def _labels_unlike_ids(rows: Rows, supervised: Flags | None) -> Flags | None:
    """Where a trained label is not its position's id. None if nowhere, as in most data."""
    if rows.labels is None or supervised is None:
        return None
    same: Flags = rows.labels == rows.ids
    if np.count_nonzero(same) == np.count_nonzero(supervised):
        return None
    return supervised & ~same


def _mark_longest(marks: Marks, tokens: Tokens) -> None:
    lengths, given_lengths = marks.end - marks.start, marks.given_end - marks.given_start
    if tokens.pad_is_stop:
        # A block may end on one text's EOS and the next text's BOS, which look like padding.
        lengths = np.where(given_lengths - lengths <= 1, given_lengths, lengths)
    marks.add_rows(Fact.ROW, np.ones(len(lengths), bool))
    marks.add_rows(Fact.LONGEST, lengths == lengths.max(initial=0))


def _without_ignored_label(rows: Rows, ignored: int | None) -> Rows:
    """Write -100 for the label that this model's loss leaves out in its place."""
    if ignored is None or rows.labels is None:
        return rows
    labels = np.where(rows.labels == ignored, IGNORE, rows.labels)
    return replace(rows, labels=labels, attended=labels != IGNORE)


def _mark_limits(marks: Marks, context: RowContext, *, labels_are_ids: bool) -> None:
    rows, limits = marks.rows, context.limits
    if not len(rows.ids):
        return
    # Read as unsigned, a negative id is the largest, which saves a pass for the smallest.
    largest = int(rows.ids.view(f"u{rows.ids.itemsize}").max())
    marks.highest_id = largest if largest < 2**31 else int(rows.ids.max())
    inputs, outputs = limits.input_rows, limits.output_rows or limits.input_rows
    # Labels that repeat the ids need no pass of their own.
    covered = labels_are_ids and outputs == inputs and not limits.multimodal
    labels = rows.labels if context.task in (*GENERATING, "ctc") and not covered else None
    if labels is not None and outputs and (labels.max() >= outputs or labels.min() < IGNORE):
        wrong = np.flatnonzero((labels >= outputs) | (labels < IGNORE))
        marks.add_positions(Fact.OUT_OF_RANGE, wrong)
    ids = None if context.task in TARGET_TASKS else rows.ids
    if ids is not None and inputs and largest >= inputs:
        wrong = np.flatnonzero((ids >= inputs) | (ids < 0))
        media = np.isin(ids[wrong], [*limits.placeholders]) | ((ids[wrong] < 0) & limits.multimodal)
        marks.add_positions(Fact.OUT_OF_RANGE, wrong[~media])
    if limits.positions is not None:
        marks.add_rows(Fact.TOO_LONG, marks.end - marks.start > limits.positions)
        if limits.padding_takes_positions:
            marks.add_rows(Fact.TOO_WIDE, np.diff(rows.offsets) > limits.positions)


def _mark_unknown(marks: Marks, supervised: Flags | None, tokens: Tokens) -> None:
    if not tokens.emits_unk:
        return
    unknown = rare_positions(marks.rows.ids == tokens.unk)
    row = row_at(unknown, marks.rows.offsets)
    real = (unknown >= marks.start[row]) & (unknown < marks.end[row])
    total = int((marks.end - marks.start).sum())
    if supervised is not None:
        real &= supervised[unknown]
        total = min(total, int(np.count_nonzero(supervised)))
    marks.add(Fact.UNKNOWN_TOKEN, row[real], unknown[real])
    marks.sums.update(unknown=int(real.sum()), judged=total)
