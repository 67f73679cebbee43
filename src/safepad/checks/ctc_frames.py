"""Transcripts that a CTC model cannot spell in the frames that their audio gives it."""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING

from safepad.checks.levels import by_rows
from safepad.checks.registry import Reads, Verdict, rule
from safepad.model.late import torch
from safepad.report.remedy import Remedy
from safepad.rows.facts import Fact
from safepad.rows.layouts import AUDIO_LENGTHS

if TYPE_CHECKING:
    from safepad.read.evidence import Evidence
    from safepad.read.split import Split


@rule("too-long", Reads.LABELS)
def transcript_is_too_long_for_its_audio(evidence: Evidence, split: Split) -> Verdict | None:
    frames_of = getattr(evidence.model, "_get_feat_extract_output_lengths", None)
    columns = [batch.collated.get(AUDIO_LENGTHS) for batch in split.sample.batches]
    lengths = [length for one in columns if one is not None for length in one.values.tolist()]
    rows = split.occurrences(Fact.ROW)
    if split.context.task != "ctc" or frames_of is None or len(lengths) != len(rows):
        return None
    frames = frames_of(torch.tensor(lengths)).tolist()
    too_long = [row for row in rows if _frames_needed(row.real_ids) > frames[row.row]]
    if not too_long:
        return None
    count = split.count_of([row.index for row in too_long], len(rows))
    is_skipped = getattr(evidence.model.config, "ctc_zero_infinity", False)
    harm = "so they teach nothing" if is_skipped else "and the first one makes the weights NaN"
    return Verdict(
        by_rows(split, count, "warning") if is_skipped else "error",
        f"{count} have more labels than their audio has frames. Their loss is infinite, {harm}.",
        Remedy("drop these rows, and check that their audio was not cut"),
        count,
        too_long,
    )


def _frames_needed(labels: list[int]) -> int:
    """A blank has to stand between two labels that are the same.

    >>> _frames_needed([7, 4, 4])
    4
    """
    return len(labels) + sum(one == other for one, other in pairwise(labels))
