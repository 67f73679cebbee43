"""Reading and replacing single tensors in a folder's weight files. The others keep their bytes."""

import re
from collections.abc import Collection, Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from safepad.model.protocols import Model
from safepad.repairing.edits import Change
from safepad.repairing.fixing.editing import edited_json, replacing
from safepad.saved.saved_files import WEIGHT_FILES, read_json, tensors_in

Tensors = dict[str, torch.Tensor]


def read_tensors(folder: Path) -> Tensors:
    """The tensors that transformers loads, by their keys. The files are mapped, not read."""
    for name in WEIGHT_FILES:
        if (folder / name).is_file():
            shards = map(tensors_in, _shards(folder / name))
            return {key: tensor for shard in shards for key, tensor in shard.items()}
    raise ValueError("it has no model.safetensors and no pytorch_model.bin")


def as_saved(model: Model, tensors: Tensors, keys: Collection[str]) -> Tensors:
    """Tensors of `model` in the form that they have in files with these `keys`.

    transformers renames tensors as it loads them, and from version 5 on it also joins and splits.
    """
    key_of: dict[str, str] = {}
    for key in keys:
        name = key
        for pattern, new in getattr(model, "_checkpoint_conversion_mapping", {}).items():
            name, count = re.subn(pattern, new, name)
            if count:
                break
        key_of |= {f"{model.base_model_prefix}.{name}": key, name: key, key: key}
    others = {name: tensor for name, tensor in tensors.items() if name not in key_of}
    if others and find_spec("transformers.core_model_loading"):
        revert = import_module("transformers.core_model_loading").revert_weight_conversion
        others = revert(model, others)
    known = {name: tensor for name, tensor in tensors.items() if name in key_of}
    return {key_of.get(name, name): tensor for name, tensor in (others | known).items()}


def write_tensors(
    folder: Path, model: Model, tensors: Tensors, dropped: Collection[str] = ()
) -> list[Change]:
    """Replace or add `tensors`, in each format that the folder has. Returns what else it did."""
    keys = read_tensors(folder).keys()
    renamed, prefix = {}, f"{model.base_model_prefix}."
    # transformers 4 refuses a head beside tensors that were saved from the backbone alone.
    if tensors.keys() - keys and not any(key.startswith(prefix) for key in keys):
        own = model.state_dict().keys()
        renamed = {key: prefix + key for key in keys if key not in own and prefix + key in own}
    for name in WEIGHT_FILES:
        if (folder / name).is_file():
            _write_format(folder / name, tensors, dropped, renamed)
    if not renamed:
        return []
    note = "A head can only be saved beside the full names."
    return [Change("prefix of the tensors' names", "", prefix, note)]


def resize_tensors(folder: Path, model: Model, rows: int, new_rows: int) -> None:
    """`model` has been resized. A new row is the mean of the old, so it is never the likeliest."""
    stored, resized = read_tensors(folder), {}
    for key, wanted in as_saved(model, model.state_dict(), stored).items():
        sizes = list(zip(stored.get(key, wanted).shape, wanted.shape, strict=False))
        if (rows, new_rows) in sizes:
            old = stored[key].movedim(axis := sizes.index((rows, new_rows)), 0)
            if old.dtype.itemsize < 2 or not old.is_floating_point():
                raise ValueError(f"its embedding needs {new_rows:,} rows, and is quantized")
            mean = old.mean(0, keepdim=True, dtype=torch.float32).to(old.dtype)
            added = mean.repeat_interleave(max(new_rows - rows, 0), 0)
            resized[key] = torch.cat([old[:new_rows], added]).movedim(0, axis)
    if not resized:
        raise ValueError(f"its embedding needs {new_rows:,} rows, and was not found in its files")
    write_tensors(folder, model, resized)


def _write_format(
    entry: Path, tensors: Tensors, dropped: Collection[str], renamed: Mapping[str, str]
) -> None:
    shards, unplaced, size = _shards(entry), dict(tensors), 0
    file_of: dict[str, str] = {}
    for path in shards:
        before = tensors_in(path)
        after = {key: unplaced.pop(key, old) for key, old in before.items() if key not in dropped}
        after |= unplaced if path == shards[-1] else {}
        after = {renamed.get(key, key): tensor for key, tensor in after.items()}
        if after.keys() != before.keys() or any(after[key] is not before[key] for key in after):
            _write(path, after)
        file_of |= dict.fromkeys(after, path.name)
        size += sum(tensor.nbytes for tensor in after.values())
    if entry.suffix == ".json":
        with edited_json(entry) as index:
            index["weight_map"] = file_of
            index.setdefault("metadata", {})["total_size"] = size


def _shards(entry: Path) -> list[Path]:
    if entry.suffix != ".json":
        return [entry]
    names = sorted(set(read_json(entry)["weight_map"].values()))
    if outside := [name for name in names if Path(name).name != name]:
        raise ValueError(f"{entry.name} names {outside[0]}, which is not in its folder")
    return [entry.with_name(name) for name in names]


def _write(path: Path, tensors: Tensors) -> None:
    with replacing(path) as new:
        if path.suffix != ".safetensors":
            torch.save(tensors, new)
            return
        file: Any = safe_open(path, "pt")
        save_file({key: one.contiguous() for key, one in tensors.items()}, new, file.metadata())
