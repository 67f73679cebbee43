"""Finding single tensors in saved safetensors."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path

from safetensors import safe_open

OUTPUT_LAYERS = ("lm_head", "embed_out")
INPUT_LAYERS = ("embed_tokens", "wte", "embed_in", "word_embeddings", "shared", "tokens_embed")

#: Gives the path of one of the model's files, or None if it is not on disk.
FindFile = Callable[[str], str | None]


def files_of_tensors(find: FindFile) -> dict[str, str]:
    if index := find("model.safetensors.index.json"):
        return dict(json.loads(Path(index).read_bytes())["weight_map"])
    if single := find("model.safetensors"):
        with safe_open(single, "pt") as file:
            return dict.fromkeys(file.keys(), "model.safetensors")
    return {}


def weight_of(layers: Iterable[str], keys: Iterable[str]) -> str | None:
    """The key of the first of `layers` whose weight is saved.

    >>> weight_of(OUTPUT_LAYERS + INPUT_LAYERS, ["model.norm.weight", "model.embed_tokens.weight"])
    'model.embed_tokens.weight'
    """
    found = (key for layer in layers for key in keys if f".{key}".endswith(f".{layer}.weight"))
    return next(found, None)
