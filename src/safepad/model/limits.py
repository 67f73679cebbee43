"""The limits that rows must keep to, read from a model's structure."""

import inspect
from dataclasses import dataclass
from typing import Any

from safepad.model.protocols import Model
from safepad.model.structure import (
    embedding_layers,
    is_transformers_model,
    plain_layer,
    task_of,
    unwrap,
)

_POSITION_TABLES = ("wpe", "position_embeddings", "embed_positions", "positions_embed")
_MEDIA = ("image", "video", "audio", "vision", "visual", "boi_", "eoi_", "boa_", "eoa_")
_MEDIA_TOKENS = [
    f"{medium}_token_{name}" for medium in ("image", "video", "audio") for name in ("id", "index")
]
#: The causal heads of these families want labels that are shifted already.
_TAKE_SHIFTED_LABELS = (
    *("bart", "bigbird_pegasus", "blenderbot", "blenderbot-small", "cpmant", "marian", "mbart"),
    *("musicgen_decoder", "musicgen_melody_decoder", "mvp", "pegasus", "plbart", "trocr"),
    *("whisper", "xlnet"),
)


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
    #: The ids that stand for media or mark where they begin and end. They need no embedding row.
    placeholders: frozenset[int] = frozenset()
    #: Those of them that the model replaces with features, and so never has to write.
    media_tokens: frozenset[int] = frozenset()
    multimodal: bool = False
    bidirectional: bool = False
    pools_by_pad: bool = False
    decoder_start: int | None = None
    takes_shifted_labels: bool = False
    #: An encoder-decoder that shifts its labels as a causal model does.
    shifts_targets: bool = False
    #: Parakeet's CTC loss leaves out the labels that equal its blank, but not always -100.
    ignored_label: int | None = None


def limits_of(model: Model | None) -> ModelLimits:
    """The limits of a transformers model. Any other model has none that are known."""
    from torch import Tensor
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    model = unwrap(model)
    if model is None or not is_transformers_model(model):
        return ModelLimits()
    config, task = model.config, task_of(model)
    if task == "ctc":
        ignores_blank = config.model_type == "parakeet_ctc"
        return ModelLimits(
            output_rows=config.vocab_size,
            ignored_label=config.pad_token_id if ignores_blank else None,
        )
    inputs, outputs = map(plain_layer, embedding_layers(model))
    tables = _position_tables(model)
    two_sided = task == "seq2seq"
    main = [table for name, table in tables if not two_sided or "decoder" in name]
    # GPT-J and CTRL keep a fixed table that is no module.
    fixed = [
        len(table)
        for module in model.modules()
        for name in ("embed_positions", "pos_encoding")
        if task == "causal" and isinstance(table := _own(module, name), Tensor)
    ]
    source = [table for name, table in tables if two_sided and "decoder" not in name]
    placeholders = frozenset(
        value
        for key, value in vars(config).items()
        if key.endswith(("_token_id", "_token_index"))
        and isinstance(value, int)
        and any(medium in key for medium in _MEDIA)
    )
    # A model with an audio codec, such as CSM, is trained to write its audio tokens.
    read_only = [] if hasattr(config, "codec_config") else _MEDIA_TOKENS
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
        media_tokens=placeholders.intersection(vars(config).get(key) for key in read_only),
        multimodal=any(medium in key for key in vars(config) for medium in (*_MEDIA, "img_")),
        bidirectional=bidirectional,
        pools_by_pad=task == "classification" and not bidirectional and hasattr(model, "score"),
        decoder_start=getattr(config, "decoder_start_token_id", None) if two_sided else None,
        takes_shifted_labels=task == "causal" and config.model_type in _TAKE_SHIFTED_LABELS,
        shifts_targets=two_sided and _calls_causal_loss(model),
    )


def _own(module: Any, name: str) -> object:
    """An attribute or a buffer. `getattr` on a module is slow for a name that it lacks."""
    return vars(module).get(name, module._buffers.get(name))


def _rows(layer: Any, rows: str, width: str) -> int | None:
    """The weight's shape comes first, since tying a weight leaves the layer's own count stale.

    A weight that is sharded or quantized has another shape, and then the count is used.
    """
    shape: Any = getattr(getattr(layer, "weight", None), "shape", ())
    is_whole = len(shape) == 2 and shape[1] == getattr(layer, width, None)
    return int(shape[0]) if is_whole else getattr(layer, rows, None)


def _calls_causal_loss(model: Any) -> bool:
    """Some encoder-decoders do in some releases of transformers, and no config says so."""
    code = getattr(inspect.unwrap(type(model).forward), "__code__", None)
    return "loss_function" in getattr(code, "co_names", ())


def _position_tables(model: Model) -> list[tuple[str, Any]]:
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
