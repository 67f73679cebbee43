"""A run as the audit sees it, whatever trainer or command it came from."""

import re
from dataclasses import dataclass, field
from typing import Any

from safepad.model.protocols import Collator, Model, OutputTable
from safepad.read.preparation import Preparation
from safepad.report.findings import Skip
from safepad.rows.settings import Settings
from safepad.saved.runtimes import SavedModel

TRAIN = "train"
_HELD_OUT = re.compile(r"test|val|dev|held")


@dataclass(frozen=True)
class Source:
    """One split's rows, and what makes batches of them."""

    name: str
    #: Anything that a `DataLoader` takes: a `datasets.Dataset`, a list, a stream.
    dataset: Any
    collator: Collator | None = None
    batch_size: int = 8
    #: The dataset before the trainer dropped columns from it.
    original: Any = None
    #: The user's rows before the trainer prepared them, where they are at hand. Packing and
    #: filtering mean that they need not line up with `dataset`.
    unprepared: Any = None
    #: The run reads it in worker processes, or by code of the user's own.
    read_differently: bool = False
    #: A sampler of the user's own may leave rows out, or keep apart rows that cannot share a batch.
    may_skip_rows: bool = False
    #: It gives whole batches and no single rows, so it is read like a stream.
    fetches_batches: bool = False
    #: The trainer seems to make these batches without its `data_collator`.
    bypasses_data_collator: bool = False
    #: A loop of the user's own takes these batches, and may make their labels itself.
    in_own_loop: bool = False
    #: The model generates from these batches.
    generates: bool = False
    #: Training is starting, so batches that cannot be read ahead can be read as they are used.
    is_about_to_run: bool = False

    @property
    def with_all_columns(self) -> Any:
        """The dataset with the columns that the trainer drops, where those are at hand."""
        return self.dataset if self.original is None else self.original

    @property
    def own_collator(self) -> Collator | None:
        """The user's collator, without the wrapper in which Trainer drops columns."""
        return getattr(self.collator, "data_collator", self.collator)

    @property
    def collator_name(self) -> str:
        return getattr(self.own_collator, "__name__", type(self.own_collator).__name__)


@dataclass(frozen=True)
class Run:
    #: A tokenizer, or a processor that has one.
    tokenizer: Any = None
    model: Model | None = None
    #: The training set comes first.
    sources: tuple[Source, ...] = ()
    settings: Settings = field(default_factory=Settings)
    #: The run's other models, each with its role: "reference", "reward" or "teacher".
    other_models: tuple[tuple[str, Model], ...] = ()
    #: The model as stock code will load it, where that is known.
    saved: SavedModel | None = None
    #: Stands in for the model's own output embedding where its weights are not loaded.
    output_rows: OutputTable | None = None
    #: The user holds a trainer, so a remedy may be `safepad.repair(trainer)`.
    has_trainer: bool = False
    #: The user gave a command, so remedies are worded as commands.
    on_command_line: bool = False
    #: The parts of the run that could not be read.
    skipped: tuple[Skip, ...] = ()
    #: The run has a training set, but it is not among `sources` because it could not be opened.
    lost_training_set: bool = False
    #: Empty unless safepad set the run up itself, from a data file.
    preparation: Preparation = field(default_factory=Preparation)

    @property
    def training_splits(self) -> list[str]:
        return training_splits([source.name for source in self.sources])


def training_splits(names: list[str]) -> list[str]:
    """The splits that are trained on, going by their names.

    >>> training_splits(["test_sft", "train_sft"]), training_splits(["en", "fr", "validation"])
    (['train_sft'], ['en', 'fr'])
    """
    if TRAIN in names:
        return [TRAIN]
    candidates = [name for name in names if not name.startswith("eval")]
    named = [name for name in candidates if TRAIN in name.lower()]
    return named or [name for name in candidates if not _HELD_OUT.search(name.lower())]
