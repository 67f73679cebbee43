"""When a run is read, judged and stopped. `watch` and the callback both stand on this."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from torch import Tensor

from safepad.checks.history import History
from safepad.checks.registry import Reads
from safepad.checks.summary import report_on
from safepad.live.announcer import Announcer
from safepad.live.comparing import Comparison
from safepad.live.head import head_of
from safepad.live.monitor import Monitor
from safepad.live.parts import parts_of
from safepad.live.steps import LIVE_BATCHES
from safepad.live.tap import Arguments, Pass, Tap
from safepad.read.gather import gather
from safepad.read.ranks import Ranks
from safepad.read.run import Run
from safepad.report.exceptions import Guard, SafePadError
from safepad.report.findings import Report, Severity

#: After the first batches, a sharded output layer is gathered for one in this many.
_GATHER_EVERY = 16
_READING = "reading the steps"
_NO_STEP = "no step was read"
_ALONE = "they are not watched, or came late, so the rows and metrics are this one's alone"


def require_level(fail_on: object) -> None:
    if fail_on not in ("error", "warning", None):
        raise ValueError(f"fail_on must be 'error', 'warning' or None, not {fail_on!r}.")


class Watcher:
    """Every rank must make one, and call `start`, `before_update` and `end_step` as the others do.

    Collective calls are never made under the guard, so that a failure on one rank cannot leave
    the others waiting. Ranks may make different numbers of passes in a step, so they meet only
    at their very first pass and between steps.
    """

    def __init__(
        self,
        run: Run,
        guard: Guard,
        ignore: frozenset[str],
        fail_on: Severity | None,
        *,
        changes_inputs: bool = True,
        measures: bool = True,
    ) -> None:
        self.run, self.guard, self.ranks = run, guard, Ranks.of_this_run()
        self.announcer = Announcer(self.ranks.rank, guard, ignore)
        #: Called before each call of the model. The call is empty if it makes no gradient.
        self.on_call: Callable[[Arguments], None] = lambda call: None
        self.cleanup = ExitStack()
        self.passes = self.updates = self._calls = self._backwards = 0
        self.error: SafePadError | None = None
        self.comparison: Comparison | None = None
        self.monitor: Monitor | None = None
        self._fail_on, self._ignore = fail_on, ignore
        self._other_ranks, self._last_call = list[Report](), Arguments()
        self.tap: Tap | None = None
        self._head_copy: list[tuple[Tensor, Tensor]] = []
        stored, suspects = gather(run, self.ranks, guard), set[str]()
        if stored is not None:
            if not run.has_trainer and stored.splits and stored.splits[0].live:
                stored = replace(stored, splits=(replace(stored.splits[0], unread=_NO_STEP),))
            self.comparison = Comparison(stored, ignore, guard, changes_inputs)
            with guard(_READING):
                suspects = self.comparison.suspects()
                if measures:
                    self.monitor = Monitor(self.comparison, self.announcer)
                if run.model is not None:
                    self.tap = Tap(parts_of(run.model, stored.tokens.size), self)
                    self.cleanup.callback(self.tap.remove)
        states = self.ranks.gather((self.tap is not None, self._reads_steps, suspects))
        self._in_step = all(is_tapped for is_tapped, _, _ in states)
        self._any_rank_reads = self._in_step and any(reads for _, reads, _ in states)
        self._suspects = set[str]().union(*(codes for _, _, codes in states))
        if self.ranks.is_alone:
            self.announcer.skip("the other processes", _ALONE)

    def start(self) -> None:
        self.judge(together=True)
        decide = self.comparison is not None and self._reads_steps and self.comparison.steps.decide
        awaits = any(self.ranks.gather(decide))
        # A warning about rows may be an error that the loss has yet to confirm or to correct.
        of_model = [one for one in self.announcer.report.findings if one.split is None]
        self._enforce(errors_only=awaits and not any(f.reaches(self._fail_on) for f in of_model))
        if not awaits:
            self.announcer.announce()

    def before_forward(self, call: Arguments) -> None:
        self.on_call(call)
        if not call or self.tap is None or self.tap.is_off or self.comparison is None:
            return
        self._calls += 1
        self._last_call = {} if self.announcer.printed else call
        steps, crashes = self.comparison.steps, False
        with self.guard(_READING):
            if self._calls == 1 and self._fail_on:
                self._head_copy = self.tap.parts.copy_of_early_weights()
            if self.monitor is not None:
                self.monitor.sums.add_call(call)
            if steps.wants_more and self.tap.parts.backbone is None:
                steps.add_call(call, with_labels=True)
            crashes = steps.wants_more and steps.decide and self.comparison.would_crash(call)
        together = self._calls == 1 and self._any_rank_reads
        if any(self.ranks.gather(crashes)) if together else crashes:
            self.judge(together=together)
            self._enforce(errors_only=True)
            if not self.announcer.report.ok:  # The pass will be the run's last.
                self.announcer.announce()

    def on_failure(self) -> None:
        """The report may say why the forward pass failed."""
        if self.comparison is not None and not self.announcer.printed:
            with self.guard(_READING):
                if self._last_call and self._reads_steps and not self.comparison.steps.count:
                    self.comparison.steps.add_call(self._last_call, with_labels=True)
            self.judge()
            self.announcer.print_once()

    def on_gradient(self, done: Pass, gradient: Tensor) -> None:
        assert self.tap is not None and self.comparison is not None
        self.passes += 1
        is_due = self.passes <= LIVE_BATCHES or self.passes % _GATHER_EVERY == 0
        steps, may_gather = self.comparison.steps, self._in_step and not self.ranks.is_alone
        with self.guard(_READING):
            head = head_of(self.tap.parts, gradient.shape[-1], is_due and may_gather)
            if steps.wants_more and (head or is_due):
                steps.has_generated = self.tap.has_generated
                steps.add_pass(done, gradient, head)
            if self.monitor is not None:
                self.monitor.sums.stops_are_cut_off = steps.stops_are_cut_off
                self.monitor.sums.add_pass(done, gradient, head, is_due, not self.run.has_trainer)

    def after_gradients(self) -> None:
        """Some optimizers change weights during the backward pass, so errors are raised here."""
        assert self.comparison is not None
        with self.guard(_READING):
            self.comparison.steps.end_backward()
        self._backwards += 1
        together = self._any_rank_reads and self._backwards == 1
        if together or (not self.updates and self.ranks.size == 1 and self.comparison.has_doubled):
            self.judge(together=together)
            self._enforce()
        self._head_copy = []

    def before_update(self) -> None:
        if self.error is not None:  # A loss or a step has caught it, to skip the batch.
            raise self.error
        if self.tap is not None:
            self.tap.settle()
        if not self.updates or (self._suspects and self._any_rank_reads):
            self.judge(together=True)
            self._enforce()
            self.announcer.announce()

    def end_step(self) -> None:
        self.updates += 1
        if self.tap is not None:
            self.tap.settle()
        if self._any_rank_reads:
            assert self.comparison is not None  # Every rank has a tap.
            states = self.ranks.gather((self._reads_steps, self.comparison.has_doubled))
            self._any_rank_reads = any(reads for reads, _ in states)
            if any(has_doubled for _, has_doubled in states) or not self._any_rank_reads:
                self.judge(together=True)
        if self.updates == 1 and self.comparison is not None:
            first = History(first_loss=self.comparison.steps.first_loss)
            self.announcer.judge(Reads.HISTORY, first)

    def judge(self, *, together: bool = False) -> None:
        """Bring the report up to date. If `together`, every rank must call this."""
        if self.comparison is None:
            own = report_on(None, self.run, self._ignore, self.guard)
        else:
            own = self.comparison.report()
        if together:
            self._other_ranks = self.ranks.gather(own)
            del self._other_ranks[self.ranks.rank % self.ranks.size]
        self.announcer.replace([own, *self._other_ranks])

    @property
    def _reads_steps(self) -> bool:
        return self.tap is not None and bool(self.comparison and self.comparison.steps.wants_more)

    def _enforce(self, *, errors_only: bool = False) -> None:
        """Once a weight has changed, only an error that the dataset foretold stops the run."""
        level = self._fail_on and "error" if errors_only or self.updates else self._fail_on
        faults = {one.code for one in self.announcer.report.findings if one.reaches(level)}
        if faults & self._suspects if self.updates else faults:
            self.cleanup.close()
            if self.passes and self.run.model is not None:
                self.run.model.zero_grad()  # The output layer has had its gradient already.
            for weight, before in self._head_copy:
                weight.data.copy_(before)
            self.announcer.print_once()
            self.error = SafePadError(self.announcer.report, self.updates)
            raise self.error
