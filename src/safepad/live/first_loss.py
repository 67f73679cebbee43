"""How well the model predicts its first batch, before anything is trained.

The loss that Trainer logs will not do. It is averaged over steps, and a loss function of the user's
own may scale it in any way.
"""

import math

import torch

from safepad.checks.history import FirstLoss
from safepad.live.scores import Scores
from safepad.model.tokens import Tokens

_MOST_TOKENS = 32
#: A label is likely if at most this share of the vocabulary has a higher score.
_LIKELY_RANK = 0.05
#: Multiples of this, modulo 1, are evenly spread however many are taken.
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def sample_first_loss(scores: Scores, vocabulary: int) -> torch.Tensor:
    """For a few labels, one row of: whether it is one, its loss, its rank, the top token."""
    targets = scores.targets[:_MOST_TOKENS]
    is_label = (targets >= 0) & (targets < vocabulary)
    width = targets.shape[1]
    spread = torch.arange(width, device=targets.device) * _GOLDEN_RATIO % 1 + 1
    _, positions = (is_label * spread).topk(min(_MOST_TOKENS // len(targets), width))
    logits = scores.at(positions).flatten(0, 1)
    labels = targets.gather(1, positions).clamp(0, vocabulary - 1).flatten()
    own = logits.gather(1, labels.unsqueeze(1))
    losses, ranks = logits.logsumexp(1) - own.squeeze(1), (logits > own).sum(1)
    columns = is_label.gather(1, positions).flatten(), losses, ranks, logits.argmax(1)
    return torch.stack([column.float() for column in columns], 1)


def first_loss_of(sample: list[list[float]], tokens: Tokens, vocabulary: int) -> FirstLoss | None:
    labels = [(loss, rank, int(top)) for is_label, loss, rank, top in sample if is_label]
    if not labels:
        return None
    tops = [top for _, _, top in labels]
    return FirstLoss(
        losses=tuple(loss for loss, _, _ in labels),
        is_likely=tuple(rank <= _LIKELY_RANK * vocabulary for _, rank, _ in labels),
        vocabulary=vocabulary,
        favourite=tokens.name(max(tops, key=tops.count)),
    )
