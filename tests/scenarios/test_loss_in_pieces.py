"""A loss that gives the model a batch in pieces is not judged by one of them."""

import pytest
import transformers as hf

import kit
from safepad import SafePadCallback

PROMPT = 6


def in_two_chunks(model, inputs):
    chunks = (slice(PROMPT), slice(PROMPT, None))
    pieces = [{name: column[:, chunk] for name, column in inputs.items()} for chunk in chunks]
    return sum(model(**piece, num_items_in_batch=9).loss for piece in pieces)


def stops_in_a_second_pass(model, inputs):
    labels = inputs["labels"]
    parts = (labels.masked_fill(labels == 2, -100), labels.masked_fill(labels != 2, -100))
    return sum(model(**{**inputs, "labels": part}).loss for part in parts)


@pytest.mark.parametrize("own", [in_two_chunks, stops_in_a_second_pass])
def test_a_healthy_batch_in_pieces_is_not_stopped(tokenizer, model, own):
    class Own(hf.Trainer):
        def compute_loss(self, model, inputs, **_):
            return own(model, inputs)

    rows = kit.ended(tokenizer)
    rows = [{**row, "labels": [-100] * PROMPT + row["input_ids"][PROMPT:]} for row in rows]
    callback, collator = SafePadCallback(), hf.DataCollatorForSeq2Seq(tokenizer)
    options = {"callbacks": [callback], "extra": {"cls": Own}}
    kit.make_trainer(tokenizer, model, rows, collator, **options).train()
    assert kit.faults(callback.report) == {}
