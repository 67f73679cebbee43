"""Logits at a few positions, for losses that never make them all: TRL's chunked one and Liger's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from safepad.models import embedding_layers, text_config, unwrap


class Head:
    """A causal model's output layer, and the hidden states that the current pass made for it."""

    def __init__(self, model: Any) -> None:
        model = unwrap(model)
        self.backbone, self.layer = model.base_model, embedding_layers(model)[1]
        config = text_config(model)
        self.scale = getattr(config, "logit_scale", None) or 1
        self.scale *= getattr(config, "output_multiplier", None) or 1
        self.scale /= getattr(config, "logits_scaling", None) or 1
        self.cap = getattr(config, "final_logit_softcapping", None)
        self.hidden: torch.Tensor | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        def keep(_: Any, __: Any, output: Any) -> None:
            # Calling an adapter's layer could draw dropout, so only a plain one is used.
            if not torch.compiler.is_compiling() and type(self.layer) is torch.nn.Linear:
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
