"""Finding and comparing single tensors in saved safetensors."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path

from safetensors import safe_open

OUTPUT_LAYERS = ("lm_head", "embed_out")
INPUT_LAYERS = ("embed_tokens", "wte", "embed_in", "word_embeddings", "shared", "tokens_embed")
_ROWS_A_READ = 4096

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


def embeddings_differ(files: dict[str, str], find: FindFile) -> bool:
    """Whether the input and the output embedding are both saved, and are not the same."""
    head, embedding = weight_of(OUTPUT_LAYERS, files), weight_of(INPUT_LAYERS, files)
    if head is None or embedding is None:
        return False
    head_path, embedding_path = find(files[head]), find(files[embedding])
    if head_path is None or embedding_path is None:
        return False
    with safe_open(head_path, "pt") as head_file, safe_open(embedding_path, "pt") as other_file:
        one, other = head_file.get_slice(head), other_file.get_slice(embedding)
        if (one.get_shape(), one.get_dtype()) != (other.get_shape(), other.get_dtype()):
            return False  # One of them is quantized, so they cannot be compared.
        rows = one.get_shape()[0]
        spans = (slice(row, min(row + _ROWS_A_READ, rows)) for row in range(0, rows, _ROWS_A_READ))
        return any(not one[span].equal(other[span]) for span in spans)
