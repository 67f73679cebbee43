"""Merging an adapter into a copy of its base model. Only tensors that it changes are written."""

from pathlib import Path
from typing import Any

import torch
import transformers

from safepad.model.limits import limits_of
from safepad.model.protocols import Model
from safepad.model.structure import embedding_layers, plain_layer, text_config
from safepad.repairing.edits import Change
from safepad.repairing.embedding import grow_embedding
from safepad.repairing.fixing.patching import patch_configs
from safepad.repairing.fixing.weights import Tensors, as_saved, read_tensors, write_tensors
from safepad.report.console import counted
from safepad.saved.checkpoint import Checkpoint
from safepad.saved.loading import load_weights, with_adapter
from safepad.saved.weightless import classifies

UNTIED = Change(
    "config.tie_word_embeddings", True, False, "The input and the output embedding differ."
)


def merge_into(folder: Path, saved: Checkpoint) -> list[Change]:
    """`folder` holds a copy of the base model of the adapter `saved`."""
    stored, changes = read_tensors(folder), head_settings(saved)
    base = _load_base(saved, stored)
    if classifies(saved):
        changes.append(
            Change("config.architectures", saved.config.architectures, [type(base).__name__])
        )
    is_quantized = getattr(base, "is_quantized", False)
    if is_quantized:
        note = "The weights are dequantized, since rounding would lose the adapter."
        changes.append(Change("config.quantization_config", "set", None, note))
        base.dequantize()
    rows = limits_of(base).input_rows
    if (needed := saved.adapter_rows()) not in (None, rows):
        grow_embedding(base, needed)
        changes += resized(rows, text_config(base).vocab_size)
    model, lost_tie = _merged(base, saved)
    changes += [UNTIED] * lost_tie
    merged = as_saved(model, model.state_dict(), stored)
    new = _to_write(merged, stored)
    # A quantiser keeps its scales beside each weight, as in "q_proj.weight.absmax".
    layers = tuple(f"{key.rpartition('.')[0]}." for key in new if is_quantized)
    scales = {key for key in stored if key not in merged and key.startswith(layers)}
    note = f"That changes {counted(len(new), 'tensor')}."
    changes.append(Change("adapter", saved.name, f"merged into {saved.base}", note))
    changes += write_tensors(folder, model, new, dropped=scales)
    patch_configs(folder, changes)
    return changes


def head_settings(saved: Checkpoint) -> list[Change]:
    """A classifier's adapter brings a head, whose size its base model's config must state."""
    labels = _labels(saved)
    if labels == saved.config.num_labels:
        return []
    names = [f"LABEL_{number}" for number in range(labels)]
    return [
        Change("config.id2label", saved.config.id2label, dict(enumerate(names))),
        Change("config.label2id", saved.config.label2id, {n: i for i, n in enumerate(names)}),
    ]


def resized(rows: int | None, needed: int) -> list[Change]:
    return [Change("embedding rows", rows, needed), Change("config.vocab_size", rows, needed)]


def _labels(saved: Checkpoint) -> int:
    rows = saved.adapter_rows(("score", "out_proj")) or saved.adapter_rows(("classifier",))
    return int(rows if rows and classifies(saved) else saved.config.num_labels)


def _load_base(saved: Checkpoint, stored: Tensors) -> Any:
    """With the head that the adapter was trained with, and in a dtype that rounds no matrix."""
    dtypes = {one.dtype for one in stored.values() if one.ndim == 2 and one.is_floating_point()}
    is_mixed = len(dtypes) > 1 and not getattr(saved.config, "quantization_config", None)
    dtype = torch.float32 if is_mixed else "auto"
    if not classifies(saved):
        return load_weights(saved, dtype=dtype)
    cls = transformers.AutoModelForSequenceClassification
    return load_weights(saved, cls, {"num_labels": _labels(saved)}, dtype=dtype)


def _merged(base: Model, saved: Checkpoint) -> tuple[Any, bool]:
    """The merged model, and whether the adapter has parted two embeddings that were tied."""
    inputs, outputs = embedding_layers(base)
    is_tied = outputs is not None and outputs.weight is inputs.weight
    wrapped = with_adapter(base, saved)
    # PEFT says what it could not place only when it loads into a wrapper that exists.
    loading = wrapped.load_adapter(saved.name, "default")
    if loading.missing_keys and loading.unexpected_keys:
        raise ValueError(
            f"its base model has no place for {loading.unexpected_keys[0]}, so a merge would lose "
            "what it learnt. Run safepad check on it"
        )
    if is_tied:  # Merging into one of the two layers must not change the other.
        plain_layer(outputs).weight = torch.nn.Parameter(inputs.weight.detach().clone())
        base.config.tie_word_embeddings = False  # Else PEFT warns that the merge parted them.
    model = wrapped.merge_and_unload()
    inputs, outputs = embedding_layers(model)
    if is_tied and torch.equal(inputs.weight, outputs.weight):
        outputs.weight = inputs.weight
    return model, is_tied and outputs.weight is not inputs.weight


def _to_write(merged: Tensors, stored: Tensors) -> Tensors:
    """The tensors that the files lack or hold otherwise, each in the dtype that it has there."""
    on_disk, new = {merged[key].data_ptr() for key in merged.keys() & stored.keys()}, {}
    for key, tensor in merged.items():
        if (old := stored.get(key)) is None:
            if tensor.data_ptr() not in on_disk:  # One that is tied to another needs no place.
                new[key] = tensor
        elif not torch.equal(old.to(tensor.dtype), tensor):
            is_plain = old.dtype.itemsize > 1 and old.shape[1:] == tensor.shape[1:]
            new[key] = tensor.to(old.dtype if is_plain else tensor.dtype, copy=True)
    return new
