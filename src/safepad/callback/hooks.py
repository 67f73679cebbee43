"""safepad's part in the training loop."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from safepad.callback.run_audit import RunAudit
from safepad.checks.judge import judge_subject
from safepad.checks.registry import Reads
from safepad.core.objective import Objective
from safepad.monitor.closing import closing_line
from safepad.monitor.metrics import Monitor
from safepad.report.console import printable, say
from safepad.sources import upstream


class TrainerHooks:
    """Ties the audit and the monitor to one call of `train()`.

    The callback runs last, so that it sees what the others decide and nothing can interrupt
    between its arming a step and that step. For a log it runs first, ahead of the reporters.
    """

    def __init__(self, callback: Any, trainer: Any, audit: RunAudit, args: Any, state: Any) -> None:
        self.callback, self.trainer, self.audit, self.state = callback, trainer, audit, state
        self.between_epochs = True
        self.monitor: Monitor | None = None
        if trainer is None:
            audit.stop_reading_live()
        with audit.guard("the monitor"):
            if callback.monitor and trainer is not None and audit.evidence is not None:
                prompts, guard = callback.prompts, audit.guard
                self.monitor = Monitor(audit.evidence, args, state, prompts, guard, audit.skip)
        self._any_rank_monitors = any(audit.ranks.gather(self.monitor is not None))
        self.judge()
        audit.enforce()
        if not audit.reads_live:
            audit.announce()
        self._home = 0
        with audit.guard("the monitor"):
            if trainer is not None:
                self._home = upstream.callbacks_of(trainer).index(callback)
        self._go_to(0)

    def judge(self) -> None:
        """Every rank must call this, or the run hangs."""
        self.audit.judge()
        if self.monitor is not None and self.audit.evidence is not None:
            self.monitor.evidence = self.audit.evidence

    def go_last(self) -> None:
        if not self.between_epochs:
            self._go_to(len(upstream.callbacks_of(self.trainer)))

    def watch_next_batch(self) -> None:
        if self.monitor is not None or self.audit.reads_live:
            with self.audit.guard("live batches"):
                upstream.watch_next_step(self.trainer, self._observe)

    def prepare_logs(self, training_log: bool, other_log: bool) -> None:
        """Every rank must call this, or the run hangs."""
        audit, sums = self.audit, {}
        self._disarm()
        if training_log and self._any_rank_monitors:
            with audit.guard("the monitor"):
                sums = self.monitor.take_sums() if self.monitor else {}
            everyones = audit.ranks.gather(sums)
            with audit.guard("the monitor"):
                if self.monitor is not None:
                    self.monitor.combine(everyones)
        if training_log or other_log:
            self._go_to(0)
        audit.announce()

    def add_metrics(self, logs: dict[str, Any]) -> None:
        with self.audit.guard("the monitor"):
            if self.monitor is not None:
                groups = getattr(self.trainer.optimizer, "param_groups", ())
                top_rate = max((float(group.get("lr") or 0) for group in groups), default=0.0)
                metrics = self.monitor.metrics_for(logs, self.state.global_step, top_rate)
                logs.update(metrics)
                if self.state.log_history:
                    self.state.log_history[-1].update(metrics)  # That is a copy of `logs`.
                self.audit.add(judge_subject(Reads.HISTORY, self.monitor.history, self.audit.guard))
        if self.audit.printed:
            self.audit.announce()

    def finish(self, weights_were_replaced: bool) -> None:
        self._disarm()
        self._go_to(self._home)
        self.audit.announce()
        monitor = self.monitor
        with self.audit.guard("the monitor"):
            if monitor is not None and monitor.evidence.generates and self.audit.ranks.rank == 0:
                if (
                    weights_were_replaced
                    and monitor.prompts
                    and monitor.history.objective is not Objective.ONLINE_RL
                ):
                    monitor.measure_stop_rate()
                say(printable(closing_line(monitor, self.audit.report.findings)))
        self.audit.announce()

    def _observe(self, model: Any, inputs: Any, step: Callable[[], Any]) -> Any:
        audit, monitor = self.audit, self.monitor
        if audit.reads_live:
            audit.read_live(inputs)
            if not audit.printed:  # Before the forward pass, which a fault may crash.
                self.judge()
                audit.enforce()
        with monitor.watching(model, inputs) if monitor else nullcontext():
            loss = step()
        with audit.guard("the monitor"):
            if monitor is not None:
                monitor.note_loss(loss)
        return loss

    def _disarm(self) -> None:
        if self.trainer is not None:
            upstream.stop_watching(self.trainer, self._observe)

    def _go_to(self, position: int) -> None:
        with self.audit.guard("the monitor"):
            if self.trainer is not None:
                upstream.place_callback(self.trainer, self.callback, position)
