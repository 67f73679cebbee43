"""Reading a run as it trains. `watch` and the callback both stand on this."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from safepad.checks.history import History, Log
from safepad.checks.judge import judge_run, judge_subject, once_each
from safepad.checks.registry import Reads
from safepad.checks.summary import report_on
from safepad.experiments.output_rows import stop_row_is_frozen
from safepad.live.announcer import Announcer
from safepad.live.comparing import CRASHES, Comparison
from safepad.live.head import head_of
from safepad.live.metrics import STOP_PROB, Sums, metrics_of
from safepad.live.parts import Parts, parts_of
from safepad.live.steps import FirstSteps
from safepad.live.tap import Call, Pass, Tap
from safepad.live.targets import gradient_sizes
from safepad.live.trained_rows import evidence_of, given_batch
from safepad.model.objective import GENERATING, Objective
from safepad.read.evidence import Evidence
from safepad.read.gather import gather
from safepad.read.lengths import holds_blocks
from safepad.read.ranks import Ranks
from safepad.read.run import TRAIN, Run
from safepad.report.exceptions import SafePadError
from safepad.report.findings import Finding, Report, Severity, mark_incomplete, merge
from safepad.report.guard import Guard
from safepad.report.skip import Skip

LIVE_BATCHES = 32
#: After those, a sharded output layer is gathered for one batch in this many.
_GATHER_EVERY = 16
#: float16 training skips its first steps while the loss scale settles.
_SCALING_STEPS = 32
_ALONE = "they are not watched, or came late, so the rows and metrics are this one's alone"


def require_level(fail_on: object) -> None:
    if fail_on not in ("error", "warning", None):
        raise ValueError(f"fail_on must be 'error', 'warning' or None, not {fail_on!r}.")


class Watcher:
    """Every rank must make one, and call `start` and `end_step`, or the run hangs.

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
        #: None once a weight may have changed.
        self.fail_on = fail_on
        self.announcer = Announcer(self.ranks, guard, ignore)
        stored = gather(run, self.ranks, guard)
        if stored is not None and not run.has_trainer and stored.splits and stored.splits[0].live:
            stored = replace(stored, splits=(replace(stored.splits[0], unread="no step was read"),))
        self.evidence = self.stored = stored
        self.history = History(0, objective=run.settings.objective)
        #: More readers of the run. Each has `see(call)`, `findings()` and `close()`.
        self.companions: list[Any] = []
        #: Called before each forward pass, ahead of the reading.
        self.on_call: Callable[[], None] = lambda: None
        self.calls = self.passes = 0
        self.error: SafePadError | None = None
        self.sums = Sums(self.stored.tokens) if self.stored and measures else None
        self._ignore, self._seen = ignore, Counter[str]()
        self._crashes: list[Finding] = []
        self._other_ranks: list[Report] = []
        self._own = Report()
        #: What `_own` was made from: the number of batches and of crashes, and any problem.
        self._judged: tuple[int, int, str | None] = (0, -1, None)
        self._has_met_in_backward = self._is_closed = False
        self._last_call: Call | None = None
        self._parts: Parts | None = None
        self._tap: Tap | None = None
        self.steps: FirstSteps | None = None
        self._comparison = (
            Comparison(self.stored, ignore, guard, changes_inputs) if self.stored else None
        )
        with guard("reading the steps"):
            self._attach()
        states = self.ranks.gather((self._tap is not None, self.reads_steps))
        self._in_step = all(is_tapped for is_tapped, _ in states)
        self._any_rank_reads = self._in_step and any(reads for _, reads in states)
        if self.ranks.is_alone:
            self.announcer.add(skipped=[Skip("the other processes", _ALONE)])

    @property
    def reads_steps(self) -> bool:
        return self.steps is not None and self.steps.wants_more

    @property
    def awaits_first_step(self) -> bool:
        """Whether the rows that were read ahead do not tell what is trained."""
        return self.steps is not None and self.steps.wanted == LIVE_BATCHES

    def start(self) -> None:
        self.judge(together=True)
        awaits = any(self.ranks.gather(self.awaits_first_step))
        # A warning about rows may be an error that the loss has yet to confirm or to correct.
        of_model = [one for one in self.announcer.report.findings if one.split is None]
        is_certain = not awaits or any(one.reaches(self.fail_on) for one in of_model)
        self._enforce(self.fail_on if is_certain else self.fail_on and "error")
        if not awaits:
            self.announcer.announce()

    def before_forward(self, call: Call) -> None:
        self.on_call()
        if self._is_closed:
            return
        self.calls += 1
        self._last_call = None if self.announcer.printed else call
        known = len(self._crashes)
        with self.guard("reading the steps"):
            for companion in self.companions:
                companion.see(call)
            if self.sums is not None and self._is_measured(self.passes + 1):
                self.sums.add_call(call)
            if self.reads_steps:
                self._read_call(call)
        crashes, together = len(self._crashes) > known, self.calls == 1 and self._any_rank_reads
        if any(self.ranks.gather(crashes)) if together else crashes:
            self.judge(together=together)
            self._enforce(self.fail_on and "error")
            if not self.announcer.report.ok:  # The pass will be the run's last.
                self.announcer.announce()

    def on_failure(self) -> None:
        """The report may say why the forward pass failed."""
        if not self.announcer.printed:
            with self.guard("reading the steps"):
                if self.steps is not None and self._last_call and not self.steps.count:
                    self.steps.add_call(self._last_call, with_labels=True)
            self.judge()
            self.announcer.print_once()

    def on_gradient(self, done: Pass, gradient: Tensor) -> None:
        self.passes += 1
        is_due = self.passes <= LIVE_BATCHES or self.passes % _GATHER_EVERY == 0
        if done.in_float16:
            self.history = replace(self.history, scaling_steps=_SCALING_STEPS)
        with self.guard("reading the steps"):
            assert self._parts is not None
            may_gather = is_due and self._in_step and not self.ranks.is_alone
            head = head_of(self._parts, gradient.shape[-1], may_gather)
            if self.steps is not None and self.steps.wants_more and (head or is_due):
                self.steps.add_pass(done, gradient, head)
                self.steps.first_call = self.steps.first_call or done.call
            if self.sums is not None and self._is_measured(self.passes):
                if self.steps is not None:
                    self.sums.stops_are_cut_off = self.steps.stops_are_cut_off
                self.sums.add_pass(done, gradient_sizes(gradient), head, not self.run.has_trainer)

    def after_gradients(self) -> None:
        """Some optimizers change weights during the backward pass, so errors are raised here."""
        with self.guard("reading the steps"):
            if self.steps is not None:
                self.steps.has_generated = self._tap is not None and self._tap.has_generated
                self.steps.end_backward()
        together = self._any_rank_reads and not self._has_met_in_backward
        self._has_met_in_backward = True
        if together or (self.fail_on and self.ranks.size == 1 and self._has_doubled):
            self.judge(together=together)
            self._enforce(self.fail_on)

    def before_first_update(self) -> None:
        self.judge(together=True)
        self._enforce(self.fail_on)

    def end_step(self) -> None:
        self.fail_on = None
        if self._any_rank_reads:
            states = self.ranks.gather((self.reads_steps, self._has_doubled))
            self._any_rank_reads = any(reads for reads, _ in states)
            if any(has_doubled for _, has_doubled in states) or not self._any_rank_reads:
                self.judge(together=True)
        with self.guard("reading the steps"):
            if self._tap is not None:
                self._tap.recompile_if_bypassed()
            for companion in self.companions:
                self.announcer.add(companion.findings())
            if self.steps is not None and self.steps.first_loss and not self.history.first_loss:
                self.history = replace(self.history, first_loss=self.steps.first_loss)
                self.announcer.add(judge_subject(Reads.HISTORY, self.history, self.guard))

    def judge(self, *, together: bool = False) -> None:
        """Bring the report up to date. If `together`, every rank must call this."""
        count, problem = (self.steps.count, self.steps.problem) if self.steps else (0, None)
        if (state := (count, len(self._crashes), problem)) != self._judged:
            self._judged, self._own = state, self._own_report()
        if together:
            self._other_ranks = self.ranks.gather(self._own)
            del self._other_ranks[self.ranks.rank % self.ranks.size]
        self.announcer.replace([self._own, *self._other_ranks])

    def metrics(self, sums: Counter[str]) -> dict[str, float]:
        metrics: dict[str, float] = {}
        with self.guard("the monitor"):
            metrics = metrics_of(sums, not sums["stops"] and self._rows_should_stop())
        if STOP_PROB in metrics:
            self.announcer.report.measures["stop_prob"] = metrics[STOP_PROB]
        elif sums["stops"] and sums["nonfinite"] == sums["batches"]:
            self.announcer.add(skipped=[Skip(STOP_PROB, "the model's logits are not finite")])
        return metrics

    def log(self, log: Log, sums: Counter[str]) -> None:
        """Judge the run's history, with `log` as its latest entry."""
        self._seen.update(stops=sums["stops"], attended=sums["attended"])
        if log.step > self.history.scaling_steps:  # Until then, gradients are meant to overflow.
            log = replace(log, nonfinite_share=sums["nonfinite"] / max(sums["batches"], 1))
        self.history = replace(
            self.history,
            stop_is_trained=self._seen["stops"] > 0,
            stop_share=self._seen["stops"] / max(self._seen["attended"], 1),
            logs=(*self.history.logs, log),
        )
        self.announcer.add(judge_subject(Reads.HISTORY, self.history, self.guard))

    def close(self) -> None:
        self._is_closed = True
        if self._tap is not None:
            self._tap.remove()
        companions, self.companions = self.companions, []
        for companion in companions:
            companion.close()

    def _is_measured(self, number: int) -> bool:
        return self.sums is not None and (number <= LIVE_BATCHES or self.sums.wants(number))

    def _attach(self) -> None:
        stored, comparison = self.stored, self._comparison
        if stored is None or comparison is None or self.run.model is None:
            return
        self._parts = parts_of(self.run.model, stored.tokens.size)
        settings = stored.run.settings
        rolls_out = settings.objective is Objective.ONLINE_RL
        if stored.splits and stored.splits[0].source.name == TRAIN:
            if stored.splits[0].live or (settings.own_loss and not rolls_out):
                self.steps = FirstSteps(stored, LIVE_BATCHES, self.run.has_trainer)
            elif settings.objective is Objective.LABELS:
                self.steps = FirstSteps(stored, 1, True)  # Stock code can shift labels twice too.
        if self.sums is not None:
            self.sums.are_rollouts = rolls_out
        self.history = replace(self.history, stop_row_is_frozen=stop_row_is_frozen(stored))
        self._tap = Tap(self._parts, self)

    def _read_call(self, call: Call) -> None:
        assert self.steps is not None and self.stored is not None and self._parts is not None
        with_labels = not self.stored.run.settings.own_loss
        if self._parts.backbone is None:
            self.steps.add_call(call, with_labels=True)
            self.steps.first_call = self.steps.first_call or call
        if self.awaits_first_step:
            evidence = evidence_of([given_batch(call, with_labels)], self.stored, False)
            codes = CRASHES - self._ignore - {one.code for one in self._crashes}
            faults, _ = judge_run(evidence, self.guard, (Reads.RUN, Reads.ROWS), codes)
            self._crashes += [one for one in once_each(faults) if one.split == TRAIN]

    @property
    def _has_doubled(self) -> bool:
        """Judging takes time in proportion to the rows, so it waits for twice as many."""
        count, judged = self.steps.count if self.steps else 0, self._judged[0]
        return count > judged and (count >= 2 * judged or not self.reads_steps)

    def _own_report(self) -> Report:
        if self._comparison is None:
            return report_on(None, self.run, self._ignore, self.guard)
        report, steps = Report(summary="nothing was checked."), self.steps
        with self.guard("all checks"):
            live = steps.evidence() if steps else None
            report = self._comparison.report(
                live, self._crashes, lambda one: steps is not None and steps.may_be_chance(one)
            )
            if live is not None and not self._comparison.has_stored_rows:
                self.evidence = live
        # A classifier's gradient names no token, and nobody expects it to.
        writes_text = self.evidence is not None and self.evidence.task in (None, *GENERATING)
        # What a stock loss trains is known from the labels that it is given.
        is_known = not self._comparison.doubts_loss and bool(steps and steps.count)
        if steps and steps.problem and self.awaits_first_step and writes_text and not is_known:
            merge(report, [], [Skip("what the loss trains", steps.problem)])
            mark_incomplete(report, "what the loss trains was not read")
        return report

    def _rows_should_stop(self) -> bool:
        """Blocks of a long text, and completions that were cut, end where nothing should stop."""
        evidence: Evidence | None = self.evidence
        if evidence is None or not evidence.labelled_splits:
            return False
        is_rl = self.steps is not None and self.steps.has_negative_weights
        return not is_rl and not holds_blocks(evidence.labelled_splits[0])

    def _enforce(self, level: Severity | None) -> None:
        if any(finding.reaches(level) for finding in self.announcer.report.findings):
            self.close()
            if self.passes and self.run.model is not None:
                self.run.model.zero_grad()  # The output layer has had its gradient already.
            self.error = self.announcer.error()
            raise self.error
