"""The monitor of one call of `train()`: where its numbers come from, and where they go."""

from collections.abc import Callable, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch

from safepad.checks.history import History
from safepad.checks.judge import judge_subject
from safepad.checks.registry import Reads
from safepad.live.batch_sums import BatchSums
from safepad.live.closing import closing_line
from safepad.live.head import head_of
from safepad.live.metrics import STOP_PROB, STOP_RATE, Monitor, log_of
from safepad.live.run_audit import RunAudit
from safepad.model.protocols import Model
from safepad.read import upstream
from safepad.read.evidence import Evidence
from safepad.report.console import printable, say
from safepad.verifying.questions import Prompt

T = TypeVar("T")

#: Each metric's key in `Report.measures`, and its column in a notebook's table.
_MEASURES = {STOP_PROB: ("stop_prob", "Stop Prob"), STOP_RATE: ("stop_rate", "Stop Rate")}
#: float16 training skips its first steps while the loss scale settles.
_SCALING_STEPS = 32


class RunMonitor:
    """Without a trainer it measures nothing, but still answers the ranks that do."""

    def __init__(self, trainer: Any, audit: RunAudit, prompts: list[Prompt]) -> None:
        """Every rank must call this, or the run hangs."""
        self._trainer, self._audit = trainer, audit
        self._monitor: Monitor | None = None
        with self._guard():
            if trainer is not None and audit.evidence is not None:
                self._monitor = self._new_monitor(audit.evidence, prompts)
        self._any_rank_monitors = any(audit.ranks.gather(self.is_on))

    @property
    def is_on(self) -> bool:
        return self._monitor is not None

    def follow_evidence(self) -> None:
        if self._monitor is not None and self._audit.evidence is not None:
            self._monitor.sums.evidence = self._audit.evidence

    def watching(self, model: Model, inputs: Any) -> AbstractContextManager[None]:
        return self._monitor.sums.watching(model, inputs) if self._monitor else nullcontext()

    def note_loss(self, loss: torch.Tensor) -> None:
        with self._guard():
            if self._monitor is not None:
                self._monitor.sums.note_loss(loss)

    def judge_first_loss(self) -> None:
        """Every rank must call this, or the run hangs."""
        self._across_ranks(Monitor.take_first_loss, Monitor.combine_first_loss)
        with self._guard():
            if self._monitor is not None:
                self._judge(self._monitor)

    def combine_ranks(self) -> None:
        """Make the next log's metrics. Every rank must call this, or the run hangs."""
        self._across_ranks(Monitor.take_sums, Monitor.combine)

    def add_metrics(self, logs: MutableMapping[str, Any]) -> None:
        if (monitor := self._monitor) is None:
            return
        with self._guard():
            trainer, state = self._trainer, self._trainer.state
            groups = getattr(trainer.optimizer, "param_groups", ())
            top_rate = max((float(group.get("lr") or 0) for group in groups), default=0.0)
            metrics = monitor.metrics_for(logs, state.global_step, top_rate)
            logs.update(metrics)
            if state.log_history:
                state.log_history[-1].update(metrics)  # That is a copy of `logs`.
            self._judge(monitor)
            if "loss" in logs and trainer.args.eval_strategy == "no":
                self._show_in_notebook(monitor)

    def end_evaluation(self, metrics: MutableMapping[str, Any]) -> None:
        """The reporters have had `stop_rate`. It must not be in what `evaluate` returns, since
        `hyperparameter_search` would optimise it.
        """
        if self._monitor is not None:
            with self._guard():
                metrics.pop(STOP_RATE, None)
                self._show_in_notebook(self._monitor)

    def finish(self, weights_were_replaced: bool) -> None:
        monitor = self._monitor
        with self._guard():
            if monitor is not None and monitor.evidence.generates and self._audit.ranks.rank == 0:
                if weights_were_replaced:
                    monitor.measure_stop_rate()
                    self._judge(monitor)
                say(printable(closing_line(monitor, self._audit.report.findings)))

    def _across_ranks(
        self, take: Callable[[Monitor], T], combine: Callable[[Monitor, list[T]], None]
    ) -> None:
        """Give this rank's monitor what `take` gets from each rank's."""
        if not self._any_rank_monitors:
            return
        monitor, own = self._monitor, []
        with self._guard():
            own = [take(monitor)] if monitor else []
        everyones = self._audit.ranks.gather(own)
        with self._guard():
            if monitor is not None:
                combine(monitor, [part for parts in everyones for part in parts])

    def _new_monitor(self, evidence: Evidence, prompts: list[Prompt]) -> Monitor:
        args, state = self._trainer.args, self._trainer.state
        history = History(
            state.max_steps,
            args.get_warmup_steps(state.max_steps),
            scaling_steps=_SCALING_STEPS if args.fp16 else 0,
            objective=evidence.run.settings.objective,
            hides_gradient=upstream.updates_weights_in_backward(self._trainer),
            logs=tuple(log_of(one["step"], one) for one in state.log_history if "loss" in one),
        )
        # torch.compile would trace the head's listener, and DataParallel would copy it.
        head = None if args.torch_compile or args.n_gpu > 1 else head_of(evidence)
        sums = BatchSums(evidence, head, self._audit.guard)
        return Monitor(sums, history, prompts, self._audit.skip)

    def _judge(self, monitor: Monitor) -> None:
        audit, latest = self._audit, monitor.latest
        measures = {key: latest[name] for name, (key, _) in _MEASURES.items() if name in latest}
        audit.report.measures.update(measures)
        audit.add(judge_subject(Reads.HISTORY, monitor.history, audit.guard))

    def _show_in_notebook(self, monitor: Monitor) -> None:
        latest = monitor.latest
        values = {column: latest[name] for name, (_, column) in _MEASURES.items() if name in latest}
        upstream.add_notebook_columns(self._trainer, values)

    def _guard(self) -> AbstractContextManager[None]:
        return self._audit.guard("the monitor")
