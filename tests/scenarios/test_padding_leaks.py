"""`padding-leaks` in every precision and layout, and its remedies."""

import pytest
import torch
import transformers as hf

import kit
import safepad
from kit import audit, faults, finding

LEAKS = {"padding-leaks": "warning"}


def in_8_bits(model, folder):
    """Large activations in a few dimensions, as trained models have, make the rounding coarse."""
    pytest.importorskip("bitsandbytes")
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.mul_(8 if weight.ndim == 2 else 2.5 if "norm" in name else 1)
    model.config.use_cache = False
    model.save_pretrained(folder)
    config = hf.BitsAndBytesConfig(load_in_8bit=True)
    return hf.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)


@pytest.mark.parametrize(
    ("kind", "layout", "expected"),
    [
        ("llama", "packed", {}),
        ("llama", "left", {}),
        ("bloom", "packed", LEAKS),
        ("gpt2", "left", LEAKS),
    ],
)
def test_8_bit_rounding_is_no_leak(tokenizer, tmp_path, kind, layout, expected):
    depth = {"num_hidden_layers": 4} if kind == "llama" else {}
    model = in_8_bits(kit.make_model(tokenizer, kind, **depth), tmp_path)
    collator = hf.DataCollatorWithFlattening()
    if layout == "left":
        collator = safepad.SafePadCollator(tokenizer, padding_side="left")
    report = audit(tokenizer, model, kit.ended(tokenizer), collator)
    assert faults(report) == expected
    assert not [entry for entry in report.skipped if entry.startswith("padding-leaks")]


def left_padded(kind="gpt2", head="CausalLM"):
    tokenizer = kit.make_tokenizer(padding_side="left")
    return tokenizer, kit.make_model(tokenizer, kind, head)


def test_padding_that_makes_nan_is_named_in_words():
    tokenizer, model = left_padded("llama")
    model.get_input_embeddings().weight.data[tokenizer.pad_token_id] = torch.nan

    def forget_later_tokens(_, inputs):
        """Attention multiplies a later NaN by 0, which would spoil right padding too."""
        states = inputs[0]
        return (states.where(states[:, :1].isnan(), states.nan_to_num()), *inputs[1:])

    model.model.layers[0].register_forward_pre_hook(forget_later_tokens)
    message = finding(audit(tokenizer, model, kit.ended(tokenizer)), "padding-leaks").message
    assert "become NaN" in message and "%" not in message


def test_a_model_that_is_nan_anyway_is_not_said_to_leak():
    tokenizer, model = left_padded("llama")
    model.model.norm.weight.data[0] = torch.nan
    report = audit(tokenizer, model, kit.ended(tokenizer))
    assert faults(report) == {}
    assert any(entry.startswith("padding-leaks") and "NaN" in entry for entry in report.skipped)


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="an older torch")
@pytest.mark.parametrize(("kind", "expected"), [("gpt2", LEAKS), ("llama", {})])
def test_it_is_measured_under_tf32(monkeypatch, kind, expected):
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")  # As `tf32=True` does.
    tokenizer, model = left_padded(kind)
    report = audit(tokenizer, model, kit.ended(tokenizer))
    assert (faults(report), report.skipped) == (expected, [])


@pytest.mark.parametrize(("side", "expected"), [("left", LEAKS), ("right", {})])
def test_it_is_measured_for_multiple_choice(side, expected):
    tokenizer = kit.make_tokenizer(padding_side=side)
    rows = [{**tokenizer([text, kit.TEXTS[3]]), "label": 0} for text in kit.TEXTS]
    model = kit.make_model(tokenizer, "bert", "MultipleChoice")
    report = audit(tokenizer, model, rows, hf.DataCollatorForMultipleChoice(tokenizer))
    assert faults(report) == expected
    assert not [entry for entry in report.skipped if entry.startswith("padding-leaks")]


def test_the_remedy_for_the_tokenizers_side_works():
    tokenizer, model = left_padded()
    rows, collator = kit.ended(tokenizer), kit.lm_collator(tokenizer)
    exec(finding(audit(tokenizer, model, rows, collator), "padding-leaks").fix, locals())
    assert faults(audit(tokenizer, model, rows, collator)) == {}


def test_rows_that_were_padded_by_hand_are_not_blamed_on_the_tokenizer(tokenizer):
    def report_on_rows_padded(side):
        rows = kit.ended(tokenizer, padding="max_length", max_length=32, padding_side=side)
        model = kit.make_model(tokenizer, "gpt2")
        return audit(tokenizer, model, rows, kit.lm_collator(tokenizer))

    assert "make them again" in finding(report_on_rows_padded("left"), "padding-leaks").fix
    assert faults(report_on_rows_padded("right")) == {}


def test_a_collator_that_pads_on_the_left_by_itself_is_named(tokenizer):
    def by_hand(rows):
        batch = tokenizer.pad(rows, padding_side="left", return_tensors="pt")
        return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}

    model, rows = kit.make_model(tokenizer, "gpt2"), kit.ended(tokenizer)
    own_side = safepad.SafePadCollator(tokenizer, padding_side="left")
    fixes = [
        finding(audit(tokenizer, model, rows, one), "padding-leaks").fix
        for one in (by_hand, own_side)
    ]
    assert fixes == ["make by_hand pad on the right", 'give SafePadCollator padding_side="right"']
