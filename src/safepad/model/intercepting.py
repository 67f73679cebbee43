"""Standing between a module and its callers, without a forward hook.

A forward hook is copied and pickled with its module, and `torch.compile` traces it into new
graphs. So this takes the place in which `Module.compile` keeps its compiled call, which lies
outside compiled code. tests/upstream/ pins that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from safepad.model.late import torch
from safepad.model.protocols import Model

#: Gets a function that makes the call, and the call's arguments by name. Returns the output.
Around = Callable[[Callable[[], Any], Mapping[str, Any]], Any]
_PLACE = "_compiled_call_impl"


class _Interceptor:
    def __init__(self, inner: Callable[..., Any], around: Around) -> None:
        self.inner, self.around = inner, around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.inner(*args, **kwargs)
        given = {name: value for name, value in kwargs.items() if value is not None}
        if args:
            given["input_ids"] = args[0]
        return self.around(lambda: self.inner(*args, **kwargs), given)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is None. A plain module drops this attribute itself, but DDP's wrapper doesn't."""
        return type(None), ()


@contextmanager
def intercepting(module: Model, around: Around) -> Iterator[None]:
    """Have `around` make each call of `module` inside the block.

    >>> import torch
    >>> layer = torch.nn.Identity()
    >>> with intercepting(layer, lambda call, given: call() + given["input_ids"]):
    ...     layer(2)
    4
    >>> layer(2)
    2
    """
    attributes = vars(module)
    before = attributes.get(_PLACE)
    attributes[_PLACE] = ours = _Interceptor(before or module._call_impl, around)
    try:
        yield
    finally:
        if attributes.get(_PLACE) is ours:
            del attributes[_PLACE]
            if before is not None:
                attributes[_PLACE] = before


def is_compiled(model: Model) -> bool:
    """Whether `torch.compile` was applied to the model, to a part of it or to a `forward`."""
    return any(
        hasattr(function, "_torchdynamo_orig_callable")
        for module in model.modules()
        for function in (vars(module).get(_PLACE), vars(module).get("forward"))
    )


def output_field(output: Any, name: str) -> torch.Tensor | None:
    """A tensor in what a model returned, which may be a dict or an object."""
    value = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
    return value if isinstance(value, torch.Tensor) else None
