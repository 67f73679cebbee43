"""`watch`: safepad in a training loop that has no Trainer."""

import weakref
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from safepad.checks.history import Log
from safepad.checks.registry import known_codes
from safepad.live.metrics import STOP_PROB, mean_of
from safepad.live.monitor import Monitor
from safepad.live.parts import language_model_in
from safepad.live.tap import Arguments, uncompiled
from safepad.live.watcher import Watcher, require_level
from safepad.model.encoding import require_tokenizer
from safepad.model.objective import Objective
from safepad.read.run import TRAIN, Run, Source
from safepad.report.exceptions import Guard
from safepad.report.findings import Report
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
            earlier._watcher.cleanup.close()  # A notebook's cell was run again.
        source = Source(TRAIN, None, fetches_batches=True)
        run = Run(tokenizer, model, (source,), Settings(own_loss=True))
        self._watcher: Watcher = Watcher(
            replace(run, saved=adapter_once_saved(model)), Guard(), ignore, fail_on
        )
        self._passes_before = self._logged_at = 0
        # A loop with no optimizer shows its steps only by writing to a weight.
        self._weight = next((one for one in model.parameters() if one.requires_grad), None)
        self._version = self._weight_version()
        self._has_optimizer = False
        self._watcher.on_call = self._look_for_update
        self._watcher.start()
        # The model's hooks keep this object alive, and these global hooks must not.
        proxy = weakref.proxy(self)
        for handle in (
            register_optimizer_step_pre_hook(uncompiled(lambda *_: proxy._before_step())),
            register_optimizer_step_post_hook(uncompiled(lambda own, *_: proxy._after_step(own))),
        ):
            self._watcher.cleanup.callback(weakref.finalize(self, handle.remove))
        self._watcher.cleanup.callback(_WATCHES.discard, self)
        _WATCHES.add(self)

    @property
    def report(self) -> Report:
        """The findings so far. It is not complete until a step has been read."""
        self._watcher.judge()
        return self._watcher.announcer.report

    def metrics(self) -> dict[str, float]:
        """`safepad/stop_prob` and `safepad/pad_fraction` on this rank, since the last call."""
        with self._watcher.guard("the monitor"):
            if monitor := self._watcher.monitor:
                return monitor.metrics(monitor.sums.take("metrics"))
        return {}

    def close(self) -> None:
        """Take the hooks off the model, and print the report if no step has done so."""
        if self in _WATCHES:
            self._watcher.cleanup.close()
            self._watcher.judge()
            self._watcher.announcer.announce()

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is None, so that a module that keeps its watcher can be copied and saved."""
        return type(None), ()

    def _weight_version(self) -> int:
        return 0 if self._weight is None else int(self._weight._version)

    def _look_for_update(self, call: Arguments) -> None:
        version, self._version = self._version, self._weight_version()
        has_trained = self._watcher.passes > self._passes_before
        if has_trained and version != self._version and not self._has_optimizer:
            self._end_step()

    def _before_step(self) -> None:
        if (tap := self._watcher.tap) is not None and not tap.is_mid_backward:
            tap.settle()

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Every optimizer of the process gets here, such as a critic's."""
        watcher = self._watcher
        if watcher.tap is not None and watcher.tap.is_mid_backward:
            return
        weights = (one for group in optimizer.param_groups for one in group["params"])
        is_unread = not watcher.passes and any(one is self._weight for one in weights)
        if watcher.passes > self._passes_before or is_unread:
            self._has_optimizer = True
            self._end_step()

    def _end_step(self) -> None:
        watcher = self._watcher
        self._passes_before = watcher.passes
        watcher.end_step()
        step, monitor = watcher.updates, watcher.monitor
        if monitor and step - self._logged_at >= max(_LOG_STEPS, step // _LOGS_PER_DOUBLING):
            self._logged_at = step
            with watcher.guard("the monitor"):
                _log(monitor, step)
        if not watcher.announcer.printed:
            watcher.judge()
            if monitor and not monitor.comparison.steps.count and step < _PATIENCE_STEPS:
                return
        watcher.announcer.announce()


def _log(monitor: Monitor, step: int) -> None:
    sums, is_signed = monitor.sums.take("history"), monitor.comparison.steps.is_signed
    monitor.history.max_steps = max(2 * step, _SHORTEST_RUN)
    monitor.history.objective = Objective.ONLINE_RL if is_signed else Objective.LABELS
    log = Log(
        step,
        loss=mean_of(sums, "loss"),
        grad_norm=sums["moved"] if sums["batches"] else None,
        stop_prob=monitor.metrics(sums).get(STOP_PROB),
    )
    monitor.log(log, sums)
