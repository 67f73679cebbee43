"""Where a stock collator is right, SafePadCollator's tensors equal its own, key for key."""

import numpy as np
import pytest
import torch
import transformers as hf

import kit
from safepad import SafePadCollator

WIDTHS = [{}, {"pad_to_multiple_of": 8}, {"padding": "max_length", "max_length": 48}]


def assert_same(ours, stock):
    assert set(ours) == set(stock)
    for name in stock:
        assert type(ours[name]) is type(stock[name]), name
        assert ours[name].dtype == stock[name].dtype, name
        assert np.array_equal(ours[name], stock[name]), name


@pytest.mark.parametrize("options", [*WIDTHS[:2], {"return_tensors": "np"}])
def test_causal(tokenizer, options):
    rows, options = kit.ended(tokenizer), {"mlm": False, **options}
    stock = hf.DataCollatorForLanguageModeling(tokenizer, **options)
    assert_same(SafePadCollator(tokenizer, **options)(rows), stock(rows))


@pytest.mark.downloads
@pytest.mark.parametrize(
    "options", [{"mlm_probability": 0.4}, {"seed": 5, "mask_replace_prob": 0.5}]
)
@pytest.mark.parametrize("special_mask", [False, True])
def test_masked(options, special_mask):
    tokenizer = kit.real_tokenizer(kit.BERT)
    rows = [dict(tokenizer(text, return_special_tokens_mask=special_mask)) for text in kit.TEXTS]
    batches = []
    for cls in (SafePadCollator, hf.DataCollatorForLanguageModeling):
        torch.manual_seed(0)
        collator = cls(tokenizer, mlm=True, **options)
        batches.append([collator(rows), collator(rows)][1])
    assert_same(*batches)


@pytest.mark.downloads
@pytest.mark.parametrize("options", [*WIDTHS, {"label_pad_token_id": -100, "return_tensors": "pt"}])
def test_seq2seq(options):
    tokenizer = kit.real_tokenizer(kit.T5)
    model, rows = kit.make_model(tokenizer, "t5"), kit.seq2seq_rows(tokenizer)
    stock = hf.DataCollatorForSeq2Seq(tokenizer, model, **options)(rows)
    assert "decoder_input_ids" in stock
    assert_same(SafePadCollator(tokenizer, model, **options)(rows), stock)


@pytest.mark.parametrize("side", ["left", "right"])
def test_seq2seq_collator_on_causal_rows(tokenizer, side):
    tokenizer.padding_side = side
    rows = [{**row, "labels": [-100] * 3 + row["input_ids"][3:]} for row in kit.ended(tokenizer)]
    assert_same(SafePadCollator(tokenizer)(rows), hf.DataCollatorForSeq2Seq(tokenizer)(rows))


@pytest.mark.downloads
@pytest.mark.parametrize("options", WIDTHS)
@pytest.mark.parametrize("label", [1, 0.5, [0.0, 1.0, 1.0]])
@pytest.mark.parametrize("side", ["left", "right"])
def test_classification(options, label, side):
    tokenizer = kit.real_tokenizer(kit.BERT, padding_side=side)
    rows = [{**tokenizer(question, answer), "label": label} for question, answer in kit.PAIRS]
    stock = hf.DataCollatorWithPadding(tokenizer, **options)
    assert_same(SafePadCollator(tokenizer, **options)(rows), stock(rows))


@pytest.mark.downloads
@pytest.mark.parametrize("options", [*WIDTHS, {"label_pad_token_id": -7}])
@pytest.mark.parametrize("side", ["left", "right"])
def test_token_classification(options, side):
    tokenizer = kit.real_tokenizer(kit.BERT, padding_side=side)
    rows = [dict(tokenizer(text)) for text in kit.TEXTS]
    rows = [{**row, "labels": [-100] + [i % 3 for i in row["input_ids"][1:]]} for row in rows]
    stock = hf.DataCollatorForTokenClassification(tokenizer, **options)
    ours = SafePadCollator(tokenizer, task="token-classification", **options)
    assert_same(ours(rows), stock(rows))


@pytest.mark.parametrize("options", WIDTHS[:2])
@pytest.mark.parametrize("data", [None, kit.COMPLETIONS, [{"messages": c} for c in kit.CHATS]])
def test_trl(options, data):
    tokenizer = kit.make_tokenizer("qwen", pad_token="<|im_end|>")
    chats = bool(data) and "messages" in data[0]
    model = kit.make_model(tokenizer)
    trainer = kit.trl_trainer("SFT", tokenizer, model, data, assistant_only_loss=chats, **options)
    rows = list(trainer.get_train_dataloader().dataset)
    assert_same(SafePadCollator(tokenizer, **options)(rows), trainer.data_collator(rows))
