"""Giving an adapter a base model of its own, or merging it into that model."""

from typing import Any

import torch
import transformers

from safepad.model.limits import limits_of
from safepad.model.protocols import Model, Tokenizer
from safepad.model.structure import embedding_layers, plain_layer
from safepad.repairing.change import Change
from safepad.repairing.edits import Edits
from safepad.repairing.embedding import grow_embedding
from safepad.repairing.pair import repair_tokenizer_and_model
from safepad.saved.checkpoint import Checkpoint
from safepad.saved.loading import load_weights, with_adapter
from safepad.saved.tensors import INPUT_LAYERS, OUTPUT_LAYERS
from safepad.saved.weightless import classifies


def fit_base(saved: Checkpoint, tokenizer: Tokenizer, base: Model) -> list[Change]:
    """An adapter stops and pools as its base model's configs say, so those are repaired."""
    changes = _fit_rows(saved, base)
    # More rows would not fit the adapter's own embedding.
    planned = repair_tokenizer_and_model(tokenizer, base, dry_run=True)
    grows = any(one.what == "embedding rows" for one in planned)
    if not (grows and saved.adapter_keys((*INPUT_LAYERS, *OUTPUT_LAYERS))):
        return changes + repair_unless_it_pools(saved, tokenizer, base)
    return changes + (_fit_head(saved, tokenizer, base) if classifies(saved) else [])


def repair_unless_it_pools(saved: Checkpoint, tokenizer: Tokenizer, model: Model) -> list[Change]:
    """Another pad token would move the position at which a classifier pools."""
    keeps_pad = classifies(saved) and tokenizer.pad_token_id is not None
    changes = [] if keeps_pad else repair_tokenizer_and_model(tokenizer, model)
    return changes + (_fit_head(saved, tokenizer, model) if classifies(saved) else [])


def load_to_merge(saved: Checkpoint) -> tuple[Any, list[str]]:
    """The base model, with the head that the adapter was trained with."""
    if not classifies(saved):
        return load_weights(saved)
    head = {"num_labels": _labels(saved) or saved.config.num_labels}
    return load_weights(saved, transformers.AutoModelForSequenceClassification, head)


def merged(saved: Checkpoint, base: Model) -> tuple[Any, list[Change]]:
    """One plain model that computes what the adapter and its base model do together."""
    changes = _fit_rows(saved, base)
    if getattr(base, "is_quantized", False):
        changes.append(
            Change("weights", "quantized", "dequantized", "Rounding would lose the adapter.")
        )
        base.dequantize()
    inputs, outputs = embedding_layers(base)
    is_tied = outputs is not None and outputs.weight is inputs.weight
    wrapped = with_adapter(base, saved)
    if is_tied:  # Merging into one of the two layers must not change the other.
        plain_layer(outputs).weight = torch.nn.Parameter(inputs.weight.detach().clone())
    model = wrapped.merge_and_unload()
    changes.append(Change("adapter", saved.name, f"merged into {saved.base}"))
    if is_tied:
        inputs, outputs = embedding_layers(model)
        if torch.equal(inputs.weight, outputs.weight):
            outputs.weight = inputs.weight
            model.config.tie_word_embeddings = True  # PEFT turns it off for a layer that it adapts.
        else:
            changes.append(untie(model.config))
    return model, changes


def untie(config: Any) -> Change:
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    note = "The input and the output embedding differ."
    return Change("config.tie_word_embeddings", True, False, note)


def _fit_rows(saved: Checkpoint, base: Model) -> list[Change]:
    rows = limits_of(base).input_rows or 0
    needed = saved.adapter_rows() or rows
    if needed == rows:
        return []
    grow_embedding(base, needed)
    return [Change("embedding rows", rows, needed)]


def _fit_head(saved: Checkpoint, tokenizer: Tokenizer, model: Model) -> list[Change]:
    edits = Edits()
    for name, value in (("pad_token_id", tokenizer.pad_token_id), ("num_labels", _labels(saved))):
        if value is not None:
            edits.set(model.config, name, value, "config")
    return edits.changes


def _labels(saved: Checkpoint) -> int | None:
    return saved.adapter_rows(("score", "out_proj")) or saved.adapter_rows(("classifier",))
