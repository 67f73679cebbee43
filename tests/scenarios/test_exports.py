"""Where each runtime stops, `check FILE.gguf`, and what `fix` does about both."""

import json
import shutil
import signal

import peft
import pytest
import torch
import transformers as hf
from kit_verify import END, asked, codes, save, with_own_turn_end, write_gguf
from safetensors.torch import load_file, save_file

import kit
from kit import run
from safepad.saved.checkpoint import read_checkpoint

TEMPLATE = kit.chat_template("<|turn|>%s\n", END)
SPECIAL = ["<|stop|>", "<|turn|>", END]


def stops(report):
    return {name: runtime["stop_tokens"] for name, runtime in report["runtimes"].items()}


def test_a_folder_that_llama_cpp_would_run_past_and_its_fix(tmp_path):
    tokenizer = with_own_turn_end(kit.make_tokenizer("plain"))
    model = kit.make_model(tokenizer)
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(END)
    folder, fixed = save(tmp_path / "model", tokenizer, model), tmp_path / "fixed"
    status, report = asked("check", folder, "--fail-on", "warning")
    assert (status, codes(report)["stop-not-configured"]) == (0, "info")
    assert stops(report) == {"transformers": [END], "vLLM": ["</s>", END], "llama.cpp": ["</s>"]}
    assert "llama.cpp     '</s>' (2); NOT at the end of a turn" in run("check", folder)[1]
    assert "llama.cpp stops at the tokenizer's EOS" in run("fix", folder, "--out", fixed)[1]
    report = asked("check", fixed)[1]
    assert "stop-not-configured" not in codes(report)
    assert list(stops(report).values()) == [["</s>", END]] * 3
    rendered = [
        one.apply_chat_template(kit.CHATS[0], tokenize=False)
        for one in (tokenizer, hf.AutoTokenizer.from_pretrained(fixed))
    ]
    assert rendered[0] == rendered[1] and rendered[0].startswith("</s><|turn|>")
    assert "Nothing needs repair" in run("fix", fixed, "--out", tmp_path / "again")[1]


@pytest.mark.parametrize("family", ["gemma", "phi3", "gpt-oss"])
def test_fix_keeps_the_eos_where_llama_cpp_knows_the_turns_end(tmp_path, family):
    folder = kit.save(tmp_path / "model", family)
    report = asked("check", folder)[1]
    assert [one["ends_turns"] for one in report["runtimes"].values()] == [True] * 3
    assert "eos_token:" not in run("fix", folder, "--out", tmp_path / "out", "--dry-run")[1]


@pytest.mark.parametrize(
    ("special", "template", "ids", "expected"),
    [
        (SPECIAL, TEMPLATE, {"eos": 0}, ["<|stop|>"]),
        (SPECIAL[:2], TEMPLATE, {"eos": 0}, ["<|stop|>"]),
        (SPECIAL, TEMPLATE, {"eos": 2}, None),
        (SPECIAL, TEMPLATE, {"eos": 0, "eot": 2}, None),
        (
            SPECIAL,
            "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}",
            {"eos": 0},
            None,
        ),
        (["<|stop|>", "<|im_start|>", "<|im_end|>"], kit.CHATML, {"eos": 0}, None),
    ],
)
def test_a_gguf_that_does_not_stop_gets_a_warning(tmp_path, special, template, ids, expected):
    path = write_gguf(tmp_path / "a.gguf", special, template, **ids)
    status, report = asked("check", path, "--fail-on", "warning")
    assert (status, codes(report)) == (
        (1, {"stop-not-configured": "warning"}) if expected else (0, {})
    )
    assert expected is None or stops(report) == {"llama.cpp": expected}


