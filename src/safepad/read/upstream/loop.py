"""Reaching into Trainer's loop: its callbacks, its dataloaders and its steps."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

from transformers import Trainer

from safepad.model.intercepting import Around
from safepad.read.upstream.kinds import class_of_known_loss


def calling_trainer(callback: object) -> Trainer | None:
    """A callback is not given its trainer, so only the call stack leads there."""
    frame = inspect.currentframe()
    while frame is not None:
        owner = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames[:1] else None
        if isinstance(owner, Trainer) and callback in callbacks_of(owner):
            return owner
        frame = frame.f_back
    return None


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


class _OneCall:
    """Stands in for a method of `owner`, and takes itself away before it runs."""

    def __init__(self, owner: Any, name: str, observe: Callable[..., Any]) -> None:
        if not callable(getattr(owner, name)):
            raise TypeError(f"{name} is not a method")
        self.owner, self.name, self.observe = owner, name, observe
        self.hidden = vars(owner).get(name)
        setattr(owner, name, self)

    def remove(self) -> None:
        if vars(self.owner).get(self.name) is self:
            delattr(self.owner, self.name)
            if self.hidden is not None:
                setattr(self.owner, self.name, self.hidden)


class _OneStep(_OneCall):
    def __call__(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self.remove()
        step = self.owner.training_step
        return self.observe(model, inputs, lambda: step(model, inputs, *args, **kwargs))


class _OneBackward(_OneCall):
    def __call__(self, loss: Any, **kwargs: Any) -> Any:
        self.remove()
        self.observe(loss)
        return self.owner.backward(loss, **kwargs)


def watch_next_step(trainer: Any, observe: Callable[..., Any]) -> None:
    """Have `observe(model, inputs, step)` run the next batch. Trainer has no event for an
    exception, so a wrapper that stayed in place could not be taken away after one.
    """
    stop_watching(trainer, observe)
    _OneStep(trainer, "training_step", observe)


def stop_watching(trainer: Any, observe: Callable[..., Any]) -> None:
    waiting = vars(trainer).get("training_step")
    if isinstance(waiting, _OneStep) and waiting.observe == observe:
        waiting.remove()


@contextmanager
def watch_backward(trainer: Any, observe: Callable[[Any], None]) -> Iterator[None]:
    """Call `observe(loss)` just before the block's first backward pass. Some optimizers change
    weights during that pass, so this is the last moment at which none has changed.
    """
    waiting = _OneBackward(trainer.accelerator, "backward", observe)
    try:
        yield
    finally:
        waiting.remove()


@contextmanager
def intercepting_stock_loss(trainer: Any, around: Around) -> Iterator[None]:
    """Have `around` make each call of the stock `compute_loss` inside the block.

    An override reaches it through `super()`, which looks at classes and not at the trainer.
    """
    owner: Any = class_of_known_loss(trainer)
    if owner is None:
        yield
        return
    stock = vars(owner)["compute_loss"]

    @wraps(stock)
    def intercepted(self: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        call = partial(stock, self, model, inputs, *args, **kwargs)
        return around(call, inputs) if self is trainer and isinstance(inputs, Mapping) else call()

    owner.compute_loss = intercepted
    try:
        yield
    finally:
        owner.compute_loss = stock
