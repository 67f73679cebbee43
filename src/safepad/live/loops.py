"""`watch`: safepad in a training loop that has no Trainer."""

import weakref
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from safepad.checks.history import Log
from safepad.checks.registry import known_codes
from safepad.live.metrics import STOP_PROB, mean_of
from safepad.live.parts import language_model_in
from safepad.live.tap import uncompiled
from safepad.live.watcher import Watcher, require_level
from safepad.model.encoding import require_tokenizer
from safepad.model.objective import Objective
from safepad.read.run import TRAIN, Run, Source
from safepad.report.findings import Report
from safepad.report.guard import Guard
from safepad.rows.settings import Settings
from safepad.saved.checkpoint import adapter_once_saved

#: The history gets an entry after this many steps, and after more as the run grows long.
_LOG_STEPS, _LOGS_PER_DOUBLING = 4, 32
#: A loop does not say how long it is. It is judged as if it were half done, and no shorter.
_SHORTEST_RUN = 100
#: The report waits this many steps for a gradient, since every advantage may be 0 at first.
_PATIENCE_STEPS = 8
_WATCHES: "weakref.WeakSet[Watch]" = weakref.WeakSet()


def watch(
    model: torch.nn.Module,
    tokenizer: Any,
    *,
    fail_on: Literal["error", "warning"] | None = "error",
    ignore: Iterable[str] = (),
) -> "Watch":
    """Check what any training loop really trains. The run ends on the same weights.

    Call it once before the loop, on every rank. It checks the tokenizer and the model at once. Then
    it reads the first steps from their gradients, whatever the batches and the loss look like, and
    prints one report. `fail_on` and `ignore` are those of `SafePadCallback`.

    >>> ids = tokenizer(["The sky is blue.</s>"] * 4, return_tensors="pt").input_ids
    >>> with watch(model, tokenizer) as watcher:
    ...     model(ids, labels=ids).loss.backward()
    safepad: the first 4 rows checked, all end on a supervised '</s>'; padding is masked.
    >>> sorted(watcher.metrics())
    ['safepad/pad_fraction', 'safepad/stop_prob']
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, not {type(model).__name__}. Call "
            "watch(model, tokenizer), or give a Trainer callbacks=[SafePadCallback()]."
        )
    require_tokenizer(tokenizer)
    require_level(fail_on)
    return Watch(language_model_in(model), tokenizer, fail_on, known_codes(ignore))


class Watch:
    """What `watch` returns. It is also a context manager, which closes it."""

    def __init__(self, model: Any, tokenizer: Any, fail_on: Any, ignore: frozenset[str]) -> None:
        for earlier in [one for one in _WATCHES if one._watcher.run.model is model]:
            earlier._detach()  # A notebook's cell was run again.
        source = Source(TRAIN, None, fetches_batches=True)
        run = Run(tokenizer, model, (source,), Settings(own_loss=True))
        self._watcher: Watcher = Watcher(
            replace(run, saved=adapter_once_saved(model)), Guard(), ignore, fail_on
        )
        self._step = self._passes_before = self._logged_at = 0
        # A loop with no optimizer shows its steps only by writing to a weight.
        self._weight = next((one for one in model.parameters() if one.requires_grad), None)
        self._version = self._weight_version()
        self._has_optimizer = self._is_closed = False
        self._watcher.on_call = self._look_for_update
        self._watcher.start()
        # The model's hooks keep this object alive, and this global hook must not.
        proxy = weakref.proxy(self)
        hook = uncompiled(lambda optimizer, *_: proxy._after_optimizer_step(optimizer))
        self._remove_hook = weakref.finalize(self, register_optimizer_step_post_hook(hook).remove)
        _WATCHES.add(self)

    @property
    def report(self) -> Report:
        """The findings so far. It is not complete until a step has been read."""
        self._watcher.judge()
        return self._watcher.announcer.report

    def metrics(self) -> dict[str, float]:
        """`safepad/stop_prob` and `safepad/pad_fraction` on this rank, since the last call."""
        sums = self._watcher.sums
        return {} if sums is None else self._watcher.metrics(sums.take("metrics"))

    def close(self) -> None:
        """Take the hooks off the model, and print the report if no step has done so."""
        was_open = not self._is_closed and self._watcher.error is None
        self._detach()
        if was_open:
            self._watcher.judge()
            self._watcher.announcer.announce()

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is None, so that a module that keeps its watcher can be copied and saved."""
        return type(None), ()

    def _detach(self) -> None:
        self._is_closed = True
        self._watcher.close()
        self._remove_hook()

    def _weight_version(self) -> int:
        return 0 if self._weight is None else int(self._weight._version)

    def _look_for_update(self) -> None:
        version, self._version = self._version, self._weight_version()
        has_trained = self._watcher.passes > self._passes_before
        if has_trained and version != self._version and not self._has_optimizer:
            self._end_step()

    def _after_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Every optimizer of the process gets here, such as a critic's."""
        watcher = self._watcher
        if watcher.error is not None:
            return
        weights = (one for group in optimizer.param_groups for one in group["params"])
        is_unread = not watcher.passes and any(one is self._weight for one in weights)
        if watcher.passes > self._passes_before or is_unread:
            self._has_optimizer = True
            self._end_step()

    def _end_step(self) -> None:
        watcher = self._watcher
        self._step += 1
        self._passes_before = watcher.passes
        watcher.end_step()
        if self._step - self._logged_at >= max(_LOG_STEPS, self._step // _LOGS_PER_DOUBLING):
            self._logged_at = self._step
            with watcher.guard("the monitor"):
                self._log()
        if not watcher.announcer.printed:
            watcher.judge()
            if watcher.steps and not watcher.steps.count and self._step < _PATIENCE_STEPS:
                return
        watcher.announcer.announce()

    def _log(self) -> None:
        watcher = self._watcher
        if watcher.sums is None or watcher.steps is None:
            return
        sums, is_signed = watcher.sums.take("history"), watcher.steps.has_negative_weights
        watcher.history = replace(
            watcher.history,
            max_steps=max(2 * self._step, _SHORTEST_RUN),
            objective=Objective.ONLINE_RL if is_signed else Objective.LABELS,
        )
        log = Log(
            self._step,
            loss=mean_of(sums, "loss"),
            grad_norm=sums["moved"] if sums["batches"] else None,
            stop_prob=watcher.metrics(sums).get(STOP_PROB),
        )
        watcher.log(log, sums)
