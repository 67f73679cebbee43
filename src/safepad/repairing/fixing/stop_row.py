"""Fitting the stop token's output row.

With all other rows fixed, the chance of the stop token is a logistic function of its row. So the
fit is a logistic regression on the hidden states, and needs no pass through the model.
"""

from dataclasses import dataclass

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

#: How far a logit may be expected to move. It sets the penalty, whatever the model's width.
_EXPECTED_CHANGE = 10.0
_MOST_ITERATIONS = 100


@dataclass(frozen=True)
class Chances:
    """Means over answers."""

    #: Of stopping, once the end of the answer is reached.
    at_end: float
    #: Of stopping anywhere before that.
    early: float
    #: Of reaching the end, and stopping there.
    exact: float


@dataclass(frozen=True)
class Positions:
    """Each tensor has one entry for each position."""

    hidden: torch.Tensor
    #: The head's output for the stop token.
    own: torch.Tensor
    #: The log-sum-exp of the logits of all other tokens, and of the other stop tokens alone.
    rivals: torch.Tensor
    other_stops: torch.Tensor
    #: The number of the answer that it lies in.
    answer: torch.Tensor
    #: How many positions it stands for.
    weight: torch.Tensor
    is_end: torch.Tensor
    #: The model makes a logit from the head's output by this factor, and then this soft cap.
    scale: float = 1.0
    cap: float | None = None

    def logit(self, added: torch.Tensor) -> torch.Tensor:
        """The stop token's, if `added` is added to the head's output."""
        scaled = self.scale * (self.own + added)
        return self.cap * (scaled / self.cap).tanh() if self.cap else scaled

    def chances(self, change: torch.Tensor, count: int) -> Chances:
        """For the first `count` answers, with `change` added to the stop token's row."""
        logit = self.logit(self.hidden @ change)
        stop = (logit.logaddexp(self.other_stops) - logit.logaddexp(self.rivals)).exp().clamp(max=1)
        zeros = stop.new_zeros(int(self.answer.max()) + 1)
        at_end = zeros.index_add(0, self.answer, stop * self.is_end)[:count]
        goes_on = torch.where(self.is_end, 0, self.weight * (-stop).log1p())
        reached = zeros.index_add(0, self.answer, goes_on).exp()[:count]
        return Chances(*(float(one.mean()) for one in (at_end, 1 - reached, reached * at_end)))


def fitted_change(positions: Positions, kept_back: int) -> torch.Tensor:
    """What to add to the stop token's row. The first `kept_back` answers play no part.

    Hidden states have a large mean and uneven spreads, on which L-BFGS would crawl. So the unknowns
    are the change in the mean logit, a step along the contrast, and a slope for each standardised
    feature.
    """
    hidden, is_end = positions.hidden, positions.is_end.float()
    weight = positions.weight * (positions.answer >= kept_back)
    share = weight / weight.sum()
    mean = share @ hidden
    blocks = zip(torch.split(share, 1024), torch.split(hidden, 1024), strict=True)
    variance = torch.stack([part @ (rows - mean) ** 2 for part, rows in blocks]).sum(0)
    variance += variance.median() / 100 + 1e-12
    # A head seldom has a bias. This row adds 1 to the mean output, with the least variance.
    lift = mean / variance / (mean**2 / variance).sum()
    # How ends differ from the average position. Even a few rows show that well.
    contrast = ((weight * is_end) @ hidden / (weight @ is_end) - mean) / variance
    contrast /= (hidden @ contrast).std() + 1e-12
    unknowns = hidden.new_zeros(len(mean) + 2, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [unknowns], max_iter=_MOST_ITERATIONS, history_size=20, line_search_fn="strong_wolfe"
    )

    def change() -> torch.Tensor:
        slopes = unknowns[1] * contrast + unknowns[2:] / (variance * len(mean)).sqrt()
        row: torch.Tensor = slopes + lift * (unknowns[0] - mean @ slopes)
        return row / positions.scale

    def objective() -> torch.Tensor:
        optimizer.zero_grad()
        odds = positions.logit(hidden @ change()) - positions.rivals
        loss = binary_cross_entropy_with_logits(odds, is_end, weight, reduction="sum")
        total = loss + (unknowns[1:] / _EXPECTED_CHANGE).square().sum() / 2
        total.backward()  # type: ignore[no-untyped-call]
        return total.detach()

    optimizer.step(objective)  # type: ignore[no-untyped-call]
    return change().detach()
