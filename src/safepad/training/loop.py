"""safepad's part in the training loop."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from safepad.checks.judge import judge_history
from safepad.render.pieces import printable
from safepad.render.terminal import say
from safepad.training import internals
from safepad.training.closing import closing_line
from safepad.training.monitor import Monitor
from safepad.training.watch import Watch


class Training:
    """Ties the audit and the monitor to one call of `train()`.

    The callback runs last, so that it sees what the others decide and nothing can interrupt
    between its arming a step and that step. For a log it runs first, ahead of the reporters.
    """

    def __init__(self, callback: Any, trainer: Any, watch: Watch, args: Any, state: Any) -> None:
        self.callback, self.trainer, self.watch, self.state = callback, trainer, watch, state
        self.between_epochs = True
        self.monitor: Monitor | None = None
        if trainer is None:
            watch.stop_reading_live()
        with watch.guard("the monitor"):
            if callback.monitor and trainer is not None and watch.evidence is not None:
                prompts, guard = callback.prompts, watch.guard
                self.monitor = Monitor(watch.evidence, args, state, prompts, guard, watch.skip)
        self._any_rank_monitors = any(watch.ranks.gather(self.monitor is not None))
        watch.judge()
        watch.enforce()
        if not watch.reads_live:
            watch.announce()
        self._home = 0
        with watch.guard("the monitor"):
            if trainer is not None:
                self._home = internals.callbacks_of(trainer).index(callback)
        self._go_to(0)

    def go_last(self) -> None:
        if not self.between_epochs:
            self._go_to(len(internals.callbacks_of(self.trainer)))

    def watch_next_batch(self) -> None:
        if self.monitor is not None or self.watch.reads_live:
            with self.watch.guard("live batches"):
                internals.watch_next_step(self.trainer, self._observe)

    def prepare_logs(self, training_log: bool, other_log: bool) -> None:
        """Collective."""
        watch, sums = self.watch, {}
        self._disarm()
        if training_log and self._any_rank_monitors:
            with watch.guard("the monitor"):
                sums = self.monitor.take_sums() if self.monitor else {}
            everyones = watch.ranks.gather(sums)
            with watch.guard("the monitor"):
                if self.monitor is not None:
                    self.monitor.combine(everyones)
        if training_log or other_log:
            self._go_to(0)
        watch.announce()

    def add_metrics(self, logs: dict[str, Any]) -> None:
        with self.watch.guard("the monitor"):
            if self.monitor is not None:
                groups = getattr(self.trainer.optimizer, "param_groups", ())
                top_rate = max((float(group.get("lr") or 0) for group in groups), default=0.0)
                metrics = self.monitor.metrics_for(logs, self.state.global_step, top_rate)
                logs.update(metrics)
                if self.state.log_history:
                    self.state.log_history[-1].update(metrics)  # That is a copy of `logs`.
                self.watch.add(judge_history(self.monitor.history, self.watch.guard), [])
        if self.watch.printed:
            self.watch.announce()

    def finish(self, weights_were_replaced: bool) -> None:
        self._disarm()
        self._go_to(self._home)
        self.watch.announce()
        monitor = self.monitor
        with self.watch.guard("the monitor"):
            if monitor is not None and monitor.evidence.generates and self.watch.ranks.rank == 0:
                if weights_were_replaced and monitor.prompts and not monitor.history.rolls_out:
                    monitor.measure_stop_rate()
                say(printable(closing_line(monitor)))
        self.watch.announce()

    def _observe(self, model: Any, inputs: Any, step: Callable[[], Any]) -> Any:
        watch, monitor = self.watch, self.monitor
        if watch.reads_live:
            watch.read_live(inputs)
            if not watch.printed:  # Before the forward pass, which a fault may crash.
                watch.judge()
                watch.enforce()
        with monitor.watching(model, inputs) if monitor else nullcontext():
            loss = step()
        with watch.guard("the monitor"):
            if monitor is not None:
                monitor.note_loss(loss)
        return loss

    def _disarm(self) -> None:
        if self.trainer is not None:
            internals.stop_watching(self.trainer, self._observe)

    def _go_to(self, position: int) -> None:
        with self.watch.guard("the monitor"):
            if self.trainer is not None:
                internals.place_callback(self.trainer, self.callback, position)
