"""The share of padding that the audit forecasts is the one that the run then measures."""

import re
from itertools import pairwise

import kit_rows
import numpy as np
import pytest
import transformers as hf

import kit
import safepad
from safepad import SafePadCollator

ROWS = 1280
GROUPED = (
    {"train_sampling_strategy": "group_by_length"}
    if hasattr(hf.TrainingArguments, "train_sampling_strategy")
    else {"group_by_length": True}
)


def uneven_rows():
    """Most rows are short and a few are long, as in real data. The sample holds under half."""
    lengths = np.random.default_rng(0).lognormal(2.2, 0.7, ROWS).astype(int).clip(1, 46)
    return [{"input_ids": [1, *range(10, 10 + length), 2]} for length in lengths.tolist()]


def percentages(trainer):
    found = kit.finding(safepad.audit(trainer), "padding-waste")
    assert found.severity == "info"
    return [int(share) for share in re.findall(r"(\d+)%", found.message)]


def measured(trainer):
    """In per cent, over one epoch."""
    trainer.add_callback(safepad.SafePadCallback())
    trainer.train()
    (share,) = kit.logged(trainer, "safepad/pad_fraction")
    return 100 * share


def one_epoch(tokenizer, model, collator, rows=None, **settings):
    rows = rows or uneven_rows()
    steps = len(rows) // 32
    options = {"per_device_train_batch_size": 32, "max_steps": steps, "logging_steps": steps}
    return kit.make_trainer(tokenizer, model, rows, collator, **options, **settings)


def fixed_width(tokenizer):
    pad = hf.DataCollatorWithPadding(tokenizer, padding="max_length", max_length=64)

    def collate(rows):
        batch = pad(rows)
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return {**batch, "labels": labels}

    return collate


@pytest.mark.parametrize(
    ("make_collator", "settings"),
    [
        (lambda tokenizer: SafePadCollator(tokenizer, pad_to_multiple_of=8), {}),
        (lambda tokenizer: SafePadCollator(tokenizer, pad_to_multiple_of=32), {}),
        (fixed_width, GROUPED),
    ],
    ids=["multiple", "wide multiple", "fixed"],
)
def test_the_forecast_is_within_three_points(tokenizer, model, make_collator, settings):
    trainer = one_epoch(tokenizer, model, make_collator(tokenizer), **settings)
    assert "group_by_length" not in str(safepad.audit(trainer).to_dict()) or not settings
    assert percentages(trainer)[0] == pytest.approx(measured(trainer), abs=3)


def test_grouping_cures_it(tokenizer, model):
    shuffled = one_epoch(tokenizer, model, kit.lm_collator(tokenizer))
    assert percentages(shuffled)[0] == pytest.approx(measured(shuffled), abs=3)
    grouped = one_epoch(tokenizer, model, kit.lm_collator(tokenizer), **GROUPED)
    assert safepad.audit(grouped).findings == []
    assert measured(grouped) < 30


def test_the_padding_of_an_encoders_input(tokenizer):
    rows = [{**row, "labels": [10, 2]} for row in uneven_rows()[:640]]
    model, _ = kit_rows.t5(tokenizer)
    trainer = one_epoch(tokenizer, model, hf.DataCollatorForSeq2Seq(tokenizer), rows)
    assert percentages(trainer)[0] == pytest.approx(measured(trainer), abs=3)


def test_the_padding_of_preference_pairs(tokenizer):
    texts = [tokenizer.decode(row["input_ids"][1:-1]) for row in uneven_rows()[:321]]
    rows = [{"chosen": one, "rejected": one + other} for one, other in pairwise(texts)]
    model = kit.make_model(tokenizer, head="SequenceClassification", num_labels=1)
    options = {"per_device_train_batch_size": 8, "max_steps": 40, "logging_steps": 40}
    trainer = kit.trl_trainer("Reward", tokenizer, model, rows, **options)
    assert percentages(trainer)[0] == pytest.approx(measured(trainer), abs=3)


def test_batches_of_one_row_have_no_padding(tokenizer, model):
    trainer = kit.make_trainer(tokenizer, model, uneven_rows(), per_device_train_batch_size=1)
    assert safepad.audit(trainer).findings == []
