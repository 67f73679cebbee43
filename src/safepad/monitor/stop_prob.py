"""The probability of stopping, from a forward pass that the run makes anyway.

Every shape here is known beforehand, so nothing waits for the device.
"""

from collections.abc import Mapping
from typing import Any

import torch

from safepad.core.schema import IGNORE
from safepad.evidence.trials import stop_chance
from safepad.monitor.head import Head

#: How many documents of a packed row are read.
_PACKED_STOPS = 8


def stop_sums(
    inputs: Mapping[str, Any], output: Any, stops: torch.Tensor, causal: bool, head: Head | None
) -> dict[str, torch.Tensor]:
    """How many rows have a supervised stop and, if the output tells, the sum of its probability.

    With a `head`, its hidden states stand in for logits until the positions are chosen.
    """
    shifted = inputs.get("shift_labels")
    targets = next(t for t in (shifted, inputs.get("labels"), inputs["input_ids"]) if t is not None)
    targets = targets.to(stops.device)
    is_stop = (targets.unsqueeze(-1) == stops).any(-1) & (targets != IGNORE)
    mask = inputs.get("attention_mask")
    if causal and mask is not None and mask.shape == targets.shape and shifted is None:
        is_stop &= mask.to(stops.device) != 0
    # After one stop, a second is certain and tells nothing.
    is_stop = is_stop & ~torch.nn.functional.pad(is_stop[:, :-1], (1, 0))

    log_probs, logits = _field(output, "log_probs"), _field(output, "logits")
    logits = logits if head is None else head.hidden
    if causal and shifted is None:
        is_stop, logits = is_stop[:, 1:], None if logits is None else logits[:, :-1]
    scores = log_probs if logits is None else logits
    if scores is not None:
        # From the right: prompt tuning adds positions before the row, and TRL leaves some out.
        width = min(is_stop.shape[1], scores.shape[1])
        is_stop, scores = is_stop[:, -width:], scores[:, -width:]
    width = is_stop.shape[1]
    last = min(_PACKED_STOPS if mask is None and "position_ids" in inputs else 1, width)
    ranks, positions = (is_stop * torch.arange(1, width + 1, device=stops.device)).topk(last)
    found = ranks > 0
    if scores is None or len(scores) != len(found):
        return {"stops": found.sum()}
    rows = torch.arange(len(positions), device=scores.device).unsqueeze(1)
    chosen = scores[rows, positions.to(scores.device)]
    chosen = (chosen if head is None else head.logits(chosen)).float().to(stops.device)
    chances = chosen.exp() if logits is None else stop_chance(chosen, stops)
    read = found & chances.isfinite()
    return {"stops": found.sum(), "read": read.sum(), "chance": chances.where(read, 0).sum()}


def has_scores(output: Any) -> bool:
    return any(_field(output, name) is not None for name in ("logits", "log_probs"))


def _field(output: Any, name: str) -> torch.Tensor | None:
    value = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
    usable = isinstance(value, torch.Tensor) and value.ndim == (3 if name == "logits" else 2)
    return value.detach() if value is not None and usable else None
