"""Whether a loss function of the user's own keeps from the model the rows that would crash it."""

from dataclasses import replace
from enum import Enum, auto

from safepad.callback.label_watch import FirstPass, Tensors
from safepad.callback.live_evidence import split_of_batch
from safepad.core.run import TRAIN
from safepad.evidence.evidence import Evidence
from safepad.report.findings import Finding
from safepad.rows.facts import Fact

_FACTS = {"id-out-of-range": (Fact.OUT_OF_RANGE,), "too-long": (Fact.TOO_LONG, Fact.TOO_WIDE)}
_DOUBT = " This run has a loss function of its own, which may correct those rows first."


class Fate(Enum):
    """What becomes of such a fault between the dataloader and the model."""

    REACHES_MODEL = auto()
    CORRECTED = auto()
    #: The loss looked at a batch that does not have the fault, so it may correct one that has.
    UNKNOWN = auto()


def is_crashing_input(finding: Finding) -> bool:
    return finding.code in _FACTS and finding.severity == "error" and finding.split == TRAIN


def fate_of(finding: Finding, first: FirstPass | None, evidence: Evidence) -> Fate:
    def shows_it(columns: Tensors) -> bool:
        split = split_of_batch(evidence, columns)
        return split.marks is not None and any(map(split.count, _FACTS[finding.code]))

    if first is None:
        return Fate.UNKNOWN
    if first.is_untouched or shows_it(first.given):
        return Fate.REACHES_MODEL
    return Fate.CORRECTED if shows_it(first.batch) else Fate.UNKNOWN


def doubted(finding: Finding) -> Finding:
    return replace(finding, severity="warning", message=finding.message + _DOUBT)
