"""Logits at a few positions, for losses that never make them all: TRL's chunked one and Liger's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from safepad.core.errors import Unavailable
from safepad.evidence.evidence import Evidence
from safepad.model.structure import embedding_layers, text_config


class Head:
    """A causal model's output layer, and the hidden states that the current pass made for it."""

    def __init__(self, model: Any, layer: torch.nn.Linear) -> None:
        self.backbone, self.layer = model.base_model, layer
        config = text_config(model)
        self.scale = getattr(config, "logit_scale", None) or 1
        self.scale *= getattr(config, "output_multiplier", None) or 1
        self.scale /= getattr(config, "logits_scaling", None) or 1
        self.cap = getattr(config, "final_logit_softcapping", None)
        self.hidden: torch.Tensor | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        def keep(_: Any, __: Any, output: Any) -> None:
            if not torch.compiler.is_compiling():
                self.hidden = getattr(output, "last_hidden_state", None)

        handle = self.backbone.register_forward_hook(keep)
        try:
            yield
        finally:
            handle.remove()
            self.hidden = None

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        weight, bias = self.layer.weight, self.layer.bias
        # Autocast would copy the weight, and keep that copy, which has no gradient, for the run.
        with torch.autocast(weight.device.type, enabled=False):
            logits = torch.nn.functional.linear(hidden.to(weight), weight, bias).float()
        logits = logits * self.scale
        return self.cap * (logits / self.cap).tanh() if self.cap else logits


def head_of(evidence: Evidence) -> Head | None:
    """None where the output layer's weight alone does not give the logits, or cannot be read."""
    if evidence.task != "causal":
        return None
    try:
        evidence.require_weights()
    except Unavailable:
        return None
    layer = embedding_layers(evidence.model)[1]
    return Head(evidence.model, layer) if type(layer) is torch.nn.Linear else None
