"""`safepad fix` writes a copy in which only the listed things differ."""

import json
import os
import shutil

import peft
import pytest
import torch
import transformers as hf
from kit_verify import END, asked, save, with_own_turn_end
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

import kit

IDS = torch.tensor([[1, 20, 30]])


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def differing(one, other):
    one, other = contents(one), contents(other)
    return {name for name in one | other if one.get(name) != other.get(name)}


def edit(path, **values):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


def fixed(folder, *options):
    out = folder.with_name(f"{folder.name}-fixed")
    status, said, errors = kit.run("fix", folder, "--out", out, *options)
    assert status == 0, errors
    return out, said


def adapted(base, folder, tokenizer, **lora):
    model = hf.AutoModelForCausalLM.from_pretrained(base)
    settings = {"task_type": "CAUSAL_LM", "init_lora_weights": False, **lora}
    model = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    return save(folder, tokenizer, model), model


@pytest.mark.parametrize("pad", ["<pad>", "</s>", "<unk>"])
def test_a_sound_model_is_copied_byte_for_byte(tmp_path, pad):
    folder = kit.save(tmp_path / "model", "plain", pad_token=pad)
    (folder / "2_Dense").mkdir()
    for name in ("NOTICE", ".gitattributes", "2_Dense/model.safetensors"):
        (folder / name).write_text(name)
    out, said = fixed(folder)
    assert differing(folder, out) == set()
    assert "Nothing needs repair" in said and "The model was not run" in said


def test_a_missing_pad_takes_no_new_row(tmp_path):
    out, _ = fixed(folder := kit.save(tmp_path / "model", "llama2"))
    assert differing(folder, out) - {"special_tokens_map.json"} == {"tokenizer_config.json"}
    assert hf.AutoTokenizer.from_pretrained(out).pad_token == "</s>"


def test_a_marker_that_was_trained_as_text_does_not_become_a_token(tmp_path):
    out, said = fixed(folder := kit.save(tmp_path / "model", "plain", chat_template=kit.CHATML))
    assert differing(folder, out) <= {"Modelfile", "config.json"}
    assert 'PARAMETER stop "<|im_end|>"' in (out / "Modelfile").read_text()
    assert "Not cured" in said


def test_every_file_that_holds_a_setting_is_patched_in_its_own_layout(tmp_path):
    tokenizer = with_own_turn_end(kit.make_tokenizer())
    folder = save(tmp_path / "model", tokenizer, kit.make_model(tokenizer))
    (folder / "chat_template.jinja").unlink()
    (folder / "generation_config.json").unlink()
    templates = [{"name": "default", "template": tokenizer.chat_template}]
    edit(folder / "tokenizer_config.json", chat_template=templates, mine=1)
    edit(folder / "special_tokens_map.json", eos_token="</s>")
    edit(folder / "config.json", mine={"a": None}, transformers_version="4.1.0")
    out, said = fixed(folder)
    for name in ("config.json", "tokenizer_config.json", "special_tokens_map.json"):
        before, after = (json.loads((one / name).read_text()) for one in (folder, out))
        changed = {key for key in before | after if before.get(key) != after.get(key)}
        assert changed and all(key in said for key in changed - {"chat_template"})
    loaded = hf.AutoTokenizer.from_pretrained(out)
    assert loaded.eos_token == END
    assert kit.chat_rows(loaded)[0]["input_ids"] == kit.chat_rows(tokenizer)[0]["input_ids"]
    assert set(hf.GenerationConfig.from_pretrained(out).eos_token_id) == {2, loaded.eos_token_id}


def test_truncation_and_padding_that_training_left_are_cleared(tmp_path, tokenizer, model):
    folder = save(tmp_path / "model", tokenizer, model)
    backend = Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    backend.enable_truncation(4), backend.enable_padding(length=40), backend.save(path)
    out, said = fixed(folder)
    served = Tokenizer.from_file(str(out / "tokenizer.json")).encode(kit.TEXTS[0]).ids
    assert served == tokenizer(kit.TEXTS[0])["input_ids"]
    assert "tokenizer.truncation" in said and "tokenizer.padding" in said


