"""Hooks that see what a model is given, and the gradient that reaches its last hidden states."""

import inspect
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._dynamo.symbolic_convert import InstructionTranslator
from transformers import Cache

from safepad.live.parts import Parts

Arguments = dict[str, Any]
uncompiled: Callable[[Callable[..., Any]], Callable[..., Any]] = torch.compiler.disable
#: A row may be embedded in pieces, such as its prompt and its answer.
_MOST_PIECES = 8


@dataclass(frozen=True)
class Pass:
    """One forward pass with gradients. For an encoder-decoder the tensors are the decoder's."""

    call: Arguments
    #: `input_ids`, with the `attention_mask` and `position_ids` that came with them, if any.
    inputs: Arguments
    hidden: Tensor
    in_float16: bool

    @property
    def ids(self) -> Tensor:
        ids: Tensor = self.inputs["input_ids"]
        return ids


class Listener(Protocol):
    def before_forward(self, call: Arguments) -> None:
        """The call is empty if it makes no gradient."""

    def on_failure(self) -> None: ...

    def on_gradient(self, done: Pass, gradient: Tensor) -> None: ...

    def after_gradients(self) -> None:
        """A backward pass has reached every forward pass that its loss was made from."""


class Tap:
    """Tells `listener` of each training pass. It changes no tensor, and no copy carries it."""

    def __init__(self, parts: Parts, listener: Listener) -> None:
        self.parts, self._listener = parts, listener
        # DataParallel runs its replicas in threads.
        self._thread, self._lock = threading.local(), threading.RLock()
        self.is_off = self._is_unsettled = False
        #: A backward pass has reached some forward passes, and may yet reach others.
        self.is_mid_backward = False
        #: The model was called with a cache, as `generate` does.
        self.has_generated = False
        self._awaited = 0
        entry, backbone = parts.entry, parts.backbone
        self._handles = [
            entry.register_forward_pre_hook(_Hook(self._enter), with_kwargs=True),
            entry.register_forward_hook(_Hook(self._leave, breaks_graph=False), always_call=True),
        ]
        if backbone is None:
            return
        self._handles += [
            backbone.register_forward_pre_hook(_Hook(self._start), with_kwargs=True),
            (parts.last or backbone).register_forward_hook(_Hook(self._finish)),
            parts.embedding.register_forward_hook(_Hook(self._embed, breaks_graph=False)),
        ]
        # torch does not notice new hooks, and would go on with a graph that was compiled without
        # them. It does notice that this setting, which keeps its value, has another type.
        if getattr(parts.embedding, "norm_type", None) == 2:
            parts.embedding.norm_type = 2

    def remove(self) -> None:
        self.is_off = True
        for handle in self._handles:
            handle.remove()
        if getattr(self.parts.embedding, "norm_type", None) == 2:
            self.parts.embedding.norm_type = 2.0

    @contextmanager
    def _deaf(self) -> Iterator[None]:
        """The listener's checks run the model too, and those passes are not the run's."""
        with self._lock:
            self._thread.is_busy = True
            try:
                yield
            finally:
                self._thread.is_busy = False

    @property
    def _is_busy(self) -> bool:
        return getattr(self._thread, "is_busy", False)

    @property
    def _listens(self) -> bool:
        return torch.is_grad_enabled() and not (self.is_off or self._is_busy)

    def _enter(self, module: Any, args: Any, kwargs: Any) -> None:
        if self.is_off:  # An experiment may have put back the hooks that it found.
            return self.remove()
        call = _by_name(module, args, kwargs) if self._listens else {}
        # To run a fused loss under DDP, TRL calls the model with that loss's own arguments.
        if self._is_busy or not isinstance(call.get("input_ids", torch.empty(0)), Tensor):
            return None
        if call:
            self._thread.call = call
        with self._deaf():
            return self._listener.before_forward(self._with_ids(call))

    def _leave(self, module: Any, args: Any, output: Any) -> None:
        """After an exception, torch calls this with no output."""
        if self._listens and output is None:
            with self._deaf():
                self._listener.on_failure()

    def _embed(self, module: Any, args: Any, output: Any) -> None:
        if self._listens and args and args[0].ndim == 2:
            pieces = vars(self._thread).setdefault("embedded", deque(maxlen=_MOST_PIECES))
            pieces.append((args[0], output.detach()))

    def _with_ids(self, call: Arguments) -> Arguments:
        """Add the ids that `inputs_embeds` were made from. Other vectors may come before them."""
        vectors, pieces = call.get("inputs_embeds"), vars(self._thread).get("embedded")
        if vectors is None or not pieces or "input_ids" in call:
            return call
        if pieces[-1][0].shape == vectors.shape[:2]:
            return {**call, "input_ids": pieces[-1][0]}
        if any(len(ids) != len(vectors) for ids, _ in pieces):
            return call
        ids, made = (torch.cat(column, 1) for column in zip(*pieces, strict=True))
        is_tail = torch.equal(made.to(vectors), vectors[:, -ids.shape[1] :])
        return {**call, "input_ids": ids} if is_tail else call

    def _start(self, module: Any, args: Any, kwargs: Any) -> None:
        if not self._listens:
            has_cache = any(isinstance(value, Cache) for value in kwargs.values())
            self.has_generated |= has_cache and not self._is_busy
            return
        noted = vars(self._thread)
        if "call" not in noted:  # A fused loss may call the backbone alone.
            self._enter(module, args, kwargs)
        call, given = noted.pop("call", {}), self._with_ids(_by_name(module, args, kwargs))
        names = ("input_ids", "attention_mask", "position_ids")
        inputs = {name: given[name] for name in names if isinstance(given.get(name), Tensor)}
        noted["started"] = call, inputs

    def _finish(self, module: Any, args: Any, output: Any) -> None:
        if not self._listens or "started" not in vars(self._thread):
            return
        call, inputs = vars(self._thread).pop("started")
        vars(self._thread).pop("embedded", None)
        hidden = args[0] if self.parts.last else _first_tensor(output)
        ids = inputs.get("input_ids")
        if hidden is None or ids is None or (hidden.ndim, ids.ndim) != (3, 2):
            return
        if len(hidden) != len(ids) or hidden.shape[1] < ids.shape[1]:
            return
        if not hidden.requires_grad and self.parts.trains_head and not self.parts.last:
            hidden.requires_grad_()  # Only the head is trained, so the gradient would end there.
        if hidden.requires_grad:
            self._awaited += 1
            # Prompt tuning puts positions of its own before the row.
            waiting = [Pass(call, inputs, hidden.detach()[:, -ids.shape[1] :], _in_float16(hidden))]
            hidden.register_hook(uncompiled(partial(self._receive, waiting)))

    def _receive(self, waiting: list[Pass], gradient: Tensor | None) -> None:
        """The list is emptied, since a loss that the user keeps would keep the hidden states."""
        if self.is_off or not waiting or gradient is None:
            return
        may_come_again = torch._C._autograd._get_current_graph_task_keep_graph()
        done = waiting[0] if may_come_again else waiting.pop()
        with self._deaf(), torch.no_grad():
            # Fused norms overwrite the gradient in place, so it must be read now.
            self._listener.on_gradient(done, gradient[:, -done.ids.shape[1] :])
        self._is_unsettled = True
        if may_come_again:
            return
        self._awaited -= 1
        self.is_mid_backward = self._awaited > 0
        if self.is_mid_backward:  # The loss may or may not be made from those passes too.
            torch.autograd.Variable._execution_engine.queue_callback(self.settle)
        else:
            self.settle()

    def settle(self) -> None:
        """Call this before an update: after `retain_graph=True`, more gradients were awaited."""
        if self._is_unsettled and not self.is_off:
            self._awaited, self._is_unsettled, self.is_mid_backward = 0, False, False
            with self._deaf():
                self._listener.after_gradients()


