"""What a check is, and the list of them."""

import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from importlib import import_module
from inspect import cleandoc
from pathlib import Path
from typing import Literal, TypeVar

from safepad.checks.remedies import Remedy
from safepad.read.split import Split
from safepad.report.findings import SEVERITIES, Severity
from safepad.rows.facts import Occurrence
from safepad.rows.tally import Count

#: From this share of rows, a pattern is no accident of the text.
SYSTEMATIC = 0.05


class Topic(Enum):
    """The headings under which the findings are listed, in order."""

    TOKENIZER = "Tokenizer"
    STOPS = "Stop tokens"
    LABELS = "Labels"
    BATCHES = "Batches"
    CHAT = "Chat templates"
    MODEL = "Model"
    WEIGHTS = "Probes of the model"
    DATA = "Data"
    TRAINING = "During training"
    GENERATIONS = "What the model writes"


class Reads(Enum):
    """What a rule's function is called with, and when."""

    #: `(evidence)`, once for the run.
    RUN = auto()
    #: `(evidence, split)`, for each split whose batches could be read.
    ROWS = auto()
    #: The same, but only where the run computes a loss from the labels.
    LABELS = auto()
    #: `(evidence, saved)`, for the model as stock code will load it, and for each checkpoint.
    SAVED = auto()
    #: `(history)`, at each log.
    HISTORY = auto()
    #: `(rollouts)`, after each of the first steps of online RL.
    ROLLOUTS = auto()
    #: `(generations)`, for what a model or a server wrote when it was asked.
    GENERATIONS = auto()
    #: `(export)`, for a model that was converted for another runtime.
    EXPORT = auto()


@dataclass(frozen=True)
class Verdict:
    """What a rule says when it finds its fault."""

    severity: Severity
    message: str
    remedy: Remedy
    count: Count | None = None
    occurrences: list[Occurrence] = field(default_factory=list)
    #: The codes of findings that follow from this one, and so are left out.
    explains: tuple[str, ...] = ()
    #: Set by a rule that reads the whole run but found its fault in one split.
    split: str | None = None
    #: Lines that show the fault, where the tokens around `occurrences` would not.
    excerpts: tuple[str, ...] = ()
    #: Whose row numbers it gives: the prepared dataset's, `Source.unprepared`'s or a data file's.
    numbering: Literal["prepared", "unprepared", "file"] = "prepared"


@dataclass(frozen=True)
class Check:
    """A kind of fault, as `safepad explain` tells it."""

    code: str
    topic: Topic
    level: str
    detects: str
    harm: str
    #: The start that both examples have.
    given: str
    bad: str
    good: str
    #: Where it is known to miss the fault, or to name one that is not there.
    known_problems: str = ""


@dataclass(frozen=True)
class Rule:
    """One place to look for a kind of fault. A check has one rule or more."""

    code: str
    reads: Reads
    function: Callable[..., Verdict | None]


_CHECKS: dict[str, Check] = {}
_RULES: list[Rule] = []
F = TypeVar("F", bound=Callable[..., Verdict | None])


def check(
    reads: Reads,
    *,
    topic: Topic,
    level: str,
    harm: str,
    bad: str,
    good: str,
    given: str = "",
    known_problems: str = "",
) -> Callable[[F], F]:
    """Register a check with its first rule. The function's name gives the code, and its docstring
    says what it detects. The examples `bad` and `good` both come after the code in `given`.
    """

    def register(function: F) -> F:
        code = function.__name__.replace("_", "-")
        detects, why, problems = (
            " ".join(text.split()) for text in (function.__doc__ or "", harm, known_problems)
        )
        start, wrong, right = f"{cleandoc(given)}\n".lstrip(), cleandoc(bad), cleandoc(good)
        _CHECKS[code] = Check(
            code, topic, level, detects, why, start, start + wrong, start + right, problems
        )
        return rule(code, reads)(function)

    return register


def rule(code: str, reads: Reads) -> Callable[[F], F]:
    """Register one more place to look for the fault that has this code."""

    def register(function: F) -> F:
        _RULES.append(Rule(code, reads, function))
        return function

    return register


def all_checks() -> dict[str, Check]:
    _import_every_module()
    topics = list(Topic)

    def place(one: Check) -> tuple[int, str]:
        return topics.index(one.topic), one.code

    return {one.code: one for one in sorted(_CHECKS.values(), key=place)}


def rules_that_read(*kinds: Reads) -> list[Rule]:
    """In the order of their checks, and for one check in the order of `kinds`."""
    codes = list(all_checks())
    rules = [one for one in _RULES if one.reads in kinds]
    return sorted(rules, key=lambda one: (codes.index(one.code), kinds.index(one.reads)))


@cache
def _import_every_module() -> None:
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        import_module(f"{__package__}.{module.name}")


def known_codes(codes: str | Iterable[str] | None) -> frozenset[str]:
    """One code or several, as a set. A misspelt code is an error: it would ignore nothing."""
    given = frozenset([codes] if isinstance(codes, str) else codes or ())
    if unknown := sorted(given - set(all_checks()), key=str):
        raise ValueError(
            f"Unknown finding code {unknown[0]!r}. The codes are: {', '.join(all_checks())}."
        )
    return given


def is_trained_on(split: Split) -> bool:
    return split.source.name in split.run.training_splits


def by_share(count: Count, severity: Severity) -> Severity:
    """`severity` for a systematic pattern, and an info for a few rows."""
    return severity if count.at_least(SYSTEMATIC) else "info"


def by_rows(split: Split, count: Count, severity: Severity) -> Severity:
    """As `by_share`, but one row is no pattern in an evaluation set, however small that is."""
    is_lone_row = count.count == 1 and count.total > 1
    return "info" if is_lone_row and not is_trained_on(split) else by_share(count, severity)


def worst_of(verdicts: list[Verdict]) -> Verdict | None:
    """The first of the most severe."""
    return min(verdicts, key=lambda one: SEVERITIES.index(one.severity), default=None)