def as_bin(folder):
    for path in folder.glob("model*"):
        new = folder / f"pytorch_{path.name}".replace(".safetensors", ".bin")
        if path.suffix == ".json":
            text = path.read_text().replace(".safetensors", ".bin")
            new.write_text(text.replace('"model-', '"pytorch_model-'))
        else:
            torch.save(load_file(path), new)
        path.unlink()


@pytest.mark.parametrize("is_bin", [False, True])
@pytest.mark.parametrize("shard", ["30KB", "1GB"])
def test_growing_and_merging_touch_only_their_tensors(tmp_path, tokenizer, model, is_bin, shard):
    model.save_pretrained(base := tmp_path / "base", max_shard_size=shard)
    if is_bin:
        as_bin(base)
    adapter, lora = adapted(base, tmp_path / "adapter", tokenizer)
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(adapter)
    before = contents(tmp_path)
    assert "embedding rows: 208 -> 209" in fixed(adapter, "--merge", "--dry-run")[1]
    assert contents(tmp_path) == before
    merged = hf.AutoModelForCausalLM.from_pretrained(fixed(adapter, "--merge")[0])
    assert torch.allclose(merged(IDS).logits[..., :-1], lora(IDS).logits, atol=1e-4)
    old, new = model.state_dict(), merged.state_dict()
    changed = {key.split(".")[-2] for key in old if not torch.equal(old[key], new[key])}
    assert changed == {"q_proj", "v_proj", "embed_tokens", "lm_head"}


def test_a_merge_keeps_other_dtypes_unknown_tensors_and_both_folders_files(tmp_path, tokenizer):
    base = kit.save(tmp_path / "base", "plain")
    tensors = load_file(base / "model.safetensors")
    tensors |= {"model.norm.weight": 1 + torch.rand(32) / 1000, "mtp.weight": torch.ones(2)}
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    edit(base / "special_tokens_map.json", eos_token="<unk>")
    adapter, _ = adapted(base, tmp_path / "adapter", tokenizer)
    (base / "LICENSE").write_text("Terms"), (adapter / "notes.txt").write_text("Notes")
    out, _ = fixed(adapter, "--merge")
    after = load_file(out / "model.safetensors")
    assert {k: one.dtype for k, one in after.items()} == {k: o.dtype for k, o in tensors.items()}
    assert sum(not torch.equal(tensors[key], after[key]) for key in tensors) == 2
    assert {"LICENSE", "notes.txt"} <= contents(out).keys()
    assert hf.AutoTokenizer.from_pretrained(out).eos_token == "</s>"


