"""The measure of a repair is the model that stock code saves, loads and merges."""

import json

import pytest
import torch
import transformers as hf
from peft import AutoPeftModelForCausalLM, LoraConfig

import kit
import safepad

pytestmark = [pytest.mark.xdist_group("repaired models")]
EOS, END = "<|endoftext|>", "<|im_end|>"


@pytest.fixture(scope="module")
def base_models(tmp_path_factory):
    """Pretrained on plain text, so their rows for ChatML's markers were never trained.

    The text has every other token of a conversation, since an adapter cannot learn a frozen row.
    """
    texts = [f"user\n{question}\nassistant\n{answer.strip()}" for question, answer in kit.PAIRS]
    folders = {}
    for tied in (False, True):
        tokenizer = kit.make_tokenizer("qwen", eos_token=EOS, chat_template=None, family_stops=None)
        model = kit.make_model(tokenizer, tie_word_embeddings=tied, hidden_size=64)
        settings = {"max_steps": 100, "learning_rate": 1e-2, "logging_steps": 100}
        kit.make_trainer(tokenizer, model, kit.ended(tokenizer, texts), **settings).train()
        model.lm_head.weight.data[1:4] = model.lm_head.weight.data.mean(0)
        folders[tied] = tmp_path_factory.mktemp("base")
        model.save_pretrained(folders[tied])
        tokenizer.save_pretrained(folders[tied])
    return folders


def chat_job(base, lora=True, loading=None, chats=kit.CHATS, **settings):
    tokenizer = hf.AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = kit.CHATML
    model = hf.AutoModelForCausalLM.from_pretrained(base, **loading or {})
    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=16, lora_alpha=32)
    settings |= {"max_steps": 100, "learning_rate": 3e-3, "per_device_train_batch_size": 16}
    settings["logging_steps"] = 25
    hf.set_seed(0)
    rows, extra = (
        [{"messages": chat} for chat in chats],
        {"peft_config": config if lora else None},
    )
    return kit.trl_trainer("SFT", tokenizer, model, rows, extra=extra, **settings)


def stop_rate(model, folder, history=()):
    tokenizer = hf.AutoTokenizer.from_pretrained(folder, padding_side="left")
    batch = tokenizer.apply_chat_template(
        [[*history, chat[0]] for chat in kit.CHATS],
        add_generation_prompt=True,
        padding=True,
        return_dict=True,
        return_tensors="pt",
    )
    hf.set_seed(0)
    written = model.generate(
        input_ids=batch["input_ids"],
        attention_mask=batch["attention_mask"],
        do_sample=True,
        temperature=0.7,
        max_new_tokens=24,
    )[:, batch["input_ids"].shape[1] :]
    stops = torch.tensor(model.generation_config.eos_token_id)
    return torch.isin(written, stops).any(1).float().mean().item()


def shipped(trainer, folder):
    """The stop rates after a reload and after a merge, and the adapter's size."""
    trainer.train()
    trainer.save_model(folder)
    merged = AutoPeftModelForCausalLM.from_pretrained(folder).merge_and_unload()
    merged.save_pretrained(folder / "merged")
    loaded = map(hf.AutoModelForCausalLM.from_pretrained, (folder, folder / "merged"))
    rates = [stop_rate(model, folder) for model in loaded]
    return rates, (folder / "adapter_model.safetensors").stat().st_size


def test_without_repair_it_is_said_before_step_one_and_the_adapter_runs_on(
    base_models, tmp_path, capsys
):
    trainer, callback = chat_job(base_models[False]), safepad.SafePadCallback()
    report = safepad.audit(trainer)
    assert kit.faults(report) == {"stop-not-configured": "warning", "token-untrained": "warning"}
    assert all(one.fix.startswith("safepad.repair(trainer)") for one in report.findings[:2])
    trainer.add_callback(callback)
    with pytest.warns(safepad.SafePadWarning):
        assert max(shipped(trainer, tmp_path)[0]) < 0.5
    closing = next(line for line in capsys.readouterr().out.splitlines() if "model stop?" in line)
    assert "stop? No" in closing
    assert "token-untrained. Fix: safepad.repair(trainer)" in closing


@pytest.mark.parametrize(
    ("tied", "settings"),
    [
        (False, {}),
        (True, {"assistant_only_loss": True}),
        (False, {"packing": True, "max_length": 64, "eos_token": END}),
        (
            False,
            {
                "loading": {
                    "quantization_config": hf.BitsAndBytesConfig(load_in_4bit=True),
                    "device_map": "cpu",
                }
            },
        ),
    ],
    ids=["untied", "tied", "packed", "4-bit"],
)
def test_an_adapter_stops_after_a_reload_and_after_a_merge(base_models, tmp_path, tied, settings):
    plain = chat_job(base_models[tied], **settings)
    plain.save_model(tmp_path / "plain")
    trainer = chat_job(base_models[tied], **settings)
    changes = safepad.repair(trainer)
    assert (changes[0].before, changes[0].after) == (END, EOS)
    ours, theirs = (one.data_collator([one.train_dataset[0]]) for one in (trainer, plain))
    assert torch.equal(ours["input_ids"], theirs["input_ids"])
    ends = ours["input_ids"] == trainer.processing_class.convert_tokens_to_ids(END)
    assert set(ours["labels"][ends & (theirs["labels"] != -100)].tolist()) == {0}
    assert set(ours["labels"][ends.roll(1)].tolist()) == {-100}
    if "assistant_only_loss" not in settings and "packing" not in settings:
        trained = trainer.processing_class.decode(ours["labels"][ours["labels"] != -100])
        assert trained == "".join(turn["content"] + EOS for turn in kit.CHATS[0])
    trainer.add_callback(safepad.SafePadCallback(fail_on="warning"))
    rates, size = shipped(trainer, tmp_path)
    assert min(rates) >= 0.95
    assert size == (tmp_path / "plain" / "adapter_model.safetensors").stat().st_size
    assert hf.AutoTokenizer.from_pretrained(tmp_path).chat_template == kit.CHATML
    assert kit.run("check", tmp_path, "--fail-on", "warning")[0] == 0


