"""The audit of one call of `train()`, from its start, through live batches, to its checkpoints."""

import warnings
from pathlib import Path
from typing import Any

from safepad.auditing import gather, report_on
from safepad.checks.checkpoint import pad_is_lost, stop_is_lost
from safepad.defects import Guard
from safepad.evidence.layouts import column_names, token_columns
from safepad.evidence.run import TRAIN, Run
from safepad.evidence.sample import Batch
from safepad.evidence.split import Split
from safepad.ranks import Ranks
from safepad.render.terminal import report_text, say
from safepad.report import Finding, Report, SafePadError, SafePadWarning, Severity, brief, merge
from safepad.saved import read_saved

_LIVE_BATCHES = 32
_SAVED_SETTINGS = ("config.json", "generation_config.json", "tokenizer_config.json")


class Watch:
    """Methods marked "collective" must be called by every rank, and never under the guard."""

    def __init__(
        self, run: Run, ranks: Ranks, guard: Guard, ignore: frozenset[str], fail_on: Severity | None
    ) -> None:
        """Collective."""
        self.run, self.ranks, self.guard = run, ranks, guard
        self.ignore, self.fail_on = ignore, fail_on
        self.evidence = gather(run, ranks, guard)
        self.report = Report()
        self.printed = False
        self._later = Report()
        self._warned: set[tuple[str, str | None, str]] = set()
        self._saved_settings: list[bytes] | None = None
        splits = self.evidence.splits if self.evidence else []
        self._stream: Split | None = next(
            (split for split in splits if split.live and split.source.name == TRAIN), None
        )
        self._live_batches_left = _LIVE_BATCHES * any(ranks.gather(self._stream is not None))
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
            if self.run.settings.rollout_stops is not None:
                inputs = split.source.collator(inputs)
            columns, sample = token_columns(inputs), split.sample
            size = min((len(column.lengths) for column in columns.values()), default=0)
            index = list(range(sample.tried, sample.tried + size))
            sample.batches.append(Batch(index, {}, column_names(inputs), columns))
            sample.tried += size

    def judge(self) -> None:
        """Collective. Bring the report up to date, and give every rank every rank's findings."""
        if not self._has_unjudged_batches:
            return
        self._has_unjudged_batches = False
        with self.guard("reading a live batch"):
            if self._stream is not None and self._stream.sample.batches:
                self._stream.judge_sample()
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
        self._print()
        if self.ranks.rank == 0:
            for finding in self.report.findings:
                key = (finding.code, finding.split, finding.severity)
                if finding.reaches("warning") and key not in self._warned:
                    self._warned.add(key)
                    warnings.warn(brief(finding), SafePadWarning, stacklevel=2)
        self.guard.warn()

    def add(self, findings: list[Finding], skipped: list[str]) -> None:
        for report in (self._later, self.report):
            merge(report, [one for one in findings if one.code not in self.ignore], skipped)

    def skip(self, what: str, why: str) -> None:
        self.add([], [f"{what}: {why}"])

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
            saved = read_saved(str(folder), offline=True)
            self.add(stop_is_lost(saved, self.evidence.trained_stop, self.evidence.tokens), [])
            self.add(pad_is_lost(saved), [])
        except (OSError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            self.skip("the checkpoint", f"a loader cannot read its configs ({reason:.160})")

    def _print(self) -> None:
        if not self.printed and self.ranks.rank == 0:
            with self.guard("printing the report"):
                say(report_text(self.report))
        self.printed = True
