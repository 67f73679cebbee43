"""All that the checks may ask about a run. Experiments are made when first asked for."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from safepad.evidence.facts import Fact
from safepad.evidence.probes import Layout, Leak, OutputRows, distinctness, measure_leak
from safepad.evidence.run import Run, Unavailable
from safepad.evidence.sample import blames_pad, needs_pad
from safepad.evidence.split import Split
from safepad.models import (
    GENERATING,
    Shape,
    Task,
    configured_stops,
    embedding_layers,
    is_transformers_model,
    special_ids,
    unreadable_weights,
    unwrap,
)
from safepad.tokens import Tokens

#: A special token that fewer rows have is text that happens to spell one.
_RECURRING = 0.05
_MAX_PROBED_TOKENS = 64


@dataclass
class Evidence:
    run: Run
    tokens: Tokens
    shape: Shape
    splits: list[Split]
    stated_task: Task | None
    _leaks: dict[Layout, Leak] = field(default_factory=dict)

    @property
    def model(self) -> Any:
        return unwrap(self.run.model)

    @property
    def task(self) -> Task | None:
        return self.stated_task or (self.splits[0].lens.task if self.splits else None)

    @property
    def generates(self) -> bool:
        """A tokenizer alone is taken to be for generation unless it is an encoder's."""
        if self.task is None and self.run.model is None and not self.splits:
            return not self.tokens.is_encoder
        return self.task in GENERATING

    @property
    def knows_generation(self) -> bool:
        return getattr(self.model, "generation_config", None) is not None

    @property
    def read_splits(self) -> list[Split]:
        return [split for split in self.splits if split.marks is not None]

    @property
    def labelled_splits(self) -> list[Split]:
        return [split for split in self.read_splits if not split.holds_prompts]

    @property
    def turn_ends_are_seen(self) -> bool:
        return any(split.count(Fact.CLOSED).share >= 0.5 for split in self.labelled_splits)

    @property
    def expected_stop(self) -> int | None:
        """The token that ends a reply, where no labels show it."""
        end_of_turn, eos = self.tokens.template.end_of_turn, self.tokens.eos
        if self.run.settings.rollout_stops is not None:
            chats = any(split.source.collator.saw_conversation for split in self.splits)
            return end_of_turn if chats else None
        return None if self.splits else eos if end_of_turn is None else end_of_turn

    @property
    def trained_stop(self) -> int | None:
        """The stop token that the run teaches most."""
        if self.run.settings.rollout_stops is not None:
            return self.tokens.eos if self.expected_stop is None else self.expected_stop
        ends = [row for split in self.labelled_splits[:1] for row in split.sightings(Fact.CLOSED)]
        counts = Counter(row.token for row in ends if row.token in self.tokens.stops)
        return counts.most_common(1)[0][0] if counts else None

    @property
    def stop_row_is_frozen(self) -> bool:
        stop = self.trained_stop
        if stop is None or not is_transformers_model(self.model):
            return False
        return embedding_layers(self.model)[1] is not None and OutputRows(self.model).is_frozen(
            stop
        )

    @property
    def stops_now(self) -> list[int]:
        return configured_stops(self.run.model)

    @property
    def config_ids(self) -> list[int]:
        return self.run.settings.original_ids or special_ids(self.model)

    @cached_property
    def split_that_needs_pad(self) -> Split | None:
        if self.tokens.pad is not None:
            return None
        for split in self.splits:
            if any(blames_pad(failure.error) for failure in split.sample.failures):
                return split
            if split.live and split.source.collator is not None and needs_pad(split.source):
                return split
        return None

    def lacks_labels(self, split: Split) -> bool:
        """Whether the model is to compute the loss, and gets nothing to compute it from."""
        settings = self.run.settings
        if split.source.collator is None or settings.own_loss or settings.compares_answers:
            return False
        named = {"labels", "shift_labels"}.intersection(split.batch_names)
        return is_transformers_model(self.model) and not named

    def leak(self) -> Leak | None:
        """For the first split that is laid out in a way that could leak."""
        if self.run.settings.rollout_stops is not None:
            return None
        if not self.labelled_splits:
            raise Unavailable("no batch was read")
        for split in self.labelled_splits:
            if layout := self._layout(split):
                if layout not in self._leaks:
                    self._leaks[layout] = self._measure(split, layout)
                return self._leaks[layout]
        return None

    def _layout(self, split: Split) -> Layout | None:
        if split.is_packed:
            return "packed"
        if split.source.collator is None or "attention_mask" not in split.batch_names:
            return None
        if split.count(Fact.PADDED_LEFT):
            return "left"
        return "right" if self.shape.bidirectional and split.count(Fact.PADDED_RIGHT) else None

    def _measure(self, split: Split, layout: Layout) -> Leak:
        self.require_weights()
        assert split.marks is not None
        rows = (split.marks.source or split.marks).sightings(Fact.ROW)
        ids = max((row.real_ids for row in rows[:8]), key=len)
        padded = split.sightings(Fact.PADDED_LEFT if layout == "left" else Fact.PADDED_RIGHT)
        filler = padded[0].token if padded else 0
        if not all(0 <= token < (self.shape.input_rows or 0) for token in (*ids, filler)):
            # On a GPU, an id out of range would ruin the process.
            raise Unavailable("the rows hold ids that the model has no embedding for")
        try:
            no_cache = self.run.settings.disables_cache
            change, tolerance = measure_leak(
                self.run.model, ids, filler, layout, split.batch_names, no_cache, self.shape
            )
        except Exception as error:
            raise Unavailable(f"the model does not run on ids alone ({error!r:.120})") from error
        return Leak(layout, split.source.name, change, tolerance)

    def frozen_distinctness(self) -> dict[int, float]:
        """How distinct the output row is of each special token that is supervised and frozen."""
        candidates = self._supervised_specials()
        if not candidates:
            return {}
        rows = self.output_rows
        if rows.unreadable:
            raise Unavailable(rows.unreadable)
        size = min(self.tokens.size, self.shape.output_rows or 0)
        frozen = [token for token in candidates if token < size and rows.is_frozen(token)]
        return distinctness(rows, size, frozen, sorted(self.tokens.special)) if frozen else {}

    def _supervised_specials(self) -> list[int]:
        if not self.labelled_splits:
            return [] if self.expected_stop is None else [self.expected_stop]
        marks, tokens = self.labelled_splits[0].marks, self.tokens
        assert marks is not None
        targets = marks.rows.ids if marks.rows.labels is None else marks.rows.labels
        predicted = np.isin(targets, [*tokens.special - self.shape.placeholders])
        if self.task == "causal":
            predicted[marks.start[marks.start < len(targets)]] = False
        found, counts = np.unique(targets[predicted], return_counts=True)
        order = np.argsort(-counts)[:_MAX_PROBED_TOKENS]
        recurring = found[order][counts[order] >= _RECURRING * len(marks.rows)].tolist()
        filler = {tokens.pad, tokens.unk} - tokens.stops
        return [token for token in recurring if token not in filler and not tokens.is_blank(token)]

    @property
    def output_rows(self) -> Any:
        if self.run.output_rows is not None:
            return self.run.output_rows
        self.require_weights()
        return OutputRows(self.run.model)

    @property
    def output_layer_name(self) -> str:
        layer = embedding_layers(self.model)[1]
        names = (name for name, module in self.model.named_modules() if module is layer)
        return next(names, "lm_head").rpartition(".")[2]

    def require_weights(self) -> None:
        if not is_transformers_model(self.model):
            raise Unavailable("no transformers model was given")
        if self.run.settings.sharded:
            raise Unavailable("the weights are sharded over processes")
        if reason := unreadable_weights(self.run.model):
            raise Unavailable(reason)
