"""Running the model on one row in two layouts, and comparing its last hidden states.

With 8-bit weights, how a token is rounded depends on the other tokens of the forward pass. So the
two layouts share a pass, or their passes hold the same tokens, or that rounding is measured.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from safepad.model.late import torch
from safepad.model.limits import ModelLimits
from safepad.model.observing import observing, runs_under_autocast
from safepad.model.protocols import Model
from safepad.model.structure import task_of, text_config, unwrap
from safepad.report.errors import Unavailable

Layout = Literal["left", "right", "packed"]

_ROW, _PADDING = 12, 8
#: Rounding alone stays well below these relative changes.
_FULL_PRECISION_FLOOR, _HALF_PRECISION_FLOOR = 0.002, 0.1
#: A change must also be this many times the one in a control, where only rounding can differ.
_MARGIN = 4


def measure_leak(
    model: Model,
    ids: list[int],
    pad_id: int,
    layout: Layout,
    names: Sequence[str],
    no_cache: bool,
    limits: ModelLimits,
) -> tuple[float, float]:
    """How much the last hidden states of `ids` change when laid out as in the run's batches, and
    how much of that rounding could explain. `names` are the columns of those batches.
    """
    positions = limits.source_positions or limits.positions or 3 * _ROW
    ids = ids[: max(min(_ROW, positions // 3 if layout == "packed" else positions - _PADDING), 0)]
    if not ids:
        raise Unavailable("the rows are empty, or the model has too few positions")
    # On a GPU, an id that is out of range would ruin the process.
    if not all(0 <= token < (limits.input_rows or 0) for token in (*ids, pad_id)):
        raise Unavailable("the rows hold ids that the model has no embedding for")
    with observing(model) as device:
        probe = _Probe(_network(model), device, ids, names, no_cache and not limits.bidirectional)
        floor = _floor(model, device)
        if layout == "packed":
            with _no_outlier_columns(model):
                return _packed(probe, limits.bidirectional), floor / 10
        if limits.bidirectional:
            change, rounding = _padded_encoder(probe, pad_id, layout)
        else:
            change, rounding = _padded_decoder(probe, pad_id, _is_rotary(model))
        return change, max(floor, _MARGIN * rounding)


@dataclass(frozen=True)
class _Probe:
    network: Any
    device: torch.device
    ids: list[int]
    names: Sequence[str]
    no_cache: bool

    def states(self, rows: list[list[int]], **columns: Any) -> torch.Tensor:
        inputs = {
            name: torch.tensor(values, device=self.device) if isinstance(values, list) else values
            for name, values in {"input_ids": rows, **columns}.items()
        }
        if self.no_cache:
            inputs["use_cache"] = False
        last: torch.Tensor = self.network(**inputs, output_hidden_states=True).hidden_states[-1]
        return last[:, -len(rows[0]) :].float()  # Prompt tuning puts its own positions first.

    def positions(self, rows: list[list[int]]) -> dict[str, Any]:
        return {"position_ids": rows} if "position_ids" in self.names else {}


def _network(model: Model) -> Any:
    """A multiple-choice head takes several rows at once, and others need a pad id to pool."""
    inner = unwrap(model)
    if inner.config.is_encoder_decoder:
        return inner.get_encoder()
    return inner.base_model if task_of(model) == "classification" else model


@contextmanager
def _no_outlier_columns(model: Model) -> Iterator[None]:
    """bitsandbytes keeps a column in 16 bits if any token of the pass is large in it."""
    with ExitStack() as stack:
        for state in (vars(module).get("state") for module in model.modules()):
            if state is not None and type(state).__name__ == "MatmulLtState":
                stack.callback(setattr, state, "threshold", state.threshold)
                state.threshold = 0.0
        yield


def _packed(probe: _Probe, bidirectional: bool) -> float:
    """The row stays in its place, and the documents before and after it change places."""
    ids, size = probe.ids, len(probe.ids)
    orders = [[ids, ids, ids[::-1]], [ids[::-1], ids, ids]]
    if bidirectional:  # An encoder would see the same two neighbours both times.
        orders = [order[:2] for order in orders]
    count = len(orders[0])
    on_device: dict[str, Any] = {"dtype": torch.int32, "device": probe.device}
    bounds = torch.arange(count + 1, **on_device) * size
    known = {
        "position_ids": [list(range(size)) * count],
        "seq_idx": torch.arange(count, **on_device).repeat_interleave(size)[None],
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), bounds),
        **dict.fromkeys(("max_length_q", "max_length_k"), size),
    }
    columns = {name: value for name, value in known.items() if name in probe.names}
    rows = [[token for document in order for token in document] for order in orders]
    return _change(*(probe.states([row], **columns)[0, size : 2 * size] for row in rows))


def _padded_decoder(probe: _Probe, pad_id: int, is_rotary: bool) -> tuple[float, float]:
    """Padding on the right cannot reach a decoder's tokens, so that row is the reference."""
    ids, size = probe.ids, len(probe.ids)
    pads, ones, zeros = [pad_id] * _PADDING, [1] * size, [0] * _PADDING
    counted = list(range(size + _PADDING))
    positions = probe.positions([counted, zeros + counted[:size]])
    masks = [ones + zeros, zeros + ones]
    right, left = probe.states([ids + pads, pads + ids], attention_mask=masks, **positions)
    rounding = 0.0
    if is_rotary:  # Moving a row changes nothing in exact arithmetic, so this is rounding alone.
        places = [counted[:size], counted[_PADDING:]]
        moved = probe.states([ids, ids], attention_mask=[ones] * 2, position_ids=places)
        rounding = _change(*moved)
    return _change(right[:size], left[_PADDING:]), rounding


