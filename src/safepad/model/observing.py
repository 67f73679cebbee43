"""Running a model in the middle of a run, so that the run cannot tell."""

from __future__ import annotations

import copy
import os
import random
import warnings
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np

from safepad.model.encoding import settings_kept, text_tokenizer
from safepad.model.late import torch, transformers
from safepad.model.protocols import Model
from safepad.model.structure import unwrap

#: Quantised weights are kept in buffers too, and those are too large to copy.
_LARGEST_COPIED_INTEGERS = 2**19


@contextmanager
def observing(
    model: Model, tokenizer: Any = None, *, seed: int | None = None, generates: bool = False
) -> Iterator[torch.device]:
    """Run `model` without gradients or dropout, and undo whatever that does to it.

    Every weight, attribute, hook and buffer of every module is put back afterwards, and so are the
    configs, the tokenizer's settings, the environment variables and the random state. Compiled
    code runs eagerly, so that it gains no graph. The block gets the device for its inputs.

    Looking for writes to the weights slows a pass down. Where the block only `generates`, all its
    passes are alike, so only the first is watched.

    >>> import torch
    >>> layer = torch.nn.BatchNorm1d(1)
    >>> with observing(layer):
    ...     _ = layer.running_mean.add_(5)
    >>> layer.running_mean.item(), layer.training
    (0.0, True)
    """
    from safepad.model.weight_writes import CopyOnWrite  # This imports torch.

    modules, weights = list(model.modules()), list(model.parameters())
    # An offloaded weight is on the meta device, where no input can be.
    devices = list(dict.fromkeys(weight.device for weight in weights if not weight.is_meta))
    with ExitStack() as stack:
        stack.enter_context(_attributes_kept(modules, weights, tokenizer))
        stack.enter_context(random_state_kept(*devices))
        _prepare_for_inference(modules)
        if seed is not None:
            _seed(devices, seed)
        for context in (torch.no_grad(), _eager(), _autocast(modules)):
            stack.enter_context(context)
        writes = CopyOnWrite(weights)
        stack.callback(writes.undo)
        watching = stack.enter_context(ExitStack())
        watching.enter_context(writes)
        if generates:
            unwrap(model).register_forward_hook(lambda *_: watching.close())
        yield devices[0] if devices else torch.device("cpu")


@contextmanager
def random_state_kept(*devices: torch.device) -> Iterator[None]:
    """Put Python's, NumPy's and torch's random state back afterwards, and silence warnings."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for device in _accelerators(devices):
            stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        yield


def runs_under_autocast(modules: Iterable[torch.nn.Module]) -> bool:
    """accelerate keeps `_original_forward` on a model whose `forward` it wraps in autocast."""
    return any("_original_forward" in vars(module) for module in modules)


@contextmanager
def _attributes_kept(
    modules: list[torch.nn.Module], weights: list[torch.nn.Parameter], tokenizer: Any
) -> Iterator[None]:
    """A module keeps its buffers, hooks and children in dicts, so those are put back too.

    So are the attributes of the weights, on which Unsloth caches copies of them for inference.
    """
    attributes = [value for module in modules for value in vars(module).values()]
    kinds = {kind for kind in set(map(type, attributes)) if _holds_settings(kind)}
    holders = [tokenizer, text_tokenizer(tokenizer), *(v for v in attributes if type(v) in kinds)]
    unique = {id(holder): holder for holder in holders if holder is not None}.values()
    owners = [*modules, *weights, *unique]
    mappings: list[MutableMapping[Any, Any]] = [os.environ, *map(vars, owners)]
    mappings += [value for value in attributes if isinstance(value, dict)]
    copies = [dict(mapping) for mapping in mappings]
    lists = [(value, list(value)) for value in attributes if type(value) is list]
    with ExitStack() as stack:
        for holder in unique:
            stack.enter_context(settings_kept(holder))
        try:
            yield
        finally:
            for mapping, before in zip(mappings, copies, strict=True):
                if mapping or before:
                    _put_back(mapping, before)
            for value, items in lists:
                value[:] = items


def _holds_settings(kind: type) -> bool:
    configs = (transformers.PretrainedConfig, transformers.GenerationConfig)
    return issubclass(kind, configs) or hasattr(kind, "convert_tokens_to_ids")


def _put_back(mapping: MutableMapping[Any, Any], before: dict[Any, Any]) -> None:
    for key in mapping.keys() - before.keys():
        del mapping[key]
    for key, value in before.items():
        now = mapping.get(key, before)
        if now is not value and not (isinstance(now, str) and now == value):
            mapping[key] = value


def _prepare_for_inference(modules: list[torch.nn.Module]) -> None:
    """The modules get copies of their buffers, which a pass may update."""
    for module in modules:
        # Not model.eval(), in which some layers do more than set this flag.
        module.training = module.training and _switches_modes_itself(module)
        if vars(module).get("support_avx512bf16_for_cpu"):
            # In eval mode, bitsandbytes would repack a 4-bit weight into a form that cannot train.
            vars(module)["support_avx512bf16_for_cpu"] = False
    copies: dict[int, Any] = {}
    for module in modules:
        for name, buffer in module._buffers.items():
            if _may_be_updated(buffer):
                module._buffers[name] = copy.deepcopy(buffer, copies)


def _switches_modes_itself(module: torch.nn.Module) -> bool:
    """Unsloth's `generate` switches to inference, and back only if it found the model training."""
    origin = getattr(getattr(type(module), "generate", None), "__module__", "transformers.")
    return "generate" in vars(module) or not origin.startswith(("transformers.", "peft."))


def _may_be_updated(tensor: Any) -> bool:
    if type(tensor) is not torch.Tensor or tensor.requires_grad:
        return False
    return bool(tensor.is_floating_point() or tensor.numel() <= _LARGEST_COPIED_INTEGERS)


def _accelerators(devices: Iterable[torch.device]) -> list[torch.device]:
    return [device for device in devices if device.type not in ("cpu", "meta")]


def _seed(devices: list[torch.device], seed: int) -> None:
    """`torch.manual_seed` would also seed other devices, whose state is not put back."""
    torch.default_generator.manual_seed(seed)
    for device in _accelerators(devices):
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


def _eager() -> AbstractContextManager[Any]:
    set_stance = getattr(torch.compiler, "set_stance", None)  # It came with torch 2.6.
    return nullcontext() if set_stance is None else set_stance("force_eager")


def _autocast(modules: list[torch.nn.Module]) -> AbstractContextManager[Any]:
    """accelerate wraps only the outermost `forward`, which `generate` under PEFT never calls."""
    from accelerate import state, utils

    if not runs_under_autocast(modules) or not state.is_initialized():
        return nullcontext()
    # A weight that was cast without gradients must not stay in the cache of an outer autocast.
    options = utils.AutocastKwargs(cache_enabled=False)
    context: AbstractContextManager[Any] = utils.get_mixed_precision_context_manager(True, options)
    return context
