"""What happened to a data file on its way through a trainer that `safepad check` built."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from safepad.read.run import Run


@dataclass(frozen=True)
class Dropped:
    """The rows of one split that the trainer filtered out."""

    split: str
    count: int
    total: int
    #: The first few, numbered as in the file.
    examples: tuple[int, ...]
    #: The length of the shortest one before truncation, in tokens.
    shortest: int
    #: The max_length at which 99% of the split's rows are whole.
    needed_length: int


@dataclass(frozen=True)
class TrainerFailure:
    #: The exception's type and text.
    error: str
    #: The split and the row on which the trainer failed, if it failed on a row.
    split: str | None = None
    row: int | None = None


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


@dataclass(frozen=True)
class PreparedRun(Run):
    """A run that safepad set up from a data file, and so saw being prepared."""

    preparation: Preparation = field(default_factory=Preparation)


def preparation_of(run: Run) -> Preparation:
    """Empty for a run that the user set up."""
    return run.preparation if isinstance(run, PreparedRun) else Preparation()
