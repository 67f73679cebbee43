"""All that is known of one split: the scan nominates rows, and the collator confirms them."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from safepad.collate.columns import LOSS_MASKS
from safepad.evidence.facts import Count, Fact, Marks, Sighting, Tally
from safepad.evidence.layouts import infer_task, read_rows
from safepad.evidence.marking import Lens, mark
from safepad.evidence.rows import Rows
from safepad.evidence.run import Run, Source
from safepad.evidence.sample import Batch, Failure, Sample, blames_pad, locate
from safepad.evidence.text import (
    CHAT_COLUMNS,
    Decoded,
    decoded,
    original_rows,
    uncut_lengths,
    unknown_characters,
)
from safepad.tokens import IGNORE

UNKNOWN_LAYOUT = "the batches have a layout that safepad does not know"
_RETOKENIZED_ROWS = 1000
_DECODED_ROWS = 32


@dataclass
class Split:
    source: Source
    lens: Lens
    run: Run
    sample: Sample = field(default_factory=Sample)
    #: Every stored row, where they could be scanned.
    scan: Tally | None = None
    #: The sampled rows, as stored and as collated.
    stored: Marks | None = None
    marks: Marks | None = None
    #: Why there are no `marks`.
    unread: str | None = None
    #: It is read only as the run reads it.
    live: bool = False
    _sampled: Tally = field(default_factory=Tally)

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
    def collator_name(self) -> str:
        collator = self.source.own_collator
        return getattr(collator, "__name__", type(collator).__name__)

    @property
    def collator_may_mask_by_id(self) -> bool:
        collator = self.source.own_collator
        library = str(getattr(collator, "__module__", "")).partition(".")[0]
        return collator is not None and library not in ("safepad", "trl")

    @property
    def collator_fix(self) -> str:
        model = "" if self.lens.task in (None, "causal") else ", model"
        return f"data_collator=SafePadCollator(tokenizer{model})"

    @property
    def holds_prompts(self) -> bool:
        """Whether the model completes these rows, so that they have no labels to judge."""
        completes = self.source.generates and self.lens.task == "causal"
        return completes or self.run.settings.rollout_stops is not None

    @property
    def failures(self) -> list[Failure]:
        """Those that a missing pad token does not explain."""
        has_pad = self.lens.tokens.pad is not None
        return [one for one in self.sample.failures if has_pad or not blames_pad(one.error)]

    @property
    def is_packed(self) -> bool:
        """Whether a batch's row holds several documents with no mask between them."""
        assert self.marks is not None
        columns = [batch.collated for batch in self.sample.batches]
        return all("position_ids" in one and "attention_mask" not in one for one in columns) and (
            len(self.marks.rows) > sum(len(one["position_ids"].lengths) for one in columns)
        )

    def count(self, fact: Fact, among: Fact = Fact.ROW) -> Count:
        """Over every row if the collator leaves this fact as it is stored, else over the sample."""
        tally = self.tally_for(fact)
        partial = tally is not self.scan and self.sample.tried != self.size
        return Count(tally.counts[fact], tally.counts[among], tally.examples.get(fact, []), partial)

    def tally_for(self, fact: Fact) -> Tally:
        assert self.marks is not None
        if self.scan is not None and self.stored is not None:
            before, after = (m.rows.index[m.rows_with(fact)] for m in (self.stored, self.marks))
            if np.array_equal(np.sort(before), np.sort(after)) and self.scan.counts[Fact.ROW]:
                return self.scan
        return self._sampled

    def sightings(self, fact: Fact) -> list[Sighting]:
        assert self.marks is not None
        return sorted(self.marks.sightings(fact), key=lambda sighting: sighting.index)

    def is_stored(self, fact: Fact) -> bool:
        """Whether the rows show `fact` before they are collated."""
        return self.stored is not None and len(self.stored.rows_with(fact)) > 0

    @property
    def longest(self) -> int:
        return self.tally_for(Fact.OPEN_LONGEST).longest

    @property
    def holds_blocks(self) -> bool:
        """Whether the rows are equal pieces of a long text, rather than answers that were cut."""
        longest, cut = self.count(Fact.LONGEST), self.count(Fact.OPEN_LONGEST)
        if longest.share < 0.9 or cut.share < 0.1 or self.lens.task == "seq2seq":
            return False
        has_inner_stops = self.count(Fact.STOPLESS_LONGEST).share < cut.share
        prompted = self.sightings(Fact.PROMPT_MASKED)
        starts_anywhere = has_inner_stops and len({row.token for row in prompted}) > 1
        if self.count(Fact.PROMPT_MASKED).share >= 0.95 and not starts_anywhere:
            return False
        settings = self.run.settings
        if self.longest == settings.max_length and not settings.splits_documents:
            return has_inner_stops and self.length_that_keeps(0.99) is None
        closed = self.count(Fact.CLOSED)
        closed_shorter = closed.count - round(closed.total * (longest.share - cut.share))
        return has_inner_stops or (cut.share >= 0.5 and closed_shorter <= 1)

    def length_that_keeps(self, share: float) -> int | None:
        """The max_length at which this share of rows is whole, if their text is at hand."""
        lengths = self.uncut_lengths
        return int(np.quantile(lengths, share, method="higher")) if lengths else None

    @cached_property
    def uncut_lengths(self) -> list[int] | None:
        index = np.unique(np.linspace(0, (self.size or 1) - 1, _RETOKENIZED_ROWS).astype(int))
        rows = original_rows(self.source, index.tolist())
        return uncut_lengths(self.lens.tokens, rows, self.run.settings.text_column)

    def unknown_characters(self, index: list[int]) -> list[str]:
        return unknown_characters(self.lens.tokens, original_rows(self.source, index))

    @property
    def has_conversations(self) -> bool:
        """Whether the trainer made these rows from conversations, with the chat template."""
        rows = original_rows(self.source, [0])
        return any(isinstance(row.get(name), list) for row in rows for name in CHAT_COLUMNS)

    @cached_property
    def texts(self) -> list[Decoded]:
        assert self.marks is not None
        sides = [self.marks.source] if self.marks.source else []
        rows = [row for m in (self.marks, *sides) for row in m.sightings(Fact.ROW)[:_DECODED_ROWS]]
        return [decoded(self.lens.tokens, row.index, row.real_ids) for row in rows]

    def contains(self, text: str) -> bool:
        return any(text in row.words for row in self.texts)

    def judge_sample(self) -> None:
        """Set `marks` and `stored` from the batches so far, or say in `unread` why not."""
        run, batches, self.marks, self.unread = self.run, self.sample.batches, None, None
        vars(self).pop("texts", None)
        if not batches:
            self.unread = "no batch could be made"
            return
        if self.lens.task is None and run.settings.rollout_stops is None:
            uncollated = self.source.collator is None
            names, columns = set(batches[0].names), batches[0].collated
            task = infer_task(names, columns, self.lens.tokens, run, uncollated)
            self.lens = replace(self.lens, task=task)
        if self.lens.task == "causal" and not self._labels_line_up_with_ids():
            self.lens = replace(self.lens, task=None)
        pairs = [self._read(batch) for batch in batches]
        collated = [rows for rows, _ in pairs if rows is not None]
        if len(collated) < len(pairs):
            self.unread = f"{UNKNOWN_LAYOUT} (columns: {self.batch_names})"
            return
        self.marks = mark(Rows.joined(collated), self.lens)
        stored = [rows for _, rows in pairs if rows is not None]
        if len(stored) == len(pairs):
            self.stored = mark(Rows.joined(stored), self.lens)
            if len(self.stored.rows) == len(self.marks.rows) and self.marks.rows.labels is not None:
                lost = self.stored.flags(Fact.PROMPT_MASKED) & self.marks.flags(Fact.LABELLED)
                lost &= ~self.marks.flags(Fact.PROMPT_MASKED)
                # A collator that cuts the prompt off has not lost its mask.
                lost &= self.marks.end - self.marks.start >= self.stored.end - self.stored.start
                self.marks.add_rows(Fact.MASK_LOST, lost, self.marks.start)
        self._sampled = Tally.of(self.marks)

    def _labels_line_up_with_ids(self) -> bool:
        names, settings = set(self.batch_names), self.run.settings
        if self.lens.shape.takes_shifted_labels or "shift_labels" in names:
            return False
        # With no labels, a loss of the user's own need not be about the next token at all.
        unlabelled = names.isdisjoint(("labels", *LOSS_MASKS)) and not settings.compares_answers
        return not (settings.own_loss and unlabelled)

    def _read(self, batch: Batch) -> tuple[Rows | None, Rows | None]:
        run, task, index = self.run, self.lens.task, np.array(batch.index)
        stored = read_rows(batch.stored, index, task, run.settings)
        rows = read_rows(batch.collated, index, task, run.settings)
        if rows is not None and "position_ids" in batch.names and rows.attended is None:
            rows = _without_filler_documents(rows)
        if rows is not None and stored is not None and self.source.collator is not None:
            source = rows.source
            if source is not None and stored.source is not None:
                source = locate(source, stored.source, self.lens.tokens, targets=False)
            rows = locate(rows, stored, self.lens.tokens, targets=task == "seq2seq")
            rows = replace(rows, source=source)
        return rows, stored

    def coverage(self) -> dict[str, Any]:
        return {
            "split": self.source.name,
            "rows": self.size,
            "scanned": self.size if self.scan is not None and self.marks is not None else 0,
            "sampled": self.sample.tried if self.marks is not None else 0,
        }


def _without_filler_documents(rows: Rows) -> Rows:
    """A packed row's padding has positions of its own, and so reads as one more document."""
    if rows.labels is None or not len(rows.ids):
        return rows
    begins, ends = rows.offsets[:-1], rows.offsets[1:]
    varied = np.minimum.reduceat(rows.ids, begins) != np.maximum.reduceat(rows.ids, begins)
    keep = varied | np.logical_or.reduceat(rows.labels != IGNORE, begins)
    unequal = None if rows.unequal is None else rows.unequal[keep]
    return replace(rows.between(begins[keep], ends[keep]), index=rows.index[keep], unequal=unequal)
