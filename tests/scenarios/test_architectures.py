"""The experiments on sound models of many architectures say nothing that is untrue."""

import functools

import pytest
import torch
import transformers as hf
from kit_architectures import DECODERS, ENCODER_DECODERS, ENCODERS, tiny

import kit
from safepad.checks.judge import judge_run
from safepad.read.gather import gather
from safepad.read.ranks import Ranks
from safepad.read.trainer import read_run
from safepad.report.guard import Guard

CODES = {"attention-leak", "padding-leaks", "pooling-pad-mismatch", "generation-mismatch"}
PRECISIONS = (torch.float32, torch.bfloat16)


@functools.cache
def tokenizer_and_rows(head):
    tokenizer = kit.make_tokenizer()
    rows = kit.ended(tokenizer, kit.TEXTS[:4])
    if head == "Seq2SeqLM":
        rows = [{**row, "labels": row["input_ids"][-5:]} for row in rows]
    if head == "SequenceClassification":
        rows = [{**row, "label": 1} for row in rows]
    return tokenizer, rows


def codes_of(model, head, side="right"):
    tokenizer, rows = tokenizer_and_rows(head)
    tokenizer.padding_side = side
    collator = {
        "CausalLM": kit.lm_collator(tokenizer),
        "Seq2SeqLM": hf.DataCollatorForSeq2Seq(tokenizer),
    }.get(head, hf.DataCollatorWithPadding(tokenizer))
    run = read_run(None, tokenizer=tokenizer, model=model, dataset=rows, collator=collator)
    guard = Guard()
    faults, skipped = judge_run(gather(run, Ranks(), guard), guard, only_codes=CODES)
    assert skipped + guard.skipped == []
    return {fault.finding.code: fault.finding.message for fault in faults}


@torch.no_grad()
def change_by_left_padding(model):
    """It is large in the models that count positions from the start of the batch."""
    ids, mask = torch.tensor([[3, 3, 3, 1, 9, 10]]), torch.tensor([[0, 0, 0, 1, 1, 1]])
    padded = model.eval()(input_ids=ids, attention_mask=mask).logits[:, 3:]
    alone = model(input_ids=ids[:, 3:]).logits
    return (padded - alone).abs().mean() / alone.abs().mean()


@pytest.mark.parametrize("kind", DECODERS)
def test_a_decoder(kind):
    model = tiny(kind, "CausalLM", tokenizer_and_rows("CausalLM")[0])
    change = change_by_left_padding(model)
    for dtype in PRECISIONS:
        found = codes_of(model.to(dtype), "CausalLM", "left")
        assert set(found) <= ({"padding-leaks"} if change > 1e-4 else set()), found
        assert found or change < 0.1


@pytest.mark.parametrize(
    ("kind", "head"),
    [
        *((kind, "Seq2SeqLM") for kind in ENCODER_DECODERS),
        *((kind, "SequenceClassification") for kind in [*ENCODERS, "bart", "gpt2", "llama"]),
    ],
)
def test_an_encoder_decoder_or_a_classifier(kind, head):
    model = tiny(kind, head, tokenizer_and_rows(head)[0])
    for dtype in PRECISIONS:
        assert codes_of(model.to(dtype), head) == {}
