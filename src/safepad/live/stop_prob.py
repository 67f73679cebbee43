"""The probability of stopping, from a forward pass that the run makes anyway."""

import torch

from safepad.live.scores import Scores
from safepad.verifying.trials import stop_chance

#: How many documents of a packed row are read.
_PACKED_STOPS = 8


def stop_sums(scores: Scores, stops: torch.Tensor, is_packed: bool) -> dict[str, torch.Tensor]:
    """How many rows have a supervised stop and, if the scores tell, the sum of its probability."""
    is_stop = (scores.targets.unsqueeze(-1) == stops).any(-1)
    # After one stop, a second is certain and tells nothing.
    is_stop = is_stop & ~torch.nn.functional.pad(is_stop, (1, 0))[:, :-1]
    width = is_stop.shape[1]
    count = min(_PACKED_STOPS if is_packed else 1, width)
    places, positions = (is_stop * torch.arange(1, width + 1, device=stops.device)).topk(count)
    found = places > 0
    if scores.values is None or not count:
        return {"stops": found.sum()}
    chosen = scores.at(positions)
    chances = stop_chance(chosen, stops) if scores.has_logits else chosen.exp()
    read = found & chances.isfinite()
    return {"stops": found.sum(), "read": read.sum(), "chance": chances.where(read, 0).sum()}
