"""Running a command so that its trainers are audited, with its own streams and signals."""

import os
import re
import shutil
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FrameType

from safepad.cli.launch import startup
from safepad.cli.launch.exchange import Orders, read_reports
from safepad.report.errors import BadInput
from safepad.report.findings import Report

#: Schedulers send the last two before they end a job. Windows has only the first two.
_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_PASSED_ON = [getattr(signal, name) for name in _SIGNAL_NAMES if hasattr(signal, name)]
#: An assignment whose value does not include the variable's old value.
_REPLACES_PYTHONPATH = re.compile(r"\bPYTHONPATH=(?!\S*PYTHONPATH)")


@dataclass(frozen=True)
class Outcome:
    #: As `subprocess` gives it: a command that a signal ended has that signal's number, negated.
    status: int
    #: None if no trainer started.
    report: Report | None
    #: Why a Python of the command could not import safepad, if one could not.
    lacks_safepad: str | None


def run_command(command: Sequence[str], orders: Orders) -> Outcome:
    _require_site_hook(command)
    with TemporaryDirectory(prefix="safepad-run-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        shutil.copyfile(startup.__file__, folder / "sitecustomize.py")
        orders.write(folder)
        paths = os.pathsep.join(filter(None, [name, os.environ.get("PYTHONPATH")]))
        environment = {**os.environ, "PYTHONPATH": paths}
        try:
            process = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            raise BadInput(
                f"Cannot start {command[0]}: {error.strerror}. Give a command that works without "
                "safepad, as in: safepad run -- python train.py"
            ) from None
        with _signals_passed_to(process):
            status = process.wait()
        lack = folder / startup.LACKS_SAFEPAD
        reason = lack.read_text(encoding="utf-8") if lack.exists() else None
        return Outcome(status, read_reports(folder), reason)


def end_by_signal(number: int) -> None:
    """End as the command did. A shell stops a loop on Ctrl-C only if its child dies of it."""
    if number in _PASSED_ON:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _require_site_hook(command: Sequence[str]) -> None:
    """Refuse a command that would train unseen, even under --dry-run, where that can be told."""
    if any(_REPLACES_PYTHONPATH.search(word) for word in command):
        raise BadInput(
            "The command replaces the PYTHONPATH through which safepad reaches its trainers. Set "
            "it first, as in: PYTHONPATH=src safepad run -- python train.py"
        )
    program = shutil.which(command[0]) or command[0]
    for words, remedy in (
        (command, "Leave that flag out."),
        (_shebang(program), f"It is in the first line of {program}. Run that file with python."),
    ):
        if flag := _isolating_flag(words):
            raise BadInput(
                f"With {flag}, Python ignores the PYTHONPATH through which safepad reaches its "
                f"trainers. {remedy}"
            )


def _isolating_flag(words: Sequence[str]) -> str | None:
    if not words or not Path(words[0]).name.startswith("python"):
        return None
    flags = takewhile(lambda word: word.startswith("-"), words[1:])
    return next((flag for flag in flags if re.match("-[bBdiOPqsuvx]*[EIS]", flag)), None)


def _shebang(program: str) -> list[str]:
    """The interpreter and its flags. pipx adds -E to the commands that it installs."""
    try:
        with open(program, "rb") as file:
            line = file.readline(1000)
    except OSError:
        return []
    return os.fsdecode(line[2:]).split() if line.startswith(b"#!") else []


@contextmanager
def _signals_passed_to(process: "subprocess.Popen[bytes]") -> Iterator[None]:
    def pass_on(number: int, frame: FrameType | None) -> None:
        # The terminal sends Ctrl-C to the command too, and a second one would cut short its saving.
        if number != signal.SIGINT or not _is_in_the_foreground():
            process.send_signal(number)

    before = {number: signal.signal(number, pass_on) for number in _PASSED_ON}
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
