"""One report from the rows that were read ahead and the rows that were seen to be trained."""

from collections.abc import Callable
from dataclasses import replace

from safepad.checks.judge import judge_run, once_each
from safepad.checks.registry import Reads, rules_that_read
from safepad.checks.summary import report_on
from safepad.read.evidence import Evidence
from safepad.read.run import TRAIN
from safepad.report.findings import Finding, Report, merge, skips_of
from safepad.report.guard import Guard

#: These are judged before a forward pass, which they would crash.
CRASHES = frozenset({"id-out-of-range", "too-long"})
#: A loss of the user's own may correct these before the model gets them.
_INPUTS = CRASHES | {"attention-mismatch"}
#: What a step shows of these needs nothing but its own rows, so it can also clear them.
_SHOWN_BY_STEPS = _INPUTS | {
    *("stop-masked", "stop-absent", "pad-in-loss", "labels-shifted", "no-labels", "role-mismatch")
}
#: Experiments that are worth running again on the real call.
_FROM_LIVE = {"padding-leaks", "attention-leak"}
#: A stored fault is cleared once trained rows would be this unlikely to miss it by chance.
_UNLIKELY = 0.01
IsChance = Callable[[Finding], bool]


class Comparison:
    """`changes_inputs` says that code of the user's own stands between the loader and the model."""

    def __init__(
        self, stored: Evidence, ignore: frozenset[str], guard: Guard, changes_inputs: bool
    ) -> None:
        self._stored, self._ignore, self._guard = stored, ignore, guard
        self._doubted: frozenset[str] = frozenset()
        if stored.run.settings.own_loss:
            on_labels = frozenset(rule.code for rule in rules_that_read(Reads.LABELS))
            self._doubted = on_labels | _INPUTS if changes_inputs else on_labels
        self._reports: dict[frozenset[str], Report] = {}

    @property
    def doubts_loss(self) -> bool:
        return bool(self._doubted)

    @property
    def has_stored_rows(self) -> bool:
        return any(split.source.name == TRAIN for split in self._stored.read_splits)

    def report(self, live: Evidence | None, crashes: list[Finding], is_chance: IsChance) -> Report:
        """`crashes` were found in what the model was about to get."""
        shown = {finding.code for finding in crashes}
        if live is None:
            report = self._stored_report(shown)
        elif not self.has_stored_rows:
            report = self._live_report(live, is_chance)
        elif self._stored.run.settings.own_loss and live.doubted is not None:
            report = self._compared(live, self._live_report(live, is_chance), shown)
        else:
            report = self._stored_report(shown)
            codes = {"labels-shifted", *_FROM_LIVE} - self._ignore
            found = once_each(judge_run(live, self._guard, only_codes=codes)[0])
            merge(
                report, [one for one in found if one.reaches("error") or one.code in _FROM_LIVE], []
            )
        merge(report, crashes, [])
        return report

    def _stored_report(self, confirmed: set[str]) -> Report:
        doubted = self._doubted - confirmed
        if doubted not in self._reports:
            evidence = replace(self._stored, doubted=doubted)
            self._reports[doubted] = report_on(evidence, evidence.run, self._ignore, self._guard)
        return replace(self._reports[doubted])

    def _live_report(self, live: Evidence, is_chance: IsChance) -> Report:
        report = report_on(live, live.run, self._ignore | CRASHES, self._guard)
        report.findings = [one for one in report.findings if not is_chance(one)]
        if live.run.settings.own_loss:  # No collator stands between its mask and the gradient.
            report.skipped = [str(one) for one in skips_of(report) if one.what != "mask-lost"]
        return report

    def _compared(self, live: Evidence, seen: Report, shown: set[str]) -> Report:
        """The stored rows cover the whole dataset, and the live ones show what the loss does."""
        shown = shown | {one.code for one in seen.findings if one.reaches("warning")}
        if live.task == "seq2seq" and "stop-absent" in shown:
            shown.add("stop-masked")  # A decoder is never given a target that is masked.
        stored = self._stored_report(shown & self._doubted & self._faults())
        rows, clearable = live.splits[0].sample.tried, self._doubted & _SHOWN_BY_STEPS - shown
        kept = [
            one
            for one in stored.findings
            if one.code not in clearable or (1 - _share(one)) ** rows >= _UNLIKELY
        ]
        had_labels = self._stored.splits[0].context.task is not None
        known = {one.code for one in kept if one.reaches("warning")}
        known |= shown - _SHOWN_BY_STEPS - _FROM_LIVE if had_labels else set()
        if "stop-masked" in known and live.task == "seq2seq":
            known.add("stop-absent")
        new = [one for one in seen.findings if one.code not in known and one.reaches("warning")]
        report = stored if had_labels and not new and kept == stored.findings else seen
        report.findings = []
        merge(report, [*kept, *new], [])
        return report

    def _faults(self) -> set[str]:
        return {finding.code for finding in self._stored_report(set()).findings}


def _share(finding: Finding) -> float:
    return finding.count / finding.out_of if finding.count and finding.out_of else 1.0
