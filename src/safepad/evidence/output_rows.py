"""Whether the output embedding's rows for special tokens were ever trained, and are trained now."""

from __future__ import annotations

from typing import Any

import numpy as np

from safepad.core.errors import Unavailable
from safepad.core.late import torch
from safepad.core.protocols import OutputTable
from safepad.evidence.evidence import Evidence
from safepad.evidence.stop_tokens import expected_stop, trained_stop
from safepad.model.structure import embedding_layers, is_transformers_model, plain_layer, unwrap
from safepad.model.tokens import as_ids

_REFERENCE_ROWS, _NEIGHBOUR_ROWS = 256, 256
#: A special token in fewer rows than this is text that happens to spell one.
_RECURRING = 0.05
_MAX_PROBED_TOKENS = 64


class OutputRows:
    """The rows of a model's output embedding, and which of them the run trains."""

    is_assumed_frozen = False

    def __init__(self, model: Any) -> None:
        self._layer = embedding_layers(unwrap(model))[1]
        weight = getattr(plain_layer(self._layer), "weight", None)
        self.unreadable: str | None = None
        if weight is None or weight.ndim != 2 or weight.dtype.itemsize < 2:
            self.unreadable = "the output embedding is quantised or absent"

    def read(self, ids: list[int]) -> torch.Tensor:
        rows: torch.Tensor = plain_layer(self._layer).weight.detach()[ids]
        return rows.float().cpu()

    def is_frozen(self, token: int) -> bool:
        for module in self._layer.modules():
            if isinstance(indices := vars(module).get("token_indices"), dict):
                return all(token not in listed for listed in indices.values())
        return not any(weight.requires_grad for weight in self._layer.parameters())


def distinctness(
    rows: OutputTable, size: int, tokens: list[int], special: list[int]
) -> dict[int, float]:
    """Each token's distance to its nearest neighbour, over the median of that for ordinary rows.

    Rows that were never trained sit beside each other, or at the mean or zero that they started
    from, so a few neighbours are enough: the other special tokens and the end of the table.
    """
    ordinary = np.setdiff1d(np.linspace(0, size - 1, _REFERENCE_ROWS).astype(int), special).tolist()
    near = sorted(special, key=lambda other: min(abs(other - token) for token in tokens))
    neighbours = [*near[:_NEIGHBOUR_ROWS], *range(max(size - 32, 0), size), *ordinary]
    ids = sorted({*tokens, *(token for token in neighbours if token < size)})
    place = {token: number for number, token in enumerate(ids)}
    table = rows.read(ids)
    reference = [place[token] for token in ordinary]
    mean = table[reference].mean(0, keepdim=True)
    distances = torch.cdist(table - mean, torch.cat([table, 0 * mean]) - mean)
    nearest = distances.fill_diagonal_(torch.inf).min(1).values
    typical = nearest[reference].median().clamp(min=1e-12)
    # The sample's mean misses the table's by about this much.
    slack = (table[reference] - mean).norm(dim=1).mean() / len(reference) ** 0.5
    nearest = torch.minimum(nearest, ((table - mean).norm(dim=1) - slack).abs())
    return {token: float(nearest[place[token]] / typical) for token in tokens}


def output_table(evidence: Evidence) -> OutputTable:
    if evidence.run.output_rows is not None:
        return evidence.run.output_rows
    evidence.require_weights()
    return OutputRows(evidence.run.model)


def output_layer_name(evidence: Evidence) -> str:
    """The name by which PEFT's `modules_to_save` finds the output layer."""
    layer = embedding_layers(evidence.model)[1]
    names = (name for name, module in evidence.model.named_modules() if module is layer)
    return next(names, "lm_head").rpartition(".")[2]


def stop_row_is_frozen(evidence: Evidence) -> bool:
    stop, model = trained_stop(evidence), evidence.model
    if stop is None or not is_transformers_model(model) or embedding_layers(model)[1] is None:
        return False
    return OutputRows(model).is_frozen(stop)


def frozen_distinctness(evidence: Evidence) -> dict[int, float]:
    """The `distinctness` of each special token that is in the loss and has a frozen output row."""
    candidates = _supervised_specials(evidence)
    if not candidates:
        return {}
    rows, tokens = output_table(evidence), evidence.tokens
    if rows.unreadable:
        raise Unavailable(rows.unreadable)
    size = min(tokens.size, evidence.limits.output_rows or 0)
    frozen = [token for token in candidates if token < size and rows.is_frozen(token)]
    return distinctness(rows, size, frozen, sorted(tokens.special)) if frozen else {}


def _supervised_specials(evidence: Evidence) -> list[int]:
    if not evidence.labelled_splits:
        return as_ids(expected_stop(evidence))
    marks, tokens = evidence.labelled_splits[0].marks, evidence.tokens
    assert marks is not None
    targets = marks.rows.ids if marks.rows.labels is None else marks.rows.labels
    predicted = np.isin(targets, [*tokens.special - evidence.limits.placeholders])
    if evidence.task == "causal":  # Nothing predicts a row's first token.
        predicted[marks.start[marks.start < len(targets)]] = False
    found, counts = np.unique(targets[predicted], return_counts=True)
    order = np.argsort(-counts)[:_MAX_PROBED_TOKENS]
    recurring = found[order][counts[order] >= _RECURRING * len(marks.rows)].tolist()
    no_words = {tokens.pad, tokens.unk} - tokens.stops
    return [token for token in recurring if token not in no_words and not tokens.is_blank(token)]
