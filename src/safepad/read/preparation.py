"""What happened to a data file on its way through a trainer that `safepad check` built.

Rows are numbered as in the file.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from safepad.read.example import Row
from safepad.report.findings import Severity


@dataclass(frozen=True)
class Dropped:
    """The rows of one split that the trainer filtered out."""

    split: str
    rows: Sequence[int]
    total: int
    #: The length of the shortest one before truncation, in tokens.
    shortest: int
    #: The max_length at which 99% of the split's rows are whole.
    needed_length: int


@dataclass(frozen=True)
class TrainerFailure:
    #: The exception's type and text. Where rows fail in several ways, the commonest.
    error: str
    split: str
    total: int
    #: Empty unless the trainer fails on rows. The first is the first of `failing`.
    rows: Sequence[int]
    #: Some rows that raise `error`, or else the first, and some on which the trainer does not fail.
    failing: Sequence[Row]
    passing: Sequence[Row]


@dataclass(frozen=True)
class Misreading:
    """One way in which the user's run would not train on what a file holds."""

    severity: Severity
    sentence: str
    fix: str
    rows: Sequence[int] = ()
    #: The finding that tells of it.
    code: str = "trainer-fails"


@dataclass(frozen=True)
class FileSplit:
    #: How many rows its files have.
    total: int
    misreadings: Sequence[Misreading]
    #: The number in the files of each row that the trainer has kept.
    numbers: Sequence[int]
    #: The prepared rows are no longer those rows one by one.
    is_packed: bool


@dataclass(frozen=True)
class Preparation:
    #: The name of the trainer's class. None where TRL has no trainer for the model.
    trainer: str | None = None
    #: What kind of rows the file holds, in a few words.
    read_as: str = ""
    max_length: int | None = None
    #: How many training rows there are of each length, before truncation.
    lengths: Mapping[int, int] = field(default_factory=dict)
    dropped: tuple[Dropped, ...] = ()
    failure: TrainerFailure | None = None
    splits: Mapping[str, FileSplit] = field(default_factory=dict)
