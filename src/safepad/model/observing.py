"""Running a model in the middle of a run, so that the run cannot tell."""

from __future__ import annotations

import random
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from safepad.core.late import torch


@contextmanager
def observing(model: Any) -> Iterator[torch.device]:
    """Run `model` without gradients or dropout, then give each module its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    device = next(model.parameters()).device
    # Dynamic RoPE keeps the frequencies of the longest row that it has seen.
    rotary = [module for module, _ in modes if hasattr(module, "max_seq_len_cached")]
    kept = [(state, dict(state)) for module in rotary for state in (vars(module), module._buffers)]
    try:
        # Not model.eval(): some layers do more in it than set the flag.
        for module, _ in modes:
            module.training = False
        with random_state_kept(device), torch.no_grad():
            yield device
    finally:
        for state, before in kept:
            state.update(before)
        for module, mode in modes:
            module.training = mode


@contextmanager
def random_state_kept(device: torch.device | None = None) -> Iterator[None]:
    """Put Python's, NumPy's and torch's random state back afterwards, and silence warnings."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if device is not None and device.type not in ("cpu", "meta"):
            stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        yield
