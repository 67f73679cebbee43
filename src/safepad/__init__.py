"""Catch the padding and stop-token faults that make fine-tuned models talk forever."""

from importlib import import_module
from typing import TYPE_CHECKING

from safepad.report.exceptions import SafePadError, SafePadWarning
from safepad.report.findings import Finding, Report

if TYPE_CHECKING:
    from safepad.api.auditing import audit, show
    from safepad.api.curing import repair
    from safepad.api.verifying import verify
    from safepad.collate.collator import SafePadCollator
    from safepad.live.events import SafePadCallback
    from safepad.live.loops import watch

__version__ = "0.3.0"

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
    "verify",
    "watch",
]

# These import torch, which `safepad --help` must not wait for.
_LAZY = {
    "SafePadCallback": "safepad.live.events",
    "SafePadCollator": "safepad.collate.collator",
    "audit": "safepad.api.auditing",
    "repair": "safepad.api.curing",
    "show": "safepad.api.auditing",
    "verify": "safepad.api.verifying",
    "watch": "safepad.live.loops",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'safepad' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
