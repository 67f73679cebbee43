"""`token-untrained` for new words, and the remedies that it prints."""

import re

import peft
import pytest
import torch
import transformers as hf

import kit
import safepad
from safepad.experiments.untrained import OutputRows, drawn_at_random

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def with_new_words(tokenizer, model, count=32, mean=False, **lora):
    """Each word is in one row only, so that only all of them together are common."""
    words = [f"wug{number}ish" for number in range(count)]
    tokenizer.add_tokens(words)
    torch.manual_seed(0)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=mean)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **lora))
    rows = kit.ended(tokenizer, [f"It is {word}." for word in words] + kit.TEXTS[count:])
    return kit.audit(tokenizer, model, rows)


def pretrained(tokenizer):
    """Trained rows share a direction: it is the one that makes every token less likely."""
    model = kit.make_model(tokenizer, hidden_size=64)
    model.lm_head.weight.data += 0.02
    return model


@pytest.mark.parametrize("mean", [False, True])
def test_new_words_with_frozen_rows(tokenizer, mean):
    report = with_new_words(tokenizer, pretrained(tokenizer), mean=mean)
    found = kit.finding(report, "token-untrained")
    assert found.severity == "warning"
    assert "wug" in found.message
    layers = re.findall(r'"(\w+)"', found.fix)
    tokenizer = kit.make_tokenizer()
    report = with_new_words(tokenizer, pretrained(tokenizer), mean=mean, modules_to_save=layers)
    assert layers == ["embed_tokens", "lm_head"]
    assert kit.faults(report) == {}


def test_one_rare_word_and_a_model_that_is_all_new_are_no_fault(tokenizer, model):
    assert kit.faults(with_new_words(tokenizer, model)) == {}
    tokenizer = kit.make_tokenizer()
    assert kit.faults(with_new_words(tokenizer, pretrained(tokenizer), count=1)) == {}


@pytest.mark.downloads
@pytest.mark.parametrize("name", [kit.GPT2, kit.SMOL])
def test_real_models_new_words_are_told_from_their_own_tokens(name):
    tokenizer = kit.real_tokenizer(name, pad_token="<|endoftext|>")
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    found = kit.finding(with_new_words(tokenizer, model), "token-untrained")
    assert "wug" in found.message
    assert "endoftext" not in found.message


@pytest.mark.parametrize("tied", [False, True])
def test_trainable_token_indices_turn_no_check_off(tied):
    def report_with(trained):
        tokenizer = kit.make_tokenizer("qwen")
        model = kit.make_model(tokenizer, tie_word_embeddings=tied)
        model.lm_head.weight.data[1:4] = 0
        indices = trained if tied else {"lm_head": trained}
        lora = peft.LoraConfig(task_type="CAUSAL_LM", trainable_token_indices=indices)
        return kit.audit(tokenizer, peft.get_peft_model(model, lora), kit.chat_rows(tokenizer))

    assert kit.faults(report_with([7])) == {"token-untrained": "warning"}
    healthy = report_with([2])  # <|im_start|> stays frozen, but the model never writes it.
    assert (kit.faults(healthy), healthy.skipped) == ({}, [])


def test_training_the_row_and_then_fix_gives_an_adapter_that_stops(tmp_path):
    tokenizer = kit.make_tokenizer("qwen", eos_token="<|endoftext|>", family_stops=None)
    base = kit.make_model(tokenizer, initializer_range=0.1)
    base.lm_head.weight.data[1:4] = 0
    base.save_pretrained(tmp_path / "base")

    def job(**lora):
        model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **lora))
        settings = {"max_steps": 80, "learning_rate": 2e-2, "logging_steps": 80}
        return kit.make_trainer(tokenizer, model, kit.chat_rows(tokenizer), **settings)

    fix = kit.finding(safepad.audit(job()), "token-untrained").fix
    assert fix.startswith("safepad.repair(trainer), or give each '<|im_end|>' (2) the label")
    assert 'modules_to_save=["lm_head"]), which adds under 1 MB' in fix
    assert "safepad fix" in fix
    trainer = job(modules_to_save=["lm_head"], target_modules="all-linear")
    trainer.train()
    trainer.save_model(tmp_path / "adapter")
    assert kit.run("fix", tmp_path / "adapter", "--out", tmp_path / "fixed")[0] == 0
    prompt = tokenizer.apply_chat_template(
        kit.CHATS[0][:1], add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "fixed")
    written = model.generate(**prompt, max_new_tokens=32)[0, prompt["input_ids"].shape[1] :]
    assert len(written) < 32
    assert tokenizer.decode(written[-1]) == "<|im_end|>"


@pytest.mark.downloads
def test_a_trained_row_that_has_the_length_of_noise_is_no_noise():
    model = hf.AutoModelForCausalLM.from_pretrained(kit.GPT2)
    weight, words = model.lm_head.weight.data, list(range(101, 49_000, 490))
    weight[words] = torch.nn.functional.normalize(weight[words]) * 0.02 * weight.shape[1] ** 0.5
    assert drawn_at_random(OutputRows(model), len(weight), words, [], 0.02) == []
