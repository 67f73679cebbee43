"""From the gradient of a pass to the token that each of its positions is trained to predict."""

import sys

import numpy as np
import torch
from torch import Tensor

from safepad.live.head import SURE, UNKNOWN, Head, Targets
from safepad.live.tap import Pass
from safepad.model.tokens import Tokens
from safepad.report.errors import Unavailable
from safepad.rows.schema import IGNORE

#: Targets are named at this many positions, spread over the batch.
_SAMPLE = 16
#: Logits are made for this many positions at a time.
_CHUNK = 16
_PADDING_SAMPLE = 4
#: In float16, and under cut-cross-entropy, a token this likely may get no gradient at all.
_SURE_ENOUGH_TO_VANISH = 0.999
_LONGEST_GAP = 64
_STOPS_ARE_HIDDEN = (
    "where a row should stop, the gradient points to no token. A KL or entropy term does that if "
    "it alone reaches the stop token"
)


def gradient_sizes(gradient: Tensor) -> Tensor:
    """0 where a position is not trained. This norm cannot underflow, and makes no copy."""
    sizes: Tensor = torch.linalg.vector_norm(gradient, float("inf"), dim=-1)
    return sizes


def last_in_row(flags: Tensor) -> Tensor:
    """Only each row's last True.

    >>> last_in_row(torch.tensor([[True, True, False]])).tolist()
    [[False, True, False]]
    """
    return flags & (flags.cumsum(1) == flags.sum(1, keepdim=True))


def ahead(values: Tensor, fill: int, steps: int = 1) -> Tensor:
    """At each position, the value that is `steps` later in its row."""
    return torch.nn.functional.pad(values, (0, steps), value=fill)[:, steps:]


