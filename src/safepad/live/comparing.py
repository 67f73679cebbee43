"""One report from the rows that were read ahead and the rows that were seen to be trained."""

from dataclasses import replace

from safepad.checks.judge import judge_run, once_each
from safepad.checks.registry import Reads, rules_that_read
from safepad.checks.summary import report_on
from safepad.live.steps import ZERO_GRADIENT, FirstSteps
from safepad.live.tap import Arguments
from safepad.live.trained_rows import evidence_of, given_batch
from safepad.model.objective import GENERATING
from safepad.model.structure import is_transformers_model
from safepad.read.evidence import Evidence
from safepad.read.run import TRAIN
from safepad.report.exceptions import Guard
from safepad.report.findings import Finding, Report, Skip, mark_incomplete, merge, skips_of

#: These are judged before a forward pass, which they would crash.
_CRASHES = frozenset({"id-out-of-range", "too-long"})
#: A loss of the user's own may correct these before the model gets them.
_INPUTS = _CRASHES | {"attention-mismatch"}
#: What a step shows of these needs nothing but its own rows, so it can also clear them.
_SHOWN_BY_STEPS = _INPUTS | {
    *("stop-masked", "stop-absent", "pad-in-loss", "labels-shifted", "no-labels", "role-mismatch")
}
#: Experiments that are worth running again on the real call.
_FROM_LIVE = {"padding-leaks", "attention-leak"}
#: A stored fault is cleared once trained rows would be this unlikely to miss it by chance.
_UNLIKELY = 0.01


class Comparison:
    """`changes_inputs` says that code of the user's own stands between the loader and the model."""

    def __init__(
        self, stored: Evidence, ignore: frozenset[str], guard: Guard, changes_inputs: bool
    ) -> None:
        self._stored, self._ignore, self._guard = stored, ignore, guard
        #: The stored rows or, where there are none, the trained ones.
        self.evidence = stored
        self.steps = FirstSteps(stored)
        #: The codes of errors that the loss may correct.
        self._doubted: frozenset[str] = frozenset()
        if stored.run.settings.own_loss:
            on_labels = frozenset(rule.code for rule in rules_that_read(Reads.LABELS))
            self._doubted = on_labels | _INPUTS if changes_inputs else on_labels
        self._crashes: list[Finding] = []
        self._reports: dict[frozenset[str], Report] = {}
        #: The latest report, and how many batches, which problem and how many crashes it is of.
        self._latest, self._judged = Report(), (-1, self.steps.problem, 0)

    @property
    def has_doubled(self) -> bool:
        """Judging takes time in proportion to the rows, so it waits for twice as many."""
        count, judged = self.steps.count, self._judged[0]
        return count > judged and (count >= 2 * judged or not self.steps.wants_more)

    def suspects(self) -> set[str]:
        """The faults of the stored rows that the loss has yet to confirm or to correct."""
        findings = self._stored_report(set()).findings if self._doubted else []
        return {one.code for one in findings if one.reaches("warning")} & self._doubted

    def would_crash(self, call: Arguments) -> bool:
        """Whether the model is about to get rows that it cannot take, for the first time."""
        evidence = evidence_of([given_batch(call, not self._doubted)], self._stored, False)
        codes = _CRASHES - self._ignore - {one.code for one in self._crashes}
        faults, _ = judge_run(evidence, self._guard, (Reads.RUN, Reads.ROWS), codes)
        found = [one for one in once_each(faults) if one.split == TRAIN]
        self._crashes += found
        return bool(found)

    def report(self) -> Report:
        if (state := (self.steps.count, self.steps.problem, len(self._crashes))) != self._judged:
            self._latest, self._judged = Report(summary="nothing was checked."), state
            with self._guard("all checks"):
                self._latest = self._new_report()
        return self._latest

    def _new_report(self) -> Report:
        live, steps = self.steps.evidence(), self.steps
        shown = {one.code for one in self._crashes}
        if steps.problem == ZERO_GRADIENT:
            shown.add("no-labels")
        if live is None:
            report = self._stored_report(shown)
        elif not any(split.source.name == TRAIN for split in self._stored.read_splits):
            report, self.evidence = self._live_report(live), live
        elif self._doubted and steps.labelled:
            report = self._compared(live, shown)
        else:
            report = self._stored_report(shown)
            codes = {"labels-shifted", *_FROM_LIVE} - self._ignore
            found = once_each(judge_run(live, self._guard, only_codes=codes)[0])
            merge(
                report, [one for one in found if one.reaches("error") or one.code in _FROM_LIVE], []
            )
        merge(report, self._crashes, [])
        # A classifier's gradient names no token, and nobody expects it to. And what a stock loss
        # trains is known from the labels that it is given.
        is_needed = self.evidence.task in (None, *GENERATING) and (self._doubted or not steps.count)
        if steps.problem and steps.decide and is_needed:
            merge(report, [], [Skip("what the loss trains", steps.problem)])
            mark_incomplete(report, "what the loss trains was not read")
        return report

    def _stored_report(self, confirmed: set[str]) -> Report:
        doubted = self._doubted - (confirmed and confirmed & self.suspects())
        if doubted not in self._reports:
            evidence = replace(self._stored, doubted=doubted)
            self._reports[doubted] = report_on(evidence, evidence.run, self._ignore, self._guard)
        return replace(self._reports[doubted])

    def _live_report(self, live: Evidence) -> Report:
        # A module of the user's own may take its mask by any name, or make one from the ids.
        unseen = set() if is_transformers_model(live.model) else {"attention-mismatch"}
        report = report_on(live, live.run, self._ignore | _CRASHES | unseen, self._guard)
        merge(report, [], [Skip(code, "no transformers model was given") for code in unseen])
        report.findings = [one for one in report.findings if not self.steps.may_be_chance(one)]
        if self._doubted:  # No collator stands between its mask and the gradient.
            report.skipped = [str(one) for one in skips_of(report) if one.what != "mask-lost"]
        return report

    def _compared(self, live: Evidence, confirmed: set[str]) -> Report:
        """The stored rows cover the whole dataset, and the live ones show what the loss does."""
        seen = self._live_report(live)
        shown = {one.code for one in seen.findings if one.reaches("warning")}
        if live.task == "seq2seq" and "stop-absent" in shown:
            shown.add("stop-masked")  # A decoder is never given a target that is masked.
        stored = self._stored_report(shown | confirmed)
        rows = live.splits[0].sample.tried
        cleared = {one.code for one in stored.findings if (1 - _share(one)) ** rows < _UNLIKELY}
        cleared &= self._doubted & _SHOWN_BY_STEPS - shown - confirmed
        kept = [one for one in stored.findings if one.code not in cleared]
        had_labels = self._stored.splits[0].context.task is not None
        known = {one.code for one in kept if one.reaches("warning")}
        known |= shown - _SHOWN_BY_STEPS - _FROM_LIVE if had_labels else set()
        if "stop-masked" in known and live.task == "seq2seq":
            known.add("stop-absent")
        new = [one for one in seen.findings if one.code not in known and one.reaches("warning")]
        report = stored if had_labels and not new and not cleared else seen
        report.findings = []
        merge(report, [*kept, *new], [])
        return report


def _share(finding: Finding) -> float:
    return finding.count / finding.out_of if finding.count and finding.out_of else 1.0
