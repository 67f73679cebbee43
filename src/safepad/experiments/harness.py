"""Running the model as a training step does, and telling a change from rounding."""

from __future__ import annotations

import inspect
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from safepad.experiments.call import Call
from safepad.model.late import torch
from safepad.model.observing import observing, runs_under_autocast
from safepad.model.protocols import Model
from safepad.model.structure import embedding_layers, is_transformers_model, unwrap
from safepad.report.errors import Unavailable

_SECONDS = 60
#: No smaller relative change counts, whatever the precision.
_LEAST_CHANGE = 1e-3
#: A change must be this many times the one that rounding makes.
_MARGIN = 4
#: One draw of the rounding says little about an output of few numbers, such as a reward.
_FEW_NUMBERS, _DRAWS_FOR_FEW, _DRAWS = 16, 8, 2
#: Without these a model goes on to its head, and not to a fused loss.
_FOR_THE_LOSS = ("labels", "shift_labels", "label", "num_items_in_batch", "skip_logits")
_SPANS = ("start_positions", "end_positions", "logits_to_keep")


@dataclass(frozen=True)
class View:
    """What the model computes for one row of a call."""

    call: Call
    row: int
    #: The positions to look at, as flags. They play no part where the output is pooled.
    positions: torch.Tensor


class _ReachedTheHead(Exception):
    """Ends a pass before the logits, which take more memory than all the rest."""


@contextmanager
def harness_for(model: Model, settings: Mapping[str, Any]) -> Iterator[Harness]:
    """The model is as it was afterwards. `settings` are passed to it in every call."""
    while (inner := _inside_wrapper(model)) is not None:
        model = inner
    with observing(model, seed=0) as device:
        yield Harness(model, device, settings)


