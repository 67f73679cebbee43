import shlex

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import kit
from safepad import SafePadCallback, SafePadWarning


def chat_run(folder, base_knows_the_stop, lora=True):
    tokenizer = kit.make_tokenizer("gemma")
    base = kit.make_model(tokenizer)
    if not base_knows_the_stop:
        base.generation_config.eos_token_id = tokenizer.eos_token_id
    base.save_pretrained(folder / "base")
    model = AutoModelForCausalLM.from_pretrained(folder / "base")
    model.generation_config.eos_token_id = tokenizer.family_stops
    if lora:
        options = {"target_modules": "all-linear", "modules_to_save": ["lm_head"]}
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **options))
    callback = SafePadCallback(prompts=[kit.CHATS[0][:1]])
    settings = {"max_steps": 100, "learning_rate": 1e-2, "save_strategy": "steps", "save_steps": 50}
    trainer = kit.make_trainer(
        tokenizer,
        model,
        kit.chat_rows(tokenizer),
        callbacks=[callback],
        logging_steps=20,
        **settings,
    )
    return trainer, callback


def stops(loader, folder):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), loader.from_pretrained(folder)
    text = tokenizer.apply_chat_template(
        kit.CHATS[0][:1], add_generation_prompt=True, tokenize=False
    )
    ids = torch.tensor([tokenizer(text, add_special_tokens=False)["input_ids"]])
    return model.generate(input_ids=ids, max_new_tokens=40).shape[1] < ids.shape[1] + 40


def test_an_adapter_loses_its_stop_and_the_remedy_brings_it_back(tmp_path, monkeypatch, capsys):
    trainer, callback = chat_run(tmp_path, base_knows_the_stop=False)
    with pytest.warns(SafePadWarning, match="An adapter has no generation config") as caught:
        trainer.train()
    assert sum(one.category is SafePadWarning for one in caught) == 1
    assert (
        "does this model stop? It stops now, but will not after it is saved"
        in capsys.readouterr().out
    )
    assert kit.logged(trainer, "safepad/stop_rate") == [0]
    found = kit.finding(callback.report, "stop-not-configured")
    command = shlex.split(found.fix.partition("run: ")[2])
    assert not stops(AutoModelForCausalLM, command[2])

    monkeypatch.chdir(tmp_path)
    strictly = ["--fail-on", "warning"]
    assert kit.run("check", command[2], *strictly)[0] == 1
    assert kit.run(*command[1:])[0] == 0
    assert kit.run("check", "fixed", *strictly)[0] == 0
    assert stops(AutoModelForCausalLM, "fixed")
    assert stops(AutoPeftModelForCausalLM, "fixed")


@pytest.mark.parametrize(("base_knows_the_stop", "lora"), [(True, True), (False, False)])
def test_checkpoints_that_stop_raise_nothing(tmp_path, base_knows_the_stop, lora):
    trainer, callback = chat_run(tmp_path, base_knows_the_stop, lora)
    trainer.train()
    assert (callback.report.findings, callback.report.skipped) == ([], [])
    assert stops(AutoModelForCausalLM, f"{trainer.args.output_dir}/checkpoint-100")


@pytest.mark.filterwarnings("ignore:pad-not-in-vocab")
def test_a_pad_that_is_past_the_embedding_once_reloaded():
    tokenizer, callback = kit.make_tokenizer("llama2", pad_token="[PAD]"), SafePadCallback()
    model, rows = kit.make_model(tokenizer), kit.ended(tokenizer)
    with pytest.warns(SafePadWarning, match="id-out-of-range: .* has the pad id 207, past"):
        kit.make_trainer(
            tokenizer, model, rows, callbacks=[callback], save_strategy="steps"
        ).train()
    assert kit.finding(callback.report, "id-out-of-range").split == "checkpoint"
