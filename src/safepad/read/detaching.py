"""What a forked child does first, so that nothing it does reaches its parent. Linux only.

A fork copies the parent's memory, but the two still share the offsets of open files, pipes,
sockets, shared memory and the files on disk.
"""

import ctypes
import faulthandler
import gc
import logging
import mmap
import os
import random
import re
import signal
import stat
import struct
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

from safepad.model.late import torch

_LARGEST_COPIED_MAPPING, _MAP_FIXED = 16 * 2**20, 0x10
_HARMLESS_DEVICES = ("/dev/urandom", "/dev/random", "/dev/zero")
# These numbers are those of <linux/landlock.h>, <asm/unistd.h> and <linux/prctl.h>.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 444, 445, 446, 1, 38
#: Writing to a file, and removing or making any kind of entry in a folder.
_CHANGES = 1 << 1 | sum(1 << bit for bit in range(4, 13))
#: Version 2 of Landlock added moving a file between folders, and version 3 truncating one.
_ADDED_IN_VERSION = {2: 1 << 13, 3: 1 << 14}


def detach_from_parent(kept_descriptor: int, scratch: str, lifetime_seconds: float) -> None:
    """From now on this process writes only to `kept_descriptor`, to devices and into `scratch`."""
    # The parent's garbage may have finalizers that delete its files or free its GPU memory.
    gc.freeze()
    _reset_signals(lifetime_seconds)
    _reopen_descriptors(kept_descriptor)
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
    # numba, which librosa uses, raises on import if it has no folder to write to.
    tempfile.tempdir = os.environ["TMPDIR"] = os.environ["NUMBA_CACHE_DIR"] = scratch
    _protect_shared_memory()
    _protect_files(scratch)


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
        elif stat.S_ISREG(mode) and os.access(path, os.R_OK):
            own = os.open(path, os.O_RDONLY)
            with suppress(OSError):
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        else:  # Any use of this fails. A readable /dev/null would be a source that has no rows.
            own = os.open(os.devnull, os.O_PATH)
        os.dup2(own, descriptor, inheritable=descriptor <= 2)
        os.close(own)


def _protect_shared_memory() -> None:
    """Even reading a `multiprocessing.Value` writes to its lock, so small mappings are copied.

    A write to any other, such as a large memory map or a device's, ends this process.
    """
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        if " rw-s " not in line:
            continue
        begin, end = (int(edge, 16) for edge in line.split()[0].split("-"))
        is_device = re.search(r" /dev/(?!shm/|zero)|anon_inode:", line)
        if is_device or end - begin > _LARGEST_COPIED_MAPPING:
            _libc("mprotect", begin, end - begin, mmap.PROT_READ)
        else:
            content = ctypes.string_at(begin, end - begin)
            private = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
            _libc("mmap", begin, end - begin, mmap.PROT_READ | mmap.PROT_WRITE, private, -1, 0)
            ctypes.memmove(begin, content, end - begin)


def landlock_version() -> int:
    """Landlock came with Linux 5.13, and may be turned off. Then this is 0."""
    try:
        return _libc("syscall", _CREATE_RULESET, 0, 0, 1)
    except OSError:
        return 0


def _protect_files(scratch: str) -> None:
    """A dataset may keep each row on disk once it has made it. A row that the child left there
    would hold the child's random draws, or be half written. Python's audit hooks would miss
    `torch.save` and HDF5, so the kernel is asked to refuse.
    """
    if not (version := landlock_version()):
        return
    rights = _CHANGES + sum(right for since, right in _ADDED_IN_VERSION.items() if version >= since)
    ruleset = _libc("syscall", _CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    for folder in ("/dev", scratch):
        rule = struct.pack("=Qi", rights, os.open(folder, os.O_PATH))
        _libc("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
    _libc("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _libc("syscall", _RESTRICT_SELF, ruleset, 0)


def _libc(function: str, *arguments: int | bytes) -> int:
    words = [ctypes.c_long(one) if isinstance(one, int) else one for one in arguments]
    result = int(ctypes.CDLL(None, use_errno=True)[function](*words))
    if result == -1:
        raise OSError(ctypes.get_errno(), f"{function} failed")
    return result
