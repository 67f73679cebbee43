"""Whether a loss function of the user's own keeps from the model the rows that would crash it."""

from dataclasses import replace

from safepad.checks.judge import judge_run
from safepad.checks.registry import Reads
from safepad.live.label_watch import ModelPass, Tensors
from safepad.live.live_evidence import LiveEvidence, evidence_of_batch
from safepad.read.ranks import Ranks
from safepad.read.run import TRAIN
from safepad.report.findings import Finding
from safepad.report.guard import Guard

_CODES = {"id-out-of-range", "too-long"}
_DOUBT = " This run has a loss function of its own, which may correct those rows first."


def is_crashing_input(finding: Finding) -> bool:
    return finding.code in _CODES and finding.severity == "error" and finding.split == TRAIN


class CrashingInputs:
    """Follows such rows from the dataloader to the model. Each set holds codes of findings."""

    def __init__(self, live: LiveEvidence, ranks: Ranks, guard: Guard) -> None:
        self._live, self._ranks, self._guard = live, ranks, guard
        self._may_be_corrected = live.doubts_loss
        self._has_survived_a_batch = False
        #: By code. They are kept here, since stored rows are not read once a loss changes batches.
        self.in_data: dict[str, Finding] = {}
        self._reach_model: set[str] = set()
        self._corrected: set[str] = set()

    def weighed(self, findings: list[Finding]) -> list[Finding]:
        """The findings, without those that the loss corrects, and with doubt where it might."""
        weighed = []
        for finding in findings:
            if self._may_be_corrected and is_crashing_input(finding):
                self.in_data[finding.code] = finding
                if self._has_survived_a_batch and finding.code not in self._reach_model:
                    if finding.code in self._corrected:
                        continue
                    finding = replace(finding, severity="warning", message=finding.message + _DOUBT)
            weighed.append(finding)
        return weighed

    def would_crash(self, coming: ModelPass | None, *, on_every_rank: bool) -> bool:
        """Whether the model is about to get such a row, or will get it in a later step."""
        codes: set[str] = set()
        if coming is not None:
            codes = set(self.in_data) if coming.is_untouched else self._shown_by(coming.given)
        everyones = self._ranks.gather(codes) if on_every_rank else [codes]
        self._reach_model.update(*everyones)
        return any(everyones)

    def note_survival(self, batch: Tensors) -> None:
        """The loss of `batch` was computed with no crash, so its own such rows were corrected.

        Every rank must call this, or the run hangs.
        """
        self._has_survived_a_batch = True
        self._corrected.update(*self._ranks.gather(self._shown_by(batch)))

    def _shown_by(self, columns: Tensors) -> set[str]:
        evidence, shown = self._live.evidence, set()
        with self._guard("reading a live batch"):
            if evidence is not None and columns and self.in_data:
                evidence = evidence_of_batch(evidence, columns)
                kinds = (Reads.RUN, Reads.ROWS)
                faults, _ = judge_run(evidence, self._guard, kinds, set(self.in_data))
                shown = {
                    fault.finding.code
                    for fault in faults
                    if (fault.verdict.severity, fault.verdict.split) == ("error", TRAIN)
                }
        return shown
