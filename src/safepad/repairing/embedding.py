"""Giving a model's embedding more rows."""

import torch

from safepad.model.limits import limits_of
from safepad.model.observing import random_state_kept
from safepad.model.protocols import Model
from safepad.model.structure import embedding_layers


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
