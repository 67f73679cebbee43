import copy

import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model

import kit
import safepad
from safepad import repair


def openai_gpt():
    tokenizer = kit.real_tokenizer(kit.OPENAI_GPT)
    return tokenizer, kit.make_model(tokenizer, "openai-gpt")


def gpt2_classifier():
    tokenizer = kit.real_tokenizer(kit.GPT2)
    return tokenizer, kit.make_model(tokenizer, "gpt2", "SequenceClassification")


def llama2(tied):
    tokenizer = kit.make_tokenizer("llama2", pad_token="[PAD]")
    return tokenizer, kit.make_model(tokenizer, tie_word_embeddings=tied)


def pythia():
    tokenizer = kit.real_tokenizer(kit.PYTHIA, pad_token="<|endoftext|>")
    return tokenizer, kit.make_model(tokenizer, "gpt_neox", vocab_size=50304)


def chatml(name):
    tokenizer = kit.real_tokenizer(name, chat_template=kit.CHATML)
    return tokenizer, kit.make_model(tokenizer)


PAIRS = {
    "openai-gpt": openai_gpt,
    "GPT-2 classifier": gpt2_classifier,
    "Llama-2, tied": lambda: llama2(True),
    "Llama-2, untied": lambda: llama2(False),
    "Pythia": pythia,
    "ChatML on SmolLM2": lambda: chatml(kit.SMOL),
    "ChatML on GPT-2, which lacks its tokens": lambda: chatml(kit.GPT2),
}


def stock_run(tokenizer, model, callback):
    if model.can_generate():
        rows = kit.chat_rows(tokenizer) if tokenizer.chat_template else kit.ended(tokenizer)
        collator = kit.lm_collator(tokenizer)
    else:
        rows = [{**tokenizer(text), "label": 1} for text in kit.TEXTS]
        collator = hf.DataCollatorWithPadding(tokenizer)
    options = {"callbacks": [callback], "extra": {"processing_class": None}, "max_steps": 1}
    return kit.make_trainer(tokenizer, model, rows, collator, **options)


@pytest.mark.downloads
@pytest.mark.parametrize("make", PAIRS.values(), ids=PAIRS)
def test_a_repaired_pair_trains_saves_reloads_and_audits_clean(make, tmp_path):
    tokenizer, model = make()
    ids = torch.tensor([tokenizer("The sky is blue")["input_ids"]])
    before, random_state = model.eval()(ids).logits, torch.get_rng_state()
    planned = repair(tokenizer, model, dry_run=True)
    assert repair(tokenizer, model) == planned != []
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.allclose(model(ids).logits[..., : before.shape[-1]], before, atol=1e-6)
    assert repair(tokenizer, model) == []

    callback = safepad.SafePadCallback()
    stock_run(tokenizer, model, callback).train()
    assert kit.faults(callback.report) == {}
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    tokenizer, model = (
        hf.AutoTokenizer.from_pretrained(tmp_path),
        type(model).from_pretrained(tmp_path),
    )
    assert repair(tokenizer, model) == []
    assert kit.faults(safepad.audit(stock_run(tokenizer, model, callback))) == {}


@pytest.mark.parametrize("tied", [True, False])
def test_growing_keeps_the_tie_and_the_dtype(tied):
    tokenizer, model = llama2(tied)
    rows = model.to(torch.bfloat16).lm_head.weight.clone()
    repair(tokenizer, model)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert torch.equal(model.lm_head.weight[:-1], rows)
    assert tokenizer.convert_ids_to_tokens(len(rows)) == "[PAD]"


@pytest.mark.downloads
def test_pythia_takes_its_spare_token_and_resizes_nothing():
    tokenizer, model = pythia()
    repair(tokenizer, model)
    assert (tokenizer.pad_token, len(tokenizer), model.config.vocab_size) == (
        "<|padding|>",
        50277,
        50304,
    )