class Harness:
    def __init__(self, model: Model, device: torch.device, settings: Mapping[str, Any]) -> None:
        self._model, self._device, self._settings = model, device, settings
        self._deadline = time.monotonic() + _SECONDS
        self._outputs: dict[int, tuple[Call, torch.Tensor]] = {}
        self._rounded: dict[tuple[int, int], torch.Tensor] = {}
        self._is_stock = is_transformers_model(unwrap(model))
        self._head = embedding_layers(unwrap(model))[1] if self._is_stock else None
        self._precision = _precision(model, device)
        batch_norm = torch.nn.modules.batchnorm._BatchNorm
        self._batch_norms = [one for one in model.modules() if isinstance(one, batch_norm)]
        self._in_training_mode = _training_mode_without_dropout(model)

    def is_pooled(self, call: Call) -> bool:
        return self._output(call).ndim < 3

    def read(self, view: View) -> torch.Tensor:
        return _part(self._output(view.call), view)

    def excess(self, reference: View, other: View) -> tuple[float, float] | None:
        """The relative change between two views, and how much of it rounding could explain.

        None if rounding explains all of it. The change is infinite where `other` is not finite.
        """
        expected = self.read(reference)
        if not expected.isfinite().all():
            raise Unavailable("the model's outputs are NaN or infinite")
        change = _change(expected, self.read(other))
        tolerance = max(_LEAST_CHANGE, 2 * self._precision)
        for draw in range(_DRAWS_FOR_FEW if expected.numel() < _FEW_NUMBERS else _DRAWS):
            if change > tolerance:
                if (key := (id(reference.call), draw)) not in self._rounded:
                    with self._rounding_otherwise():
                        self._rounded[key] = self._run(reference.call)
                rounded = _part(self._rounded[key], reference)
                tolerance = max(tolerance, _MARGIN * _change(expected, rounded))
        return (change, tolerance) if change > tolerance else None

    def is_ignored(self, views: list[View], changes: Iterable[Call]) -> bool:
        """Whether one of the views stays the very same under each of these changes of its call."""
        for call in changes:
            views = [v for v in views if self.read(v).equal(self.read(replace(v, call=call)))]
            if not views:
                return False
        weights = (one for name, one in self._model.named_parameters() if "lora_" not in name)
        if not all(weight.any() for weight in weights if weight.ndim > 1):
            raise Unavailable("a layer starts at zero, so nothing passes through it yet")
        # An encoder pools little of each word at first, and half precision can round that away.
        if self._precision > 2**-10 and self.is_pooled(views[0].call) and not self._is_causal():
            raise Unavailable("half precision may hide what one word does to the output")
        return True

    @property
    def has_attention(self) -> bool:
        return any("attention" in type(one).__name__.lower() for one in self._model.modules())

    def _is_causal(self) -> bool:
        flags = {vars(module).get("is_causal") for module in self._model.modules()}
        return flags - {None} == {True}

    def _output(self, call: Call) -> torch.Tensor:
        if id(call) not in self._outputs:
            before = _random_state(self._device)
            output = self._run(call)
            if self._in_training_mode and not torch.equal(before, _random_state(self._device)):
                # Some dropout is no module of its own, and only eval mode turns that off.
                for module in self._in_training_mode:
                    module.training = False
                self._in_training_mode, output = [], self._run(call)
            self._outputs[id(call)] = call, output  # Holding the call keeps its id its own.
        return self._outputs[id(call)][1]

    def _run(self, call: Call) -> torch.Tensor:
        """What the loss reads: the states that enter the output embedding, or else the output."""
        if time.monotonic() > self._deadline:
            raise Unavailable(f"the experiments took over {_SECONDS} seconds")
        args, kwargs = self._arguments(call)
        try:
            with ExitStack() as stack:
                if self._head is not None:
                    stack.enter_context(self._head.register_forward_pre_hook(_end_pass))
                # Where there are sounds or images, their layers may take statistics by design.
                for norm in () if call.media else self._batch_norms:
                    hook = partial(_take_statistics_over_tokens, len(call))
                    stack.enter_context(norm.register_forward_pre_hook(hook))
                output = self._model(*args, **kwargs)
        except _ReachedTheHead as reached:
            output = reached.args[0]
        except Exception as error:
            raise Unavailable(f"the model fails on its batch ({error!r:.120})") from error
        return _main_tensor(output, call, self._is_stock).cpu()

    def _arguments(self, call: Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
        columns = {
            name: value.to(self._device, copy=True) if isinstance(value, torch.Tensor) else value
            for name, value in call.columns.items()
        }
        if call.of_choices:
            columns = {name: value[:, None] for name, value in columns.items()}
        inner = unwrap(self._model)
        if self._is_stock:
            if not inner.config.is_encoder_decoder or not inner.can_generate():
                columns = {n: v for n, v in columns.items() if n not in _FOR_THE_LOSS + _SPANS}
            return (), {**self._settings, **columns}
        takes = inspect.signature(inner.forward).parameters
        is_unnamed = all(one.kind == one.VAR_KEYWORD for one in takes.values())
        if "input_ids" in takes or "input_ids" not in columns or is_unnamed:
            return (), columns
        return ((columns,), {}) if call.is_one_side else ((columns.pop("input_ids"),), columns)

    @contextmanager
    def _rounding_otherwise(self) -> Iterator[None]:
        """Each layer's output is moved by one rounding, as another kernel or shape might do."""

        def move(module: Any, inputs: Any, output: Any) -> Any:
            if not isinstance(output, torch.Tensor) or not output.is_floating_point():
                return None
            noise = torch.empty_like(output, dtype=torch.float32).uniform_(-1, 1)
            return noise.mul_(self._precision).add_(1).mul_(output).to(output.dtype)

        with ExitStack() as stack:
            for module in self._model.modules():
                if "weight" in module._parameters or module._buffers:
                    stack.enter_context(module.register_forward_hook(move))
            yield


def _inside_wrapper(model: Model) -> Model | None:
    """A call of DDP's wrapper would wait for the other ranks."""
    inner: Model | None = model._modules.get("_orig_mod", model._modules.get("module"))
    return inner


def _training_mode_without_dropout(model: Model) -> list[torch.nn.Module]:
    """A model may read its mask otherwise in training, as Unsloth's do. Returns what was switched.

    A wrapper of the user's own stays in eval mode, since in training it may update a teacher.
    """
    outermost = [model] if is_transformers_model(unwrap(model)) else []
    networks = outermost or [one for one in model.modules() if is_transformers_model(one)]
    by_design = (torch.nn.modules.dropout._DropoutNd, torch.nn.modules.batchnorm._BatchNorm)
    modules = {one for network in networks for one in network.modules()}
    switched = [module for module in modules if not isinstance(module, by_design)]
    for module in switched:
        module.training = True
    # Attention kernels are often given the rate of a dropout layer that is never called.
    for module in modules:
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return switched


def _take_statistics_over_tokens(rows: int, module: Any, inputs: tuple[Any, ...]) -> None:
    """Over pooled rows they are by design. SyncBatchNorm would wait for the other ranks."""
    is_local = not isinstance(module, torch.nn.SyncBatchNorm)
    module.training = is_local and inputs[0][:, 0].numel() > rows


def _end_pass(module: Any, inputs: tuple[Any, ...]) -> None:
    raise _ReachedTheHead(inputs[0])


def _main_tensor(output: Any, call: Call, is_stock: bool) -> torch.Tensor:
    """The first output with an entry for each row. A pooled one is preferred to token states."""
    size, values = len(call), output if isinstance(output, tuple | list) else [output]
    if isinstance(output, Mapping):
        if "start_logits" in output:
            return torch.stack([output["start_logits"], output["end_logits"]], -1)
        values = [output.get("sentence_embedding"), output.get("logits"), *output.values()]
    for value in values:
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            # Scores of each row against the others depend on those by design.
            compares = not is_stock and value.shape[1:] in ((size,), (2 * size,)) and size > 1
            if value.shape[:1] == (size,) and not compares:
                return value
    raise Unavailable("the model returns nothing for a single row, such as logits")


def _part(output: torch.Tensor, view: View) -> torch.Tensor:
    own = output[view.row]
    if output.ndim < 3:
        return own.float()
    if len(own) < len(view.positions):
        raise Unavailable("the model's outputs do not line up with its tokens")
    # Prompt tuning and some vision models put positions of their own first.
    return own[-len(view.positions) :][view.positions].float()


def _change(reference: torch.Tensor, other: torch.Tensor) -> float:
    if not other.isfinite().all():
        return float("inf")
    return float((reference - other).abs().mean() / reference.abs().mean().clamp(min=1e-12))


def _random_state(device: torch.device) -> torch.Tensor:
    on_device = (
        [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    )
    return torch.cat([torch.get_rng_state(), *on_device])


def _precision(model: Model, device: torch.device) -> float:
    kinds = {weight.dtype for weight in model.parameters()}
    # With 8-bit weights the activations are rounded too. 4-bit ones are stored as uint8.
    if any(kind.itemsize == 1 and kind != torch.uint8 for kind in kinds):
        return 2**-5
    is_half = runs_under_autocast(model.modules()) or torch.is_autocast_enabled(device.type)
    if is_half or _rounds_products(device) or any(kind.itemsize < 4 for kind in kinds):
        return 2**-7
    return 2**-20


def _rounds_products(device: torch.device) -> bool:
    """Whether float32 matrices are multiplied in TF32 or in bfloat16."""
    backend = torch.backends.mkldnn if device.type == "cpu" else torch.backends.cuda
    # From torch 2.9 Trainer sets this, after which the older getter raises.
    precision = getattr(getattr(backend, "matmul", None), "fp32_precision", None)
    if precision is None:
        return torch.get_float32_matmul_precision() != "highest"
    return precision in ("tf32", "bf16")
