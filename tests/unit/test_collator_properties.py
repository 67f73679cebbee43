"""Seeded random batches, in every form that a row may arrive in."""

import copy
import random

import numpy as np
import pytest
import torch

import kit
from safepad import SafePadCollator

EOS = 2


def random_case(seed):
    """A tokenizer, the rows as given, and each row's real ids and labels."""
    rng = random.Random(seed)
    tokenizer = kit.make_tokenizer(
        pad_token=rng.choice(["<pad>", "</s>", None]), padding_side=rng.choice(["left", "right"])
    )
    pad = tokenizer.pad_token_id
    masked, loss = rng.random() < 0.5, rng.choice([None, "labels", "completion_mask"])
    container, rows, truths = rng.choice([list, np.array, torch.tensor]), [], []
    for _ in range(rng.randint(1, 6)):
        turns = [[rng.randint(10, 90) for _ in range(rng.randint(2, 7))] for _ in range(2)]
        ids = [token for turn in turns[: rng.randint(1, 2)] for token in (*turn, EOS)]
        prompt = rng.randint(0, len(ids) - 2) if loss else 0
        before, after = rng.choice([(0, 0), (3, 0), (0, 4)]) if pad is not None else (0, 0)
        row = {"input_ids": [pad] * before + ids + [pad] * after}
        if masked:
            row["attention_mask"] = [0] * before + [1] * len(ids) + [0] * after
        labels = [-100] * prompt + ids[prompt:]
        if loss == "labels":
            row[loss] = [pad] * before + labels + [pad] * after
        elif loss:
            row[loss] = [1] * before + [int(label != -100) for label in labels] + [1] * after
        rows.append({name: container(values) for name, values in row.items()})
        truths.append((ids, labels))
    return tokenizer, rows, truths


@pytest.mark.parametrize("seed", range(150))
def test_no_padding_is_trained_no_token_is_lost_and_no_input_changes(seed):
    tokenizer, rows, truths = random_case(seed)
    before = copy.deepcopy(rows)
    batch = SafePadCollator(tokenizer)(rows)
    assert batch["input_ids"].shape[1] == max(len(ids) for ids, _ in truths)
    for number, (ids, labels) in enumerate(truths):
        real = batch["attention_mask"][number].bool()
        assert batch["input_ids"][number][real].tolist() == ids
        assert batch["labels"][number][real].tolist()[1:] == labels[1:]
        assert (batch["labels"][number][~real] == -100).all()
    for row, original in zip(rows, before, strict=True):
        assert list(row) == list(original)
        assert all(np.array_equal(row[name], original[name]) for name in row)


@pytest.mark.parametrize("seed", range(30))
def test_a_batchs_loss_is_that_of_its_rows_unpadded(seed):
    tokenizer, rows, truths = random_case(seed)
    model = kit.make_model(tokenizer, initializer_range=0.5).eval()
    total = count = 0
    for ids, labels in truths:
        targets = sum(label != -100 for label in labels[1:])
        total += targets * model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
        count += targets
    loss = model(**SafePadCollator(tokenizer)(rows)).loss.item()
    assert loss == pytest.approx(total / count, rel=1e-4)