def test_a_gguf_that_appends_eos_to_prompts_gets_a_warning(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", SPECIAL, TEMPLATE, add_eos=True, eos=2)
    assert codes(asked("check", path)[1]) == {"prompt-ends-in-stop": "warning"}


def test_a_gguf_with_no_template_or_a_broken_one_says_what_was_not_checked(tmp_path):
    for template, reason in [(None, "no chat template"), ("{% if", "does not render")]:
        report = asked("check", write_gguf(tmp_path / "a.gguf", SPECIAL, template, eos=0))[1]
        assert (report["findings"], reason in report["skipped"][0]) == ([], True)


def test_a_split_gguf_with_a_large_vocabulary(tmp_path):
    write_gguf(tmp_path / "a.gguf", SPECIAL, TEMPLATE, size=150_000, parts=3, eos=0)
    _, second, third = sorted(tmp_path.iterdir())
    assert codes(asked("check", second)[1]) == {"stop-not-configured": "warning"}
    third.unlink()
    status, _, errors = run("check", second)
    assert (status, f"{third} does not exist" in errors) == (2, True)


def test_a_truncated_or_foreign_file_exits_with_two(tmp_path):
    whole = write_gguf(tmp_path / "a.gguf", SPECIAL, TEMPLATE, eos=2).read_bytes()
    endless = whole[:16] + b"\xff" * 8 + whole[24:]
    cut = [whole[:size] for size in (0, 3, 20, 500, 5000, len(whole) - 1)]
    for content in [*cut, endless, b"version https://git-lfs" * 9, whole[:8] + bytes(16)]:
        (tmp_path / "b.gguf").write_bytes(content)
        status, out, errors = run("check", tmp_path / "b.gguf")
        assert (status, out, "b.gguf" in errors) == (2, "", True), errors
    (tmp_path / "sha256-1234").write_bytes(whole)
    assert run("check", tmp_path / "sha256-1234")[0] == 0


def adapter_of(folder, tied=False, head="CausalLM", **lora):
    """A base model, and beside it an adapter whose weights all differ from their start."""
    tokenizer = with_own_turn_end(kit.make_tokenizer("plain"))
    save(folder / "base", tokenizer, kit.make_model(tokenizer, tie_word_embeddings=tied))
    model = getattr(hf, f"AutoModelFor{head}").from_pretrained(folder / "base")
    task = "CAUSAL_LM" if head == "CausalLM" else "SEQ_CLS"
    model = peft.get_peft_model(model, peft.LoraConfig(task_type=task, **lora)).eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    return save(folder / "adapter", tokenizer, model), model


@pytest.mark.parametrize(
    ("tied", "lora", "stays_tied"),
    [
        (False, {}, False),
        (True, {}, True),
        (True, {"modules_to_save": ["lm_head"]}, False),
        (True, {"target_modules": ["lm_head", "q_proj"]}, False),
        (True, {"target_modules": ["embed_tokens"]}, False),
        (True, {"trainable_token_indices": [20]}, True),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("error:Input and output embeddings are no longer tied")
def test_merge_writes_one_model_with_the_adapters_logits(tmp_path, tied, lora, stays_tied):
    (adapter, model), out = adapter_of(tmp_path, tied, **lora), tmp_path / "out"
    assert run("fix", adapter, "--out", out, "--merge")[0] == 0
    assert not (out / "adapter_config.json").exists() and not (out / "base").exists()
    loaded, ids = hf.AutoModelForCausalLM.from_pretrained(out), torch.tensor([[1, 20, 30]])
    assert torch.allclose(loaded(ids).logits, model(ids).logits, atol=1e-4)
    assert loaded.config.tie_word_embeddings == stays_tied
    assert all(END in tokens for tokens in stops(asked("check", out)[1]).values())


def test_merge_onto_a_4_bit_base_writes_a_plain_model(tmp_path, tokenizer):
    pytest.importorskip("bitsandbytes")
    plain, out = save(tmp_path / "plain", tokenizer, kit.make_model(tokenizer)), tmp_path / "out"
    options = {"quantization_config": hf.BitsAndBytesConfig(load_in_4bit=True), "dtype": "auto"}
    quantized = hf.AutoModelForCausalLM.from_pretrained(plain, **options)
    folder = save(tmp_path / "base", tokenizer, quantized)
    base = hf.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    model = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False)).train()
    status, _, errors = run("fix", save(tmp_path / "a", tokenizer, model), "--out", out, "--merge")
    assert status == 0, errors
    assert "quantization_config" not in json.loads((out / "config.json").read_text())
    merged, ids = hf.AutoModelForCausalLM.from_pretrained(out), torch.tensor([[1, 20, 30]])
    assert torch.allclose(merged(ids).logits, model(ids).logits, atol=1e-3)


def test_fix_keeps_a_sentencepiece_model_and_lists_the_tokens_past_its_end(tmp_path):
    tokenizer, out = with_own_turn_end(kit.make_tokenizer("plain")), tmp_path / "out"
    folder = save(tmp_path / "model", tokenizer, kit.make_model(tokenizer))
    (folder / "tokenizer.model").write_bytes(b"pieces")
    assert run("fix", folder, "--out", out)[0] == 0
    assert (out / "tokenizer.model").read_bytes() == b"pieces"
    listed = json.loads((out / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    last = listed[str(tokenizer.convert_tokens_to_ids(END))]
    assert (last["content"], last["special"]) == (END, True)
    assert hf.AutoTokenizer.from_pretrained(out).get_vocab() == tokenizer.get_vocab()


def test_merge_of_a_classifier_and_of_what_is_no_adapter(tmp_path):
    (adapter, model), out = adapter_of(tmp_path, head="SequenceClassification"), tmp_path / "out"
    assert "Leave out --merge" in run("fix", tmp_path / "base", "--out", out, "--merge")[2]
    assert "is no token" in run("fix", adapter, "--out", out, "--stop", "<|none|>")[2]
    assert run("fix", adapter, "--out", out, "--merge")[0] == 0
    loaded, ids = (
        hf.AutoModelForSequenceClassification.from_pretrained(out),
        torch.tensor([[1, 20]]),
    )
    assert torch.allclose(loaded(ids).logits, model(ids).logits, atol=1e-4)


@pytest.mark.parametrize("files", [["config.json"], ["config.json", "model.safetensors"]])
def test_a_config_beside_an_adapter_counts_where_loaders_read_it(tmp_path, files):
    adapter, model = adapter_of(tmp_path)
    for name in files:
        (adapter / name).write_bytes((tmp_path / "base" / name).read_bytes())
    (adapter / "generation_config.json").write_text('{"eos_token_id": [2, 77]}')
    loader = hf.AutoModelForCausalLM if len(files) > 1 else peft.AutoPeftModelForCausalLM
    stock = loader.from_pretrained(adapter).generation_config.eos_token_id
    predicted = asked("check", adapter)[1]["runtimes"]["transformers"]["stop_ids"]
    assert predicted == (stock if isinstance(stock, list) else [stock])
    assert run("fix", adapter, "--out", tmp_path / "out", "--merge")[0] == 0
    merged, ids = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), torch.tensor([[1, 20]])
    assert torch.allclose(merged(ids).logits, model(ids).logits, atol=1e-4)


def test_a_hub_adapter_takes_its_bases_tokenizer_and_pinned_revision(tmp_path, monkeypatch):
    adapter, _ = adapter_of(tmp_path, modules_to_save=["lm_head"])
    pinned, latest = "a" * 40, "b" * 40
    config = json.loads((adapter / "adapter_config.json").read_text())
    config |= {"base_model_name_or_path": "me/base", "revision": pinned}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    for name, commit, source, pattern in [
        ("adapter", latest, adapter, "adapter_*"),
        ("base", pinned, tmp_path / "base", "*"),
        ("base", latest, kit.save(tmp_path / "later", "qwen"), "*"),
    ]:
        repo = tmp_path / "hub" / f"models--me--{name}"
        for folder in (repo / "snapshots" / commit, repo / "refs"):
            folder.mkdir(parents=True, exist_ok=True)
        (repo / "refs" / "main").write_text(commit)
        for path in source.glob(pattern):
            (repo / "snapshots" / commit / path.name).write_bytes(path.read_bytes())
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(hf.utils.hub, "TRANSFORMERS_CACHE", str(tmp_path / "hub"), raising=False)
    saved = read_checkpoint("me/adapter", offline=True)
    assert saved.tokenizer().eos_token == "</s>"
    assert (saved.describe().stop_ids, saved.adapter_rows()) == ((2,), saved.config.vocab_size)


def test_fix_keeps_an_adapters_revision_and_a_processors_template(tmp_path):
    (adapter, _), out = adapter_of(tmp_path, revision="v1"), tmp_path / "out"
    template = (adapter / "chat_template.jinja").read_text()
    (adapter / "chat_template.jinja").unlink()
    (adapter / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert run("fix", adapter, "--out", out)[0] == 0
    assert json.loads((out / "adapter_config.json").read_text())["revision"] == "v1"
    copied = json.loads((out / "chat_template.json").read_text())["chat_template"]
    assert copied == '{%- set eos_token = "</s>" %}\n' + template
    assert (
        len(peft.AutoPeftModelForCausalLM.from_pretrained(out).generation_config.eos_token_id) == 2
    )


def test_fix_keeps_the_tensors_that_transformers_drops_in_silence(tmp_path, tokenizer):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_experts": 0, "intermediate_size": 16}
    config = hf.Qwen3NextConfig(vocab_size=len(tokenizer), layer_types=["full_attention"], **sizes)
    folder = save(tmp_path / "model", tokenizer, hf.Qwen3NextForCausalLM(config))
    tensors = load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.zeros(2)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert run("fix", folder, "--out", tmp_path / "out")[0] == 0
    assert load_file(tmp_path / "out" / "model.safetensors").keys() == tensors.keys()


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="there is no SIGHUP")
@pytest.mark.parametrize(("handler", "status"), [(signal.SIG_DFL, 129), (signal.SIG_IGN, 0)])
def test_a_hangup_leaves_nothing_behind_unless_it_is_ignored(
    tmp_path, monkeypatch, handler, status
):
    folder, original = kit.save(tmp_path / "model", "llama3"), shutil.copyfile

    def hang_up(*arguments):
        assert signal.getsignal(signal.SIGHUP) is not signal.SIG_DFL
        signal.raise_signal(signal.SIGHUP)
        original(*arguments)

    monkeypatch.setattr(shutil, "copyfile", hang_up)
    before = signal.signal(signal.SIGHUP, handler)
    try:
        assert run("fix", folder, "--out", tmp_path / "out")[0] == status
    finally:
        assert signal.signal(signal.SIGHUP, before) is handler
    assert {path.name for path in tmp_path.iterdir()} == ({"model"} if status else {"model", "out"})
