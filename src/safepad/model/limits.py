"""The limits that rows must keep to, read from a model's structure."""

import inspect
from dataclasses import dataclass
from typing import Any

from safepad.model.structure import (
    computes_own_loss,
    embedding_layers,
    is_transformers_model,
    plain_layer,
    task_of,
    unwrap,
)

_POSITION_TABLES = ("wpe", "position_embeddings", "embed_positions", "positions_embed")
_MEDIA = ("image", "video", "audio", "vision", "visual", "boi_", "eoi_", "boa_", "eoa_")


@dataclass(frozen=True)
class ModelLimits:
    """The limits that rows must keep to."""

    input_rows: int | None = None
    output_rows: int | None = None
    #: The longest row that a learned position table takes; for seq2seq, the longest target.
    positions: int | None = None
    source_positions: int | None = None
    #: RoBERTa numbers only the tokens that are not pad, so its batches may be any width.
    padding_takes_positions: bool = True
    placeholders: frozenset[int] = frozenset()
    multimodal: bool = False
    bidirectional: bool = False
    pools_by_pad: bool = False
    decoder_start: int | None = None
    #: BART's and XLNet's causal heads, among others, want labels that are shifted already.
    takes_shifted_labels: bool = False


def limits_of(model: Any) -> ModelLimits:
    from torch import Tensor
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    model = unwrap(model)
    if not is_transformers_model(model):
        return ModelLimits()
    config, task = model.config, task_of(model)
    inputs, outputs = map(plain_layer, embedding_layers(model))
    tables = _position_tables(model)
    two_sided = task == "seq2seq"
    main = [table for name, table in tables if not two_sided or "decoder" in name]
    # GPT-J and CTRL keep a fixed table that is no module.
    fixed = [
        len(table)
        for module in model.modules()
        for name in ("embed_positions", "pos_encoding")
        if task == "causal" and isinstance(table := getattr(module, name, None), Tensor)
    ]
    source = [table for name, table in tables if two_sided and "decoder" not in name]
    placeholders = frozenset(
        value
        for key, value in vars(config).items()
        if key.endswith(("_token_id", "_token_index"))
        and isinstance(value, int)
        and any(medium in key for medium in _MEDIA)
    )
    bidirectional = config.is_encoder_decoder or (
        task != "causal" and config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    )
    return ModelLimits(
        input_rows=_rows(inputs, "num_embeddings", "embedding_dim"),
        output_rows=_rows(outputs, "out_features", "in_features"),
        positions=min([*map(_usable_positions, main), *fixed], default=None),
        source_positions=min(map(_usable_positions, source), default=None),
        padding_takes_positions=all(table.padding_idx is None for _, table in tables),
        placeholders=placeholders,
        multimodal=any(medium in key for key in vars(config) for medium in (*_MEDIA, "img_")),
        bidirectional=bidirectional,
        pools_by_pad=task == "classification" and not bidirectional and hasattr(model, "score"),
        decoder_start=getattr(config, "decoder_start_token_id", None) if two_sided else None,
        takes_shifted_labels=task == "causal" and _takes_shifted_labels(model),
    )


def _rows(layer: Any, rows: str, width: str) -> int | None:
    """Tying a weight leaves the layer's own count stale; sharding or packing hides its shape."""
    shape: Any = getattr(getattr(layer, "weight", None), "shape", ())
    is_whole = len(shape) == 2 and shape[1] == getattr(layer, width, None)
    return int(shape[0]) if is_whole else getattr(layer, rows, None)


def _takes_shifted_labels(model: Any) -> bool:
    """No config says so, and nothing else can without running the model."""
    try:
        source = inspect.getsource(type(model).forward).partition("if labels is not None")[2]
    except (OSError, TypeError):
        return False
    shifts = any(sign in source for sign in ("shift", ":-1", "loss_function"))
    return "CrossEntropyLoss" in source and not shifts and not computes_own_loss(model)


def _position_tables(model: Any) -> list[tuple[str, Any]]:
    if getattr(model.config, "position_embedding_type", None) not in (None, "absolute"):
        return []
    return [
        (name, module)
        for name, module in model.named_modules()
        if name.rpartition(".")[2] in _POSITION_TABLES
        and hasattr(module, "num_embeddings")
        and not hasattr(module, "make_weight")  # FSMT's table grows on demand.
        and not any(medium in name for medium in _MEDIA)
    ]


def _usable_positions(table: Any) -> int:
    """OPT and BART skip `offset` rows; RoBERTa starts after its padding index."""
    reserved = 0 if table.padding_idx is None else table.padding_idx + 1
    return int(table.num_embeddings - getattr(table, "offset", reserved))
