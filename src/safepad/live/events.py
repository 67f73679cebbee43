"""SafePadCallback."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from transformers import TrainerCallback

from safepad.checks.registry import known_codes
from safepad.live.hooks import TrainerHooks
from safepad.live.run_audit import RunAudit
from safepad.model.encoding import require_tokenizer
from safepad.model.structure import special_ids
from safepad.read import upstream
from safepad.read.ranks import Ranks, promise_to_come
from safepad.read.run import Run
from safepad.read.trainer import first_tokenizer, run_of_callback
from safepad.report.findings import Report
from safepad.report.guard import Guard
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
        if fail_on not in ("error", "warning", None):
            raise ValueError(f"fail_on must be 'error', 'warning' or None, not {fail_on!r}.")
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
        self._promises: dict[int, str | None] = {}
        self._hooks: TrainerHooks | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy keeps the settings and the report, and is tied to no run."""
        return {**vars(self), "_original_ids": {}, "_promises": {}, "_hooks": None}

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Trainer is about to overwrite these with the tokenizer's.
        with Guard()("the config's ids"):
            self._original_ids[id(args)] = special_ids(kwargs.get("model"))
            self._promises[id(args)] = promise_to_come(args)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        guard, trainer, run = Guard(), None, Run()
        with guard("reading the run"):
            trainer = upstream.calling_trainer(self)
            run = run_of_callback(trainer, kwargs)
            original_ids = tuple(self._original_ids.get(id(args), ()))
            run = replace(
                run,
                tokenizer=first_tokenizer(self.tokenizer, run.tokenizer),
                settings=replace(run.settings, original_ids=original_ids),
            )
        self._hooks = None
        fail_on = None if state.global_step else self.fail_on  # A resumed run is never stopped.
        ranks = Ranks.of(args, self._promises.pop(id(args), None))
        audit = RunAudit(run, ranks, guard, self.ignore, fail_on, self._after_first_audit)
        self.report = audit.report
        self._hooks = TrainerHooks(self, trainer, audit, state)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if hooks := self._current(state):
            hooks.between_epochs = False
            hooks.go_last()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if hooks := self._current(state):
            hooks.watch_next_batch()

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not control.should_training_stop and not control.should_epoch_stop:
            self.on_step_begin(args, state, control)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (hooks := self._current(state)) and not hooks.audit.printed:
            hooks.audit.enforce()
            hooks.audit.announce()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if hooks := self._current(state):
            hooks.end_step()
            hooks.prepare_logs(control.should_log, control.should_evaluate)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if hooks := self._current(state):
            hooks.between_epochs = True
            hooks.prepare_logs(control.should_log or control.should_training_stop, True)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if (hooks := self._current(state)) and logs is not None:
            hooks.add_metrics(logs, control.should_evaluate)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if hooks := self._current(state):
            hooks.end_evaluation(kwargs.get("metrics") or {})

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (hooks := self._current(state)) and args.should_save:
            with hooks.audit.guard("the checkpoint"):
                hooks.audit.check_saved(Path(args.output_dir, f"checkpoint-{state.global_step}"))
            hooks.audit.announce()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if hooks := self._current(state):
            self._hooks = None
            hooks.finish(args.load_best_model_at_end)

    def _after_first_audit(self, report: Report) -> None:
        """Called once on every rank, when the report is printed and no weight has changed yet."""

    def _current(self, state: Any) -> TrainerHooks | None:
        """None for the events of another trainer that shares this callback."""
        hooks = self._hooks
        return hooks if hooks is not None and hooks.state is state else None
