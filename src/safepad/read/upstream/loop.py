"""Reaching into Trainer's loop: its callbacks, its dataloaders and its logs."""

import copy
import sys
import traceback
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from types import FrameType
from typing import Any

from transformers import Trainer

#: Where online DPO, Nash-MD and XPO log the share of completions that ended.
_ENDED = ("val/contain_eos_token", "val/model_contain_eos_token")


def calling_trainer(callback: object) -> Trainer | None:
    """A callback is not given its trainer, so only the call stack leads there."""
    owners = (_owner(frame) for frame in _frames())
    return next((one for one in owners if one and callback in callbacks_of(one)), None)


def is_training(trainer: Any) -> bool:
    """Reading a frame's variables keeps them alive, so only those of `train` are read."""
    frames = (frame for frame in _frames() if frame.f_code.co_name == "train")
    return trainer is not None and any(_owner(frame) is trainer for frame in frames)


def _frames() -> Iterator[FrameType]:
    """The call stack, from the inside out."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def _owner(frame: FrameType) -> Trainer | None:
    owner = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames[:1] else None
    return owner if isinstance(owner, Trainer) else None


def callbacks_of(trainer: Any) -> list[Any]:
    return list(getattr(getattr(trainer, "callback_handler", None), "callbacks", []))


def place_callback(trainer: Any, callback: object, position: int) -> None:
    """The list is replaced and not edited, since the handler may be going through it."""
    others = [other for other in callbacks_of(trainer) if other is not callback]
    if len(others) < len(callbacks_of(trainer)):
        others.insert(position, callback)
        trainer.callback_handler.callbacks = others


def dataloader_of(trainer: Any, name: str | None, evaluation: bool) -> Any:
    """A dataloader like the run's, made without reading a row or changing the trainer."""
    twin = copy.copy(trainer)
    twin.args = copy.copy(trainer.args)
    # A sampler that goes by length reads every row when it is made.
    vars(twin.args).update(group_by_length=False, train_sampling_strategy="random")
    # Trainer keeps evaluation loaders here when their workers persist.
    vars(twin).pop("_eval_dataloaders", None)
    # Asked for a dataloader, TRL 0.x may run the reference model over the whole set, and an
    # asynchronous trainer waits for its server.
    is_costly = getattr(trainer, "precompute_ref_log_probs", False)
    maker = Trainer if is_costly or hasattr(trainer, "rollout_worker") else type(trainer)
    prepared = trainer.accelerator._dataloaders
    count = len(prepared)
    try:
        if evaluation:
            return maker.get_eval_dataloader(twin, *filter(None, [name]))
        return maker.get_train_dataloader(twin)
    finally:
        del prepared[count:]


def updates_weights_in_backward(trainer: Any) -> bool:
    """Layerwise optimizers and LOMO use each gradient at once and free it, so Trainer logs a
    gradient norm of 0. DeepSpeed has such hooks too, but it reports the true norm.
    """
    hooked = any(weight._post_accumulate_grad_hooks for weight in trainer.model.parameters())
    return (hooked or "lomo" in trainer.args.optim) and not trainer.is_deepspeed_enabled


class LogKind(Enum):
    TRAINING = auto()
    EVALUATION = auto()
    #: The summary that ends `train()`.
    FINAL = auto()
    OTHER = auto()


def kind_of_log(logs: Mapping[str, Any]) -> LogKind:
    # "train_runtime" does not mark the summary: a run that counts tokens logs it every time.
    if "total_flos" in logs:
        return LogKind.FINAL
    if "loss" in logs and "learning_rate" in logs:
        return LogKind.TRAINING
    timed = any(name.endswith("_runtime") and name != "train_runtime" for name in logs)
    return LogKind.EVALUATION if timed else LogKind.OTHER


def rollout_stop_rate(logs: Mapping[str, Any]) -> float | None:
    """The share of the trainer's own completions that ended, if this log has it."""
    if (clipped := logs.get("completions/clipped_ratio")) is not None:
        return 1 - float(clipped)
    return next((float(logs[name]) for name in _ENDED if logs.get(name) is not None), None)


def add_notebook_columns(trainer: Any, values: Mapping[str, float]) -> None:
    """Put `values` in this step's line of a notebook's table, ahead of the table's own callback.

    That callback shows only what `evaluate` returns, and safepad adds nothing to that.
    """
    for callback in callbacks_of(trainer):
        tracker = getattr(callback, "training_tracker", None)
        if values and tracker is not None and hasattr(tracker, "inner_table"):
            columns, state = tracker.inner_table[0], trainer.state
            place = int(state.epoch or 0) if columns[0] == "Epoch" else state.global_step
            # The table's first line must have every column.
            blanks = dict.fromkeys(columns, "No log") if len(tracker.inner_table) == 1 else {}
            tracker.write_line({**blanks, columns[0]: place, **values})
