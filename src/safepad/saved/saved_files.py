"""Single files of a saved model, read as they are on disk and not as a loader merges them."""

from __future__ import annotations

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

from safetensors import safe_open

from safepad.model.late import torch, transformers

OUTPUT_LAYERS = ("lm_head", "embed_out")
INPUT_LAYERS = ("embed_tokens", "wte", "embed_in", "word_embeddings", "shared", "tokens_embed")
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
#: In the order in which transformers prefers them.
WEIGHT_FILES = (_SINGLE, _INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")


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


def read_json(path: Path) -> dict[str, Any]:
    """Empty for a file that is not there."""
    try:
        return dict(json.loads(path.read_bytes() or b"{}")) if path.is_file() else {}
    except ValueError as error:
        raise ValueError(f"its {path.name} is not valid JSON ({error})") from error


def saved_json(name: str, filename: str, revision: str | None = None) -> dict[str, Any]:
    path = saved_file(name, filename, revision=revision)
    return {} if path is None else read_json(Path(path))


def has_weights(folder: Path) -> bool:
    return any((folder / name).is_file() for name in WEIGHT_FILES)


def tensors_in(path: str | Path) -> dict[str, torch.Tensor]:
    """The file is mapped, so only the values that are used are read."""
    if Path(path).suffix != ".safetensors":
        return dict(torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path)))
    file: Any = safe_open(path, "pt")
    return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118


def saved_weight(
    name: str, layers: Collection[str], revision: str | None = None
) -> torch.Tensor | None:
    """The weight of the first of `layers` that is in safetensors on this disk."""
    if single := saved_file(name, _SINGLE, revision=revision):
        file: Any = safe_open(single, "pt")
        files = dict.fromkeys(file.keys(), _SINGLE)
    else:
        files = saved_json(name, _INDEX, revision).get("weight_map", {})
    # The shortest name is the language model's, where other parts have embeddings too.
    keys = sorted(files, key=len)
    found = (key for layer in layers for key in keys if f".{key}".endswith(f".{layer}.weight"))
    key = next(found, None)
    if key is None or (path := saved_file(name, files[key], revision=revision)) is None:
        return None
    file = safe_open(path, "pt")
    weight: torch.Tensor = file.get_tensor(key)
    return weight


def embeddings_differ(name: str) -> bool:
    """Whether the safetensors hold an input and an output embedding that differ."""
    inputs, outputs = saved_weight(name, INPUT_LAYERS), saved_weight(name, OUTPUT_LAYERS)
    if inputs is None or outputs is None:
        return False
    # A copy in a lower precision is no difference, and quantised values cannot be compared.
    narrower = min(inputs.dtype, outputs.dtype, key=lambda dtype: dtype.itemsize)
    if inputs.shape != outputs.shape or narrower.itemsize < 2 or not narrower.is_floating_point:
        return False
    return not torch.equal(inputs.to(narrower), outputs.to(narrower))
