"""Keeping a forked child from changing the files that the run will read.

A dataset may keep each row on disk once it has made it. A row that the child left there would have
the child's random draws in it, or be half written. Linux's Landlock refuses such writes, whatever
library makes them.
"""

import ctypes
import os
import struct
import tempfile

# These numbers are those of <linux/landlock.h>, <asm/unistd.h> and <linux/prctl.h>.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38
#: Writing to a file, and removing or making any kind of entry in a folder.
_CHANGES = 1 << 1 | sum(1 << bit for bit in range(4, 13))
#: Version 2 added moving a file between folders, and version 3 truncating one.
_ADDED_IN_VERSION = {2: 1 << 13, 3: 1 << 14}


def can_forbid_writes() -> bool:
    """Landlock came with Linux 5.13, and may be turned off."""
    return _version() > 0


def forbid_writes(scratch: str) -> None:
    """From now on this process writes only to devices, and to temporary files in `scratch`."""
    # numba, which librosa uses, raises on import if it has no folder to write to.
    tempfile.tempdir = os.environ["TMPDIR"] = os.environ["NUMBA_CACHE_DIR"] = scratch
    if not can_forbid_writes():
        return
    added = (right for since, right in _ADDED_IN_VERSION.items() if _version() >= since)
    rights = _CHANGES + sum(added)
    ruleset = _checked(_call("syscall", _CREATE_RULESET, struct.pack("=Q", rights), 8, 0))
    for folder in ("/dev", scratch):
        rule = struct.pack("=Qi", rights, os.open(folder, os.O_PATH))
        _checked(_call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0))
    _checked(_call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0))
    _checked(_call("syscall", _RESTRICT_SELF, ruleset, 0))


def _version() -> int:
    return _call("syscall", _CREATE_RULESET, 0, 0, _ASK_VERSION)


def _call(function: str, *arguments: int | bytes) -> int:
    words = [ctypes.c_long(one) if isinstance(one, int) else one for one in arguments]
    return int(ctypes.CDLL(None, use_errno=True)[function](*words))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), "writes to files could not be forbidden")
    return result
