"""An experiment: does the model compute something else for a row that is padded or packed?"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from safepad.core.errors import Unavailable
from safepad.core.late import torch
from safepad.core.objective import Objective
from safepad.evidence.evidence import Evidence
from safepad.evidence.split import Split
from safepad.model.limits import ModelLimits
from safepad.model.observing import observing
from safepad.model.structure import text_config, unwrap
from safepad.rows.facts import Fact

Layout = Literal["left", "right", "packed"]

_ROW, _PADDING = 12, 8
#: Rounding alone stays well below these relative changes.
_FULL_PRECISION_FLOOR, _HALF_PRECISION_FLOOR = 0.002, 0.1


@dataclass(frozen=True)
class Leak:
    layout: Layout
    split: str
    change: float
    tolerance: float


def find_leak(evidence: Evidence) -> Leak | None:
    """Measure the first split that is laid out in a way that could leak."""
    if evidence.run.settings.objective is Objective.ONLINE_RL:
        return None
    if not evidence.labelled_splits:
        raise Unavailable("no batch was read")
    for split in evidence.labelled_splits:
        if layout := _layout(split):
            if (Leak, layout) not in evidence.experiments:
                evidence.experiments[Leak, layout] = _leak_of(evidence, split, layout)
            leak: Leak = evidence.experiments[Leak, layout]
            return leak
    return None


def _layout(split: Split) -> Layout | None:
    if _is_packed(split):
        return "packed"
    if split.source.collator is None or "attention_mask" not in split.batch_names:
        return None
    if split.count(Fact.PADDED_LEFT):
        return "left"
    bidirectional = split.context.limits.bidirectional
    return "right" if bidirectional and split.count(Fact.PADDED_RIGHT) else None


def _is_packed(split: Split) -> bool:
    """Whether a batch's row holds several documents with no mask between them."""
    assert split.marks is not None
    columns = [batch.collated for batch in split.sample.batches]
    return all("position_ids" in one and "attention_mask" not in one for one in columns) and (
        len(split.marks.rows) > sum(len(one["position_ids"].lengths) for one in columns)
    )


def _leak_of(evidence: Evidence, split: Split, layout: Layout) -> Leak:
    evidence.require_weights()
    assert split.marks is not None
    run, limits = evidence.run, evidence.limits
    rows = (split.marks.source or split.marks).occurrences(Fact.ROW)
    ids = max((row.real_ids for row in rows[:8]), key=len)
    padded = split.occurrences(Fact.PADDED_LEFT if layout == "left" else Fact.PADDED_RIGHT)
    pad_id = padded[0].token if padded else 0
    if not all(0 <= token < (limits.input_rows or 0) for token in (*ids, pad_id)):
        # On a GPU, an id out of range would ruin the process.
        raise Unavailable("the rows hold ids that the model has no embedding for")
    try:
        change, tolerance = measure_leak(
            run.model, ids, pad_id, layout, split.batch_names, run.settings.disables_cache, limits
        )
    except Exception as error:
        raise Unavailable(f"the model does not run on ids alone ({error!r:.120})") from error
    return Leak(layout, split.source.name, change, tolerance)


def measure_leak(
    model: Any,
    ids: list[int],
    pad_id: int,
    layout: Layout,
    names: list[str],
    no_cache: bool,
    limits: ModelLimits,
) -> tuple[float, float]:
    """How much the last hidden states of `ids` change when laid out as in the run's batches, and
    how much of that rounding could explain.
    """
    ids = ids[: min(_ROW, (limits.source_positions or limits.positions or 2 * _ROW) - _PADDING)]
    size, pads = len(ids), [pad_id] * _PADDING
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
