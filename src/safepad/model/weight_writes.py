"""Undoing what a forward pass writes into a model's weights, as RWKV's does in eval mode."""

from collections import defaultdict
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class CopyOnWrite(TorchFunctionMode):
    """A model is too large to copy, so a weight is copied just before it is first written to.

    >>> weight = torch.ones(2)
    >>> with CopyOnWrite([weight]) as writes:
    ...     weight.data /= 2
    >>> writes.undo()
    >>> weight
    tensor([1., 1.])
    """

    def __init__(self, weights: list[Any]) -> None:
        super().__init__()
        self._unwritten: dict[int, list[torch.Tensor]] = defaultdict(list)
        self._copies: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []
        for weight in weights:
            # DeepSpeed swaps the data of a weight that it has sharded, in every pass.
            if (memory := _memory_of(weight)) and not hasattr(weight, "ds_id"):
                self._unwritten[memory].append(weight)
        plain = [one for some in self._unwritten.values() for one in some]
        self._versions = {one: one._version for one in plain if not one.is_inference()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (written := _written_by(func, args, kwargs)) is not None:
            for weight in self._unwritten.pop(_memory_of(written), ()):
                self._copies.append((weight, weight.data, weight.data.to("cpu", copy=True)))
        return func(*args, **kwargs)

    def undo(self) -> None:
        """torch counts the writes to each tensor, which shows any that was not foreseen."""
        for weight, data, values in self._copies:
            with torch.inference_mode(data.is_inference()):
                weight.data = data.copy_(values)
            self._versions.pop(weight, None)
        if any(weight._version != version for weight, version in self._versions.items()):
            raise RuntimeError("the model wrote to its own weights, and that could not be undone")


def _written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> object:
    name = getattr(func, "__name__", "")
    if name == "embedding" and kwargs.get("max_norm") is not None:
        return args[1]
    if name == "__set__":
        return args[0] if func.__self__.__name__ == "data" else None
    # torch ends the names of its in-place functions with one underscore. `*=` arrives as mul_.
    is_in_place = name.endswith("_") and not name.endswith(("__", "requires_grad_"))
    if is_in_place or name == "__setitem__":
        return args[0] if args else kwargs.get("tensor")
    return kwargs.get("out")


def _memory_of(value: object) -> int:
    """Where a plain tensor's storage begins, which its views and `.data` share. Otherwise 0."""
    if not isinstance(value, torch.Tensor) or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return 0
    try:
        return value.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):  # A sparse tensor has no storage of its own.
        return 0