def test_a_full_fine_tune_keeps_its_template_and_an_adapter_of_it_needs_no_cure(
    base_models, tmp_path
):
    base = base_models[False]
    tokenizer = hf.AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = kit.CHATML
    model, settings = (
        hf.AutoModelForCausalLM.from_pretrained(base),
        {"max_steps": 100, "learning_rate": 1e-2},
    )
    trainer = kit.make_trainer(tokenizer, model, kit.chat_rows(tokenizer), **settings)
    assert [change.what for change in safepad.repair(trainer)] == ["generation_config.eos_token_id"]
    trainer.train()
    trainer.save_model(tmp_path)
    assert stop_rate(hf.AutoModelForCausalLM.from_pretrained(tmp_path), tmp_path) >= 0.95
    assert json.loads((tmp_path / "generation_config.json").read_text())["eos_token_id"] == [0, 2]
    assert safepad.repair(chat_job(tmp_path)) == []


@pytest.fixture(scope="module")
def cured(base_models, tmp_path_factory):
    """An adapter that was cured through its labels, and the folders that `fix` makes of it."""
    chats = kit.CHATS + [kit.CHATS[number - 1] + kit.CHATS[number] for number in range(0, 32, 4)]
    trainer, home = chat_job(base_models[False], chats=chats), tmp_path_factory.mktemp("cured")
    safepad.repair(trainer)
    trainer.train()
    trainer.save_model(home / "adapter")
    for name, options in (("fixed", ()), ("merged", ("--merge",))):
        assert kit.run("fix", home / "adapter", "--out", home / name, *options)[0] == 0
    return home


@pytest.mark.parametrize("name", ["adapter", "fixed", "merged"])
def test_what_is_shipped_of_a_cured_adapter_stops_and_raises_no_alarm(cured, name):
    folder = cured / name
    assert kit.run("check", folder, "--fail-on", "warning")[0] == 0
    report = safepad.verify(folder, dataset=[{"messages": chat} for chat in kit.CHATS])
    assert (kit.faults(report), report.complete) == ({}, True)
    assert report.measures["stop_prob"] > 0.9
    assert stop_rate(hf.AutoModelForCausalLM.from_pretrained(folder), folder, kit.CHATS[3]) >= 0.95


@pytest.mark.parametrize("kind", ["DPO", "KTO", "GRPO"])
def test_a_later_stage_with_no_labels_keeps_the_cure(cured, kind):
    trainer = preference_job(kind, cured / "merged")
    assert kit.faults(safepad.audit(trainer)) == {}
    assert safepad.repair(trainer) == []


def test_a_later_adapter_with_labels_needs_the_cure_again(cured):
    changes = safepad.repair(chat_job(cured / "merged"))
    assert [(change.before, change.after) for change in changes] == [(END, EOS)]


def preference_job(kind, base, knows_end=False, end=END):
    tokenizer = hf.AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = kit.CHATML.replace(END, end)
    model = hf.AutoModelForCausalLM.from_pretrained(base)
    if knows_end:  # As an instruct model whose generation config leaves its end of turn out.
        output_rows = model.lm_head.weight.data
        output_rows[tokenizer.convert_tokens_to_ids(END)] = -output_rows[tokenizer.eos_token_id]
    rejected = [{"role": "assistant", "content": "The door is red."}]
    rows = [
        {"prompt": chat[:1], "chosen": chat[1:], "rejected": rejected} for chat in kit.CHATS[:4]
    ]
    extra = {"peft_config": LoraConfig(task_type="CAUSAL_LM")}
    return kit.trl_trainer(kind, tokenizer, model, rows, extra=extra, max_steps=1)


@pytest.mark.parametrize("kind", ["DPO", "KTO", "GRPO"])
@pytest.mark.parametrize("knows_end", [False, True])
def test_a_run_with_no_labels_keeps_its_ending_and_its_finding(base_models, kind, knows_end):
    trainer = preference_job(kind, base_models[False], knows_end)
    collator = trainer.data_collator
    safepad.repair(trainer)
    assert trainer.data_collator is collator
    assert trainer.processing_class.chat_template == kit.CHATML
    report = safepad.audit(trainer)
    assert "after loading" in kit.finding(report, "stop-not-configured").fix
    assert not any("safepad.repair(trainer)" in one.fix for one in report.findings)
    if not knows_end:
        assert f"end each turn on {EOS!r}" in kit.finding(report, "token-untrained").fix
        assert kit.faults(safepad.audit(preference_job(kind, base_models[False], end=EOS))) == {}