@pytest.mark.parametrize(
    ("family", "pad", "expected"),
    [
        ("qwen", "<|endoftext|>", "<|endoftext|>"),
        ("qwen", "<|im_end|>", "<|pad|>"),
        ("llama3", None, "<|finetune_right_pad_id|>"),
        ("gemma", "<end_of_turn>", "<pad>"),
        ("llama2", "<unk>", "<|pad|>"),
    ],
)
def test_which_pad_is_chosen(family, pad, expected):
    tokenizer = kit.make_tokenizer(family, pad_token=pad)
    model = kit.make_model(tokenizer, vocab_size=len(tokenizer) + 8)
    rows = model.lm_head.weight.clone()
    repair(tokenizer, model)
    assert tokenizer.pad_token == expected
    assert (
        model.config.pad_token_id == model.generation_config.pad_token_id == tokenizer.pad_token_id
    )
    assert torch.equal(model.lm_head.weight, rows)


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("name", "kind", "head"), [(kit.T5, "t5", ""), (kit.BERT, "bert", "MaskedLM")]
)
def test_a_sound_pair_is_left_alone(name, kind, head):
    tokenizer = kit.real_tokenizer(name)
    assert repair(tokenizer, kit.make_model(tokenizer, kind, head)) == []


def test_a_composite_models_text_config_gets_the_ids():
    tokenizer = kit.make_tokenizer("llama3")
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**vision), text_config=kit.make_model(tokenizer).config
    )
    model = hf.LlavaForConditionalGeneration(config)
    repair(tokenizer, model)
    assert model.config.text_config.pad_token_id == tokenizer.pad_token_id == 3


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda model: None, r"repair\(tokenizer, model\)"),
        (lambda model: get_peft_model(model, LoraConfig()), "wrapped"),
        (lambda model: model.to("meta"), "not loaded"),
        (lambda model: model.resize_token_embeddings(50) and model, "do not belong together"),
    ],
)
def test_what_is_unsafe_is_refused_before_any_change(wrap, message):
    tokenizer = kit.make_tokenizer("llama2")
    size, plain = len(tokenizer), kit.make_model(tokenizer)
    model = wrap(plain)
    config = copy.deepcopy(plain.config.to_dict())
    with pytest.raises(ValueError, match=message):
        repair(tokenizer, model)
    assert (len(tokenizer), tokenizer.pad_token, plain.config.to_dict()) == (size, None, config)


@pytest.mark.downloads
def test_roberta_goes_back_to_the_pad_that_its_positions_count_from(tmp_path):
    tokenizer = kit.real_tokenizer(kit.ROBERTA)
    model = kit.make_model(tokenizer, "roberta", "MaskedLM")
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    repair(tokenizer, model)
    model.save_pretrained(tmp_path)
    assert type(model).from_pretrained(tmp_path).config.pad_token_id == tokenizer.pad_token_id == 1


def test_pad_and_eos_that_name_one_unknown_token_part():
    tokenizer = kit.make_tokenizer("llama2", eos_token="[EOS]", pad_token="[EOS]")
    model = kit.make_model(tokenizer)
    repair(tokenizer, model)
    assert (tokenizer.eos_token, tokenizer.pad_token, repair(tokenizer, model)) == (
        "[EOS]",
        "<|pad|>",
        [],
    )


def test_tokens_added_with_no_resize_get_their_rows(tokenizer, model):
    tokenizer.add_tokens(["<a>"])
    assert [change.what for change in repair(tokenizer, model)] == ["embedding rows"]
    assert model.lm_head.out_features == len(tokenizer)


def test_the_old_pads_row_can_train_again():
    tokenizer = kit.make_tokenizer("phi3")
    model = kit.make_model(tokenizer)
    repair(tokenizer, model)
    assert (
        model.get_input_embeddings().padding_idx == tokenizer.pad_token_id != tokenizer.eos_token_id
    )
