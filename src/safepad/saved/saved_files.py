"""Single files of a saved model, read as they are on disk and not as a loader merges them."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import safe_open

from safepad.model.late import torch, transformers

OUTPUT_LAYERS = ("lm_head", "embed_out")
INPUT_LAYERS = ("embed_tokens", "wte", "embed_in", "word_embeddings", "shared", "tokens_embed")
#: Gives the path of one of the model's files, or None if it is not on disk.
FindFile = Callable[[str], str | None]
_ROWS_AT_ONCE = 4096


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


def saved_json(name: str, filename: str) -> dict[str, Any]:
    """Empty for a file that is not there."""
    path = saved_file(name, filename)
    return {} if path is None else dict(json.loads(Path(path).read_bytes() or b"{}"))


def embeddings_differ(name: str) -> bool:
    """Whether the safetensors hold an input and an output embedding that differ."""
    files = files_of_tensors(partial(saved_file, name))
    tables = []
    for layers in (INPUT_LAYERS, OUTPUT_LAYERS):
        # The shortest name is the language model's, where other parts have embeddings too.
        key = weight_of(layers, sorted(files, key=len))
        if key is None or (path := saved_file(name, files[key])) is None:
            return False
        file: Any = safe_open(path, "pt")
        tables.append(file.get_slice(key))
    inputs, outputs = tables
    if inputs.get_shape() != outputs.get_shape():  # One of them is packed by a quantiser.
        return False
    starts = range(0, inputs.get_shape()[0], _ROWS_AT_ONCE)
    return any(_differ(*(one[at : at + _ROWS_AT_ONCE] for one in tables)) for at in starts)


def _differ(*matrices: torch.Tensor) -> bool:
    """A copy in a lower precision is no difference, and quantised values cannot be compared."""
    narrower = min((matrix.dtype for matrix in matrices), key=lambda dtype: dtype.itemsize)
    if narrower.itemsize < 2 or not narrower.is_floating_point:
        return False
    return not torch.equal(*(matrix.to(narrower) for matrix in matrices))


def saved_file(
    name: str, filename: str, *, revision: str | None = None, offline: bool = True
) -> str | None:
    """The path of a file in the folder `name` or in the hub's cache. None if there is none."""
    try:
        find = transformers.utils.hub.cached_file
        path: str | None = find(name, filename, revision=revision, local_files_only=offline)
    except OSError:
        return None
    return path
