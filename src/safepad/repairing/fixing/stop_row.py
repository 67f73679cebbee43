"""Fitting the stop token's output row.

With all other rows fixed, the chance of the stop token is a logistic function of its row. So the
fit is a logistic regression on the hidden states, and needs no pass through the model.
"""

import math
from dataclasses import dataclass

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

#: The weights of the penalty that are tried, from the strongest.
_PENALTIES = (10.0, 1.0, 0.1)
_MOST_ITERATIONS = 60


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

    def loss(self, added: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        odds = self.logit(added) - self.rivals
        return binary_cross_entropy_with_logits(odds, self.is_end.float(), weight, reduction="sum")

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
    """What to add to the stop token's row. The first `kept_back` answers play no part."""
    weight = positions.weight * (positions.answer >= kept_back)
    regression = _Regression(positions, weight)
    # One answer in four chooses the penalty, and then joins the others.
    choosing = weight * (positions.answer % 4 == 0)
    start, tried = positions.hidden.new_zeros(positions.hidden.shape[1] + 1), []
    for penalty in _PENALTIES:
        start = regression.solved(start, weight - choosing, penalty)
        loss = positions.loss(positions.hidden @ regression.change(start), choosing)
        tried.append((float(loss), penalty, start))
    _, penalty, start = min(tried, key=lambda one: one[0])
    return regression.change(regression.solved(start, weight, penalty))


class _Regression:
    """Hidden states have a large mean and uneven spreads, on which L-BFGS would crawl.

    So the unknowns are a slope for each standardised feature, and the change in the mean logit.
    """

    def __init__(self, positions: Positions, weight: torch.Tensor) -> None:
        self.positions, self.share = positions, weight / weight.sum()
        self.mean = self.share @ positions.hidden
        blocks = zip(
            torch.split(self.share, 1024), torch.split(positions.hidden, 1024), strict=True
        )
        variance = torch.stack([share @ (rows - self.mean) ** 2 for share, rows in blocks]).sum(0)
        variance += variance.median() / 100 + 1e-12
        self.spread: torch.Tensor = variance.sqrt() * positions.scale
        #: A head seldom has a bias. This row adds 1 to the mean output, with the least variance.
        self.lift: torch.Tensor = self.mean / variance / (self.mean**2 / variance).sum()

    def change(self, unknowns: torch.Tensor) -> torch.Tensor:
        slopes = unknowns[1:] / self.spread / math.sqrt(len(self.spread))
        return slopes + self.lift * (unknowns[0] / self.positions.scale - self.mean @ slopes)

    def solved(self, start: torch.Tensor, weight: torch.Tensor, penalty: float) -> torch.Tensor:
        unknowns = start.clone().requires_grad_()
        optimizer = torch.optim.LBFGS(
            [unknowns], max_iter=_MOST_ITERATIONS, history_size=20, line_search_fn="strong_wolfe"
        )

        def objective() -> torch.Tensor:
            optimizer.zero_grad()
            change = self.change(unknowns)
            added = self.positions.hidden @ change
            variance = self.share @ (self.positions.scale * (added - self.mean @ change)) ** 2
            size = variance + (change * self.spread).square().sum()
            total = self.positions.loss(added, weight) + penalty * size / 2
            total.backward()  # type: ignore[no-untyped-call]
            return total.detach()

        optimizer.step(objective)  # type: ignore[no-untyped-call]
        return unknowns.detach()
