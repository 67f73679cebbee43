"""Running a command so that its trainers are audited, with its own streams and signals."""

import os
import shutil
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from types import FrameType

from safepad.cli.launch import dry_run, startup, supervisor
from safepad.cli.launch.exchange import Orders, read_reports
from safepad.report.errors import BadInput
from safepad.report.findings import Report


@dataclass(frozen=True)
class Outcome:
    #: As `subprocess` gives it: a command that a signal ended has that signal's number, negated.
    status: int
    #: None if no trainer started.
    report: Report | None
    #: Why a Python of the command could not import safepad, if one could not.
    lacks_safepad: str
    #: Why a dry run was ended before an audit, if it was.
    ended_early: str


def run_command(command: Sequence[str], orders: Orders, *, is_dry: bool) -> Outcome:
    folder = Path(mkdtemp(prefix="safepad-run-")).absolute()
    shutil.copyfile(startup.__file__, folder / "sitecustomize.py")
    orders.write(folder)
    start = supervisor.start_supervised if is_dry else supervisor.start
    try:
        process = start(command, folder)
    except OSError as error:
        shutil.rmtree(folder)
        raise BadInput(supervisor.cannot_start(command, error)) from None
    with _signals_passed_to(process, hears_terminal=not is_dry):
        status = process.wait()
    outcome = Outcome(
        int(_text_in(folder / supervisor.STATUS) or status),
        read_reports(folder),
        _text_in(folder / startup.LACKS_SAFEPAD),
        _text_in(folder / dry_run.END),
    )
    # If the supervisor was killed, the command may live on, and must still find its guards.
    if not is_dry or status == 0:
        shutil.rmtree(folder, ignore_errors=True)
    return outcome


def _text_in(path: Path) -> str:
    return path.read_text(encoding="utf-8") if path.exists() else ""


def end_by_signal(number: int) -> None:
    """End as the command did. A shell stops a loop on Ctrl-C only if its child dies of it."""
    if number in supervisor.ENDING_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


@contextmanager
def _signals_passed_to(process: "subprocess.Popen[bytes]", hears_terminal: bool) -> Iterator[None]:
    def pass_on(number: int, frame: FrameType | None) -> None:
        # The terminal sends Ctrl-C to the command too, and a second one would cut short its saving.
        if number != signal.SIGINT or not (hears_terminal and _is_in_the_foreground()):
            process.send_signal(number)

    before = {number: signal.signal(number, pass_on) for number in supervisor.ENDING_SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _is_in_the_foreground() -> bool:
    if os.name == "nt":
        return True
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
