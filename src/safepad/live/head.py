"""Logits at a few positions, for losses that never make them all: TRL's chunked one and Liger's."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from safepad.model.intercepting import intercepting, is_compiled, output_field
from safepad.model.protocols import Model
from safepad.model.structure import embedding_layers
from safepad.read.evidence import Evidence
from safepad.report.errors import Unavailable
from safepad.verifying.trials import vocabulary_of


class Head:
    """All that a causal model does after its backbone, and the current pass's hidden states.

    Models scale and cap their logits in many ways. So the model's own `forward` makes them, from
    chosen hidden states that stand in for its backbone's output.
    """

    def __init__(self, model: Model, weight: torch.Tensor, vocabulary: int) -> None:
        self._model, self._weight, self._vocabulary = model, weight, vocabulary
        self._output_class: Callable[..., Any] = dict
        self.hidden: torch.Tensor | None = None
        #: What the backbone made those hidden states from.
        self.inputs: Mapping[str, Any] = {}

    @contextmanager
    def listening(self) -> Iterator[None]:
        try:
            with intercepting(self._model.base_model, self._keep):
                yield
        finally:
            self.hidden, self.inputs = None, {}

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        model, weight = self._model, self._weight
        output = self._output_class(last_hidden_state=hidden.to(weight))
        ids = torch.zeros(hidden.shape[:2], dtype=torch.long, device=weight.device)
        accelerators = [] if weight.device.type == "cpu" else [weight.device]
        with (
            intercepting(model.base_model, lambda call, given: output),
            torch.random.fork_rng(accelerators, device_type=weight.device.type),
            # Autocast would copy the weight, and keep that copy, which has no gradient.
            torch.autocast(weight.device.type, enabled=False),
        ):
            # The class's own method, since the loss may have replaced the model's.
            forward = type(model).forward  # type: ignore[attr-defined]
            logits: torch.Tensor = forward(model, input_ids=ids).logits
        if logits.shape[-1] < self._vocabulary:
            raise Unavailable("the model's logits leave out part of its vocabulary")
        return logits

    def _keep(self, call: Callable[[], Any], given: Mapping[str, Any]) -> Any:
        output = call()
        if torch.is_grad_enabled():
            self._output_class, self.inputs = type(output), given
            self.hidden = output_field(output, "last_hidden_state")
        return output


def head_of(evidence: Evidence) -> Head | None:
    """None where the output layer cannot be run apart from the rest, or that would be noticed."""
    model = evidence.run.model
    if evidence.task != "causal" or model is None or is_compiled(model):
        return None
    try:
        evidence.require_weights()
    except Unavailable:
        return None
    layer, plain = embedding_layers(evidence.model)[1], evidence.model
    is_separate = type(layer) is torch.nn.Linear and plain.base_model is not plain
    return Head(plain, layer.weight, vocabulary_of(evidence)) if is_separate else None
