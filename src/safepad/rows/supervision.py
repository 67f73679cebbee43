"""Which tokens of each row are in the loss, and whether their labels match their ids."""

import numpy as np

from safepad.rows.facts import Fact, Marks
from safepad.rows.ragged import Flags, Ints, runs
from safepad.rows.schema import IGNORE


def mark_spans(marks: Marks, causal: bool) -> tuple[Ints, Ints]:
    """The row and the end of each run of supervised real tokens."""
    start = marks.start + causal  # Nothing predicts a causal row's first token.
    if marks.supervised is None:
        row, begins, ends = np.arange(len(start)), start, marks.end
    else:
        row, begins, ends = runs(marks.supervised, marks.rows.offsets)
    begins, ends = np.maximum(begins, start[row]), np.minimum(ends, marks.end[row])
    row, begins, ends = (part[begins < ends] for part in (row, begins, ends))
    first_trained = np.full(len(start), -1)
    first_trained[row[::-1]] = begins[::-1]
    labelled = first_trained >= 0
    marks.add_rows(Fact.LABELLED, labelled)
    marks.add_rows(Fact.UNLABELLED, ~labelled)
    masked = np.where(labelled, first_trained, marks.end) > start
    marks.add_rows(Fact.PROMPT_MASKED, masked, marks.start)
    return row, ends


def mark_placeholders(marks: Marks, media: frozenset[int]) -> None:
    """Mark what is true of the tokens that stand in for an image, a video or a sound."""
    if not media or not len(marks.rows.ids):
        return
    ids, supervised = marks.rows.ids, marks.supervised
    is_media = np.isin(ids, [*media])
    marks.add_positions(Fact.HAS_PLACEHOLDER, np.flatnonzero(is_media))
    marks.add_rows(Fact.ENDS_ON_PLACEHOLDER, (marks.end > marks.start) & is_media[marks.end - 1])
    if supervised is not None:
        trained = np.flatnonzero(is_media & supervised)
        marks.add_positions(Fact.PLACEHOLDER_LABELLED, trained)
        marks.sums.update(placeholders=len(trained), labels=int(np.count_nonzero(supervised)))


def mark_misaligned(marks: Marks, differing: Flags) -> None:
    labels, ids = marks.rows.labels, marks.rows.ids
    if labels is None or not differing.any():
        return

    def per_row(flags: Flags) -> Ints:
        totals = np.concatenate([[0], np.cumsum(flags)])
        counts: Ints = totals[np.maximum(marks.end - 1, marks.start)] - totals[marks.start]
        return counts

    trained, wrong = per_row(labels != IGNORE), per_row(differing)
    mostly = (wrong > 0) & (2 * wrong >= trained)
    early, late = (
        mostly & (per_row(labels == np.roll(ids, by)) >= 0.9 * trained) for by in (-1, 1)
    )
    marks.add_rows(Fact.LABELS_SHIFTED, early)
    marks.add_rows(Fact.LABELS_LATE, late & ~early)
    shifted = early | late
    # Three different tokens in a row with one label: that label was meant to leave them out.
    repeats = np.zeros(len(ids), bool)
    repeats[1:] = differing[1:] & differing[:-1] & (labels[1:] == labels[:-1])
    repeats[1:] &= ids[1:] != ids[:-1]
    row, begins, ends = runs(repeats, marks.rows.offsets)
    long = (ends - begins > 1) & ~shifted[row] & (wrong[row] < trained[row])
    marks.add(Fact.LABELS_BLANKED, row[long], begins[long])
    marks.add_rows(Fact.LABELS_UNRELATED, mostly & ~shifted & ~marks.flags(Fact.LABELS_BLANKED))
