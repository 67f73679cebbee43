"""All that is known of one split: the scan nominates rows, and the collator confirms them."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from safepad.evidence.facts import Count, Fact, Marks, Sighting, Tally
from safepad.evidence.layouts import infer_task, read_rows
from safepad.evidence.marking import Lens, mark
from safepad.evidence.rows import Rows
from safepad.evidence.run import Run, Source
from safepad.evidence.sample import Batch, Sample, locate
from safepad.tokens import IGNORE

UNKNOWN_LAYOUT = "the batches have a layout that safepad does not know"


@dataclass
class Split:
    source: Source
    lens: Lens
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

    def judge_sample(self, run: Run) -> None:
        """Set `marks` and `stored` from the batches so far, or say in `unread` why not."""
        batches, self.marks, self.unread = self.sample.batches, None, None
        if not batches:
            self.unread = "no batch could be made"
            return
        if self.lens.task is None and run.settings.rollout_stops is None:
            uncollated = self.source.collator is None
            names, columns = set(batches[0].names), batches[0].collated
            task = infer_task(names, columns, self.lens.tokens, run, uncollated)
            self.lens = replace(self.lens, task=task)
        pairs = [self._read(batch, run) for batch in batches]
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

    def _read(self, batch: Batch, run: Run) -> tuple[Rows | None, Rows | None]:
        task, index = self.lens.task, np.array(batch.index)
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
