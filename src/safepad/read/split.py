"""All that is known of one split, such as the training set."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from safepad.model.objective import Objective
from safepad.read.run import Run, Source
from safepad.read.sample import Sample
from safepad.read.text import original_rows, uncut_lengths
from safepad.rows.facts import Fact, Marks, Occurrence
from safepad.rows.marking import RowContext
from safepad.rows.tally import Count, Tally

_RETOKENIZED_ROWS = 1000
#: Each text is decoded far enough to get past a long system prompt, so long rows are fewer.
_DECODED_TOKENS, _FEWEST_TEXTS, _MOST_TEXTS = 4096, 8, 32


@dataclass(frozen=True)
class Split:
    """The scan counts facts in every stored row. The sample shows what the collator does."""

    source: Source
    context: RowContext
    run: Run
    sample: Sample = field(default_factory=Sample)
    #: The facts of every stored row, where all could be read.
    scan: Tally | None = None
    #: The facts of the sampled rows as they are stored, and as they are collated.
    stored: Marks | None = None
    marks: Marks | None = None
    #: Why there are no `marks`.
    unread: str | None = None
    #: It cannot be read ahead, so its batches are read as the run uses them.
    live: bool = False
    #: What has been worked out from these rows. A split that is made from this one starts anew.
    cache: dict[object, Any] = field(default_factory=dict, init=False, compare=False)

    @property
    def size(self) -> int | None:
        return None if self.live else len(self.source.dataset)

    @property
    def batch_names(self) -> list[str]:
        return self.sample.batches[0].names if self.sample.batches else []

    @property
    def stored_names(self) -> list[str]:
        return list(self.sample.batches[0].stored) if self.sample.batches else []

    @property
    def holds_prompts(self) -> bool:
        """Whether the model completes these rows, so that they have no labels to judge."""
        completes = self.source.generates and self.context.task == "causal"
        return completes or self.run.settings.objective is Objective.ONLINE_RL

    @property
    def longest(self) -> int:
        return self.tally_for(Fact.OPEN_LONGEST).longest

    @property
    def closing_tokens(self) -> list[int]:
        """The stop tokens that the rows counted as `Fact.CLOSED` end on, the commonest first."""
        assert self.marks is not None
        stops, sums = sorted(self.context.tokens.stops), self.marks.sums
        # Where a collator changes the last token, the stored rows say nothing about the batches.
        if self.stored and all(self.stored.sums[stop] == sums[stop] for stop in stops):
            sums = self.tally_for(Fact.CLOSED).sums
        return sorted((stop for stop in stops if sums[stop]), key=lambda stop: -sums[stop])

    def count(self, fact: Fact) -> Count:
        """Counts are exact unless the collator changes the fact; then they come from the sample."""
        tally = self.tally_for(fact)
        partial = tally is not self.scan and self.sample.tried != self.size
        total, read = tally.counts[Fact.ROW], self.size if tally is self.scan else self.sample.tried
        of_pairs = self.run.settings.objective.compares_answers and total / 2 == read
        return Count(tally.counts[fact], total, tally.rows.get(fact, ()), partial, of_pairs)

    def count_of(self, rows: list[int], among: int | None = None) -> Count:
        """A count of `rows`, by their indices, out of `among` rows or else out of the sample."""
        total = self.sample.tried if among is None else among
        return Count(
            len(rows), total, sorted({row for row in rows if row >= 0}), total != self.size
        )

    def tally_for(self, fact: Fact) -> Tally:
        """The scan, if the sample shows `fact` in the same rows before and after collation."""
        assert self.marks is not None
        if self.scan is not None and self.stored is not None and self.scan.counts[Fact.ROW]:
            before, after = (m.rows.index[m.rows_with(fact)] for m in (self.stored, self.marks))
            # The scan's examples are sampled. If none shows the fact, the batches do not have it.
            is_confirmed = len(after) > 0 or not self.scan.counts[fact]
            if is_confirmed and np.array_equal(np.sort(before), np.sort(after)):
                return self.scan
        return self._sample_tally

    def occurrences(self, fact: Fact) -> list[Occurrence]:
        """Where the sampled batches show `fact`, in the order of the dataset."""
        assert self.marks is not None
        return sorted(self.marks.occurrences(fact), key=lambda occurrence: occurrence.index)

    def is_stored(self, fact: Fact) -> bool:
        """Whether the rows show `fact` before they are collated."""
        return self.stored is not None and len(self.stored.rows_with(fact)) > 0

    @cached_property
    def uncut_lengths(self) -> list[int] | None:
        """How long some rows were before truncation. None if their text is no longer at hand."""
        index = np.unique(np.linspace(0, (self.size or 1) - 1, _RETOKENIZED_ROWS).astype(int))
        rows = original_rows(self.source, index.tolist())
        return uncut_lengths(self.context.tokens, rows, self.run.settings.text_column)

    @cached_property
    def texts(self) -> list[tuple[int, str]]:
        """The index of each of the first sampled rows, and its text without special tokens."""
        assert self.marks is not None
        texts = []
        for side in filter(None, (self.marks, self.marks.source)):
            fitting = np.count_nonzero(np.cumsum(side.end - side.start) <= _DECODED_TOKENS)
            for row in side.occurrences(Fact.ROW)[: np.clip(fitting, _FEWEST_TEXTS, _MOST_TEXTS)]:
                texts.append((row.index, self.context.tokens.words(row.real_ids[:_DECODED_TOKENS])))
        return texts

    @cached_property
    def _sample_tally(self) -> Tally:
        assert self.marks is not None
        return Tally.of(self.marks)
