"""Putting safepad's metrics where a trainer's own go."""

from collections import Counter
from collections.abc import Mapping, MutableMapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from safepad.checks.history import Log
from safepad.live.closing import closing_line, stop_rate
from safepad.live.metrics import STOP_PROB, STOP_RATE
from safepad.live.watcher import Watcher
from safepad.model.objective import Objective
from safepad.read.upstream import loop
from safepad.read.upstream.loop import LogKind
from safepad.report.console import printable, say
from safepad.report.errors import Unavailable
from safepad.verifying.questions import Prompt, repeated

#: Each key of `Report.measures`, and its column in a notebook's table.
_COLUMNS = {"stop_prob": "Stop Prob", "stop_rate": "Stop Rate"}
#: A share of one or two answers says little, so few prompts are each asked several times.
_FEWEST_ANSWERS = 8


class TrainerLogs:
    """The callback goes first while the run lasts, so that the reporters get what it adds.

    It goes last for the end of a step, where other callbacks may still ask for a log.
    """

    def __init__(
        self, callback: Any, trainer: Any, watcher: Watcher, prompts: list[Prompt]
    ) -> None:
        self._callback, self._trainer, self._watcher = callback, trainer, watcher
        self._prompts = repeated(prompts, _FEWEST_ANSWERS)
        self._measures = watcher.announcer.report.measures
        self._due: Counter[str] = Counter()
        #: `stop_rate` comes from the trainer's own completions, and not from the prompts.
        self._rates_rollouts = watcher.run.settings.objective is Objective.ONLINE_RL
        self._rated_at: int | None = None
        self._home, self._monitor = 0, watcher.monitor
        if self._monitor is None:
            return
        with self._guard():
            state, history = trainer.state, self._monitor.history
            history.max_steps = state.max_steps
            history.warmup_steps = trainer.args.get_warmup_steps(state.max_steps)
            history.hides_gradient = loop.updates_weights_in_backward(trainer)
            history.logs = [_log_of(one["step"], one) for one in state.log_history if "loss" in one]
            self._home = loop.callbacks_of(trainer).index(callback)
        self._go_to(0)

    def go_last(self) -> None:
        self._go_to(len(loop.callbacks_of(self._trainer)))

    def prepare(self, will_log: bool) -> None:
        """Add up every rank's sums for the next log. Every rank must call this."""
        self._go_to(0)
        if not will_log:
            return
        own: Counter[str] = Counter()
        with self._guard():
            if self._monitor is not None:
                own = self._monitor.sums.take("metrics")
        for sums in self._watcher.ranks.gather(own):
            self._due.update(sums)

    def add_metrics(self, logs: MutableMapping[str, Any]) -> None:
        if self._monitor is None:
            return
        with self._guard():
            state, kind, metrics = self._trainer.state, loop.kind_of_log(logs), {}
            if kind in (LogKind.TRAINING, LogKind.FINAL):
                metrics = self._training_metrics(logs, kind)
            if kind in (LogKind.EVALUATION, LogKind.FINAL) and not self._rates_rollouts:
                if state.global_step != self._rated_at:
                    self._rated_at = state.global_step
                    self._measure_stop_rate()
                if "stop_rate" in self._measures:
                    metrics[STOP_RATE] = self._measures["stop_rate"]
            logs.update(metrics)
            if state.log_history:
                state.log_history[-1].update(metrics)  # That is a copy of `logs`.
            if "loss" in logs and self._trainer.args.eval_strategy == "no":
                self._show_in_notebook()

    def end_evaluation(self, metrics: MutableMapping[str, Any]) -> None:
        """The reporters have had `stop_rate`. It must not be in what `evaluate` returns, since
        `hyperparameter_search` would optimise it.
        """
        if self._monitor is not None:
            with self._guard():
                metrics.pop(STOP_RATE, None)
                self._show_in_notebook()

    def finish(self) -> None:
        self._go_to(self._home)
        if self._monitor is None or self._watcher.ranks.rank != 0:
            return
        evidence, history = self._monitor.comparison.evidence, self._monitor.history
        with self._guard():
            if evidence.generates:
                # The best model may be loaded only after the last log.
                if self._trainer.args.load_best_model_at_end and not self._rates_rollouts:
                    self._measure_stop_rate()
                findings = self._watcher.announcer.report.findings
                rate = self._measures.get("stop_rate")
                answers = None if self._rates_rollouts else len(self._prompts)
                say(printable(closing_line(evidence, history, findings, rate, answers)))

    def _training_metrics(self, logs: Mapping[str, Any], kind: LogKind) -> dict[str, float]:
        assert self._monitor is not None
        sums, self._due = self._due, Counter()
        metrics = self._monitor.metrics(sums)
        if (rate := loop.rollout_stop_rate(logs)) is not None:
            metrics[STOP_RATE] = self._measures["stop_rate"] = rate
            self._rates_rollouts = True
        if metrics or kind is LogKind.TRAINING:
            log = _log_of(self._trainer.state.global_step, {**logs, **metrics})
            # A log has only the first of the optimizer's learning rates.
            groups = getattr(self._trainer.optimizer, "param_groups", ())
            top_rate = max((float(group.get("lr") or 0) for group in groups), default=0.0)
            self._monitor.log(replace(log, learning_rate=log.learning_rate or top_rate), sums)
        return metrics

    def _measure_stop_rate(self) -> None:
        if not self._prompts or self._watcher.comparison is None:
            return
        try:
            self._measures["stop_rate"] = stop_rate(
                self._watcher.comparison.evidence, self._prompts
            )
        except Exception as error:  # A model may refuse for reasons of its own. That is no defect.
            reason = str(error) if isinstance(error, Unavailable) else f"{error!r:.200}"
            self._watcher.announcer.skip(STOP_RATE, reason)
            self._measures.pop("stop_rate", None)
            self._prompts = []

    def _show_in_notebook(self) -> None:
        values = {_COLUMNS[key]: self._measures[key] for key in _COLUMNS if key in self._measures}
        loop.add_notebook_columns(self._trainer, values)

    def _go_to(self, position: int) -> None:
        with self._guard():
            if self._monitor is not None:
                loop.place_callback(self._trainer, self._callback, position)

    def _guard(self) -> AbstractContextManager[None]:
        return self._watcher.guard("the monitor")


def _log_of(step: int, entry: Mapping[str, Any]) -> Log:
    """From a log of the trainer's, with safepad's metrics in it."""

    def number(name: str) -> float | None:
        return None if entry.get(name) is None else float(entry[name])

    return Log(
        step,
        loss=number("loss"),
        grad_norm=number("grad_norm"),
        learning_rate=number("learning_rate"),
        stop_prob=number(STOP_PROB),
        stop_rate=number(STOP_RATE),
    )