@pytest.mark.parametrize("kind", ["backbone alone", "renamed", "experts"])
def test_a_merge_finds_tensors_that_transformers_renames_on_loading(tmp_path, tokenizer, kind):
    text, base, cls = kit.make_model(tokenizer).config, tmp_path / "base", hf.AutoModelForCausalLM
    lora = {"target_modules": ["q_proj"]}
    if kind == "backbone alone":
        kit.make_model(tokenizer, "gpt2").save_pretrained(base)
        tensors = load_file(base / "model.safetensors")
        bare = {key.removeprefix("transformer."): one for key, one in tensors.items()}
        save_file(bare, base / "model.safetensors", {"format": "pt"})
        lora = {"target_modules": ["c_attn", "lm_head"]}
    elif kind == "renamed":
        vision = hf.CLIPVisionConfig(**kit._CONFIGS["llama"], image_size=32)
        config = hf.LlavaConfig(vision_config=vision, text_config=text)
        cls = hf.AutoModelForImageTextToText
        cls.from_config(config).save_pretrained(base)
    else:
        sizes = {**kit._CONFIGS["llama"], "num_key_value_heads": 2, "num_local_experts": 2}
        cls.from_config(hf.MixtralConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(base)
        lora = {"target_modules": ["q_proj", "w1", "w3"]}
    settings = peft.LoraConfig(init_lora_weights=False, **lora)
    model = peft.get_peft_model(cls.from_pretrained(base), settings).eval()
    out, _ = fixed(save(tmp_path / "adapter", tokenizer, model), "--merge")
    assert torch.allclose(cls.from_pretrained(out)(IDS).logits, model(IDS).logits, atol=1e-4)
    before, after = (load_file(one / "model.safetensors") for one in (base, out))
    assert kind == "backbone alone" or before.keys() == after.keys()


def test_an_adapter_that_would_be_lost_is_not_merged(tmp_path, tokenizer):
    adapter, _ = adapted(kit.save(tmp_path / "base", "plain"), tmp_path / "adapter", tokenizer)
    tensors = load_file(path := adapter / "adapter_model.safetensors")
    save_file({key.replace(".layers.", ".text.layers."): one for key, one in tensors.items()}, path)
    status, _, errors = kit.run("fix", adapter, "--merge", "--out", tmp_path / "out")
    assert (status, "no place for" in errors, (tmp_path / "out").exists()) == (2, True, False)


@pytest.mark.parametrize(
    "settings",
    [
        peft.LoraConfig(task_type="CAUSAL_LM", layer_replication=[[0, 1], [0, 1]]),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
)
def test_an_adapter_that_the_base_has_no_weights_for_is_not_merged(tmp_path, tokenizer, settings):
    base = hf.AutoModelForCausalLM.from_pretrained(kit.save(tmp_path / "base", "plain"))
    adapter = save(tmp_path / "adapter", tokenizer, peft.get_peft_model(base, settings))
    status, _, errors = kit.run("fix", adapter, "--merge", "--out", tmp_path / "out")
    assert (status, "cannot be merged" in errors, (tmp_path / "out").exists()) == (2, True, False)
    fixed(adapter)


def test_a_broken_file_is_named(tmp_path):
    (kit.save(tmp_path / "model", "plain") / "generation_config.json").write_text("{")
    status, _, errors = kit.run("fix", tmp_path / "model", "--out", tmp_path / "out")
    assert (status, "generation_config.json" in errors) == (2, True)
    assert os.listdir(tmp_path) == ["model"]


def test_links_are_followed_and_never_written_through(tmp_path):
    blobs, folder = kit.save(tmp_path / "blobs", "llama2", pad_token="[PAD]"), tmp_path / "model"
    folder.mkdir()
    for path in blobs.iterdir():
        (folder / path.name).symlink_to(f"../blobs/{path.name}")
    (folder / "dangling").symlink_to("nowhere"), (folder / "loop").symlink_to("..")
    (folder / ".git").mkdir()
    before = contents(blobs)
    assert fixed(folder, "--dry-run")[1].count("left out") == 3
    out, _ = fixed(folder)
    assert contents(blobs) == before
    assert not any(path.is_symlink() for path in out.iterdir())
    assert hf.AutoModelForCausalLM.from_pretrained(out).config.vocab_size == 208


def test_the_current_folder_is_filled_in_place(tmp_path, monkeypatch):
    folder = kit.save(tmp_path / "model", "plain")
    (tmp_path / "here").mkdir(), monkeypatch.chdir(tmp_path / "here")
    assert kit.run("fix", folder, "--out", ".")[0] == 0
    assert sorted(os.listdir(".")) == sorted(os.listdir(folder))


def test_a_fixed_adapter_can_be_moved_and_fixed_again(tmp_path):
    tokenizer = with_own_turn_end(kit.make_tokenizer())
    base = save(tmp_path / "base", tokenizer, kit.make_model(tokenizer))
    adapter, model = adapted(base, tmp_path / "adapter", tokenizer)
    out, said = fixed(adapter)
    assert "No Modelfile was written" in said and "pass --merge" in said
    moved = out.rename(tmp_path / "moved")
    shutil.rmtree(base)
    status, _, errors = kit.run("check", moved, "--fail-on", "warning")
    assert (status, f"to {moved / 'base'}" in errors) == (0, True)
    again, _ = fixed(moved)
    assert differing(moved, again) == {"adapter_config.json"}
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(again)
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)
    assert all(one["ends_turns"] for one in asked("check", again)[1]["runtimes"].values())
    shutil.rmtree(again)
    assert "base" not in os.listdir(fixed(moved, "--merge")[0])


def test_a_model_with_code_of_its_own_keeps_it(tmp_path, monkeypatch):
    monkeypatch.setattr(hf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = kit.save(tmp_path / "model", "llama2", pad_token="[PAD]")
    code = "from transformers import LlamaForCausalLM\nclass Mine(LlamaForCausalLM): pass\n"
    (folder / "mine.py").write_text(code)
    edit(folder / "config.json", auto_map={"AutoModelForCausalLM": "mine.Mine"})
    out, _ = fixed(folder, "--trust-remote-code")
    loaded = hf.AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)
    assert (type(loaded).__name__, loaded.config.vocab_size) == ("Mine", 208)


@pytest.mark.parametrize(("release", "is_lost"), [("5.4.0", 0), ("5.12.1", 1), ("5.13.0", 0)])
def test_releases_that_drop_modules_to_save_are_named(tmp_path, monkeypatch, release, is_lost):
    monkeypatch.setattr("safepad.checks.shipped.version", lambda _: release)
    base, tokenizer = kit.save(tmp_path / "base", "plain"), kit.make_tokenizer()
    adapter, _ = adapted(base, tmp_path / "adapter", tokenizer, modules_to_save=["lm_head"])
    assert ("Not cured: weights-mismatch" in fixed(adapter)[1]) == is_lost
    shutil.rmtree(tmp_path / "adapter-fixed")
    assert "Not cured" not in fixed(adapter, "--merge")[1]


def test_no_modelfile_is_written_for_a_template_that_ollama_cannot_follow(tmp_path):
    numbered = kit.chat_template("<|im_start|>{{ loop.index }} %s\n", "<|im_end|>")
    out, said = fixed(kit.save(tmp_path / "model", "qwen", chat_template=numbered))
    assert "No Modelfile was written" in said and not (out / "Modelfile").exists()


@pytest.mark.parametrize(("bos", "is_named"), [("", True), ("<bos>", False)])
def test_a_bos_that_ollama_adds_and_the_template_lacks_is_named(tmp_path, bos, is_named):
    template = kit.chat_template("<start_of_turn>%s\n", "<end_of_turn>\n", bos=bos)
    folder = kit.save(tmp_path / "model", "gemma", chat_template=template)
    edit(folder / "tokenizer_config.json", add_bos_token=True)
    out, said = fixed(folder)
    assert ("it puts '<bos>' first" in said) == is_named
    assert "<bos>" not in (out / "Modelfile").read_text()


def test_the_users_own_modelfile_and_checkpoints_are_left_alone(tmp_path):
    folder = kit.save(tmp_path / "model", "qwen")
    kit.save(folder / "checkpoint-1", "qwen")
    (folder / "Modelfile").write_text("FROM .")
    out, said = fixed(folder)
    assert differing(folder, out) - {"config.json"} == {"Modelfile.safepad"}
    assert "FROM ./model.safetensors" in (out / "Modelfile.safepad").read_text()
    assert "not repaired: checkpoint-1" in said


@pytest.mark.downloads
def test_a_hub_id(tmp_path):
    status, said, errors = kit.run("fix", kit.SMOL, "--out", tmp_path / "out", "--dry-run")
    assert (status, "tokenizer.pad_token" in said, "embedding" in said) == (0, True, False), errors
