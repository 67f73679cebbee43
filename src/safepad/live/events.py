"""SafePadCallback."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from transformers import TrainerCallback

from safepad.checks.registry import known_codes
from safepad.live.checkpoints import check_checkpoint
from safepad.live.rollouts import RolloutReader
from safepad.live.tap import Arguments
from safepad.live.trainer_logs import TrainerLogs
from safepad.live.watcher import Watcher, require_level
from safepad.model.encoding import require_tokenizer
from safepad.model.objective import Objective
from safepad.model.structure import special_ids
from safepad.read.run import Run
from safepad.read.trainer import first_tokenizer, run_of_callback
from safepad.read.upstream import kinds, loop
from safepad.report.exceptions import Guard
from safepad.report.findings import Report
from safepad.verifying.questions import as_prompts


class SafePadCallback(TrainerCallback):
    """Audits a run before step 1, then shows whether the model is learning to stop.

    The run ends on the same weights with and without it. Give it to any `Trainer`, as in
    `Trainer(..., callbacks=[callback])`.

    >>> callback = SafePadCallback(fail_on="warning", prompts=["What colour is the sky?"])
    >>> callback.report is None
    True

    Args:
        tokenizer: Needed only if neither the trainer nor its collator has one.
        fail_on: "error" or "warning" stops the run at such a finding; None never does.
        ignore: Codes of findings to leave out.
        monitor: Logs `safepad/stop_prob`, `safepad/pad_fraction` and `safepad/stop_rate`.
        prompts: Texts or conversations to generate from, for `safepad/stop_rate`.

    Attributes:
        report: None until training starts. Later findings join it, and its `measures` hold the
            last `stop_prob` and `stop_rate`.
    """

    def __init__(
        self,
        tokenizer: Any = None,
        *,
        fail_on: Literal["error", "warning"] | None = "error",
        ignore: Iterable[str] = (),
        monitor: bool = True,
        prompts: Any = None,
    ) -> None:
        require_level(fail_on)
        if tokenizer is not None:
            require_tokenizer(tokenizer)
        self.tokenizer = tokenizer
        self.fail_on = fail_on
        self.ignore = known_codes(ignore)
        self.monitor = monitor
        self.prompts = as_prompts(prompts)
        if self.prompts and not monitor:
            raise ValueError("prompts are for the monitor. Drop them, or pass monitor=True.")
        self.report: Report | None = None
        self._original_ids: dict[int, list[int]] = {}
        self._training: _Training | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy keeps the settings and the report, and is tied to no run."""
        return {**vars(self), "_original_ids": {}, "_training": None}

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Trainer is about to overwrite these with the tokenizer's.
        with Guard()("the config's ids"):
            self._original_ids[id(args)] = special_ids(kwargs.get("model"))

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._training is not None:  # An exception ended the last run.
            self._training.watcher.cleanup.close()
        guard, trainer, run, changes_inputs = Guard(), None, Run(), True
        with guard("reading the run"):
            trainer = loop.calling_trainer(self)
            run = run_of_callback(trainer, kwargs)
            original_ids = tuple(self._original_ids.get(id(args), ()))
            run = replace(
                run,
                tokenizer=first_tokenizer(self.tokenizer, run.tokenizer),
                settings=replace(run.settings, original_ids=original_ids),
            )
            changes_inputs = trainer is None or kinds.has_own_step(trainer)
        fail_on = None if state.global_step else self.fail_on  # A resumed run is never stopped.
        measures = self.monitor and trainer is not None
        watcher = Watcher(
            run, guard, self.ignore, fail_on, changes_inputs=changes_inputs, measures=measures
        )
        watcher.announcer.after_printing = self._after_first_audit
        self.report = watcher.announcer.report
        logs = TrainerLogs(self, trainer, watcher, self.prompts)
        self._training = training = _Training(state, watcher, logs)
        if loop.is_training(trainer):
            training.trainer = trainer
        if trainer and watcher.comparison and run.settings.objective is Objective.ONLINE_RL:
            with guard("rollout-mismatch"):
                evidence = watcher.comparison.evidence
                training.rollouts = RolloutReader(trainer, evidence, watcher.announcer)
                watcher.cleanup.callback(training.rollouts.close)
        watcher.on_call = training.see
        watcher.start()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if training := self._current(state):
            training.watcher.before_update()
            training.logs.go_last()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if training := self._current(state):
            watcher = training.watcher
            watcher.end_step()
            if training.rollouts is not None:
                with watcher.guard("rollout-mismatch"):
                    training.rollouts.end_step()
            training.logs.prepare(control.should_log)
            watcher.announcer.announce()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if training := self._current(state):
            training.logs.prepare(control.should_log or control.should_training_stop)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if (training := self._current(state)) and logs is not None:
            training.logs.add_metrics(logs)
            if training.watcher.announcer.printed:
                training.watcher.announcer.announce()

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if training := self._current(state):
            training.logs.end_evaluation(kwargs.get("metrics") or {})

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (training := self._current(state)) and args.should_save:
            watcher = training.watcher
            folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
            if watcher.comparison is not None:
                with watcher.guard("the checkpoint"):
                    check_checkpoint(folder, watcher.comparison.evidence, watcher.announcer)
            watcher.announcer.announce()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if training := self._current(state):
            self._training, watcher = None, training.watcher
            watcher.cleanup.close()
            watcher.judge(together=True)
            watcher.announcer.announce()
            training.logs.finish()
            watcher.announcer.announce()

    def _after_first_audit(self, report: Report) -> None:
        """Called once on every rank, when the report is printed and no weight has changed yet."""

    def _current(self, state: Any) -> "_Training | None":
        """None for the events of another trainer that shares this callback."""
        training = self._training
        return training if training is not None and training.state is state else None


@dataclass
class _Training:
    """One call of `train()`."""

    state: Any
    watcher: Watcher
    logs: TrainerLogs
    trainer: Any = None
    rollouts: RolloutReader | None = None
    thread: int = field(default_factory=threading.get_ident)

    def see(self, call: Arguments) -> None:
        """Trainer has no event for an exception, so the hooks notice one at the next call."""
        is_ours = self.trainer is not None and threading.get_ident() == self.thread
        if is_ours and not loop.is_training(self.trainer):
            self.watcher.cleanup.close()
        elif self.rollouts is not None:
            with self.watcher.guard("rollout-mismatch"):
                self.rollouts.see(call)
