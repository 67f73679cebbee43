"""Giving a model's embedding more rows."""

import torch

from safepad.model.encoding import added_tokens
from safepad.model.limits import limits_of
from safepad.model.observing import random_state_kept
from safepad.model.protocols import Model, Tokenizer
from safepad.model.structure import embedding_layers, plain_layer, unreadable_weights, unwrap
from safepad.repairing.spare_tokens import IN_USE


def rows_to_grow_to(tokenizer: Tokenizer, rows: int | None, used: list[int]) -> int | None:
    """None if an embedding of `rows` has a row for each added token, and for the ids `used`."""
    if rows is None:
        raise ValueError("The model has no token embedding that safepad can read.")
    added = added_tokens(tokenizer)
    if len(tokenizer) - len(added) > rows:
        raise ValueError(
            f"The tokenizer has {len(tokenizer):,} tokens and the model {rows:,} embedding rows, "
            "so they do not belong together. Load both from the same checkpoint."
        )
    # An image's placeholder never reaches the embedding, and may lie past it.
    words = [one for one in added if not IN_USE.search(tokenizer.convert_ids_to_tokens(one))]
    needed = max([*used, *words], default=0) + 1
    return None if needed <= rows else max(needed, len(tokenizer))


def require_growable(model: Model, rows: int) -> None:
    plain = unwrap(model)
    layers = [layer for layer in embedding_layers(plain) if layer is not None]
    weights = [plain_layer(layer).weight for layer in layers]
    uncompiled = getattr(model, "_orig_mod", model)
    reason = unreadable_weights(plain)
    if plain is not uncompiled or any(plain_layer(layer) is not layer for layer in layers):
        reason = "the model is wrapped, and the wrapper would not save the new row"
    elif any(weight.dtype.itemsize < 2 or weight.ndim != 2 for weight in weights):
        reason = "its embeddings are quantised"
    if reason:
        raise ValueError(
            f"The embedding must grow to {rows:,} rows, but {reason}. Call repair on the plain "
            "model, straight after loading it in full."
        )


def grow_embedding(model: Model, rows: int) -> None:
    """New rows start as the mean of the old ones, so that they are never the likeliest token."""
    before = limits_of(model).input_rows
    with random_state_kept(next(model.parameters()).device), torch.no_grad():
        model.resize_token_embeddings(rows, mean_resizing=False)
        for layer in filter(None, embedding_layers(model)):
            for values in (layer.weight, getattr(layer, "bias", None)):
                if values is not None and len(values) == rows:
                    values[before:] = values[:before].mean(0, dtype=torch.float32)
                    # While an earlier output is alive, autograd remembers the old shape, and the
                    # first backward pass fails. A change of dtype makes it forget.
                    grown, values.data = values.data, torch.empty(0, dtype=torch.complex64)
                    values.data = grown
