"""`safepad run`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from safepad.cli.launch.command import Outcome, end_by_signal, run_command
from safepad.cli.launch.exchange import Orders
from safepad.cli.options import (
    Ignore,
    Level,
    checked_codes,
    exit_status,
    require_output_path,
    working,
)
from safepad.report.console import printable, say
from safepad.report.errors import BadInput, blamed_on
from safepad.report.findings import Report

_NO_TRAINER = (
    "no trainer started, so nothing was checked. The command must call train() of a transformers "
    "Trainer, on this machine, and wait for it to end."
)


def run(
    command: Annotated[list[str], typer.Argument(help="Such as: -- python train.py")],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="End after the audit, before any weight changes.")
    ] = False,
    repair: Annotated[
        bool, typer.Option("--repair", help="Call safepad.repair(trainer) before training.")
    ] = False,
    fail_on: Annotated[
        Level | None, typer.Option(help="Stop the run at this level. By default, error.")
    ] = None,
    ignore: Ignore = None,
    json_path: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Write the report there.")
    ] = None,
) -> None:
    """Run a training command, and give each of its trainers the callback."""
    with working():
        codes = sorted(checked_codes(ignore or []))
        require_output_path(json_path, "--json")
        level = None if fail_on is None else fail_on.value
        outcome = run_command(command, Orders(repair, level, codes), is_dry=dry_run)
        if json_path is not None:
            report = outcome.report or Report(summary=_why_not(outcome), complete=False)
            with blamed_on(f"Cannot write {json_path}", "Give --json another file."):
                json_path.write_text(f"{json.dumps(report.to_dict(), indent=2)}\n", "utf-8")
        if outcome.lacks_safepad:
            raise BadInput(f"{outcome.lacks_safepad}. Install safepad for that Python too.")
    if outcome.status < 0:
        end_by_signal(-outcome.status)
        raise typer.Exit(128 - outcome.status)
    status, note = _ending(outcome, dry_run, fail_on or Level.error)
    if note:
        say(printable(f"safepad: {note}"), to_errors=True)
    raise typer.Exit(status)


def _ending(outcome: Outcome, dry_run: bool, fail_on: Level) -> tuple[int, str]:
    """The exit status, and what to say about it."""
    if outcome.report is None or outcome.ended_early:
        return outcome.status or 3, _why_not(outcome)
    status = exit_status(outcome.report, fail_on)
    if dry_run:
        note = "this was a dry run, which ends after the first audit."
        return status if status == 1 else outcome.status or status, note
    if outcome.status and status == 1:
        return outcome.status, "to train despite a finding, pass --ignore CODE or --fail-on none."
    return outcome.status, ""


def _why_not(outcome: Outcome) -> str:
    return outcome.ended_early or _NO_TRAINER
