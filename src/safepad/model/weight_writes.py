"""Undoing what a forward pass writes into a model's weights.

RWKV, for one, divides some of its weights in place when it is first run in eval mode.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class _CopyOnWrite(TorchFunctionMode):
    """A model is too large to copy, so a weight is copied just before it is first written to."""

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._unwritten = {_memory_of(weight): weight for weight in weights}
        self._unwritten.pop(0, None)
        self.copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        # torch ends the names of its in-place functions with one underscore. `*=` arrives as mul_.
        if args and (name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))):
            weight = self._unwritten.pop(_memory_of(args[0]), None)
            if weight is not None:
                self.copies.append((weight.data, weight.data.to("cpu", copy=True)))
        return func(*args, **(kwargs or {}))


_current_mode: ContextVar[_CopyOnWrite] = ContextVar("mode")


def _memory_of(value: object) -> int:
    """Where a plain tensor's numbers begin, which `weight.data` shares. Otherwise 0."""
    if not isinstance(value, torch.Tensor) or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return 0
    try:
        return value.data_ptr()
    except RuntimeError:  # A sparse tensor, or one under vmap, has no memory of its own.
        return 0


@contextmanager
def weights_kept(weights: Iterable[torch.Tensor]) -> Iterator[None]:
    """Afterwards, each of `weights` that the block wrote to has its old values.

    >>> weight = torch.ones(2)
    >>> with weights_kept([weight]):
    ...     weight.data /= 2
    >>> weight
    tensor([1., 1.])
    """
    mode = _CopyOnWrite(weights)
    outer = _current_mode.set(mode)
    try:
        with mode:
            yield
    finally:
        _current_mode.reset(outer)
        for weight, values in mode.copies:
            weight.copy_(values)


@contextmanager
def weights_unwatched() -> Iterator[None]:
    """Inside `weights_kept`, stop looking for writes, which slows every torch function down.

    The weights that were written to before the block are still put back.
    """
    mode: Any = _current_mode.get()
    mode.__exit__(None, None, None)
    try:
        yield
    finally:
        mode.__enter__()
