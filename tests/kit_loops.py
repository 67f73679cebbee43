"""Plain training loops, with batches and losses as people write them by hand."""

import contextlib

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

import kit
import safepad


def padded(rows, value):
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)


def batches(tokenizer, rows=None, size=4):
    """Tuples of ids and an attention mask."""
    rows = rows or [row["input_ids"] for row in kit.ended(tokenizer)]
    for start in range(0, len(rows), size):
        part = rows[start : start + size]
        yield padded(part, tokenizer.pad_token_id), padded([[1] * len(row) for row in part], 0)


def weighted(logits, targets, weights):
    losses = cross_entropy(logits.float().transpose(1, 2), targets, reduction="none")
    return (losses * weights).sum() / weights.numel()


def by_position(model, ids, mask):
    return weighted(model(ids, mask).logits[:, :-1], ids[:, 1:], mask[:, 1:])


def without_stops(model, ids, mask):
    return weighted(model(ids, mask).logits[:, :-1], ids[:, 1:], mask[:, 1:] * (ids[:, 1:] != 2))


def train(model, data, loss_of, steps=3, accumulation=1, around=contextlib.nullcontext):
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], 1e-2)
    for number, batch in zip(range(1, steps * accumulation + 1), data, strict=False):
        with around():
            loss = loss_of(model, *batch)
        loss.backward()
        if number % accumulation == 0:
            optimizer.step()
            optimizer.zero_grad()


def watched(model, tokenizer, loss_of, data=None, **options):
    """The report of a loop that nothing stops."""
    with safepad.watch(model, tokenizer, fail_on=None) as watcher:
        train(model, data or batches(tokenizer), loss_of, **options)
    return watcher.report


def hooks_on(model):
    """How many hooks of safepad's the model has."""
    tables = [(one._forward_hooks, one._forward_pre_hooks) for one in model.modules()]
    hooks = [hook for pair in tables for table in pair for hook in table.values()]
    return sum(type(hook).__module__.startswith("safepad") for hook in hooks)
