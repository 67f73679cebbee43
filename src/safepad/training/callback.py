"""SafePadCallback."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from transformers import TrainerCallback

from safepad.checks.registry import known_codes
from safepad.defects import Guard
from safepad.evidence.run import Run
from safepad.models import special_ids
from safepad.ranks import Ranks
from safepad.report import Report
from safepad.training import internals, reading
from safepad.training.loop import Training
from safepad.training.trials import as_prompts
from safepad.training.watch import Watch


class SafePadCallback(TrainerCallback):
    """Audits a run before step 1, then shows whether the model is learning to stop.

    The run ends on the same weights with and without it.

        Trainer(..., callbacks=[SafePadCallback()])

    Args:
        tokenizer: Needed only if neither the trainer nor its collator has one.
        fail_on: "error" or "warning" stops the run at such a finding; None never does.
        ignore: Codes of findings to leave out.
        monitor: Logs `safepad/stop_prob`, `safepad/pad_fraction` and `safepad/stop_rate`.
        prompts: Texts or conversations to generate from, for `safepad/stop_rate`.

    Attributes:
        report: None until training starts. Later findings join it.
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
        if fail_on not in ("error", "warning", None):
            raise ValueError(f"fail_on must be 'error', 'warning' or None, not {fail_on!r}.")
        reading.require_tokenizer(tokenizer)
        self.tokenizer = tokenizer
        self.fail_on = fail_on
        self.ignore = known_codes(ignore)
        self.monitor = monitor
        self.prompts = as_prompts(prompts)
        if self.prompts and not monitor:
            raise ValueError("prompts are for the monitor. Drop them, or pass monitor=True.")
        self.report: Report | None = None
        self._original_ids: dict[int, list[int]] = {}
        self._training: Training | None = None

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Trainer is about to overwrite these with the tokenizer's.
        with Guard()("the config's ids"):
            self._original_ids[id(args)] = special_ids(kwargs.get("model"))

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        guard, trainer, run = Guard(), None, Run()
        with guard("reading the run"):
            trainer = internals.calling_trainer(self)
            run = reading.run_of_callback(trainer, kwargs)
            run.tokenizer = reading.first_tokenizer(self.tokenizer, run.tokenizer)
            run.settings.original_ids = self._original_ids.get(id(args))
        self._training = None
        fail_on = None if state.global_step else self.fail_on  # A resumed run is never stopped.
        watch = Watch(run, Ranks.of(args), guard, self.ignore, fail_on)
        self.report = watch.report
        self._training = Training(self, trainer, watch, args, state)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if training := self._current(state):
            training.between_epochs = False
            training.go_last()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if training := self._current(state):
            training.watch_next_batch()

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not control.should_training_stop and not control.should_epoch_stop:
            self.on_step_begin(args, state, control)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (training := self._current(state)) and not training.watch.printed:
            training.watch.announce()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if training := self._current(state):
            training.watch.judge()
            training.prepare_logs(control.should_log, control.should_evaluate)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if training := self._current(state):
            training.between_epochs = True
            training.prepare_logs(control.should_log or control.should_training_stop, True)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if (training := self._current(state)) and logs is not None:
            training.add_metrics(logs)
            if not control.should_evaluate:
                training.go_last()

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if training := self._current(state):
            training.go_last()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (training := self._current(state)) and args.should_save:
            with training.watch.guard("the checkpoint"):
                training.watch.check_saved(Path(args.output_dir, f"checkpoint-{state.global_step}"))
            training.watch.announce()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if training := self._current(state):
            self._training = None
            training.finish(args.load_best_model_at_end)

    def _current(self, state: Any) -> Training | None:
        """None for the events of another trainer that shares this callback."""
        training = self._training
        return training if training is not None and training.state is state else None
