"""The labels of causal and masked language models, made once the batch is padded."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from safepad.collate import trim
from safepad.collate.arrays import Matrix
from safepad.collate.columns import Arrays
from safepad.collate.padder import Padder
from safepad.collate.task import require_labels_are_ids
from safepad.model.tokens import Tokens
from safepad.rows.schema import IGNORE, LOSS_MASKS

_NOT_MODEL_INPUTS = (*LOSS_MASKS, "special_tokens_mask", "offset_mapping")


def add_causal_labels(
    batch: Arrays,
    lengths: list[int],
    padder: Padder,
    *,
    placeholders: Sequence[int],
    mask_has_holes: bool,
    task_was_guessed: bool,
) -> bool:
    """Make or correct the labels in place. Return whether a stop token's label was restored."""
    ids, ignored_label, tokens = batch["input_ids"], padder.ignored_label, padder.tokens
    labels, stops_restored = batch.get("labels"), False
    if labels is None:
        trained = batch["attention_mask"].astype(bool)
        for name in LOSS_MASKS:
            if name in batch:
                trained &= batch[name] != 0
        batch["labels"] = labels = np.where(trained, ids, ignored_label)
    else:
        if ignored_label != IGNORE:
            labels[labels == IGNORE] = ignored_label
        if mask_has_holes:
            labels[batch["attention_mask"] == 0] = ignored_label
        ignored = labels == ignored_label
        if task_was_guessed:
            require_labels_are_ids(ids, labels, ignored, tokens)
        if tokens.pad_is_stop:
            padding = ids.size - sum(lengths)
            stops_restored = trim.restore_stop_labels(batch, ignored, padding, tokens)
    for placeholder in placeholders:
        labels[labels == placeholder] = ignored_label
    if padder.left:  # The first token of a padded row would be predicted from padding.
        width = ids.shape[1]
        padded = [row for row, length in enumerate(lengths) if 0 < length < width]
        labels[padded, [width - lengths[row] for row in padded]] = ignored_label
    if len(batch) > 3:
        for name in _NOT_MODEL_INPUTS:
            batch.pop(name, None)
    return stops_restored


def repeated_markers(ids: Matrix, tokens: Tokens) -> list[int]:
    """The image or audio placeholders, where nothing names them: special tokens in long runs."""
    in_a_run = (ids[:, :-2] == ids[:, 1:-1]) & (ids[:, :-2] == ids[:, 2:])
    repeated = set(np.unique(ids[:, 2:][in_a_run]).tolist()) - tokens.stops - {tokens.unk}
    return [token for token in repeated if token in tokens.markers]


def mask_at_random(
    batch: Arrays,
    masker: Callable[[list[dict[str, Any]], str], Mapping[str, Any]],
    return_tensors: str,
    padder: Padder,
) -> None:
    """Let transformers' collator, `masker`, choose the tokens to mask, in place."""
    special = batch.pop("special_tokens_mask", None)
    if special is None:
        special = np.isin(batch["input_ids"], padder.tokens.tokenizer.all_special_ids)
    given = {
        "input_ids": batch["input_ids"],
        "special_tokens_mask": np.where(batch["attention_mask"], special, 1),
    }
    if "offset_mapping" in batch:
        given["offset_mapping"] = batch.pop("offset_mapping")
    rows = zip(*(values.tolist() for values in given.values()), strict=True)
    masked = masker([dict(zip(given, row, strict=True)) for row in rows], return_tensors)
    labels = np.asarray(masked["labels"])
    batch["input_ids"] = np.asarray(masked["input_ids"])
    batch["labels"] = np.where(labels == IGNORE, padder.ignored_label, labels)
