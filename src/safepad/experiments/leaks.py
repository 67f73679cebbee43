"""An experiment: does the model compute something else for a row that is padded or packed?"""

from __future__ import annotations

from dataclasses import dataclass

from safepad.experiments.leak_probe import Layout, measure_leak
from safepad.model.objective import Objective
from safepad.read.evidence import Evidence
from safepad.read.split import Split
from safepad.report.errors import Unavailable
from safepad.rows.facts import Fact


@dataclass(frozen=True)
class Leak:
    layout: Layout
    split: str
    #: The relative change of the last hidden states. Infinite where they become NaN.
    change: float
    #: The largest change that rounding could explain.
    tolerance: float


def find_leak(evidence: Evidence) -> Leak | None:
    """Measure the first split that is laid out in a way that could leak."""
    if evidence.run.settings.objective is Objective.ONLINE_RL:
        return None
    if not evidence.labelled_splits:
        raise Unavailable("no batch was read")
    for split in evidence.labelled_splits:
        if layout := _layout(split):
            if (Leak, layout) not in evidence.experiments:
                evidence.experiments[Leak, layout] = _leak_of(evidence, split, layout)
            leak: Leak = evidence.experiments[Leak, layout]
            return leak
    return None


def _layout(split: Split) -> Layout | None:
    if _is_packed(split):
        return "packed"
    if split.source.collator is None or "attention_mask" not in split.batch_names:
        return None
    if split.count(Fact.PADDED_LEFT):
        return "left"
    bidirectional = split.context.limits.bidirectional
    return "right" if bidirectional and split.count(Fact.PADDED_RIGHT) else None


def _is_packed(split: Split) -> bool:
    """Whether a batch's row holds several documents with no mask between them."""
    assert split.marks is not None
    columns = [batch.collated for batch in split.sample.batches]
    return all("position_ids" in one and "attention_mask" not in one for one in columns) and (
        len(split.marks.rows) > sum(len(one["position_ids"].lengths) for one in columns)
    )


def _leak_of(evidence: Evidence, split: Split, layout: Layout) -> Leak:
    evidence.require_weights()
    run = evidence.run
    assert split.marks is not None and run.model is not None
    rows = (split.marks.source or split.marks).occurrences(Fact.ROW)
    ids = max((row.real_ids for row in rows[:8]), key=len)
    padded = split.occurrences(Fact.PADDED_LEFT if layout == "left" else Fact.PADDED_RIGHT)
    pad_id = padded[0].token if padded and layout != "packed" else 0
    names, no_cache = split.batch_names, run.settings.disables_cache
    try:
        change, tolerance = measure_leak(
            run.model, ids, pad_id, layout, names, no_cache, evidence.limits
        )
    except Unavailable:
        raise
    except Exception as error:
        raise Unavailable(f"the model does not run on ids alone ({error!r:.120})") from error
    return Leak(layout, split.source.name, change, tolerance)