class TargetReader:
    """Naming a target takes logits. So it is done at a few positions, to see that they learn
    their next token, and wherever the input does not hold that token.
    """

    def __init__(self, done: Pass, gradient: Tensor, head: Head | None, tokens: Tokens) -> None:
        self.hidden, self.gradient, self.head, self.tokens = done.hidden, gradient, head, tokens
        self.ids, self.sizes = done.ids.cpu().long(), gradient_sizes(gradient).float().cpu()
        self.next = ahead(self.ids, UNKNOWN)
        self.trained, self.in_float16 = self.sizes != 0, done.in_float16
        self.stops = torch.tensor(sorted(tokens.stops), dtype=torch.long)
        mask, positions = (done.inputs.get(name) for name in ("attention_mask", "position_ids"))
        self.is_padding = self.ids == (UNKNOWN if tokens.pad is None else tokens.pad)
        if mask is not None and mask.ndim == 2 and mask.shape[1] >= self.ids.shape[1]:
            self.is_padding |= mask.cpu()[:, -self.ids.shape[1] :] == 0
        #: No text of the same document follows.
        self.is_end = ahead(self.is_padding, True)
        if mask is None and positions is not None and positions.shape == self.ids.shape:
            self.is_end |= ahead(positions.cpu() == positions.min().item(), True)

    def read(self) -> tuple[Tensor, Targets | None]:
        """The token that is trained at each position, or -100, and what was named at a few of them.

        Raises `Unavailable` where the loss is not about predicting tokens.
        """
        targets, sample, is_next = self.next.clone(), None, True
        if self.trained.any() and not self.sizes[self.trained].isfinite().any():
            raise Unavailable("the gradient is not finite")
        if self.head is not None:
            self._mend_mask()
            finite = self.trained & self.sizes.isfinite()
            if (inner := finite & ~self.is_end).any():
                places = _spread(inner, _SAMPLE)
                sample = self._name(places)
                is_next = _learn_next_tokens(sample, self.next.flatten()[places])
            elif finite.any():
                _require_tokens(self._name(_spread(finite, _SAMPLE)))
        if is_next:
            self._read_ends(targets)
        else:
            places = _places(self.trained & self.sizes.isfinite())
            targets.view(-1)[places] = self._name_or_guess(places)
        return targets.where(self.trained & (targets >= 0), IGNORE), sample

    def _mend_mask(self) -> None:
        """A z-loss may reach masked positions, where the gradient is then weakest. And a trained
        token that the model is sure of may leave no trace in the gradient.
        """
        weakest = self.sizes.where(self.trained, torch.inf).flatten().topk(1, largest=False)
        if self.trained.any() and self._name(weakest.indices).is_flat.all():
            for places in torch.split(_places(self.trained), _CHUNK):
                self.trained.view(-1)[places] = ~self._name(places).is_flat
            self._fill_gaps(SURE)
        elif self.in_float16 or "cut_cross_entropy" in sys.modules:
            self._fill_gaps(_SURE_ENOUGH_TO_VANISH)

    def _fill_gaps(self, chance: float) -> None:
        """Extend each trained passage, up to its stop token, over tokens that are this likely."""
        assert self.head is not None
        is_open = ~self.trained & (self.next != UNKNOWN) & ~torch.isin(self.ids, self.stops)
        for _ in range(_LONGEST_GAP):
            places = _places(is_open & torch.nn.functional.pad(self.trained, (1, 0))[:, :-1])
            for chunk in torch.split(places, _CHUNK) if len(places) else ():
                best = self.head.logits(self._at(self.hidden, chunk)).softmax(-1).cpu().max(-1)
                is_known = (best.values > chance) & (best.indices == self.next.flatten()[chunk])
                self.trained.view(-1)[chunk], is_open.view(-1)[chunk] = is_known, False
            if not len(places):
                return

    def _read_ends(self, targets: Tensor) -> None:
        """Where targets were shifted beforehand, a row's stop token is not among its inputs."""
        is_stop = torch.isin(self.ids, self.stops)
        in_padding = self.trained & self.is_end & (self.is_padding | is_stop)
        in_padding[:, 0] = False  # T5's decoder starts on the pad token.
        if self.head is not None and in_padding.any():
            places = _spread(in_padding, _PADDING_SAMPLE)
            if not torch.isin(
                self._name_or_guess(places), self.ids[self.is_padding | is_stop]
            ).any():
                self.trained &= ~in_padding
        ends = self.trained & self.is_end & ~in_padding
        last_stop = last_in_row(self.trained & torch.isin(self.next, self.stops))
        places = _places(ends | ((last_in_row(self.trained) | last_stop) & ~in_padding))
        if self.tokens.reply_end is None or not len(places):
            return
        is_end, given = ends.flatten()[places], self.next.flatten()[places]
        # What cannot be named at an end is taken to be the stop token, so as not to cry wolf.
        found = given.masked_fill(is_end & ~torch.isin(given, self.stops), self.tokens.reply_end)
        if self.head is not None:
            expected = torch.cat([found[:, None], self.stops.expand(len(places), -1)], 1)
            named = self._name_or_guess(places, torch.cat([expected, given[:, None]], 1))
            before_stops = named[torch.isin(given, self.stops)]
            if len(before_stops) and (before_stops == UNKNOWN).all():
                raise Unavailable(_STOPS_ARE_HIDDEN)
            found = named.where(
                (named != UNKNOWN) & (is_end | torch.isin(named, self.stops)), found
            )
        # One stop token may be trained in place of another, as after `repair`.
        is_swapped = ~is_end & torch.isin(given, self.stops) & (found != given)
        for old, new in zip(given[is_swapped].tolist(), found[is_swapped].tolist(), strict=True):
            targets[self.next == old] = new
        targets.view(-1)[places] = found

    def _name_or_guess(self, places: Tensor, expected: Tensor | None = None) -> Tensor:
        """Where the model is sure and no other token fits, the target is the one it is sure of."""
        named = self._name(places, expected)
        return named.token.where((named.token != UNKNOWN) | ~named.is_sure, named.top)

    def _name(self, places: Tensor, expected: Tensor | None = None) -> Targets:
        assert self.head is not None
        if expected is None:  # Targets may be shifted once, twice or not at all.
            shifts = self.next, ahead(self.ids, UNKNOWN, 2), self.ids
            expected = torch.stack([one.flatten()[places] for one in shifts], 1)
        chunks = zip(torch.split(places, _CHUNK), torch.split(expected, _CHUNK), strict=True)
        parts = [
            self.head.targets(self._at(self.hidden, at), self._at(self.gradient, at), wanted)
            for at, wanted in chunks
        ]
        return Targets(*map(torch.cat, zip(*parts, strict=True)))

    def _at(self, values: Tensor, places: Tensor) -> Tensor:
        width = self.ids.shape[1]
        return values[places // width, places % width]


def _require_tokens(named: Targets) -> None:
    is_named = named.token != UNKNOWN
    if (~is_named & ~named.is_sure).sum() > 3 * is_named.sum():
        raise Unavailable("the loss does not push each position towards one token")


def _learn_next_tokens(named: Targets, following: Tensor) -> bool:
    _require_tokens(named)
    nexts = int((named.token == following).sum())
    others = int((named.token != UNKNOWN).sum()) - nexts
    return others <= nexts + 1


def _places(flags: Tensor) -> Tensor:
    return flags.flatten().nonzero().squeeze(1)


def _spread(flags: Tensor, count: int) -> Tensor:
    places = _places(flags)
    return places[np.unique(np.linspace(0, len(places) - 1, count).astype(int))]
