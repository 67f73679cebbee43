"""Running the user's code in a forked child process, whose side effects end with it."""

import os
import pickle
import signal
import sys
import time
import warnings
from collections.abc import Callable, Generator, Iterable
from contextlib import closing, suppress
from multiprocessing.connection import Connection, Pipe
from tempfile import TemporaryDirectory
from typing import Any, NoReturn, TypeVar

from safepad.read.detaching import detach_from_parent
from safepad.report.errors import Unavailable

T = TypeVar("T")

#: Windows cannot fork, and on macOS the system's own libraries crash in a forked child.
CAN_FORK = sys.platform == "linux"
#: A child is killed once it has run this long.
TIME_LIMIT_SECONDS = 20.0


def call_in_child(function: Callable[[], T]) -> T:
    """The result of `function()`, which must pickle. It fails as `iterate_in_child` does."""
    with closing(iterate_in_child(lambda: [function()])) as results:
        return next(results)


def iterate_in_child(produce: Callable[[], Iterable[T]]) -> Generator[T, None, None]:
    """The items of `produce()`, which must pickle, each as soon as the child has made it.

    Raises `Unavailable` if no child can be made, or if it dies or takes too long. An exception in
    `produce` is raised here as `portable` makes it.
    """
    if not CAN_FORK:
        raise Unavailable("this platform cannot fork a process safely")
    receiver, sender = Pipe(duplex=False)
    with receiver, sender, TemporaryDirectory(prefix="safepad-") as scratch:
        pid = _fork()
        if pid == 0:
            _serve(produce, sender, scratch)
        try:
            sender.close()
            deadline = time.monotonic() + TIME_LIMIT_SECONDS
            while True:
                kind, value = _receive(receiver, deadline)
                if kind == "error":
                    raise value
                if kind == "end":
                    return
                yield value
        finally:
            _end(pid)


def _fork() -> int:
    with warnings.catch_warnings():
        # Python 3.12 warns that a child may wait for another thread's lock. The limit covers that.
        warnings.simplefilter("ignore")
        # Without this setting, `tokenizers` prints a warning or waits for threads that are gone.
        before = os.environ.get("TOKENIZERS_PARALLELISM")
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        pid = -1
        # Until the child has dropped the run's handlers, a signal would run them there too, and
        # Ctrl-C would send the child on through the user's script.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            pid = os.fork()
        except (OSError, RuntimeError) as error:
            raise Unavailable(f"no child process could be started ({error})") from error
        finally:
            if pid != 0:
                del os.environ["TOKENIZERS_PARALLELISM"]
                if before is not None:
                    os.environ["TOKENIZERS_PARALLELISM"] = before
                signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    return pid


def _serve(produce: Callable[[], Iterable[Any]], sender: Connection, scratch: str) -> NoReturn:
    """The child's whole life. It never returns to the caller, and runs no exit handler."""

    def send(kind: str, value: Any) -> None:
        # Not `sender.send`, which would put tensors in shared memory that ends with the child.
        sender.send_bytes(pickle.dumps((kind, value), pickle.HIGHEST_PROTOCOL))

    try:
        try:
            detach_from_parent(sender.fileno(), scratch, TIME_LIMIT_SECONDS + 5)
        except OSError as error:
            raise Unavailable(f"a child process cannot be kept apart here ({error})") from error
        for item in produce():
            send("item", item)
        send("end", None)
    except Exception as error:
        send("error", portable(error))
    finally:
        os._exit(0)


def _receive(receiver: Connection, deadline: float) -> tuple[str, Any]:
    if not receiver.poll(max(deadline - time.monotonic(), 0)):
        raise Unavailable(f"reading did not finish within {TIME_LIMIT_SECONDS:g} seconds")
    try:
        message: tuple[str, Any] = pickle.loads(receiver.recv_bytes())
    except (EOFError, OSError) as error:
        raise Unavailable("the child process that was reading ended early") from error
    return message


def _end(pid: int) -> None:
    """The child leads a process group, so whatever it started ends with it."""
    for kill in (os.kill, os.killpg):
        with suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    with suppress(ChildProcessError):  # A program that ignores SIGCHLD has no child to wait for.
        os.waitpid(pid, 0)


def portable(error: Exception) -> Exception:
    """The user's own exception may not pickle, so its name and its text stand in for it.

    >>> print(portable(FileNotFoundError("no such clip")))
    FileNotFoundError: no such clip
    """
    if type(error) is Unavailable:
        return error
    return RuntimeError(f"{type(error).__name__}: {error}")
