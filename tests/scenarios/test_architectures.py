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
from safepad.report.exceptions import Guard

CODES = {"attention-leak", "attention-mismatch", "padding-leaks", "pooling-pad-mismatch"}
PRECISIONS = (torch.float32, torch.bfloat16)


@functools.cache
def tokenizer_and_rows(head):
    tokenizer = kit.make_tokenizer()
    rows = kit.ended(tokenizer, kit.TEXTS[2:4])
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
    # The rehearsal of `generate` reads no weight, so one precision is enough for it.
    codes = CODES | {"generation-mismatch"} if model.dtype == torch.float32 else CODES
    faults, skipped = judge_run(gather(run, Ranks(), guard), guard, only_codes=codes)
    assert skipped + guard.skipped == []
    return {fault.finding.code: fault.finding.message for fault in faults}


@torch.no_grad()
def is_moved_by_left_padding(model):
    """True of the models that count positions from the start of the batch.

    The batch has two rows, as the run's has: in transformers 4, Mamba2 ignores the mask of one row.
    """
    ids, mask = torch.tensor([[3, 3, 3, 1, 9, 10]] * 2), torch.tensor([[0, 0, 0, 1, 1, 1]] * 2)
    padded = model.eval()(input_ids=ids, attention_mask=mask).logits[:, 3:]
    return not torch.allclose(padded, model(input_ids=ids[:, 3:]).logits, atol=1e-4)


@pytest.mark.parametrize("kind", DECODERS)
def test_a_decoder(kind):
    model = tiny(kind, "CausalLM", tokenizer_and_rows("CausalLM")[0])
    truth = {"padding-leaks"} if is_moved_by_left_padding(model) else set()
    for dtype in PRECISIONS:
        found = codes_of(model.to(dtype), "CausalLM", "left")
        assert set(found) == truth, found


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
