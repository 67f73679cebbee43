"""What a check is, and the list of them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from importlib import import_module
from inspect import cleandoc
from typing import Any, TypeVar

from safepad.evidence.facts import Count, Sighting
from safepad.report import Severity

GROUPS = {
    "tokenizer": "Tokenizer",
    "stops": "Stop tokens",
    "labels": "Labels",
    "batches": "Batches",
    "model": "Model",
    "weights": "Probes of the model",
    "data": "Data",
    "training": "During training",
}
#: From this share of rows, a pattern is no accident of the text.
SYSTEMATIC = 0.05


class Reads(Enum):
    """What a check's function is called with."""

    #: `(evidence)`, once.
    RUN = auto()
    #: `(evidence, split)`, for each split whose batches could be read.
    ROWS = auto()
    #: The same, where the run computes a loss from the labels.
    LABELS = auto()
    #: `(history)`, at each log.
    HISTORY = auto()


@dataclass(frozen=True)
class Verdict:
    severity: Severity
    message: str
    fix: str
    count: Count | None = None
    sightings: list[Sighting] = field(default_factory=list)
    #: The codes of findings that follow from this one, and so are left out.
    explains: tuple[str, ...] = ()
    #: Set by a check that reads the whole run but found its fault in one split.
    split: str | None = None


@dataclass(frozen=True)
class Check:
    code: str
    function: Callable[..., Verdict | None]
    reads: Reads
    level: str
    detects: str
    harm: str
    bad: str
    good: str

    @property
    def group(self) -> str:
        return self.function.__module__.rpartition(".")[2]


_CHECKS: dict[str, Check] = {}
F = TypeVar("F", bound=Callable[..., Verdict | None])


def check(reads: Reads, *, level: str, harm: str, bad: str, good: str) -> Callable[[F], F]:
    """Register a check. Its name gives the code, and its docstring says what it detects."""

    def register(function: F) -> F:
        code = function.__name__.replace("_", "-")
        detects, why = (" ".join(text.split()) for text in (function.__doc__ or "", harm))
        examples = cleandoc(bad), cleandoc(good)
        _CHECKS[code] = Check(code, function, reads, level, detects, why, *examples)
        return function

    return register


def all_checks() -> dict[str, Check]:
    for group in GROUPS:
        import_module(f"safepad.checks.{group}")
    order = list(GROUPS)
    return dict(sorted(_CHECKS.items(), key=lambda item: order.index(item[1].group)))


def known_codes(codes: Any) -> frozenset[str]:
    """One code or several, as a set. A misspelt one would silently ignore nothing."""
    given = frozenset([codes] if isinstance(codes, str) else codes or ())
    if unknown := sorted(given - set(all_checks()), key=str):
        raise ValueError(
            f"Unknown finding code {unknown[0]!r}. The codes are: {', '.join(all_checks())}."
        )
    return given


def by_share(count: Count, severity: Severity) -> Severity:
    """`severity` for a systematic pattern, and a note for a few rows."""
    return severity if count.at_least(SYSTEMATIC) else "info"
