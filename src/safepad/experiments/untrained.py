"""Rows of the output embedding that were never trained, and that the run cannot train."""

from __future__ import annotations

import numpy as np

from safepad.model.late import torch
from safepad.model.protocols import Model, OutputTable
from safepad.model.structure import (
    embedding_layers,
    is_transformers_model,
    plain_layer,
    text_config,
    unwrap,
)
from safepad.model.tokens import as_ids
from safepad.read.evidence import Evidence
from safepad.read.stop_tokens import expected_stop, trained_stop, written_for
from safepad.report.errors import Unavailable

_REFERENCE_ROWS, _NEIGHBOUR_ROWS = 256, 256
#: Rows that were never trained measure far below this; see docs/performance.md.
_INDISTINCT = 0.1
#: Fewer than this for each row are texts that happen to spell a special token.
_RECURRING = 0.05
_MAX_PROBED_TOKENS = 64


class OutputRows:
    """The rows of a model's output embedding, and which of them the run trains."""

    is_assumed_frozen = False

    def __init__(self, model: Model | None) -> None:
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
    ordinary = _ordinary_ids(size, special)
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
    # The mean of these few rows differs from the whole table's by about this much.
    slack = (table[reference] - mean).norm(dim=1).mean() / len(reference) ** 0.5
    nearest = torch.minimum(nearest, ((table - mean).norm(dim=1) - slack).abs())
    return {token: float(nearest[place[token]] / typical) for token in tokens}


def drawn_at_random(
    rows: OutputTable, size: int, tokens: list[int], special: list[int], deviation: float
) -> list[int]:
    """The tokens whose rows are still the noise, of this standard deviation, that a resize drew.

    Such a row has the length of that noise, and it points along none of the directions that
    trained rows share. If the ordinary rows share none either, the whole model is new.
    """
    table, reference = rows.read(tokens), rows.read(_ordinary_ids(size, special))
    spread = table.square().mean(1).sqrt() / deviation
    has_its_length = (spread - 1).abs() < 4 / (2 * table.shape[1]) ** 0.5  # Four standard errors.
    directions = torch.nn.functional.normalize(reference)
    # A random direction scores about 1.
    scale = table.shape[1] / len(reference)
    cosines = directions @ directions.T
    # About one random direction in a thousand scores higher. A trained row can have the noise's
    # length by chance, so it is not enough that it scores lower than most trained rows.
    by_chance = 1 + 10 * cosines.square().mean().sqrt()
    usual = (cosines.fill_diagonal_(0).square().sum(1) * scale).quantile(0.1)
    scores = (torch.nn.functional.normalize(table) @ directions.T).square().sum(1) * scale
    is_noise = has_its_length & (scores < torch.minimum(usual, by_chance)) & (usual > 1.5)
    return [token for token, noise in zip(tokens, is_noise.tolist(), strict=True) if noise]


def _ordinary_ids(size: int, special: list[int]) -> list[int]:
    spread = np.linspace(0, size - 1, _REFERENCE_ROWS).astype(int)
    return list(np.setdiff1d(spread, special).tolist())


def output_table(evidence: Evidence) -> OutputTable:
    """Raises `Unavailable` where its rows cannot be read."""
    if (rows := evidence.run.output_rows) is None:
        evidence.require_weights()
        rows = OutputRows(evidence.run.model)
    if rows.unreadable:
        raise Unavailable(rows.unreadable)
    return rows


def stop_row_is_frozen(evidence: Evidence) -> bool:
    stop, model = trained_stop(evidence), evidence.model
    if stop is None or not is_transformers_model(model) or embedding_layers(model)[1] is None:
        return False
    return OutputRows(model).is_frozen(stop)


def untrained_and_frozen(evidence: Evidence) -> list[int]:
    """The stop tokens come first, and then the commonest."""
    shares = _supervised_added_tokens(evidence)
    if sum(shares.values()) < _RECURRING:
        return []
    rows = output_table(evidence)
    found = untrained_among(evidence, [token for token in shares if rows.is_frozen(token)])
    if sum(shares[token] for token in found) < _RECURRING:
        return []
    return sorted(found, key=lambda token: token not in evidence.tokens.stops)


def pretrained_stop(evidence: Evidence) -> int | None:
    """A token that the model stops at once it is saved and loaded, and whose row was trained."""
    tokens, saved = evidence.tokens, evidence.run.saved
    stops = list(saved.stop_ids) if saved else sorted(tokens.stops)
    untrained = untrained_among(evidence, stops)
    usable = (token for token in stops if 0 <= token < _size(evidence) and token not in untrained)
    return next(usable, None)


def untrained_among(evidence: Evidence, candidates: list[int]) -> list[int]:
    """The candidates whose output rows were never trained, whether or not they are frozen."""
    rows, size, special = output_table(evidence), _size(evidence), sorted(evidence.tokens.special)
    candidates = [token for token in candidates if 0 <= token < size]
    if not candidates:
        return []
    ratios = distinctness(rows, size, candidates, special)
    config = text_config(evidence.model)
    deviation = getattr(config, "initializer_range", None) or getattr(config, "init_std", None)
    noise = drawn_at_random(rows, size, candidates, special, deviation) if deviation else []
    return [token for token, ratio in ratios.items() if ratio < _INDISTINCT or token in noise]


def _size(evidence: Evidence) -> int:
    return min(evidence.tokens.size, evidence.limits.output_rows or 0)


def _supervised_added_tokens(evidence: Evidence) -> dict[int, float]:
    """The commonest of those that the model must write, and how often a row has each."""
    if not evidence.labelled_splits:
        return dict.fromkeys(as_ids(expected_stop(evidence)), 1.0)
    marks, tokens = evidence.labelled_splits[0].marks, evidence.tokens
    assert marks is not None
    never_written = {tokens.pad, tokens.unk, tokens.bos, *tokens.template.prompt_markers}
    written = tokens.special - evidence.limits.placeholders - (never_written - tokens.stops)
    written = frozenset(token for token in written if written_for(token, evidence) == token)
    targets = marks.rows.ids if marks.rows.labels is None else marks.rows.labels
    predicted = np.isin(targets, [*written])
    if evidence.task == "causal":  # Nothing predicts a row's first token.
        predicted[marks.start[marks.start < len(targets)]] = False
    found, counts = np.unique(targets[predicted], return_counts=True)
    return {
        int(found[place]): counts[place] / len(marks.rows)
        for place in np.argsort(-counts)[:_MAX_PROBED_TOKENS]
        if not tokens.is_blank(int(found[place]))
    }
