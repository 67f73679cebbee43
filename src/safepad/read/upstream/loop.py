"""Reaching into Trainer's loop: its callbacks and its dataloaders."""

import copy
import sys
import traceback
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from transformers import Trainer


def calling_trainer(callback: object) -> Trainer | None:
    """A callback is not given its trainer, so only the call stack leads there."""
    owners = (_owner(frame) for frame in _frames())
    return next((one for one in owners if one and callback in callbacks_of(one)), None)


def is_training(trainer: Any) -> bool:
    """Reading a frame's variables keeps them alive, so only those of `train` are read."""
    frames = (frame for frame in _frames() if frame.f_code.co_name == "train")
    return trainer is not None and any(_owner(frame) is trainer for frame in frames)


def batch_of_step() -> Mapping[str, Any]:
    """The batch that Trainer's loop holds at `on_step_begin`. Empty if it has none to show."""
    batch = next((frame.f_locals.get("inputs") for frame in _frames() if _owner(frame)), None)
    return batch if isinstance(batch, Mapping) else {}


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
