"""All that is known of a run once its rows have been read."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from safepad.model.limits import ModelLimits
from safepad.model.objective import GENERATING, Task
from safepad.model.structure import is_transformers_model, unreadable_weights, unwrap
from safepad.model.tokens import Tokens
from safepad.read.run import Run
from safepad.read.split import Split
from safepad.report.errors import Unavailable

T = TypeVar("T")


@dataclass(frozen=True)
class Evidence:
    """Checks read this, and ask the other modules of this package for experiments on the model."""

    run: Run
    tokens: Tokens
    limits: ModelLimits
    #: The training set comes first.
    splits: tuple[Split, ...]
    #: The task that the model or the collator states. Without one, the batches tell.
    stated_task: Task | None
    experiments: dict[Hashable, Any] = field(default_factory=dict, compare=False)
    #: The arguments of the model's first real call in training, by name, once there has been one.
    call: dict[str, Any] | None = field(default=None, compare=False)
    #: The codes of errors that a loss of the user's own may correct. None before it was watched.
    doubted: frozenset[str] | None = None

    @property
    def model(self) -> Any:
        """The transformers model, without its wrappers. None if no model was given."""
        return unwrap(self.run.model)

    @property
    def task(self) -> Task | None:
        return self.stated_task or (self.splits[0].context.task if self.splits else None)

    @property
    def generates(self) -> bool:
        """A tokenizer alone is taken to be for generation, unless it is an encoder's."""
        if self.task is None and self.run.model is None and not self.splits:
            return not self.tokens.is_encoder
        return self.task in GENERATING

    @property
    def read_splits(self) -> list[Split]:
        return [split for split in self.splits if split.marks is not None and len(split.marks.rows)]

    @property
    def labelled_splits(self) -> list[Split]:
        return [split for split in self.read_splits if not split.holds_prompts]

    @property
    def split_that_needs_pad(self) -> Split | None:
        """The first split whose collator raises because the tokenizer has no pad id."""
        splits = self.splits if self.tokens.pad is None else ()
        return next((s for s in splits if any(f.blames_pad for f in s.sample.failures)), None)

    def once(self, key: Hashable, experiment: Callable[[], T]) -> T:
        """Reading more batches makes new evidence, and must not repeat an experiment."""
        if key not in self.experiments:
            self.experiments[key] = experiment()
        return cast(T, self.experiments[key])

    def require_weights(self) -> None:
        """Raise `Unavailable` unless this process can run the model and read its weights."""
        if not is_transformers_model(self.model):
            raise Unavailable("no transformers model was given")
        if self.run.settings.sharded:
            raise Unavailable("the weights are sharded over processes")
        if reason := unreadable_weights(self.run.model):
            raise Unavailable(reason)
