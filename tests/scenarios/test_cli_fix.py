"""`safepad fix`, and `safepad check` on adapters."""

import json
import shutil

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import kit
import safepad
from kit import run, save


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_fix_writes_a_model_that_loads_and_passes(tmp_path):
    broken, out = save(tmp_path / "model", "llama2", pad_token="[PAD]"), tmp_path / "new" / "fixed"
    before = contents(broken)
    assert run("check", broken)[0] == 1
    assert "embedding rows: 207 -> 208" in run("fix", broken, "--out", out, "--dry-run")[1]
    assert not out.parent.exists()
    assert run("fix", broken, "--out", out)[0] == 0
    assert contents(broken) == before
    assert json.loads(run("check", out, "--json")[1])["findings"] == []
    assert hf.AutoModelForCausalLM.from_pretrained(out, dtype="auto").dtype == torch.bfloat16
    assert "not an empty folder" in run("fix", broken, "--out", out)[2]
    assert "never edited" in run("fix", broken, "--out", broken / "inside")[2]


def test_an_interrupted_fix_leaves_nothing(tmp_path, monkeypatch):
    saved = save(tmp_path / "model", "llama3")

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(shutil, "copyfile", interrupt)
    assert run("fix", saved, "--out", tmp_path / "fixed")[0] != 0
    assert list(tmp_path.iterdir()) == [saved]


def test_odd_configs_and_missing_tensors(tmp_path):
    folder = save(tmp_path / "model", "llama2")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "dtype": "float32"}))
    (folder / "generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": 2}')
    assert run("fix", folder, "--out", tmp_path / "a")[0] == 0
    tensors = load_file(tmp_path / "a" / "model.safetensors")
    assert {tensor.dtype for tensor in tensors.values()} == {torch.bfloat16}
    assert json.loads((tmp_path / "a" / "generation_config.json").read_text())["temperature"] == 0.6
    del tensors["model.norm.weight"]
    save_file(tensors, tmp_path / "a" / "model.safetensors", {"format": "pt"})
    status, _, errors = run("fix", tmp_path / "a", "--out", tmp_path / "b")
    assert (status, "model.norm.weight" in errors) == (2, True)


def test_a_classifiers_adapter_gets_a_pad(tmp_path):
    base, adapter, out = save(tmp_path / "base", "llama2"), tmp_path / "adapter", tmp_path / "out"
    model = hf.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")).save_pretrained(adapter)
    assert [
        run(*one)[0] for one in (["check", adapter], ["fix", adapter, "--out", out], ["check", out])
    ] == [1, 0, 0]
    batch = hf.AutoTokenizer.from_pretrained(out)(kit.TEXTS[:2], padding=True, return_tensors="pt")
    loaded = peft.AutoPeftModelForSequenceClassification.from_pretrained(out)
    assert loaded(**batch).logits.shape == (2, 3)


@pytest.mark.parametrize("safetensors", [True, False])
def test_an_adapter_with_a_resized_embedding_keeps_its_logits(tmp_path, safetensors):
    base, adapter, out = save(tmp_path / "base", "llama2"), tmp_path / "adapter", tmp_path / "out"
    tokenizer = kit.make_tokenizer("llama2", chat_template=kit.CHATML)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    model = hf.AutoModelForCausalLM.from_pretrained(base, dtype="auto")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    model.save_pretrained(adapter, safe_serialization=safetensors, save_embedding_layers=True)
    tokenizer.save_pretrained(adapter)
    assert run("fix", adapter, "--out", out)[0] == 0
    loaded, ids = (
        peft.AutoPeftModelForCausalLM.from_pretrained(out, dtype="auto"),
        torch.tensor([[1, 208]]),
    )
    assert torch.equal(loaded(ids).logits, model(ids).logits)
    assert 208 in loaded.generation_config.eos_token_id
    assert len(safepad.verify(adapter, samples=1, max_new_tokens=2).samples) == 1


@pytest.mark.parametrize(
    "lora",
    [
        {},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [20]},
        {"target_modules": ["lm_head"]},
    ],
    ids=str,
)
def test_check_and_audit_agree_on_whether_a_row_is_frozen(tmp_path, lora):
    tokenizer = kit.make_tokenizer("qwen")
    model = kit.make_model(tokenizer)
    model.lm_head.weight.data[1:4] = 0
    model.save_pretrained(tmp_path / "base")
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **lora))
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "adapter")
    expected = [] if "lm_head" in str(lora) else ["token-untrained"]
    assert list(kit.faults(safepad.audit(tokenizer=tokenizer, model=model))) == expected
    findings = json.loads(run("check", tmp_path / "adapter", "--json")[1])["findings"]
    assert [one["code"] for one in findings] == expected


def test_a_broken_adapter_file_exits_with_two(tmp_path):
    model = hf.AutoModelForCausalLM.from_pretrained(save(tmp_path / "base", "plain"))
    peft.get_peft_model(model, peft.LoraConfig()).save_pretrained(tmp_path / "adapter")
    (tmp_path / "adapter" / "adapter_model.safetensors").write_text("version https://git-lfs")
    assert run("check", tmp_path / "adapter")[0] == 2
    (tmp_path / "adapter" / "adapter_model.safetensors").unlink()
    assert run("fix", tmp_path / "adapter", "--out", tmp_path / "out")[0] == 2