class _Hook:
    """A hook that `torch.compile` does not trace, and that does nothing once it is copied."""

    def __init__(self, function: Callable[..., None], breaks_graph: bool = True) -> None:
        self.function = uncompiled(function)
        self.breaks_graph = breaks_graph

    def __call__(self, *args: Any) -> None:
        if not torch.compiler.is_compiling() or (self.breaks_graph and _graph_may_break()):
            self.function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        """This method takes any arguments and returns None, and it loads without safepad."""
        return getattr, (nullcontext(), "__exit__")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _graph_may_break() -> bool:
    """Under `fullgraph=True`, leaving the graph to read a step would end the run."""
    return not InstructionTranslator.current_tx().one_graph


def _by_name(module: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments:
    """A call's arguments by name. A plain module may have any name for its token ids."""
    names = list(inspect.signature(type(module).forward).parameters)[1:] if args else []
    call = {**dict(zip(names, args, strict=False)), **kwargs}
    if args and isinstance(args[0], Tensor) and not args[0].is_floating_point():
        call["input_ids"] = call.pop(names[0], args[0])
    return {
        name: value.detach() if isinstance(value, Tensor) else value
        for name, value in call.items()
        if value is not None
    }


def _first_tensor(output: Any) -> Tensor | None:
    if isinstance(output, Mapping):
        output = output.get("last_hidden_state")
    elif isinstance(output, tuple | list):
        output = output[0]
    return output if isinstance(output, Tensor) else None


def _in_float16(hidden: Tensor) -> bool:
    device = hidden.device.type
    is_cast = torch.is_autocast_enabled(device)
    return (torch.get_autocast_dtype(device) if is_cast else hidden.dtype) == torch.float16
