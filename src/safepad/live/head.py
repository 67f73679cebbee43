"""A model's output layer, applied at a few positions: their logits, and the tokens they learn."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safepad.live.parts import Parts
from safepad.model.observing import observing
from safepad.model.structure import is_transformers_model, soft_cap, text_config, unwrap

UNKNOWN = -1
#: Where the best token has this probability, its gradient is too small to have a clear direction.
SURE = 0.9
#: The cosines at which a gradient fits a token that was expected, and any other token.
_FITS_EXPECTED, _FITS_ANY = 0.5, 0.95
_AS_GOOD, _PARALLEL = 0.05, 0.999
#: The output layer is turned into float32 this many rows at a time.
_BLOCK = 4096


class Targets(NamedTuple):
    """For each of some positions."""

    #: The token that the gradient pushes towards, or away from. It may be `UNKNOWN`.
    token: Tensor
    is_pushed_away: Tensor
    top: Tensor
    is_sure: Tensor
    #: The gradient moves all logits alike, as a z-loss does, so it trains no token.
    is_flat: Tensor
    #: The cross-entropy of `token`, and how many tokens have a higher score.
    loss: Tensor
    rank: Tensor


@dataclass(frozen=True)
class Head:
    layer: Any
    weight: Tensor
    bias: Tensor | None
    scale: float = 1.0
    cap: float | None = None

    def logits(self, hidden: Tensor) -> Tensor:
        hidden = hidden.to(self.weight)
        # Autocast would copy the whole weight.
        with torch.autocast(hidden.device.type, enabled=False):
            if isinstance(self.layer, torch.nn.Linear) or _is_sharded(self.layer.weight):
                logits = torch.nn.functional.linear(hidden, self.weight, self.bias)
            else:  # It has an adapter, which may draw random numbers for dropout.
                with observing(self.layer):
                    logits = self.layer(hidden)
        logits = logits.float() if self.scale == 1 else logits.float() * self.scale
        return logits if self.cap is None else (logits / self.cap).tanh() * self.cap

    def targets(self, hidden: Tensor, gradient: Tensor, expected: Tensor) -> Targets:
        """Under cross-entropy, a position's gradient is a multiple of the mean output row, as the
        model weighs the rows, less its target's row. So the target is the row that fits best.

        Rows can be alike, so of the position's `expected` tokens the first that fits as well wins.
        """
        logits = self.logits(hidden)
        chances, expected = logits.softmax(-1), expected.to(logits.device)
        with torch.autocast(logits.device.type, enabled=False):
            cosines, is_flat = self._cosines(chances, gradient.to(logits))
        top_chance, top = chances.max(-1, keepdim=True)
        is_sure = (top_chance > SURE) & ~is_flat
        # A negative advantage turns the sign. But if the model is sure, pushing its best token up
        # looks just like pushing its second best down.
        fits = torch.where(is_sure, cosines.scatter(1, top, 0), cosines.abs()) * ~is_flat
        best, token = fits.max(-1, keepdim=True)
        token = token.where((best >= _FITS_ANY) & ~(is_sure & (top == expected[:, :1])), UNKNOWN)
        for one in reversed(torch.split(expected, 1, 1)):
            fit = fits.gather(1, one.clamp(0, fits.shape[1] - 1))
            token = one.where(
                (one >= 0) & (fit >= _FITS_EXPECTED) & (fit >= best - _AS_GOOD), token
            )
        place = token.where(token != UNKNOWN, top).clamp(max=fits.shape[1] - 1)
        own = logits.gather(1, place)
        is_pushed_away = (cosines.gather(1, place) < 0) & (token != UNKNOWN)
        loss, rank = logits.logsumexp(1, keepdim=True) - own, (logits > own).sum(1, keepdim=True)
        columns = token, is_pushed_away, top, is_sure, is_flat, loss, rank
        return Targets(*(column.squeeze(1).cpu() for column in columns))

    def _cosines(self, chances: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """How well each token fits each gradient, and which gradients lie along the mean row."""
        # In some models all rows share a large part, which would drown their differences.
        blocks, centre = torch.split(self.weight, _BLOCK), self.weight[:_BLOCK].float().mean(0)
        parts = zip(torch.split(chances, _BLOCK, 1), blocks, strict=True)
        mean = torch.stack([part @ (block - centre) for part, block in parts]).sum(0)
        direction = gradient / gradient.abs().amax(1, keepdim=True)  # Its square may underflow.
        direction = direction / direction.norm(dim=1, keepdim=True)
        along, cosines = (direction * mean).sum(1, keepdim=True), []
        for block in blocks:
            rows = block - centre
            cosines.append((along - direction @ rows.T) / torch.cdist(mean, rows))
        is_flat = torch.cosine_similarity(direction, mean + centre)[:, None] > _PARALLEL
        return torch.cat(cosines, 1).nan_to_num(0, 0, 0).clamp(-1, 1), is_flat


def head_of(parts: Parts, width: int, may_gather: bool) -> Head | None:
    """None where this process cannot have the whole weight. If `may_gather`, every rank must call
    this, or the run hangs.
    """
    layer = parts.output_layer
    tensors = [getattr(layer, name, None) for name in ("weight", "bias")]
    if _is_sharded(tensors[0]) and not may_gather:
        return None
    weight, bias = (
        one.full_tensor() if one is not None and _is_sharded(one) else one for one in tensors
    )
    if not isinstance(weight, Tensor) or weight.shape[1:] != (width,) or weight.is_meta:
        return None
    if not weight.is_floating_point() or not weight.untyped_storage().size():
        return None
    model = unwrap(parts.entry)
    if not is_transformers_model(model):
        return Head(layer, weight, bias)
    return Head(layer, weight, bias, _scale(text_config(model)), soft_cap(model))


def _scale(config: Any) -> float:
    """What the model multiplies its logits by."""
    if "t5" in config.model_type:
        is_scaled = getattr(config, "scale_decoder_outputs", config.tie_word_embeddings)
        return float(config.d_model**-0.5) if is_scaled else 1.0
    scaling = getattr(config, "logits_scaling", None) or 1.0
    scaling = scaling if config.model_type == "hyperclovax" else 1 / scaling
    # MPT has a `logit_scale` that it does not use.
    factor = None if config.model_type == "mpt" else getattr(config, "logit_scale", None)
    return scaling * (factor or getattr(config, "lm_head_multiplier", None) or 1.0)


def _is_sharded(weight: Any) -> bool:
    return hasattr(weight, "full_tensor")
