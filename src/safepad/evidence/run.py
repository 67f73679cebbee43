"""A run as the audit sees it, whatever trainer or command it came from."""

from dataclasses import dataclass, field
from typing import Any

from safepad.models import Task

TRAIN = "train"


class Unavailable(Exception):
    """Some evidence cannot be had, for the reason given. The check that asked is skipped."""


@dataclass
class Source:
    """One split's rows, and what makes batches of them."""

    name: str
    dataset: Any
    collator: Any = None
    batch_size: int = 8
    drop_last: bool = False
    #: The dataset before the trainer dropped columns from it.
    original: Any = None
    drops_columns: bool = False
    #: The run reads it in worker processes, or by code of the user's own.
    read_differently: bool = False
    #: A sampler of the user's own may leave rows out.
    may_skip_rows: bool = False
    #: Its index is a whole batch's, so it is read like a stream.
    fetches_batches: bool = False
    #: A batch sampler of the user's own may keep apart rows that cannot share a batch.
    own_batching: bool = False
    #: The model generates from these batches.
    generates: bool = False

    @property
    def own_collator(self) -> Any:
        """The user's, inside the wrapper with which Trainer drops columns."""
        return getattr(self.collator, "data_collator", self.collator)


@dataclass
class Settings:
    """What the trainer does that its rows and batches do not show."""

    #: Where the trainer cuts rows, and whether it does so only once they are in a batch.
    max_length: int | None = None
    cuts_batches: bool = False
    keeps_end: bool = False
    #: Long documents go on in the next row, so a full row has lost nothing.
    splits_documents: bool = False
    text_column: str = "text"
    ignores_completion_mask: bool = False
    drops_unlabelled: bool = False
    own_loss: bool = False
    compares_answers: bool = False
    #: The rows are prompts, which the trainer completes, stopping at these ids.
    rollout_stops: list[int] | None = None
    #: The trainer has yet to copy the tokenizer's pad and EOS to the model's configs.
    will_align_ids: bool = False
    disables_cache: bool = False
    sharded: bool = False
    #: The special ids of the model's config before the trainer overwrote them.
    original_ids: list[int] | None = None


@dataclass
class Run:
    #: A tokenizer or a processor.
    tokenizer: Any = None
    model: Any = None
    sources: list[Source] = field(default_factory=list)
    settings: Settings = field(default_factory=Settings)
    task: Task | None = None
    #: Stands in for the model's own output embedding where its weights are not loaded.
    output_rows: Any = None
    skipped: list[str] = field(default_factory=list)
