"""The audit of one call of `train()`, from its start, through live batches, to its checkpoints."""

import io
import warnings
from collections.abc import Iterable
from contextlib import nullcontext, redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any

from safepad.checks.judge import judge_run, once_each
from safepad.checks.registry import Reads
from safepad.checks.summary import report_on
from safepad.core.guard import Guard
from safepad.core.objective import Objective
from safepad.core.ranks import Ranks
from safepad.core.run import TRAIN, Run
from safepad.core.saved_model import CHECKPOINT
from safepad.evidence.gather import gather
from safepad.evidence.marked_sample import with_sample
from safepad.evidence.sample import Batch, Sample
from safepad.report.as_text import report_text
from safepad.report.console import say
from safepad.report.exceptions import SafePadError, SafePadWarning, brief
from safepad.report.findings import Finding, Report, Severity, merge
from safepad.report.skip import Skip
from safepad.rows.layouts import column_names, token_columns
from safepad.sources.checkpoint import read_checkpoint

_LIVE_BATCHES = 32
_SAVED_SETTINGS = ("config.json", "generation_config.json", "tokenizer_config.json")


class RunAudit:
    """Methods that every rank must call are never called under the guard, so that a failure on
    one rank cannot leave the others waiting.
    """

    def __init__(
        self, run: Run, ranks: Ranks, guard: Guard, ignore: frozenset[str], fail_on: Severity | None
    ) -> None:
        """Every rank must call this, or the run hangs."""
        self.run, self.ranks, self.guard = run, ranks, guard
        self.ignore, self.fail_on = ignore, fail_on
        self.evidence = gather(run, ranks, guard)
        self.report = Report()
        self.printed = False
        self._later = Report()
        self._warned: set[tuple[str, str | None, str]] = set()
        self._saved_settings: list[bytes] | None = None
        splits = self.evidence.splits if self.evidence else ()
        is_live = bool(splits) and splits[0].live and splits[0].source.name == TRAIN
        self._stream = splits[0] if is_live else None
        self._live = Sample()
        self._live_batches_left = _LIVE_BATCHES if any(ranks.gather(is_live)) else 0
        self._has_unjudged_batches = True

    @property
    def reads_live(self) -> bool:
        return self._live_batches_left > 0

    def stop_reading_live(self) -> None:
        self._live_batches_left = 0

    def read_live(self, inputs: Any) -> None:
        self._live_batches_left -= 1
        self._has_unjudged_batches = True
        with self.guard("reading a live batch"):
            split = self._stream
            if split is None:
                return
            if self.run.settings.objective is Objective.ONLINE_RL:
                assert split.source.collator is not None
                inputs = split.source.collator(inputs)
            columns, sample = token_columns(inputs), self._live
            size = min((len(column.lengths) for column in columns.values()), default=0)
            index = list(range(sample.tried, sample.tried + size))
            batch = Batch(index, {}, column_names(inputs), columns)
            self._live = Sample((*sample.batches, batch), (), sample.tried + size)

    def judge(self) -> None:
        """Update the report with every rank's findings. Every rank must call this."""
        if not self._has_unjudged_batches:
            return
        self._has_unjudged_batches = False
        with self.guard("reading a live batch"):
            if self.evidence is not None and self._stream is not None and self._live.batches:
                splits = (with_sample(self._stream, self._live), *self.evidence.splits[1:])
                self.evidence = replace(self.evidence, splits=splits)
        reports = self.ranks.gather(report_on(self.evidence, self.run, self.ignore, self.guard))
        # More rows may clear a suspicion, but what was announced stays on record.
        kept = [one for one in self.report.findings if self.printed and one.reaches("warning")]
        vars(self.report).update(vars(reports[0]))
        for other in (*reports[1:], Report(kept), self._later):
            merge(self.report, other.findings, other.skipped)

    def enforce(self) -> None:
        """Stop the run if the report says so. No weight may have changed yet."""
        if any(finding.reaches(self.fail_on) for finding in self.report.findings):
            self._print()
            raise SafePadError(self.report)

    def announce(self) -> None:
        """Print the report if that is still to do, and warn of what is new in it."""
        merge(self.report, [], self.guard.skipped)
        # What the report has just shown still goes through the warning filters, but is not
        # printed a second time.
        with nullcontext() if self.printed else redirect_stderr(io.StringIO()):
            self._print()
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

    def _print(self) -> None:
        if not self.printed and self.ranks.rank == 0:
            with self.guard("printing the report"):
                say(report_text(self.report))
        self.printed = True
