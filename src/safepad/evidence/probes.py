"""Experiments on the model, each a few short forward passes or a few embedding rows."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from safepad.evidence.isolation import observing
from safepad.models import Shape, embedding_layers, plain_layer, text_config, unwrap

Layout = Literal["left", "right", "packed"]

_ROW, _PADDING = 12, 8
#: Rounding alone stays well below these relative changes.
_FULL_PRECISION_FLOOR, _HALF_PRECISION_FLOOR = 0.002, 0.1
_REFERENCE_ROWS, _NEIGHBOUR_ROWS = 256, 256


@dataclass(frozen=True)
class Leak:
    layout: Layout
    split: str
    change: float
    tolerance: float


def measure_leak(
    model: Any,
    ids: list[int],
    filler: int,
    layout: Layout,
    names: list[str],
    no_cache: bool,
    shape: Shape,
) -> tuple[float, float]:
    """How much the last hidden states of `ids` change when laid out as in the run's batches, and
    how much of that rounding could explain.
    """
    ids = ids[: min(_ROW, (shape.source_positions or shape.positions or 2 * _ROW) - _PADDING)]
    size, pads = len(ids), [filler] * _PADDING
    network = unwrap(model).get_encoder() if unwrap(model).config.is_encoder_decoder else model
    options = {"use_cache": False} if no_cache and network is model else {}

    with observing(model) as device:

        def states(row: list[int], begin: int = 0, **columns: Any) -> torch.Tensor:
            inputs = {
                name: torch.tensor([values], device=device) if isinstance(values, list) else values
                for name, values in {"input_ids": row, **columns}.items()
            }
            last = network(**inputs, **options, output_hidden_states=True).hidden_states[-1]
            # Prompt tuning puts its own positions first.
            states: torch.Tensor = last[0, -len(row) :][begin : begin + size].float()
            return states

        if layout == "packed":
            # Only the neighbour differs between the two passes, so rounding plays no part.
            columns = _packed_columns(size, names, device)
            one, other = (states([*before, *ids], size, **columns) for before in (ids, ids[::-1]))
            return _change(one, other), _floor(model) / 10
        ones, zeros = [1] * size, [0] * _PADDING
        alone = states(ids, attention_mask=ones)
        if layout == "right":
            padded = states(ids + pads, attention_mask=ones + zeros)
            return _change(alone, padded), _floor(model)
        positions = {"position_ids": zeros + list(range(size))} if "position_ids" in names else {}
        padded = states(pads + ids, _PADDING, attention_mask=zeros + ones, **positions)
        rounding = 0.0
        if any("rope" in key or "rotary" in key for key in vars(text_config(unwrap(model)))):
            # Moving a row changes nothing in exact arithmetic here, so this is rounding alone.
            moved = list(range(_PADDING, _PADDING + size))
            rounding = _change(alone, states(ids, attention_mask=ones, position_ids=moved))
        return _change(alone, padded), max(_floor(model), 4 * rounding)


def _packed_columns(size: int, names: list[str], device: torch.device) -> dict[str, Any]:
    bounds = torch.tensor([0, size, 2 * size], dtype=torch.int32, device=device)
    columns = {
        "position_ids": list(range(size)) * 2,
        "seq_idx": torch.tensor([[0] * size + [1] * size], dtype=torch.int32, device=device),
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), bounds),
        **dict.fromkeys(("max_length_q", "max_length_k"), size),
    }
    return {name: value for name, value in columns.items() if name in names}


def _change(reference: torch.Tensor, other: torch.Tensor) -> float:
    return float((reference - other).abs().mean() / reference.abs().mean().clamp(min=1e-12))


def _floor(model: Any) -> float:
    # accelerate keeps `_original_forward` on a model that it runs under autocast.
    half = hasattr(model, "_original_forward") or torch.get_float32_matmul_precision() != "highest"
    half |= any(weight.dtype.itemsize < 4 for weight in model.parameters())
    return _HALF_PRECISION_FLOOR if half else _FULL_PRECISION_FLOOR


class OutputRows:
    """The rows of a model's output embedding, and which of them the run trains."""

    is_assumed_frozen = False

    def __init__(self, model: Any) -> None:
        self._layer = embedding_layers(unwrap(model))[1]
        weight = getattr(plain_layer(self._layer), "weight", None)
        self.unreadable = None
        if weight is None or weight.ndim != 2 or weight.dtype.itemsize < 2:
            self.unreadable = "the output embedding is quantised or absent"

    def read(self, ids: list[int]) -> torch.Tensor:
        rows: torch.Tensor = plain_layer(self._layer).weight.detach()[ids]
        return rows.float().cpu()

    def is_frozen(self, token: int) -> bool:
        for module in self._layer.modules():
            if isinstance(indices := vars(module).get("token_indices"), dict):
                return all(token not in listed for listed in indices.values())
        return not any(weight.requires_grad for weight in self._layer.parameters())


def distinctness(rows: Any, size: int, tokens: list[int], special: list[int]) -> dict[int, float]:
    """Each token's distance to its nearest neighbour, over the median of that for ordinary rows.

    Rows that were never trained sit beside each other, or at the mean or zero that they started
    from, so a few neighbours are enough: the other special tokens and the end of the table.
    """
    ordinary = np.setdiff1d(np.linspace(0, size - 1, _REFERENCE_ROWS).astype(int), special).tolist()
    near = sorted(special, key=lambda other: min(abs(other - token) for token in tokens))
    neighbours = [*near[:_NEIGHBOUR_ROWS], *range(max(size - 32, 0), size), *ordinary]
    ids = sorted({*tokens, *(token for token in neighbours if token < size)})
    place = {token: number for number, token in enumerate(ids)}
    table = rows.read(ids)
    reference = [place[token] for token in ordinary]
    mean = table[reference].mean(0, keepdim=True)
    distances = torch.cdist(table - mean, torch.cat([table, 0 * mean]) - mean)
    nearest = distances.fill_diagonal_(torch.inf).min(1).values
    typical = nearest[reference].median().clamp(min=1e-12)
    # The sample's mean misses the table's by about this much.
    slack = (table[reference] - mean).norm(dim=1).mean() / len(reference) ** 0.5
    nearest = torch.minimum(nearest, ((table - mean).norm(dim=1) - slack).abs())
    return {token: float(nearest[place[token]] / typical) for token in tokens}
