"""Asking the model in training whether it stops, in a way that the run cannot tell.

On a GPU, an index out of range is an assertion that ends the process. So every id is checked here
before it reaches the device.
"""

import inspect
import math
from dataclasses import dataclass
from typing import Any

import torch

from safepad.model.limits import limits_of
from safepad.model.observing import observing
from safepad.model.protocols import Model, Tokenizer
from safepad.model.structure import text_config, unwrap
from safepad.report.errors import Unavailable


@dataclass(frozen=True)
class Ending:
    """A row up to where it should stop. An encoder-decoder's has a `source`."""

    ids: list[int]
    source: list[int] | None = None

    def __len__(self) -> int:
        return len(self.ids) + len(self.source or ())


def chance_of_stopping(
    model: Model, ending: Ending, stops: torch.Tensor, tokenizer: Tokenizer | None = None
) -> float:
    """The probability of one of `stops` after `ending`, from one forward pass."""
    limits, ids, source = limits_of(model), ending.ids, ending.source or []
    rows = limits.input_rows or math.inf
    target_rows = (limits.output_rows or rows) if source else rows
    if not all(0 <= one < rows for one in source) or not all(0 <= one < target_rows for one in ids):
        raise Unavailable("a row holds an id that the model has no embedding row for")
    room = limits.positions or len(ids) + 1
    if len(source) > (limits.source_positions or len(source)) or (source and len(ids) >= room):
        raise Unavailable("a row is longer than the model can take")
    with observing(model, tokenizer) as device:
        inputs: dict[str, Any] = {"input_ids": torch.tensor([source or ids[-room:]], device=device)}
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        if source:
            inputs["labels"] = torch.tensor([[*ids, int(stops[0])]], device=device)
        elif "logits_to_keep" in inspect.signature(unwrap(model).forward).parameters:
            inputs["logits_to_keep"] = 1
        logits = model(**inputs).logits[0, -1].float()
        # Unsloth can return hidden states under this name.
        hidden_size = getattr(text_config(unwrap(model)), "hidden_size", None)
        if len(logits) <= int(stops.max()) or len(logits) == hidden_size != limits.output_rows:
            raise Unavailable("the model's logits are not scores of its vocabulary")
        return float(stop_chance(logits, stops.to(logits.device)))


def stop_chance(logits: torch.Tensor, stops: torch.Tensor) -> torch.Tensor:
    return (logits[..., stops] - logits.logsumexp(-1, keepdim=True)).exp().sum(-1)
