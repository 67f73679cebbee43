"""The evidence about a run, kept up to date with the batches that the run really trains on."""

from collections.abc import Mapping
from dataclasses import replace
from enum import Enum, auto
from typing import Any

from safepad.checks.judge import judge_run, once_each
from safepad.checks.registry import Reads
from safepad.live.label_watch import Tensors, TrainedBatch
from safepad.model.objective import Objective
from safepad.model.structure import computes_own_loss
from safepad.read.evidence import Evidence
from safepad.read.gather import gather
from safepad.read.marked_sample import with_sample
from safepad.read.ranks import Ranks
from safepad.read.run import TRAIN, Run
from safepad.read.sample import Batch, Sample
from safepad.read.split import Split
from safepad.report.findings import Finding
from safepad.report.guard import Guard

_LIVE_BATCHES = 32


class _Loss(Enum):
    """What a loss function of the user's own was seen to do with a batch."""

    #: It does not train on the model's own loss, so nothing is known of its labels.
    UNKNOWN = auto()
    #: It left this batch as it was, but it may correct another.
    LEFT_ONE = auto()
    PASSES_ON = auto()
    CHANGES = auto()


class LiveEvidence:
    """A stream is read as the run reads it. So is any data whose batches `compute_loss` changes.

    Every rank must make the same calls in the same order, or the run hangs.
    """

    def __init__(self, run: Run, ranks: Ranks, guard: Guard) -> None:
        self._ranks, self._guard = ranks, guard
        self.evidence = gather(run, ranks, guard)
        #: Findings about the stored rows that still hold, once those are no longer read.
        self.kept: list[Finding] = []
        #: There is evidence that was not yet judged.
        self.has_news = True
        self._live, self._reads_at_model = Sample(), False
        is_live = self._training_set is not None and self._training_set.live
        states = ranks.gather((is_live, self._may_show_labels(run)))
        self._batches_left = _LIVE_BATCHES if any(live for live, _ in states) else 0
        #: The run has a loss function of its own, and what that does is still to be seen.
        self.doubts_loss = all(may_show for _, may_show in states)

    @property
    def reads_batches(self) -> bool:
        """Whether `read_batch` wants the next batch, as the dataloader gives it."""
        return self._batches_left > 0 and not self._reads_at_model

    @property
    def watches_labels(self) -> bool:
        """Whether `read_trained` wants the next batch, as the model gets it."""
        return self.doubts_loss or (self._reads_at_model and self._batches_left > 0)

    def stop(self) -> None:
        self._batches_left, self.doubts_loss = 0, False

    def read_batch(self, inputs: Any) -> None:
        self._batches_left -= 1
        self.has_news = True
        with self._guard("reading a live batch"):
            split = self._training_set
            if split is None or not split.live or inputs is None:
                return
            if split.holds_prompts and "input_ids" not in inputs:
                assert split.source.collator is not None
                inputs = split.source.collator(_as_rows(inputs))
            self._live = _with_batch(self._live, inputs)

    def read_trained(self, batch: TrainedBatch | None, has_faults: bool) -> None:
        if self.doubts_loss:
            loss = _Loss.UNKNOWN
            with self._guard("reading a live batch"):
                loss = self._loss_seen(batch, has_faults)
            self._settle(set(self._ranks.gather(loss)), batch)
        if self._reads_at_model:
            self.read_batch(batch and batch.columns)

    def current(self) -> Evidence | None:
        """The evidence, with every batch that was read so far."""
        self.has_news = False
        with self._guard("reading a live batch"):
            split = self._training_set
            if self.evidence is not None and split is not None and self._live.batches:
                splits = (with_sample(split, self._live), *self.evidence.splits[1:])
                self.evidence = replace(self.evidence, splits=splits)
        return self.evidence

    @property
    def _training_set(self) -> Split | None:
        splits = self.evidence.splits if self.evidence else ()
        return splits[0] if splits and splits[0].source.name == TRAIN else None

    def _may_show_labels(self, run: Run) -> bool:
        may_show = False
        with self._guard("reading the run"):
            is_own = run.settings.own_loss and run.settings.objective is not Objective.ONLINE_RL
            may_show = is_own and not computes_own_loss(run.model)
        return may_show and self._training_set is not None

    def _loss_seen(self, batch: TrainedBatch | None, has_faults: bool) -> _Loss:
        if batch is None or self.evidence is None:
            return _Loss.UNKNOWN
        if not (batch.same_labels and batch.same_inputs):
            # What is watched of a batch is too little to read a preference pair from.
            compares = self.evidence.run.settings.objective.compares_answers
            return _Loss.UNKNOWN if compares else _Loss.CHANGES
        if batch.is_unread:
            return _Loss.PASSES_ON
        if has_faults:
            # A loss that lets a fault through does not correct its batches.
            evidence = evidence_of_batch(self.evidence, batch.columns)
            faults, _ = judge_run(evidence, self._guard, (Reads.LABELS,))
            if any(fault.finding.reaches("error") for fault in faults):
                return _Loss.PASSES_ON
        return _Loss.LEFT_ONE

    def _settle(self, seen: set[_Loss], batch: TrainedBatch | None) -> None:
        if seen == {_Loss.LEFT_ONE}:
            return
        self.doubts_loss, self.has_news = False, True
        if _Loss.UNKNOWN in seen:
            return
        if _Loss.CHANGES in seen:
            self._live, self._batches_left, self._reads_at_model = Sample(), _LIVE_BATCHES, True
        with self._guard("reading a live batch"):
            assert self.evidence is not None and batch is not None
            if not self._reads_at_model:
                self.evidence = _with_known_loss(self.evidence)
                return
            if batch.same_inputs:
                self.kept = once_each(judge_run(self.evidence, self._guard, (Reads.ROWS,))[0])
            stream = _as_stream(self.evidence)
            self.evidence = replace(stream, run=replace(stream.run, changes_batches=True))


def evidence_of_batch(evidence: Evidence, columns: Tensors) -> Evidence:
    """The evidence, as if the run had only this batch."""
    stream = _as_stream(evidence)
    return replace(stream, splits=(with_sample(stream.splits[0], _with_batch(Sample(), columns)),))


def _with_known_loss(evidence: Evidence) -> Evidence:
    run = replace(evidence.run, settings=replace(evidence.run.settings, own_loss=False))
    splits = tuple(replace(split, run=run) for split in evidence.splits)
    return replace(evidence, run=run, splits=splits)


def _as_stream(evidence: Evidence) -> Evidence:
    """Stored rows, those for evaluation too, say nothing of the labels that the model gets."""
    evidence = _with_known_loss(evidence)
    split = evidence.splits[0]
    context = replace(split.context, task=evidence.stated_task)
    return replace(evidence, splits=(replace(split, context=context, live=True, scan=None),))


def _with_batch(sample: Sample, inputs: Any) -> Sample:
    batch = Batch.of([], {}, inputs)
    size = min((len(column.lengths) for column in batch.collated.values()), default=0)
    batch = replace(batch, index=list(range(sample.tried, sample.tried + size)))
    return Sample((*sample.batches, batch), (), sample.tried + size)


def _as_rows(batch: Any) -> list[Any]:
    """Online DPO collates its prompts into columns, and GRPO leaves them as rows."""
    if isinstance(batch, Mapping):
        return [{"prompt": prompt} for prompt in batch.get("prompt", ())]
    return list(batch)
