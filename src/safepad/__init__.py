"""Catch the padding and stop-token faults that make fine-tuned models talk forever."""

from importlib import import_module
from typing import TYPE_CHECKING

from safepad.report import Finding, Report, SafePadError, SafePadWarning

if TYPE_CHECKING:
    from safepad.auditing import audit
    from safepad.collate.collator import SafePadCollator
    from safepad.repairing import repair
    from safepad.showing import show
    from safepad.training.callback import SafePadCallback

__all__ = [
    "Finding",
    "Report",
    "SafePadCallback",
    "SafePadCollator",
    "SafePadError",
    "SafePadWarning",
    "audit",
    "repair",
    "show",
]

# These import torch, which `safepad --help` must not wait for.
_LAZY = {
    "SafePadCallback": "safepad.training.callback",
    "SafePadCollator": "safepad.collate.collator",
    "audit": "safepad.auditing",
    "repair": "safepad.repairing",
    "show": "safepad.showing",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'safepad' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
