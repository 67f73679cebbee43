"""A trainer's first batch, on its way through the user's code to the model."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from safepad.live.tap import Call

_LIBRARIES = ("transformers.", "trl.", "accelerate.", "peft.", "safepad.")
#: These tell nothing of what a tensor holds, and those only how large it is.
_BLIND, _SIZES = {"to", "device", "dtype", "contiguous"}, {"shape", "size", "numel", "__len__"}


class FirstBatch(TorchFunctionMode):
    """Code that leaves a sound batch as it is may still correct a faulty one. It cannot do so
    without looking, so this notes what the user's code asks of any matrix of integers.
    """

    def __init__(self, batch: Mapping[str, Any]) -> None:
        super().__init__()
        #: Copies, since a loss may edit its batch in place.
        self.columns = {name: one.clone() for name, one in batch.items() if _holds_tokens(one)}
        self._asked: set[str] = set()
        self._reached_model = False
        self.__enter__()  # type: ignore[no-untyped-call]

    @property
    def values_pass_unseen(self) -> bool:
        return self._reached_model and self._asked <= _SIZES

    @property
    def passes_unseen(self) -> bool:
        return self._reached_model and not self._asked

    def arrive(self, call: Call) -> None:
        self.close()
        self._reached_model |= all(
            _holds_tokens(call.get(name)) and call[name].cpu().equal(self.columns[name].cpu())
            for name in {"input_ids", "attention_mask"} & set(self.columns)
        )

    def close(self) -> None:
        if torch.overrides._get_current_function_mode() is self:  # type: ignore[no-untyped-call]
            self.__exit__(None, None, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling() and any(map(_holds_tokens, args)) and _user_calls():
            # A property, such as `shape`, arrives as its `__get__` method.
            named = func.__self__ if getattr(func, "__name__", "") == "__get__" else func
            self._asked |= {getattr(named, "__name__", "")} - _BLIND
        return func(*args, **(kwargs or {}))


def _holds_tokens(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim > 1 and not value.is_floating_point()


def _user_calls() -> bool:
    """Whether the nearest caller outside torch and this module is code of the user's own."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("torch.", __name__)):
        frame = frame.f_back
    return frame is None or not frame.f_globals.get("__name__", "").startswith(_LIBRARIES)
