"""Running a model in the middle of a run, so that the run cannot tell."""

from __future__ import annotations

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

#: A buffer with more elements is treated like a weight: it is copied only if it is written to.
_LARGEST_COPIED_BUFFER = 2**19


@contextmanager
def observing(
    model: Model, tokenizer: Any = None, *, seed: int | None = None
) -> Iterator[torch.device]:
    """Run `model` without gradients or dropout, and undo whatever that does to it.

    Every weight, attribute, hook and buffer of every module is put back afterwards, and so are
    the configs, the tokenizer's settings, the environment variables and the random state.
    Compiled code runs eagerly, so that it gains no graph. The block gets the device for its inputs.

    >>> import torch
    >>> layer = torch.nn.BatchNorm1d(1)
    >>> with observing(layer):
    ...     _ = layer.running_mean.add_(5)
    >>> layer.running_mean.item(), layer.training
    (0.0, True)
    """
    from safepad.model.weight_writes import weights_kept  # It imports torch.

    modules = list(model.modules())
    tensors = [*model.parameters(), *(one for module in modules for one in module.buffers(False))]
    devices = list(dict.fromkeys(weight.device for weight in model.parameters()))
    with ExitStack() as stack:
        stack.enter_context(_attributes_kept(modules, tokenizer))
        stack.enter_context(random_state_kept(*devices))
        _prepare_for_inference(modules)
        if seed is not None:
            _seed(devices, seed)
        for context in (torch.no_grad(), _eager(), _autocast(modules), weights_kept(tensors)):
            stack.enter_context(context)
        yield devices[0]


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
def _attributes_kept(modules: list[torch.nn.Module], tokenizer: Any) -> Iterator[None]:
    """A module keeps its buffers, hooks and children in dicts, so those are put back too."""
    attributes = [value for module in modules for value in vars(module).values()]
    kinds = {kind for kind in set(map(type, attributes)) if _holds_settings(kind)}
    holders = [tokenizer, text_tokenizer(tokenizer), *(v for v in attributes if type(v) in kinds)]
    unique = {id(holder): holder for holder in holders if holder is not None}.values()
    mappings: list[MutableMapping[Any, Any]] = [os.environ, *map(vars, [*modules, *unique])]
    mappings += [value for value in attributes if isinstance(value, dict)]
    copies = [dict(mapping) for mapping in mappings]
    with ExitStack() as stack:
        for holder in unique:
            stack.enter_context(settings_kept(holder))
        try:
            yield
        finally:
            for mapping, before in zip(mappings, copies, strict=True):
                if mapping or before:
                    _put_back(mapping, before)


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
    """The modules get copies of their buffers, since some update those even in eval mode."""
    copies: dict[int, torch.Tensor] = {}
    for module in modules:
        # Not model.eval(), in which some layers do more than set this flag.
        module.training = False
        if vars(module).get("support_avx512bf16_for_cpu"):
            # In eval mode, bitsandbytes would repack a 4-bit weight into a form that cannot train.
            vars(module)["support_avx512bf16_for_cpu"] = False
        for name, buffer in module._buffers.items():
            if type(buffer) is torch.Tensor and buffer.numel() <= _LARGEST_COPIED_BUFFER:
                module._buffers[name] = copies.setdefault(id(buffer), buffer.detach().clone())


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
