"""Starting a command, and ending every process of a dry run.

The supervisor is a process of its own, between `safepad run` and the command. So its descendants
are exactly the processes that the command started, and it can end them after safepad was killed.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from safepad.cli.launch import dry_run, startup

#: The name of the file that holds the command's exit status.
STATUS = "status"
#: Schedulers send the last two before they end a job. Windows has only the first two.
_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
ENDING_SIGNALS = [getattr(signal, name) for name in _SIGNAL_NAMES if hasattr(signal, name)]
#: These hand a command to a daemon, another user or another machine, where it cannot be ended.
_OUT_OF_REACH = (
    *("docker", "docker-compose", "podman", "nerdctl", "kubectl", "ssh", "pdsh", "sudo", "su"),
    *("sbatch", "srun", "qsub", "bsub", "condor_submit", "ray", "sky", "modal"),
    *("tmux", "screen", "systemd-run", "at", "batch", "tsp", "pueue"),
)
#: More CPU time than Python takes to reach its guards, and less than importing torch takes.
_STARTUP_SECONDS = 0.25
_PR_SET_CHILD_SUBREAPER = 36


def start(command: Sequence[str], folder: Path) -> "subprocess.Popen[bytes]":
    paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": paths, "SAFEPAD_RUN": str(folder)}
    return subprocess.Popen(command, env=environment, close_fds=False)


def cannot_start(command: Sequence[str], error: OSError) -> str:
    return (
        f"Cannot start {command[0]}: {error.strerror}. Give a command that works without safepad, "
        "as in: safepad run -- python train.py"
    )


def start_supervised(command: Sequence[str], folder: Path) -> "subprocess.Popen[bytes]":
    """Start the supervisor, which starts `command` as a dry run."""
    shutil.copyfile(dry_run.__file__, folder / f"{startup.DRY_RUN_MODULE}.py")
    (folder / dry_run.GUARDED).touch()
    # By its path, since -m would import modules from the user's working folder.
    arguments = [sys.executable, __file__, str(os.getpid()), str(folder), *command]
    return subprocess.Popen(arguments, close_fds=False)


class _Supervisor:
    def __init__(self, parent: int, folder: Path) -> None:
        self._parent, self._folder = parent, folder
        self._signal = 0
        #: The command's processes that still run, in the order in which they were found.
        self._started: list[psutil.Process] = []
        #: For each Python that is not guarded, its CPU time when that was first seen.
        self._unguarded: dict[psutil.Process, float] = {}

    def run(self, command: Sequence[str]) -> None:
        for number in ENDING_SIGNALS:
            signal.signal(number, lambda number, _: setattr(self, "_signal", number))
        if sys.platform == "linux":  # A process whose parent has ended then becomes our child.
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._hide_programs_out_of_reach()
        try:
            status = self._wait_for(command)
        finally:
            self._end_all()
        if os.getppid() != self._parent:
            shutil.rmtree(self._folder, ignore_errors=True)
        with suppress(OSError):
            (self._folder / STATUS).write_text(str(status))

    def _hide_programs_out_of_reach(self) -> None:
        """`sbatch` is done before it can be seen. A stand-in of that name only waits to be."""
        stand_ins = self._folder / "bin"
        stand_ins.mkdir()
        for name in filter(shutil.which, _OUT_OF_REACH):
            (stand_ins / name).write_text("#!/bin/sh\nsleep 30\nexit 3\n")
            (stand_ins / name).chmod(0o700)
        os.environ["PATH"] = os.pathsep.join([str(stand_ins), *os.get_exec_path()])

    def _wait_for(self, command: Sequence[str]) -> int:
        if (name := Path(command[0]).name) in _OUT_OF_REACH:
            return self._refuse(_out_of_reach(name), status=2)
        try:
            process = start(command, self._folder)
        except OSError as error:
            return self._refuse(cannot_start(command, error), status=2)
        if sys.platform != "win32":  # To outlive a kill of the group that the command is in.
            os.setpgid(0, 0)
        while not self._signal and os.getppid() == self._parent and self._folder.is_dir():
            if (self._folder / dry_run.END).exists():
                return 0
            if (status := process.poll()) is not None:
                return status
            if reason := next(filter(None, map(self._objection_to, self._processes())), None):
                return self._refuse(reason, status=3)
            time.sleep(0.02)
        return -self._signal or 3

    def _refuse(self, reason: str, status: int) -> int:
        dry_run.ask_to_end(str(self._folder), reason)
        return status

    def _objection_to(self, process: psutil.Process) -> str | None:
        with suppress(psutil.Error):  # It has just ended.
            process = psutil.Process(process.pid)  # psutil caches `exe`, which `exec` changes.
            words = process.cmdline()
            stand_ins = [Path(one).name for one in words[1:2] if str(self._folder) in one]
            if names := {process.name(), *stand_ins}.intersection(_OUT_OF_REACH):
                return _out_of_reach(names.pop())
            if Path(process.exe()).name.lower().startswith("python") and self._runs_free(process):
                return (
                    f"a dry run cannot reach {' '.join(words):.200}, so the command was ended. "
                    "Install safepad for that Python, and let it inherit the variable SAFEPAD_RUN."
                )
        return None

    def _runs_free(self, python: psutil.Process) -> bool:
        mark = os.path.realpath(self._folder / dry_run.GUARDED)
        if any(file.path == mark for file in python.open_files()):
            self._unguarded.pop(python, None)
            return False
        seconds: float = sum(python.cpu_times()[:2])
        return seconds - self._unguarded.setdefault(python, seconds) > _STARTUP_SECONDS

    def _processes(self) -> list[psutil.Process]:
        """Outside Linux an orphan is no longer a descendant, so each process is remembered."""
        found = dict.fromkeys([*self._started, *psutil.Process().children(recursive=True)])
        self._started = list(filter(_is_running, found))
        return self._started

    def _end_all(self) -> None:
        """All are suspended first, so that none can act on the end of another."""
        deadline = time.monotonic() + 10  # Another user's process cannot be ended.
        while (processes := self._processes()) and time.monotonic() < deadline:
            for act in (psutil.Process.suspend, psutil.Process.kill):
                for process in processes:
                    with suppress(psutil.Error):
                        act(process)
            time.sleep(0.01)


def _is_running(process: psutil.Process) -> bool:
    """`is_running` is false for another process that now has the same id."""
    with suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def _out_of_reach(program: str) -> str:
    return (
        f"a dry run cannot stop what {program} starts, so it was refused. Put safepad run inside "
        f"it, as in: {program} ... safepad run --dry-run -- python train.py"
    )


if __name__ == "__main__":
    _Supervisor(int(sys.argv[1]), Path(sys.argv[2])).run(sys.argv[3:])
