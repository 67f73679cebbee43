"""Reading each checkpoint as a loader would."""

from dataclasses import replace
from pathlib import Path

from safepad.checks.judge import judge_run, once_each
from safepad.checks.registry import Reads
from safepad.live.watcher import Watcher
from safepad.report.findings import Skip
from safepad.saved.checkpoint import read_checkpoint
from safepad.saved.runtimes import CHECKPOINT

_SETTINGS = ("config.json", "generation_config.json", "tokenizer_config.json")


class Checkpoints:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._last_settings: list[bytes] | None = None

    def check(self, folder: Path) -> None:
        """Check a checkpoint, unless its settings are those of the last one."""
        with self._watcher.guard("the checkpoint"):
            settings = [
                (folder / name).read_bytes() for name in _SETTINGS if (folder / name).is_file()
            ]
            if settings != self._last_settings:
                self._last_settings = settings
                self._judge(folder)

    def _judge(self, folder: Path) -> None:
        if self._watcher.comparison is None:
            return
        evidence, announcer = self._watcher.comparison.evidence, self._watcher.announcer
        try:
            saved = read_checkpoint(str(folder), offline=True).describe()
        except (OSError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            why = f"a loader cannot read its configs ({reason:.160})"
            announcer.add(skipped=[Skip("the checkpoint", why)])
            return
        evidence = replace(evidence, run=replace(evidence.run, saved=saved))
        faults, skipped = judge_run(evidence, self._watcher.guard, (Reads.SAVED,))
        # A finding about a real folder replaces the forecast that was made before step 1.
        found, report = {(fault.finding.code, CHECKPOINT) for fault in faults}, announcer.report
        report.findings = [one for one in report.findings if (one.code, one.split) not in found]
        announcer.add(once_each(faults), skipped)
