"""The metrics that show whether the model is learning to stop, from the run's own passes.

Every shape here is known beforehand, so nothing waits for the device until the sums are taken.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from safepad.live.head import UNKNOWN, Head
from safepad.live.tap import Arguments, Pass
from safepad.live.targets import ahead, gradient_sizes, last_in_row
from safepad.model.objective import Objective
from safepad.model.tokens import Tokens

STOP_PROB, PAD_FRACTION, STOP_RATE = (
    f"safepad/{name}" for name in ("stop_prob", "pad_fraction", "stop_rate")
)
#: How many documents of a packed row are read.
_PACKED_STOPS = 8
#: Scoring a batch reads the whole output layer, which costs as much as training on a few
#: positions. So it waits for this many, or for fewer where that layer is tiny.
_POSITIONS_A_SCORE = 2048


class Sums:
    def __init__(self, tokens: Tokens, objective: Objective) -> None:
        self._tokens = tokens
        #: Only a stop token that ends its row counts. Those before it belong to the prompt.
        self._are_rollouts = objective is Objective.ONLINE_RL
        #: A row's last target is a stop token, although its inputs do not hold one.
        self.stops_are_cut_off = False
        self._unscored = 0
        self._recent: dict[str, Any] = {}
        self._untaken: dict[str, Counter[str]] = {"metrics": Counter(), "history": Counter()}
        self._stops: dict[tuple[torch.device, int], Tensor] = {}

    def add_call(self, call: Arguments) -> None:
        ids, mask, tokens = call.get("input_ids"), call.get("attention_mask"), self._tokens
        if ids is None and "input_features" in call and "labels" in call:
            ids, mask = call["labels"], call["labels"] >= 0  # The model reads sound.
        if not isinstance(ids, Tensor):
            return
        if not isinstance(mask, Tensor) or mask.shape != ids.shape:
            mask = None if tokens.pad is None or tokens.pad_has_other_uses else ids != tokens.pad
        self._add(
            positions=ids.numel(), attended=ids.numel() if mask is None else (mask != 0).sum()
        )

    def add_pass(
        self, done: Pass, gradient: Tensor, head: Head | None, is_due: bool, samples_loss: bool
    ) -> None:
        """A pass that `is_due` is scored however small it is."""
        sizes = gradient_sizes(gradient)
        trained, largest = sizes != 0, sizes.max()
        self._add(batches=1, nonfinite=~largest.isfinite(), moved=largest != 0)
        self._add(in_float16=done.in_float16)
        following = ahead(done.ids.to(sizes.device), UNKNOWN)
        is_stop = self._stop_positions(done, following, trained)
        width = is_stop.shape[1]
        is_packed = "position_ids" in done.inputs and "attention_mask" not in done.inputs
        order = torch.arange(1, width + 1, device=sizes.device)
        places, positions = (is_stop * order).topk(min(_PACKED_STOPS if is_packed else 1, width))
        found = places > 0
        self._add(stops=found.sum())
        self._unscored += sizes.numel()
        if head is None:
            return
        enough = min(_POSITIONS_A_SCORE, head.weight.numel() // _POSITIONS_A_SCORE)
        if self._unscored < enough and not is_due:
            return
        self._unscored = 0
        self._add(scored=1)
        # A row with no trained stop should stop just after its last trained token.
        after = (trained * order).amax(1, keepdim=True)
        is_open = ~found.any(1, keepdim=True) & (after > 0) & (after < width)
        positions = positions.where(found, after.clamp(max=width - 1))
        if samples_loss:  # The loop's own loss is out of sight, so a position a row stands in.
            trained = trained & (following != UNKNOWN)
            positions = torch.cat([positions, _one_of(trained, following)], 1)
        rows = torch.arange(len(positions), device=sizes.device).unsqueeze(1)
        scores = head.logits(done.hidden[rows, positions]).log_softmax(-1).to(sizes.device)
        stops = self._stop_ids(scores.device, scores.shape[-1])
        chances = scores[:, : found.shape[1], stops].exp().sum(-1)
        self._add_mean("stop", chances, found)
        self._add_mean("open", chances[:, :1], is_open)
        if samples_loss:
            target = following.gather(1, positions[:, -1:]).clamp(0, scores.shape[-1] - 1)
            self._add_mean("loss", -scores[:, -1].gather(1, target), trained.any(1, keepdim=True))

    def take(self, reader: str) -> Counter[str]:
        """The sums since `reader` last took them. This waits for the device."""
        recent, self._recent = self._recent, {}
        for sums in self._untaken.values():
            sums.update({name: float(value) for name, value in recent.items()})
        taken, self._untaken[reader] = self._untaken[reader], Counter()
        return taken

    def _stop_positions(self, done: Pass, following: Tensor, trained: Tensor) -> Tensor:
        stops = self._stop_ids(following.device, self._tokens.size)
        is_stop = (following.unsqueeze(-1) == stops).any(-1)
        mask = done.inputs.get("attention_mask")
        if self._are_rollouts and mask is not None and mask.shape == following.shape:
            # An advantage of 0 leaves no gradient, and a completion that was cut has no stop.
            return is_stop & ahead(last_in_row(mask.to(is_stop.device) != 0), False)
        if self.stops_are_cut_off:
            is_stop |= last_in_row(trained)
        is_stop &= trained
        # After one stop, a second is certain and tells nothing.
        return is_stop & ~torch.nn.functional.pad(is_stop, (1, 0))[:, :-1]

    def _stop_ids(self, device: torch.device, vocabulary: int) -> Tensor:
        key = device, vocabulary
        if key not in self._stops:
            known = sorted(stop for stop in self._tokens.stops if 0 <= stop < vocabulary)
            self._stops[key] = torch.tensor(known, dtype=torch.long, device=device)
        return self._stops[key]

    def _add_mean(self, name: str, values: Tensor, rows: Tensor) -> None:
        rows = rows & values.isfinite()
        self._add(**{f"{name}_sum": values.where(rows, 0).sum(), f"{name}_count": rows.sum()})

    def _add(self, **values: Any) -> None:
        for name, value in values.items():
            total = self._recent.get(name, 0)
            if isinstance(total, Tensor) and isinstance(value, Tensor):
                value = value.to(total.device)
            self._recent[name] = total + value


def mean_of(sums: Mapping[str, float], name: str) -> float | None:
    count = sums.get(f"{name}_count")
    return sums[f"{name}_sum"] / count if count else None


def _one_of(flags: Tensor, ids: Tensor) -> Tensor:
    """A position of each row at which `flags` is set. The ids choose it, and no random number."""
    count = flags.cumsum(1)
    chosen = ids.sum(1, keepdim=True) % count[:, -1:].clamp(min=1)
    return (count > chosen).byte().argmax(1, keepdim=True)
