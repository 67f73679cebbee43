"""The scores of a forward pass that the run makes anyway, in line with the tokens they predict.

Every shape here is known beforehand, so nothing waits for the device.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from safepad.live.head import Head
from safepad.model.intercepting import output_field
from safepad.rows.schema import IGNORE


@dataclass(frozen=True)
class Scores:
    #: For each row and position, the token that is predicted there, or -100.
    targets: torch.Tensor
    #: At the same places: logits, hidden states for `head`, or the target's log-probability.
    values: torch.Tensor | None = None
    head: Head | None = None

    @property
    def has_logits(self) -> bool:
        return self.values is not None and self.values.ndim == 3

    def at(self, positions: torch.Tensor) -> torch.Tensor:
        """The logits or log-probabilities at a few `positions` of each row."""
        assert self.values is not None
        device = self.values.device
        rows = torch.arange(len(positions), device=device).unsqueeze(1)
        chosen = self.values[rows, positions.to(device)]
        chosen = chosen if self.head is None else self.head.logits(chosen)
        return chosen.float().to(self.targets.device)


def scores_of(
    inputs: Mapping[str, Any], output: Any, head: Head | None, causal: bool, vocabulary: int
) -> Scores:
    ids, mask = inputs["input_ids"], inputs.get("attention_mask")
    shifted = inputs.get("shift_labels")
    targets = next(one for one in (shifted, inputs.get("labels"), ids) if one is not None)
    targets = targets.to(ids.device)
    values = logits_in(output, vocabulary)
    head = head if values is None else None
    values = values if head is None else head.hidden
    if causal and shifted is None:
        if mask is not None and mask.shape == targets.shape:
            targets = targets.where(mask.to(ids.device) != 0, IGNORE)
        targets, values = targets[:, 1:], None if values is None else values[:, :-1]
    log_probs = output_field(output, "log_probs")
    if values is None and log_probs is not None and log_probs.ndim == 2:
        values, head = log_probs, None
    if values is None or len(values) != len(targets):
        return Scores(targets)
    # From the right: prompt tuning adds positions before the row, and TRL leaves some out.
    width = min(targets.shape[1], values.shape[1])
    return Scores(targets[:, targets.shape[1] - width :], values.detach()[:, -width:], head)


def logits_in(output: Any, vocabulary: int) -> torch.Tensor | None:
    """Unsloth returns hidden states under the name `logits`, and tensor parallelism a slice."""
    logits = output_field(output, "logits")
    is_whole = logits is not None and logits.ndim == 3 and logits.shape[-1] >= vocabulary
    return logits if is_whole else None
