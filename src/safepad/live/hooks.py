"""safepad's part in the training loop."""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from safepad.live.label_watch import LabelWatch, ModelPass
from safepad.live.run_audit import RunAudit
from safepad.live.run_monitor import RunMonitor
from safepad.model.protocols import Model
from safepad.read import upstream


class TrainerHooks:
    """Ties the audit and the monitor to one call of `train()`.

    The callback runs last, so that it sees what the others decide and nothing can interrupt
    between its wrapping a step and that step. For a log it runs first, ahead of the reporters.
    """

    def __init__(self, callback: Any, trainer: Any, audit: RunAudit, state: Any) -> None:
        """Every rank must call this, or the run hangs."""
        self.callback, self.trainer, self.audit, self.state = callback, trainer, audit, state
        self.between_epochs = True
        if trainer is None:
            audit.live.stop()
        self.monitor = RunMonitor(trainer if callback.monitor else None, audit, callback.prompts)
        self._judge()
        audit.enforce(loss_may_correct=audit.live.doubts_loss)
        if not self._reads_steps:
            audit.announce()
        self._home = 0
        with audit.guard("the monitor"):
            if trainer is not None:
                self._home = upstream.callbacks_of(trainer).index(callback)
        self._go_to(0)

    def go_last(self) -> None:
        if not self.between_epochs:
            self._go_to(len(upstream.callbacks_of(self.trainer)))

    def watch_next_batch(self) -> None:
        if self.monitor.is_on or self._reads_steps:
            with self.audit.guard("live batches"):
                upstream.watch_next_step(self.trainer, self._observe)

    def end_step(self) -> None:
        """Every rank must call this, or the run hangs."""
        self._judge()
        if self.state.global_step == 1:
            self.monitor.judge_first_loss()

    def prepare_logs(self, training_log: bool, other_log: bool) -> None:
        """Every rank must call this, or the run hangs."""
        self._stop_watching()
        if training_log:
            self.monitor.combine_ranks()
        if training_log or other_log:
            self._go_to(0)
        self.audit.announce()

    def add_metrics(self, logs: MutableMapping[str, Any], evaluation_follows: bool) -> None:
        self.monitor.add_metrics(logs)
        if self.audit.printed:
            self.audit.announce()
        if not evaluation_follows and upstream.kind_of_log(logs) is not upstream.LogKind.EVALUATION:
            self.go_last()

    def end_evaluation(self, metrics: MutableMapping[str, Any]) -> None:
        self.monitor.end_evaluation(metrics)
        self.go_last()

    def finish(self, weights_were_replaced: bool) -> None:
        self._stop_watching()
        self._go_to(self._home)
        self.audit.announce()
        self.monitor.finish(weights_were_replaced)
        self.audit.announce()

    @property
    def _reads_steps(self) -> bool:
        return self.audit.live.reads_batches or self._watches_loss

    @property
    def _watches_loss(self) -> bool:
        is_wanted = self.audit.live.watches_labels or self.audit.watches_passes
        return is_wanted and self.trainer is not None

    def _judge(self) -> None:
        self.audit.judge()
        self.monitor.follow_evidence()

    def _observe(self, model: Model, inputs: Any, step: Callable[[], torch.Tensor]) -> torch.Tensor:
        audit, live = self.audit, self.audit.live
        if live.reads_batches:
            live.read_batch(inputs)
            if not audit.printed:  # Before the forward pass, which a fault may crash.
                self._judge()
                audit.enforce(loss_may_correct=live.doubts_loss)
        try:
            with (
                self.monitor.watching(model, inputs),
                self._watching_labels(model, inputs) if self._watches_loss else nullcontext(),
            ):
                loss = step()
        except Exception:
            audit.print_report()  # It may say why the step failed.
            raise
        self.monitor.note_loss(loss)
        return loss

    @contextmanager
    def _watching_labels(self, model: Model, inputs: Any) -> Iterator[None]:
        """Judge the labels that reach the model, between its forward and its backward pass."""
        audit, watch, is_judged, is_first_pass = self.audit, None, False, True
        watches_passes = audit.watches_passes

        def judge_pass(coming: ModelPass | None) -> None:
            """Ranks may make different numbers of passes, so they judge only the first together."""
            nonlocal is_first_pass
            audit.repeat_stop()
            on_every_rank, is_first_pass = is_first_pass, False
            if watches_passes:
                audit.judge_pass(coming, on_every_rank=on_every_rank)

        def judge(loss: torch.Tensor | None) -> None:
            nonlocal is_judged
            is_judged, batch = True, None
            judge_pass(None)  # The loss may have called only parts of the model.
            if watches_passes or audit.live.doubts_loss:
                audit.note_survival(watch.batch if watch else {})
            with audit.guard("reading a live batch"):
                batch = watch and watch.trained_on(loss, audit.run.settings.objective)
            audit.live.read_trained(batch, audit.has_faults)
            if not audit.printed:
                self._judge()
                audit.enforce()

        with ExitStack() as stack:
            with audit.guard("reading a live batch"):
                notes_reads = watches_passes or (audit.live.doubts_loss and audit.has_faults)
                watch = LabelWatch(inputs, notes_reads, judge_pass)
                stack.enter_context(upstream.watch_backward(self.trainer, judge))
                stack.enter_context(watch.watching(self.trainer, model))
            yield
        audit.repeat_stop()
        if not is_judged:  # The other ranks are waiting for this one's answer.
            judge(None)

    def _stop_watching(self) -> None:
        if self.trainer is not None:
            upstream.stop_watching(self.trainer, self._observe)

    def _go_to(self, position: int) -> None:
        with self.audit.guard("the monitor"):
            if self.trainer is not None:
                upstream.place_callback(self.trainer, self.callback, position)
