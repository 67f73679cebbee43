"""The audit of one call of `train()`, from its start, through live batches, to its checkpoints."""

import io
import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext, redirect_stderr
from dataclasses import replace
from pathlib import Path

from safepad.checks.judge import judge_run, once_each
from safepad.checks.registry import Reads
from safepad.checks.summary import report_on
from safepad.live.crashing_inputs import CrashingInputs, is_crashing_input
from safepad.live.label_watch import ModelPass, Tensors
from safepad.live.live_evidence import LiveEvidence
from safepad.model.saved_model import CHECKPOINT
from safepad.read.evidence import Evidence
from safepad.read.ranks import Ranks
from safepad.read.run import Run
from safepad.report.as_text import report_text
from safepad.report.console import say
from safepad.report.exceptions import SafePadError, SafePadWarning, brief
from safepad.report.findings import Finding, Report, Severity, merge, skips_of
from safepad.report.guard import Guard
from safepad.report.skip import Skip
from safepad.saved.checkpoint import read_checkpoint

_ALONE = "they have no SafePadCallback, or came late, so the rows and metrics are this one's alone"
_SAVED_SETTINGS = ("config.json", "generation_config.json", "tokenizer_config.json")


class RunAudit:
    """Methods that every rank must call are never called under the guard, so that a failure on
    one rank cannot leave the others waiting.
    """

    def __init__(
        self,
        run: Run,
        ranks: Ranks,
        guard: Guard,
        ignore: frozenset[str],
        fail_on: Severity | None,
        after_first_audit: Callable[[Report], None],
    ) -> None:
        """Every rank must call this, or the run hangs."""
        self.run, self.ranks, self.guard = run, ranks, guard
        self.ignore, self.fail_on = ignore, fail_on
        self.live = LiveEvidence(run, ranks, guard)
        self.report = Report()
        self.printed = False
        self._after_first_audit = after_first_audit
        self._later = Report()
        self._reports_of_ranks: list[Report] = []
        self._crashes = CrashingInputs(self.live, ranks, guard)
        self._is_stopped = False
        self._warned: set[tuple[str, str | None, str]] = set()
        self._saved_settings: list[bytes] | None = None
        if ranks.is_alone:
            self.skip("the other processes", _ALONE)

    @property
    def evidence(self) -> Evidence | None:
        return self.live.evidence

    @property
    def has_faults(self) -> bool:
        return any(finding.reaches("warning") for finding in self.report.findings)

    @property
    def watches_passes(self) -> bool:
        """Whether the data holds rows that would crash the model, unless the loss corrects them."""
        return bool(self._crashes.in_data) and not self.printed

    def judge(self) -> None:
        """Update the report with every rank's findings. Every rank must call this."""
        if not self.live.has_news:
            return
        report = report_on(self.live.current(), self.run, self.ignore, self.guard)
        merge(report, [one for one in self.live.kept if one.code not in self.ignore], [])
        self._reports_of_ranks = self.ranks.gather(report)
        self._assemble_report()

    def enforce(self, *, loss_may_correct: bool = False) -> None:
        """Stop the run if the report says so. No weight may have changed yet.

        While the run's own loss may still correct its batch, only other errors stop it.
        """
        stopping = [one for one in self.report.findings if one.reaches(self.fail_on)]
        if loss_may_correct:
            stopping = [one for one in stopping if not _loss_may_correct(one)]
        if stopping:
            self._stop()

    def judge_pass(self, coming: ModelPass | None, *, on_every_rank: bool) -> None:
        """Stop the run if its own loss lets through rows that would crash the model."""
        if self._crashes.would_crash(coming, on_every_rank=on_every_rank):
            self._assemble_report()
            if self.fail_on:
                self._stop()

    def note_survival(self, batch: Tensors) -> None:
        """The loss of `batch` was computed with no crash. Every rank must call this."""
        self._crashes.note_survival(batch)
        self._assemble_report()

    def repeat_stop(self) -> None:
        """A loss or a step may catch errors to skip a batch. That must not pass for a stop."""
        if self._is_stopped:
            raise SafePadError(self.report)

    def announce(self) -> None:
        """Print the report if that is still to do, and warn of what is new in it."""
        merge(self.report, [], self.guard.skipped)
        was_printed = self.printed
        self._end_first_audit()
        # What the report has just shown still goes through the warning filters, but is not
        # printed a second time.
        with nullcontext() if was_printed else redirect_stderr(io.StringIO()):
            for finding in self.report.findings if self.ranks.rank == 0 else ():
                key = (finding.code, finding.split, finding.severity)
                if finding.reaches("warning") and key not in self._warned:
                    self._warned.add(key)
                    warnings.warn(brief(finding), SafePadWarning, stacklevel=2)
        self.guard.warn()

    def add(self, findings: list[Finding], skipped: Iterable[Skip] = ()) -> None:
        for report in (self._later, self.report):
            merge(report, [one for one in findings if one.code not in self.ignore], skipped)

    def skip(self, what: str, why: str) -> None:
        self.add([], [Skip(what, why)])

    def check_saved(self, folder: Path) -> None:
        """Check a checkpoint, unless its settings are those of the last one."""
        if self.evidence is None:
            return
        files = [folder / name for name in _SAVED_SETTINGS]
        settings = [file.read_bytes() for file in files if file.is_file()]
        if settings == self._saved_settings:
            return
        self._saved_settings = settings
        try:
            saved = read_checkpoint(str(folder), offline=True).describe()
        except (OSError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            self.skip("the checkpoint", f"a loader cannot read its configs ({reason:.160})")
            return
        evidence = replace(self.evidence, run=replace(self.evidence.run, saved=saved))
        faults, skipped = judge_run(evidence, self.guard, (Reads.SAVED,))
        # A finding about a real folder replaces the forecast that was made before step 1.
        found = {(fault.finding.code, CHECKPOINT) for fault in faults}
        self.report.findings = [
            one for one in self.report.findings if (one.code, one.split) not in found
        ]
        self.add(once_each(faults), skipped)

    def print_report(self) -> None:
        if not self.printed and self.ranks.rank == 0:
            with self.guard("printing the report"):
                say(report_text(self.report))
        self.printed = True

    def _assemble_report(self) -> None:
        # More rows may clear a suspicion, but what was announced stays on record.
        kept = [one for one in self.report.findings if self.printed and one.reaches("warning")]
        first = vars(self._reports_of_ranks[0])
        vars(self.report).update(first, findings=[], measures=self.report.measures)
        for report in self._reports_of_ranks:
            merge(self.report, self._crashes.weighed(report.findings), skips_of(report))
        crashes = self._crashes.weighed(list(self._crashes.in_data.values()))
        merge(self.report, [*crashes, *kept, *self._later.findings], skips_of(self._later))

    def _end_first_audit(self) -> None:
        if not self.printed:
            self.live.doubts_loss = False
            self.print_report()
            self._after_first_audit(self.report)

    def _stop(self) -> None:
        self._is_stopped = True
        self._end_first_audit()
        raise SafePadError(self.report)


def _loss_may_correct(finding: Finding) -> bool:
    """Errors about labels are only warnings for as long as the run's loss is in doubt."""
    is_about_inputs = finding.code == "attention-mismatch" or is_crashing_input(finding)
    return finding.severity != "error" or is_about_inputs
