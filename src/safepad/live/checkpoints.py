"""Reading each checkpoint as a loader would."""

from dataclasses import replace
from pathlib import Path

from safepad.checks.judge import judge_run, once_each
from safepad.checks.registry import Reads
from safepad.live.announcer import Announcer
from safepad.read.evidence import Evidence
from safepad.saved.checkpoint import read_checkpoint
from safepad.saved.runtimes import CHECKPOINT

_SETTINGS = ("config.json", "generation_config.json", "tokenizer_config.json")


def check_checkpoint(folder: Path, evidence: Evidence, announcer: Announcer) -> None:
    """Check a checkpoint, unless its settings are those of an earlier one."""
    settings = [(folder / name).read_bytes() for name in _SETTINGS if (folder / name).is_file()]
    evidence.once((CHECKPOINT, *settings), lambda: _judge(folder, evidence, announcer))


def _judge(folder: Path, evidence: Evidence, announcer: Announcer) -> None:
    try:
        saved = read_checkpoint(str(folder), offline=True).describe()
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        announcer.skip("the checkpoint", f"a loader cannot read its configs ({reason:.160})")
        return
    evidence = replace(evidence, run=replace(evidence.run, saved=saved))
    faults, skipped = judge_run(evidence, announcer.guard, (Reads.SAVED,))
    # A finding about a real folder replaces the forecast that was made before step 1.
    found, report = {(fault.finding.code, CHECKPOINT) for fault in faults}, announcer.report
    report.findings = [one for one in report.findings if (one.code, one.split) not in found]
    announcer.add(once_each(faults), skipped)
