"""The added tokens that a run asks the model to write, and whose output rows cannot learn that."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from safepad.experiments.output_rows import distinctness, drawn_at_random, output_table
from safepad.model.structure import embedding_layers, plain_layer, text_config
from safepad.model.tokens import as_ids
from safepad.read.evidence import Evidence
from safepad.read.stop_tokens import expected_stop, written_for
from safepad.report.errors import Unavailable

#: Rows that were never trained measure far below this; see docs/limits.md.
_INDISTINCT = 0.1
#: Fewer than this for each row are texts that happen to spell a special token.
_RECURRING = 0.05
_MAX_PROBED_TOKENS = 64


@dataclass(frozen=True)
class Untrained:
    token: int
    #: See `distinctness`. None for a row that stands apart, but is random noise.
    distinctness: float | None


def untrained_and_frozen(evidence: Evidence) -> list[Untrained]:
    """The stop tokens come first, and then the commonest."""
    shares = _supervised_added_tokens(evidence)
    if sum(shares.values()) < _RECURRING:
        return []
    rows = output_table(evidence)
    if rows.unreadable:
        raise Unavailable(rows.unreadable)
    found = untrained_among(evidence, [token for token in shares if rows.is_frozen(token)])
    if sum(shares[one.token] for one in found) < _RECURRING:
        return []
    return sorted(found, key=lambda one: one.token not in evidence.tokens.stops)


def pretrained_stop(evidence: Evidence) -> int | None:
    """A token that the model stops at once it is saved and loaded, and whose row was trained."""
    tokens, saved = evidence.tokens, evidence.run.saved
    stops = list(saved.stop_ids) if saved else sorted(tokens.stops)
    untrained = {one.token for one in untrained_among(evidence, stops)}
    usable = (token for token in stops if 0 <= token < _size(evidence) and token not in untrained)
    return next(usable, None)


def embedding_names(evidence: Evidence) -> tuple[str, str]:
    """The names by which PEFT's `modules_to_save` finds the input and the output embedding."""
    names = {id(module): name for name, module in evidence.model.named_modules()}
    inputs, outputs = (names.get(id(layer), "") for layer in embedding_layers(evidence.model))
    return inputs.rpartition(".")[2], outputs.rpartition(".")[2] or "lm_head"


def output_layer_megabytes(evidence: Evidence) -> float:
    weight = plain_layer(embedding_layers(evidence.model)[1]).weight
    return float(weight.numel() * weight.element_size() / 1e6)


def untrained_among(evidence: Evidence, candidates: list[int]) -> list[Untrained]:
    """The candidates whose output rows were never trained, whether or not they are frozen."""
    rows, size, special = output_table(evidence), _size(evidence), sorted(evidence.tokens.special)
    candidates = [token for token in candidates if 0 <= token < size]
    if not candidates:
        return []
    ratios = distinctness(rows, size, candidates, special)
    config = text_config(evidence.model)
    deviation = getattr(config, "initializer_range", None) or getattr(config, "init_std", None)
    noise = drawn_at_random(rows, size, candidates, special, deviation) if deviation else []
    return [
        Untrained(token, ratio if ratio < _INDISTINCT else None)
        for token, ratio in ratios.items()
        if ratio < _INDISTINCT or token in noise
    ]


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