def _padded_encoder(probe: _Probe, pad_id: int, layout: Layout) -> tuple[float, float]:
    """The control is the row beside another row, which holds the padding."""
    ids, size = probe.ids, len(probe.ids)
    pads, ones, zeros = [pad_id] * _PADDING, [1] * size, [0] * _PADDING
    alone = probe.states([ids], attention_mask=[ones])[0]
    beside = probe.states([ids, [pad_id] * size], attention_mask=[ones] * 2)[0]
    if layout == "right":
        padded = probe.states([ids + pads], attention_mask=[ones + zeros])[0, :size]
    else:
        positions = probe.positions([zeros + list(range(size))])
        padded = probe.states([pads + ids], attention_mask=[zeros + ones], **positions)[0, -size:]
    return _change(alone, padded), _change(alone, beside)


def _is_rotary(model: Model) -> bool:
    return any("rope" in key or "rotary" in key for key in vars(text_config(unwrap(model))))


def _change(reference: torch.Tensor, other: torch.Tensor) -> float:
    """The mean relative difference. It is infinite where only `other` is not finite."""
    if not reference.isfinite().all():
        raise Unavailable("the model's hidden states are NaN or infinite, even with no padding")
    if not other.isfinite().all():
        return float("inf")
    return float((reference - other).abs().mean() / reference.abs().mean().clamp(min=1e-12))


def _floor(model: Model, device: torch.device) -> float:
    is_half = runs_under_autocast(model.modules()) or _rounds_products(device)
    is_half = is_half or any(weight.dtype.itemsize < 4 for weight in model.parameters())
    return _HALF_PRECISION_FLOOR if is_half else _FULL_PRECISION_FLOOR


def _rounds_products(device: torch.device) -> bool:
    """Whether float32 matrices are multiplied in TF32 or in bfloat16."""
    backend = torch.backends.mkldnn if device.type == "cpu" else torch.backends.cuda
    # From torch 2.9 Trainer sets this, after which the older getter raises.
    precision = getattr(getattr(backend, "matmul", None), "fp32_precision", None)
    if precision is None:
        return torch.get_float32_matmul_precision() != "highest"
    return precision in ("tf32", "bf16")
