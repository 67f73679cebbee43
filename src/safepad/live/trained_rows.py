"""The rows that a run was seen to train on, as batches that every check can read."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from safepad.live.tap import Arguments, Pass
from safepad.model.tokens import Tokens
from safepad.read.evidence import Evidence
from safepad.read.marked_sample import with_sample
from safepad.read.sample import Batch, Sample
from safepad.rows.ragged import Ints, Ragged, offsets_of
from safepad.rows.schema import IGNORE


class _Loss:
    """Stands in for the collator, so that messages blame the code that made the labels."""

    __name__ = "The loss"

    def __call__(self, rows: object) -> object:
        return rows


def evidence_of(batches: Sequence[Batch], stored: Evidence, by_gradient: bool) -> Evidence:
    """The evidence with `batches` in place of the stored training set."""
    split, *others = stored.splits
    run, limits = stored.run, stored.limits
    if by_gradient:  # However this model reads labels, these are in the usual form.
        limits = replace(
            limits, takes_shifted_labels=False, shifts_targets=False, ignored_label=None
        )
    if run.settings.own_loss:
        # `repair` corrects what the collator makes, and stored rows say nothing of this loss.
        run, others = replace(run, has_trainer=False), []
        split = replace(split, source=replace(split.source, collator=_Loss()))
    numbered, tried = [], 0
    for batch in batches:
        size = min((len(column.lengths) for column in batch.collated.values()), default=0)
        numbered.append(replace(batch, index=list(range(tried, tried + size))))
        tried += size
    context = replace(split.context, task=stored.stated_task, limits=limits)
    split = replace(split, run=run, context=context, live=True, scan=None)
    splits = (with_sample(split, Sample(tuple(numbered), (), tried)), *others)
    return replace(stored, run=run, splits=splits, doubted=frozenset() if by_gradient else None)


def given_batch(call: Arguments, with_labels: bool) -> Batch:
    kept = {name: one for name, one in call.items() if with_labels or "labels" not in name}
    batch = Batch.of([], {}, {name: one for name, one in kept.items() if isinstance(one, Tensor)})
    return replace(batch, whole=None)  # That would keep its pictures on the device.


def prompt_batch(done: Pass, targets: Tensor) -> Batch:
    """Under online RL: each row up to its completion."""
    mask = done.inputs.get("attention_mask", torch.ones_like(done.ids)).cpu() != 0
    is_trained = targets != IGNORE
    is_prompt = mask & (is_trained.cumsum(1) - is_trained.long() == 0)
    rows = zip(done.ids.cpu(), is_prompt, is_trained.any(1), strict=True)
    return Batch.of([], {}, {"input_ids": [ids[kept] for ids, kept, found in rows if found]})


def seq2seq_batch(done: Pass, targets: Tensor, rows: Tensor) -> Batch:
    columns = {name: done.call.get(name) for name in ("input_ids", "attention_mask")}
    columns = columns if columns["input_ids"] is not None else {}
    columns |= {"decoder_input_ids": done.ids, "labels": targets}
    return Batch.of([], {}, {k: one.cpu()[rows] for k, one in columns.items() if one is not None})


def causal_batch(done: Pass, targets: Tensor, rows: Tensor, tokens: Tokens) -> Batch:
    """Each target becomes the label of the next position. A target past the end of its row's
    text, as after shifting by hand, joins the row as a token.
    """
    width, inputs = targets.shape[1], {}
    for name, column in done.inputs.items():
        column = column[:, -width:] if column.ndim == 2 else column
        if len(column) == len(targets) and (column.ndim == 2 or name == "attention_mask"):
            inputs[name] = column.cpu()[rows]
    batch = Batch.of([], {}, inputs)
    if "input_ids" not in batch.collated:  # Its attention mask cannot be read.
        return batch
    columns = {name: column.values.copy() for name, column in batch.collated.items()}
    ids, mask, positions = map(columns.get, ("input_ids", "attention_mask", "position_ids"))
    assert ids is not None
    if mask is not None and tokens.pad_is_stop:
        _show_hidden_stops(ids.reshape(-1, width), mask.reshape(-1, width), tokens)
    learnt = targets[rows].flatten().numpy()
    is_last = np.arange(len(ids)) % width == width - 1
    is_new = (learnt != IGNORE) & (learnt != np.roll(ids, -1))
    is_added = (learnt != IGNORE) & is_last
    if mask is None and positions is not None:
        is_added |= is_new & (np.roll(positions, -1) == positions.min())
    is_padding = (ids == tokens.pad) | (False if mask is None else mask == 0)
    written = np.flatnonzero(is_new & ~is_added & ~is_padding & np.roll(is_padding, -1))
    ids[written + 1] = learnt[written]
    if mask is not None:
        mask[written + 1] = mask[written]
    columns["labels"] = np.roll(np.where(is_added, IGNORE, learnt), 1)
    added = np.flatnonzero(is_added)
    offsets = offsets_of(width + is_added.reshape(-1, width).sum(1))
    for name, values in columns.items():
        new = learnt if name in ("input_ids", "labels") else values + (name == "position_ids")
        columns[name] = np.insert(values, added + 1, new[added])
    names = [name for name, one in done.call.items() if isinstance(one, Tensor)]
    names = [*(name for name in names if name != "shift_labels"), *columns]
    collated = {name: Ragged(values, offsets) for name, values in columns.items()}
    return replace(batch, names=list(dict.fromkeys(names)), collated=collated, whole=None)


def _show_hidden_stops(ids: Ints, mask: Ints, tokens: Tokens) -> None:
    """A mask that is made from the pad id hides each row's stop token, even the longest row's."""
    if ids.shape[1] > 1 and not mask[:, -1].any() and mask[:, -2].any():
        is_open = (mask[:, :-1] != 0) & ~np.isin(ids[:, :-1], [*tokens.stops])
        mask[:, 1:] |= is_open & (mask[:, 1:] == 0) & (ids[:, 1:] == tokens.pad)
