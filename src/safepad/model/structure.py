"""What a model is for, read from its structure and not from its weights."""

from typing import Any

from safepad.model.objective import Task
from safepad.model.protocols import Model, Tokenizer
from safepad.model.tokens import as_ids

_HEADS: dict[str, Task] = {
    "ForSequenceClassification": "classification",
    "ForQuestionAnswering": "classification",
    "ForMultipleChoice": "classification",
    "ForTokenClassification": "token-classification",
    "ForMaskedLM": "masked",
    "ForCTC": "ctc",
}


def unwrap(model: Model | None) -> Any:
    """The transformers model inside torch.compile, DDP, FSDP, DeepSpeed and PEFT wrappers."""
    children = getattr(model, "_modules", {})
    for name in ("_orig_mod", "_fsdp_wrapped_module", "module"):
        if name in children:
            return unwrap(children[name])
    get_base_model = getattr(model, "get_base_model", None)
    return model if get_base_model is None else unwrap(get_base_model())


def plain_layer(layer: Any) -> Any:
    """The layer inside PEFT's and FSDP's wrappers."""
    for name in ("token_adapter", "original_module", "base_layer", "_fsdp_wrapped_module"):
        if getattr(layer, "_modules", {}).get(name) is not None:
            return plain_layer(layer._modules[name])
    return layer


def is_transformers_model(model: object) -> bool:
    return hasattr(getattr(model, "config", None), "get_text_config") and hasattr(
        model, "can_generate"
    )


def text_config(model: Model) -> Any:
    """The config that holds the token ids. A vision-language model keeps it inside its own."""
    config = model.config
    return config if config.is_encoder_decoder else config.get_text_config()


def soft_cap(model: Model) -> float | None:
    """The limit that Gemma and others squeeze their logits under."""
    names = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
    return next(filter(None, (getattr(text_config(model), name, None) for name in names)), None)


def task_of(model: Model | None) -> Task | None:
    """What the model's head does, or None if that is not known."""
    model = unwrap(model)
    if model is None or not is_transformers_model(model):
        return None
    for cls in type(model).__mro__:
        for suffix, task in _HEADS.items():
            if cls.__name__.endswith(suffix):
                # BLIP's head for questions writes its answers, and reads labels in its own way.
                is_generative = task == "classification" and model.can_generate()
                return None if is_generative else task
    if not model.can_generate():
        return None
    return "seq2seq" if model.config.is_encoder_decoder else "causal"


def computes_own_loss(model: Model | None) -> bool:
    """Whether `forward` is the user's, which may read labels in any way."""
    if model is None:
        return False
    owner = next(cls for cls in type(unwrap(model)).__mro__ if "forward" in vars(cls))
    # Unsloth replaces a stock class by a copy of it, in a module that it generates.
    return not owner.__module__.lower().startswith(("transformers", "unsloth"))


def configured_stops(model: Model | None, tokenizer: Tokenizer | None = None) -> list[int]:
    """The ids at which `model.generate` stops. See `stop_in_place_of_eos` for `tokenizer`."""
    plain = unwrap(model)
    stops = as_ids(getattr(getattr(plain, "generation_config", None), "eos_token_id", None))
    if is_transformers_model(plain):
        stops += stop_in_place_of_eos(text_config(plain), tokenizer)
    return stops


def special_ids(model: Model | None) -> list[int]:
    """The ids that the model's configs name for the end of a text."""
    model = unwrap(model)
    if model is None or not is_transformers_model(model):
        return []
    named = (getattr(text_config(model), name, None) for name in ("eos_token_id", "sep_token_id"))
    return [*(token for ids in named for token in as_ids(ids)), *configured_stops(model)]


def stop_in_place_of_eos(config: Any, tokenizer: Tokenizer | None) -> list[int]:
    """BLIP has BERT's tokenizer, which has no EOS. Its `generate` stops at SEP."""
    lacks_eos = tokenizer is not None and tokenizer.eos_token is None
    return as_ids(getattr(config, "sep_token_id", None)) if lacks_eos else []


def embedding_layers(model: Model) -> tuple[Any, Any]:
    """The input and the output embedding, each None if the model has none."""
    try:
        return model.get_input_embeddings(), model.get_output_embeddings()
    except NotImplementedError:
        return None, None


def unreadable_weights(model: Model | None) -> str | None:
    """Why this process cannot run the model or read its weights by itself, if it cannot."""
    if model is None:
        return "no model was given"
    if is_sharded(model):
        return "the weights are sharded over processes"
    if any(parameter.is_meta for parameter in model.parameters()):
        return "the weights are offloaded or not loaded"
    return None


def is_sharded(model: Model) -> bool:
    """Whether a forward pass needs other processes, as under FSDP and ZeRO-3."""
    if any(hasattr(one, "ds_id") or hasattr(one, "device_mesh") for one in model.parameters()):
        return True
    # Inside a step, FSDP shows whole weights for a while.
    return any("_is_fsdp_managed_module" in vars(module) for module in model.modules())


def library_of(value: object) -> str:
    """The package that defines `value`, or its class.

    >>> import json
    >>> library_of(json.JSONDecoder()), library_of(json.loads), library_of(None)
    ('json', 'json', '')
    """
    return str(getattr(value, "__module__", "")).partition(".")[0]
