"""What a model is for and what it can hold, read from its structure and not from its weights."""

import inspect
from dataclasses import dataclass
from typing import Any, Literal

from safepad.tokens import as_ids

Task = Literal["causal", "seq2seq", "masked", "classification", "token-classification"]
GENERATING = ("causal", "seq2seq")

_HEADS: dict[str, Task] = {
    "ForSequenceClassification": "classification",
    "ForQuestionAnswering": "classification",
    "ForMultipleChoice": "classification",
    "ForTokenClassification": "token-classification",
    "ForMaskedLM": "masked",
}
_POSITION_TABLES = ("wpe", "position_embeddings", "embed_positions", "positions_embed")
_MEDIA = ("image", "video", "audio", "vision", "visual", "boi_", "eoi_", "boa_", "eoa_")


def unwrap(model: Any) -> Any:
    """The transformers model inside torch.compile, DDP, FSDP, DeepSpeed and PEFT wrappers."""
    children = getattr(model, "_modules", {})
    for name in ("_orig_mod", "_fsdp_wrapped_module", "module"):
        if name in children:
            return unwrap(children[name])
    return unwrap(model.get_base_model()) if hasattr(model, "get_base_model") else model


def plain_layer(layer: Any) -> Any:
    """The layer inside PEFT's and FSDP's wrappers."""
    for name in ("original_module", "base_layer", "_fsdp_wrapped_module"):
        if name in getattr(layer, "_modules", {}):
            return plain_layer(layer._modules[name])
    return layer


def is_transformers_model(model: Any) -> bool:
    return hasattr(getattr(model, "config", None), "get_text_config") and hasattr(
        model, "can_generate"
    )


def text_config(model: Any) -> Any:
    config = model.config
    return config if config.is_encoder_decoder else config.get_text_config()


def task_of(model: Any) -> Task | None:
    model = unwrap(model)
    if not is_transformers_model(model):
        return None
    for cls in type(model).__mro__:
        for suffix, task in _HEADS.items():
            if cls.__name__.endswith(suffix):
                return task
    if not model.can_generate():
        return None
    return "seq2seq" if model.config.is_encoder_decoder else "causal"


def computes_own_loss(model: Any) -> bool:
    """Whether `forward` is the user's, which may read labels in any way."""
    if model is None:
        return False
    owner = next(cls for cls in type(unwrap(model)).__mro__ if "forward" in vars(cls))
    return not owner.__module__.startswith("transformers")


def configured_stops(model: Any) -> list[int]:
    """The ids at which `model.generate` stops."""
    generation_config = getattr(unwrap(model), "generation_config", None)
    return as_ids(getattr(generation_config, "eos_token_id", None))


def special_ids(model: Any) -> list[int]:
    """The EOS ids that the model's configs name."""
    model = unwrap(model)
    if not is_transformers_model(model):
        return []
    return [*as_ids(getattr(text_config(model), "eos_token_id", None)), *configured_stops(model)]


def embedding_layers(model: Any) -> tuple[Any, Any]:
    """The input and the output embedding, each None if the model has none."""
    try:
        return model.get_input_embeddings(), model.get_output_embeddings()
    except NotImplementedError:
        return None, None


def unreadable_weights(model: Any) -> str | None:
    """Why this process cannot run the model or read its weights by itself, if it cannot."""
    for parameter in model.parameters():
        if hasattr(parameter, "ds_id") or hasattr(parameter, "device_mesh"):
            return "the weights are sharded over processes"
        if parameter.is_meta:
            return "the weights are offloaded or not loaded"
    if any("_fsdp_wrapped_module" in module._modules for module in model.modules()):
        return "the weights are sharded over processes"
    return None


@dataclass(frozen=True)
class Shape:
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


def shape_of(model: Any) -> Shape:
    from torch import Tensor
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    model = unwrap(model)
    if not is_transformers_model(model):
        return Shape()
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
    return Shape(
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
