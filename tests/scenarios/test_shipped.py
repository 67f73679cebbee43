"""What is shipped is what was trained: the tensors and the tokenizer of a saved folder."""

import json
import os

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import kit
import safepad
from kit import faults, finding


def checked(folder):
    return safepad.Report.from_dict(json.loads(kit.run("check", folder, "--json")[1]))


def saved(folder, model, tokenizer):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def edit_tensors(path, edit):
    save_file(edit(load_file(path)), path, {"format": "pt"})


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def renamed(old, new):
    return lambda tensors: {key.replace(old, new): value for key, value in tensors.items()}


def with_one_more(key):
    return lambda tensors: {**tensors, key: torch.ones(32)}


MODELS = {
    "as saved": (dict, None),
    "compiled": (lambda tensors: {f"_orig_mod.{k}": v for k, v in tensors.items()}, "error"),
    "an adapter's layers": (renamed("q_proj.", "q_proj.base_layer."), "error"),
    "no head": (lambda tensors: {k: v for k, v in tensors.items() if "lm_head" not in k}, "error"),
    "another shape": (with_one_more("lm_head.weight"), "error"),
    "a bias that the config lacks": (with_one_more("model.layers.0.mlp.up_proj.bias"), "warning"),
    "a layer that it lacks": (with_one_more("model.layers.1.input_layernorm.weight"), "warning"),
    "a value head": (with_one_more("v_head.summary.weight"), "info"),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_models_tensors(tmp_path, tokenizer, model, name):
    edit, severity = MODELS[name]
    edit_tensors(saved(tmp_path, model, tokenizer) / "model.safetensors", edit)
    report = checked(tmp_path)
    found = [one.severity for one in report.findings if one.code == "weights-mismatch"]
    assert found == [severity] * bool(severity)
    assert not [entry for entry in report.skipped if entry.startswith("weights-mismatch")]


def as_pickle(prefix):
    def edit(folder, model):
        for path in folder.glob("model*"):
            path.unlink()
        tensors = {prefix + key: value for key, value in model.state_dict().items()}
        torch.save(tensors, folder / "pytorch_model.bin")

    return edit


def beside_an_older_save(folder, model):
    save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})


FILES = {
    "in shards": (lambda folder, _: None, None),
    "by FSDP2": (
        lambda f, _: edit_json(f / "config.json", architectures=["FSDPLlamaForCausalLM"]),
        None,
    ),
    "a shard is missing": (lambda folder, _: max(folder.glob("model-*")).unlink(), "error"),
    "a shard is cut": (lambda folder, _: os.truncate(max(folder.glob("model-*")), 999), "error"),
    "beside an older save": (beside_an_older_save, "warning"),
    "by torch.save": (as_pickle(""), None),
    "by torch.save from DDP": (as_pickle("module."), "error"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_models_files(tmp_path, tokenizer, model, name):
    edit, severity = FILES[name]
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    tokenizer.save_pretrained(tmp_path)
    edit(tmp_path, model)
    report = checked(tmp_path)
    assert faults(report) == ({"weights-mismatch": severity} if severity else {})
    assert not [entry for entry in report.skipped if entry.startswith("weights-mismatch")]


def adapter(folder, tokenizer, model, **settings):
    base = hf.AutoModelForCausalLM.from_pretrained(saved(folder / "base", model, tokenizer))
    config = peft.LoraConfig(task_type="CAUSAL_LM", **{"init_lora_weights": False, **settings})
    return saved(folder / "adapter", peft.get_peft_model(base, config), tokenizer)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head", "norm"]},
        {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
        {"trainable_token_indices": [2], "bias": "all"},
    ],
    ids=str,
)
def test_a_sound_adapter(tmp_path, tokenizer, model, settings):
    report = checked(adapter(tmp_path, tokenizer, model, **settings))
    assert faults(report) == {} and report.complete


@pytest.mark.parametrize(
    ("cls", "task", "settings"),
    [
        (hf.AutoModelForSequenceClassification, "SEQ_CLS", {"num_labels": 5}),
        (hf.AutoModel, "FEATURE_EXTRACTION", {}),
        (hf.AutoModel, None, {}),
    ],
)
def test_an_adapter_for_another_head_is_sound(tmp_path, tokenizer, model, cls, task, settings):
    base = cls.from_pretrained(saved(tmp_path / "base", model, tokenizer), **settings)
    tuned = peft.get_peft_model(base, peft.LoraConfig(task_type=task, init_lora_weights=False))
    report = checked(saved(tmp_path / "adapter", tuned, tokenizer))
    assert faults(report) == {} and report.complete


@pytest.mark.parametrize(
    ("edit", "config", "severity"),
    [
        (renamed(".layers.", ".language_model.layers."), {}, "error"),
        (dict, {"target_modules": ["q_proj"]}, "warning"),
        (dict, {"target_modules": ["query"]}, "error"),
        (dict, {"r": 4}, "error"),
        (lambda tensors: {k: v * ("lora_A" in k) for k, v in tensors.items()}, {}, "warning"),
    ],
)
def test_an_adapter_that_does_not_take_effect(tmp_path, tokenizer, model, edit, config, severity):
    folder = adapter(tmp_path, tokenizer, model)
    edit_tensors(folder / "adapter_model.safetensors", edit)
    edit_json(folder / "adapter_config.json", **config)
    assert faults(checked(folder)) == {"weights-mismatch": severity}


def test_verify_names_it_too(tmp_path, tokenizer, model):
    folder = adapter(tmp_path, tokenizer, model)
    options = {"prompts": ["What"], "samples": 1, "max_new_tokens": 2}
    assert "weights-mismatch" not in faults(safepad.verify(folder, **options))
    edit_tensors(folder / "adapter_model.safetensors", renamed(".layers.", ".blocks."))
    assert faults(safepad.verify(folder, **options))["weights-mismatch"] == "error"


@pytest.mark.parametrize(
    ("setting", "call"),
    [("truncation", {"truncation": True}), ("padding", {"padding": "max_length"})],
)
def test_a_setting_left_in_tokenizer_json(tmp_path, tokenizer, model, setting, call):
    tokenizer(kit.TEXTS, max_length=200, **call)
    found = finding(checked(saved(tmp_path / "out", model, tokenizer)), "tokenizer-mismatch")
    assert found.severity == "warning" and setting in found.message and "safepad fix" in found.fix
    kit.run("fix", tmp_path / "out", "--out", tmp_path / "fixed")
    assert faults(checked(tmp_path / "fixed")) == {}


def test_truncation_is_sound_at_the_models_limit_and_for_a_classifier(tmp_path, tokenizer, model):
    tokenizer(kit.TEXTS, truncation=True, max_length=model.config.max_position_embeddings)
    assert faults(checked(saved(tmp_path / "decoder", model, tokenizer))) == {}
    tokenizer(kit.TEXTS, truncation=True, max_length=8)
    classifier = kit.make_model(tokenizer, "bert", "SequenceClassification")
    assert faults(checked(saved(tmp_path / "classifier", classifier, tokenizer))) == {}


def test_a_token_that_only_transformers_adds(tmp_path, tokenizer):
    saved(tmp_path, kit.make_model(tokenizer, vocab_size=len(tokenizer) + 1), tokenizer)
    edit_json(tmp_path / "tokenizer_config.json", sep_token="<tool>")
    assert "<tool>" in finding(checked(tmp_path), "tokenizer-mismatch").message
    hf.AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert faults(checked(tmp_path)) == {}
