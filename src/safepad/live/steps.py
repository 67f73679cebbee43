"""What the first training steps show."""

from dataclasses import replace

import torch
from torch import Tensor

from safepad.checks.history import FirstLoss
from safepad.live import trained_rows
from safepad.live.head import Head, Targets
from safepad.live.tap import Arguments, Pass
from safepad.live.targets import TargetReader, last_in_row
from safepad.model.objective import Objective
from safepad.read.evidence import Evidence
from safepad.read.run import TRAIN
from safepad.read.sample import Batch
from safepad.report.errors import Unavailable
from safepad.report.findings import Finding
from safepad.rows.schema import IGNORE

LIVE_BATCHES = 32
#: A label is likely if at most this share of the vocabulary has a higher score.
_LIKELY_RANK = 0.05
#: Fewer rows than this may be a rare case that the first batch happens to hold.
_FEWEST_ROWS = 3
ZERO_GRADIENT = "the gradient has been 0 at every position"
_NO_GRADIENT = (
    "no gradient has reached the model's last hidden states. They are hidden by "
    "torch.compile(fullgraph=True), by a call with no token ids, and by a model that is not from "
    "transformers and does not end in one call of an nn.Linear"
)


class FirstSteps:
    """Collects the rows of as many batches as it takes to know what the run trains."""

    def __init__(self, stored: Evidence) -> None:
        self.stored, settings = stored, stored.run.settings
        train = next((one for one in stored.splits[:1] if one.source.name == TRAIN), None)
        is_own = settings.own_loss and settings.objective is not Objective.ONLINE_RL
        #: The rows that were read ahead do not tell what is trained, so the steps must.
        self.decide = train is not None and (train.live or is_own)
        # Stock code can shift labels twice too, and one batch shows that.
        has_labels = train is not None and settings.objective is Objective.LABELS
        self._wanted = LIVE_BATCHES if self.decide else int(has_labels)
        #: Batches whose labels come from the gradient, and those known only as the model got them.
        self.labelled: list[Batch] = []
        self.given: list[Batch] = []
        self._first_call: Arguments | None = None
        self.first_loss: FirstLoss | None = None
        #: Why the labels of a step could not be read, or their targets not be named.
        self.problem: str | None = _NO_GRADIENT
        #: Some tokens are made less likely, as in DPO and online RL.
        self.is_signed = False
        self.has_generated = False
        #: Rows are trained to end on a stop token that is not among their inputs.
        self.stops_are_cut_off = False
        self._passes: list[tuple[Pass, Tensor]] = []

    @property
    def count(self) -> int:
        return len(self.labelled) + len(self.given)

    @property
    def wants_more(self) -> bool:
        return self.count < self._wanted

    def evidence(self) -> Evidence | None:
        if not self.count:
            return None
        batches = self.labelled or self.given
        evidence = trained_rows.evidence_of(batches, self.stored, bool(self.labelled))
        return replace(evidence, call=self._first_call)

    def may_be_chance(self, finding: Finding) -> bool:
        """Whether so few rows, or rows that the model wrote itself, could show this by accident."""
        if finding.count is None or finding.out_of is None or finding.severity == "info":
            return False
        is_warning, is_few = (
            finding.severity == "warning",
            finding.count < min(_FEWEST_ROWS, finding.out_of),
        )
        if not self.is_signed or self.stored.run.settings.objective.compares_answers:
            return is_warning and is_few and finding.code.startswith(("stop-", "no-"))
        # Completions may be cut, and may hold any token.
        if is_warning:
            return self.has_generated or finding.count < 0.9 * finding.out_of
        return is_few and finding.code == "pad-in-loss"

    def add_call(self, call: Arguments, with_labels: bool) -> None:
        self._first_call = self._first_call or call
        self.given.append(trained_rows.given_batch(call, with_labels))

    def add_pass(self, done: Pass, gradient: Tensor, head: Head | None) -> None:
        try:
            targets, sample = TargetReader(done, gradient, head, self.stored.tokens).read()
        except Unavailable as reason:
            self.problem = self.problem if self.labelled else str(reason)
            self.add_call(done.call, with_labels=not self.stored.run.settings.own_loss)
            return
        self._first_call = self._first_call or done.call
        unnamed = "the output layer is sharded or quantized, so targets could not be named"
        self.problem = None if head else unnamed
        self._note_stops(done, targets)
        if sample is not None:
            self.is_signed |= int(sample.is_pushed_away.sum()) > 1
            if not self.count and head is not None and self.stored.task != "seq2seq":
                self.first_loss = self._first_loss(sample, len(head.weight))
        for _, earlier in (one for one in self._passes if torch.equal(one[0].ids, done.ids)):
            # Each of two passes over one batch may train what the other leaves out.
            earlier.copy_(earlier.where(earlier != IGNORE, targets))
            return
        self._passes.append((done, targets))

    def end_backward(self) -> None:
        passes, self._passes = self._passes, []
        for done, targets in passes:
            rows = self._rows_to_judge(done, targets, is_piece=len(passes) > 1)
            if rows.any():
                self.labelled.append(self._batch(done, targets, rows))
            elif not self.labelled:
                self.problem = ZERO_GRADIENT

    def _batch(self, done: Pass, targets: Tensor, rows: Tensor) -> Batch:
        if self.stored.run.settings.objective is Objective.ONLINE_RL:
            return trained_rows.prompt_batch(done, targets)
        if self.stored.task == "seq2seq":
            return trained_rows.seq2seq_batch(done, targets, rows)
        return trained_rows.causal_batch(done, targets, rows, self.stored.tokens)

    def _rows_to_judge(self, done: Pass, targets: Tensor, is_piece: bool) -> Tensor:
        """A row with no gradient may have no labels, or only a weight or an advantage of 0."""
        is_trained = (targets != IGNORE).any(1)
        if is_piece or self.is_signed:
            return is_trained
        run, labels = self.stored.run, done.call.get("labels")
        if run.has_trainer and run.settings.objective is Objective.LABELS and is_trained.any():
            return torch.ones_like(is_trained)
        if labels is not None and len(labels) == len(targets):
            return torch.logical_or(is_trained, (labels == IGNORE).flatten(1).all(1).cpu())
        # Beside rows that are trained, one that lacks its stop token has lost its answer to a cut.
        # But a sampled answer that was cut may have earned no reward.
        is_cut = ~torch.isin(done.ids.cpu(), self._stops).any(1)
        may_be_weighted = run.has_trainer or self.has_generated
        return is_trained | (is_cut & is_trained.any() & (not may_be_weighted))

    def _note_stops(self, done: Pass, targets: Tensor) -> None:
        is_stop = last_in_row(targets != IGNORE) & torch.isin(targets, self._stops)
        is_given = torch.isin(done.ids.cpu()[:, 1:], self._stops) & is_stop[:, :-1]
        self.stops_are_cut_off |= 2 * int(is_stop.sum() - is_given.sum()) > len(targets) or (
            self.stored.task == "seq2seq" and bool(is_stop.any())
        )

    @property
    def _stops(self) -> Tensor:
        return torch.tensor(sorted(self.stored.tokens.stops), dtype=torch.long)

    def _first_loss(self, sample: Targets, vocabulary: int) -> FirstLoss:
        return FirstLoss(
            losses=tuple(sample.loss.tolist()),
            is_likely=tuple((sample.rank <= _LIKELY_RANK * vocabulary).tolist()),
            vocabulary=vocabulary,
            favourite=self.stored.tokens.name(int(sample.top.mode().values)),
        )
