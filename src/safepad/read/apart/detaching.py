"""What a forked child does first, so that it shares nothing with its parent. Linux only.

A fork copies the parent's memory, but the two still share signal handlers' effects, the offsets of
open files, pipes, sockets and shared memory.
"""

from __future__ import annotations

import ctypes
import faulthandler
import gc
import logging
import mmap
import os
import random
import signal
import stat
import sys
import warnings
from contextlib import suppress
from pathlib import Path

from safepad.model.late import torch

#: Shared memory up to this size is copied. More is made read-only, and a write ends the child.
_LARGEST_COPIED_MAPPING = 16 * 2**20
_MAP_FIXED = 0x10
_HARMLESS_DEVICES = ("/dev/urandom", "/dev/random", "/dev/zero")


def detach_from_parent(kept_descriptor: int, lifetime_seconds: float) -> None:
    # The parent's garbage may have finalizers that delete its files or free its GPU memory.
    gc.freeze()
    _reset_signals(lifetime_seconds)
    _reopen_descriptors(kept_descriptor)
    _unshare_memory()
    # In a notebook these are not the descriptors 1 and 2.
    sys.stdout = sys.stderr = Path(os.devnull).open("w", errors="ignore")  # noqa: SIM115
    logging.disable()
    warnings.simplefilter("ignore")
    # OpenMP's threads did not survive the fork, and a parallel operation would wait for them.
    torch.set_num_threads(1)
    # Python seeds this anew in a child, which would make each audit's sample different.
    random.seed(0)
    with suppress(OSError):  # If memory runs out, the kernel then kills this and not the run.
        Path("/proc/self/oom_score_adj").write_text("1000")


def _reset_signals(lifetime_seconds: float) -> None:
    """The run's handlers may save a checkpoint. Ctrl-C goes to the parent, which ends the child."""
    import resource

    os.setpgid(0, 0)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)) or number == signal.SIGALRM:
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # This ends a hanging child whose parent was killed.
    signal.setitimer(signal.ITIMER_REAL, lifetime_seconds)


def _reopen_descriptors(kept: int) -> None:
    """Give each file that is open for reading an offset of its own, and cut off everything else."""
    import fcntl

    descriptors = [int(name) for name in os.listdir("/proc/self/fd")]
    descriptors = [one for one in descriptors if os.path.lexists(f"/proc/self/fd/{one}")]
    for descriptor in descriptors:
        path, mode = f"/proc/self/fd/{descriptor}", os.fstat(descriptor).st_mode
        if descriptor == kept or stat.S_ISDIR(mode) or os.readlink(path) in _HARMLESS_DEVICES:
            continue
        is_output = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
        if is_output or descriptor <= 2:
            own = os.open(os.devnull, os.O_RDWR)
        elif stat.S_ISREG(mode):
            own = _same_file(path, descriptor)
        else:
            own = _unusable()
        os.dup2(own, descriptor, inheritable=descriptor <= 2)
        os.close(own)


def _same_file(path: str, descriptor: int) -> int:
    """It is read-only, since the parent goes on using what the file holds."""
    try:
        offset, own = os.lseek(descriptor, 0, os.SEEK_CUR), os.open(path, os.O_RDONLY)
    except OSError:
        return _unusable()
    os.lseek(own, offset, os.SEEK_SET)
    return own


def _unusable() -> int:
    """Any use of this fails with EBADF. /dev/null would read as a source that has no rows."""
    return os.open(os.devnull, os.O_PATH)


def _unshare_memory() -> None:
    """`multiprocessing`'s values and locks, shared tensors and writable memory maps live here."""
    libc = ctypes.CDLL(None, use_errno=True)
    address, length, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = [address, length, number, number, number, ctypes.c_long]
    libc.mmap.restype = address
    libc.mprotect.argtypes = [address, length, number]
    private = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        if " rw-s " not in line:
            continue
        begin, end = (int(edge, 16) for edge in line.split()[0].split("-"))
        size = end - begin
        is_device = " /dev/" in line and " /dev/shm/" not in line and " /dev/zero" not in line
        if is_device or "anon_inode:" in line or size > _LARGEST_COPIED_MAPPING:
            failed = libc.mprotect(begin, size, mmap.PROT_READ) != 0
        else:
            content = ctypes.string_at(begin, size)
            failed = (
                libc.mmap(begin, size, mmap.PROT_READ | mmap.PROT_WRITE, private, -1, 0) != begin
            )
            ctypes.memmove(begin, content, 0 if failed else size)
        if failed:
            raise OSError(ctypes.get_errno(), "shared memory could not be made private")
