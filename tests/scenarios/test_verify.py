"""`verify` on models that were trained each wrong way, and on their sound twins."""

import copy
import json
import shlex

import accelerate
import peft
import pytest
import torch
import transformers as hf
from kit_verify import END, QUESTIONS, as_options, asked, codes, save, train, with_own_turn_end
from tokenizers import processors

import kit
import safepad
from safepad.model.tokens import Tokens
from safepad.read.text import encode_prompt
from safepad.verifying.generating import StopMarkers, generate
from safepad.verifying.generations import End

pytestmark = pytest.mark.xdist_group("verify")


@pytest.fixture(scope="module")
def sound():
    """A chat model whose turns end on END, at which its generation config stops."""
    tokenizer = with_own_turn_end(kit.make_tokenizer("qwen", eos_token="<|endoftext|>"))
    model = kit.make_model(tokenizer)
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(["<|endoftext|>", END])
    return tokenizer, train(tokenizer, model, kit.chat_rows(tokenizer), steps=150)


@pytest.fixture
def unconfigured(sound):
    tokenizer, model = copy.deepcopy(sound)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    return tokenizer, model


def trained_on(texts, family="plain", steps=80):
    tokenizer = kit.make_tokenizer(family)
    rows = [dict(tokenizer(text)) for text in texts]
    stock = hf.DataCollatorForSeq2Seq(tokenizer)
    rows = [{**row, "labels": row["input_ids"]} for row in rows]
    return tokenizer, train(tokenizer, kit.make_model(tokenizer), rows, stock, steps)


def verified(pair, **options):
    return safepad.verify(pair[1], pair[0], **({"prompts": QUESTIONS} | options))


def follow(command, folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert kit.run(*shlex.split(command)[1:])[0] == 0
    return folder / "fixed"


def test_a_sound_model_passes_and_is_left_as_it_was(sound):
    tokenizer, model = copy.deepcopy(sound)
    model.train()
    before = copy.deepcopy(model), model.generation_config.to_dict(), torch.get_rng_state()
    report = safepad.verify(model, tokenizer, dataset=[{"messages": chat} for chat in kit.CHATS])
    assert (report.findings, report.complete, report.measures["stop_rate"]) == ([], True, 1)
    assert report.measures["stop_prob"] > 0.9
    assert f"16 of 16 samples stopped, on {END!r}" in str(report)
    assert f".{END}" in str(report) and "&lt;|end_of_turn|&gt;" in report._repr_html_()
    assert all(module.training for module in model.modules())
    assert kit.same_weights(model, before[0]) and model.generation_config.to_dict() == before[1]
    assert torch.equal(torch.get_rng_state(), before[2])


def test_a_plain_word_is_no_header_where_bos_opens_each_turn():
    """SmolLM2's BOS is <|im_start|>, which leaves only "user" of its header."""
    tokenizer = kit.make_tokenizer("qwen", bos_token="<|im_start|>")
    tokens = Tokens(tokenizer, tokenizer.family_stops)
    markers, prompt = (
        StopMarkers(tokens, tokens.configured),
        encode_prompt(tokens, kit.CHATS[0][:1]),
    )
    for text, end in [
        ("The user is red.<|im_end|>", End.STOPPED),
        ("Red.<|im_start|>", End.NEXT_TURN),
    ]:
        answer = markers.answer_to(prompt)
        for token in tokenizer(text)["input_ids"]:
            assert answer.end is None
            answer.add(markers.token(token))
        assert (answer.end, answer.result().stray_tokens) == (end, ())


def test_the_seed_is_fixed(tokenizer, model):
    one, other = (verified((tokenizer, model), max_new_tokens=6) for _ in range(2))
    assert one.samples == other.samples
    assert one.samples[0]["text"] != one.samples[8]["text"]


def test_a_stop_that_is_not_configured_needs_only_fix(unconfigured, tmp_path, monkeypatch):
    folder = save(tmp_path / "my model", *unconfigured)
    status, report = asked("verify", folder, *as_options(QUESTIONS))
    assert (status, codes(report)) == (1, {"stop-not-configured": "error"})
    assert "No training is needed" in report["findings"][0]["message"]
    assert max(one["tokens"] for one in report["samples"]) < 30
    fixed = follow(report["findings"][0]["fix"], tmp_path, monkeypatch)
    status, report = asked("verify", fixed, *as_options(QUESTIONS))
    assert (status, report["findings"], report["measures"]) == (0, [], {"stop_rate": 1})


def test_the_remedy_for_a_model_in_memory(unconfigured):
    exec(kit.finding(verified(unconfigured), "stop-not-configured").fix, {"model": unconfigured[1]})
    assert verified(unconfigured).findings == []


def test_a_stop_token_that_no_template_shows(unconfigured, tmp_path, monkeypatch):
    tokenizer, model = unconfigured
    prompt = tokenizer.decode(encode_prompt(Tokens(tokenizer), kit.CHATS[0][:1]))
    tokenizer.chat_template = None
    _, report = asked("verify", save(tmp_path / "model", tokenizer, model), "--prompt", prompt)
    assert report["findings"][0]["fix"].endswith(f"--stop '{END}'")
    fixed = follow(report["findings"][0]["fix"], tmp_path, monkeypatch)
    assert asked("verify", fixed, "--prompt", prompt)[1]["findings"] == []
    assert asked("check", fixed)[1]["runtimes"]["llama.cpp"]["stop_tokens"][-1] == END


def test_an_adapter_is_judged_as_it_is_loaded(unconfigured, sound, tmp_path, monkeypatch):
    tokenizer = unconfigured[0]
    base = hf.AutoModelForCausalLM.from_pretrained(save(tmp_path / "base", *unconfigured))
    base.generation_config = copy.deepcopy(sound[1].generation_config)
    adapter = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM"))
    for name, weight in adapter.named_parameters():
        if "lora_B" in name:
            weight.data.fill_(1e-4)  # An adapter that was never trained has a finding of its own.
    in_memory = verified((tokenizer, adapter))
    assert (kit.faults(in_memory), in_memory.measures["stop_rate"]) == (
        {"stop-not-configured": "warning"},
        1,
    )
    report = safepad.verify(save(tmp_path / "adapter", tokenizer, adapter), prompts=QUESTIONS)
    assert kit.faults(report) == {"stop-not-configured": "error"}
    fixed = follow(report.findings[0].fix, tmp_path, monkeypatch)
    assert safepad.verify(fixed, prompts=QUESTIONS).findings == []


def test_masked_eos_is_named_and_repair_cures_it():
    reports = []
    for repairs in (False, True):
        tokenizer = kit.make_tokenizer("llama2", pad_token="</s>")
        model, settings = kit.make_model(tokenizer), {"max_steps": 120, "learning_rate": 1e-2}
        stock = kit.lm_collator(tokenizer)
        trainer = kit.make_trainer(tokenizer, model, kit.ended(tokenizer), stock, **settings)
        if repairs:
            safepad.repair(trainer)
        trainer.train()
        reports += [
            verified((tokenizer, model)),
            safepad.verify(model, tokenizer, dataset=kit.COMPLETIONS, max_new_tokens=32),
        ]
    for report in reports[:2]:
        assert kit.faults(report) == {"not-stopping": "error"}
        assert "(stop-masked). It can be taught to stop" in report.findings[0].message
        assert report.findings[0].fix.startswith(
            "save the model, then run: safepad fix MODEL --data"
        )
        assert "safepad.repair(trainer)" in report.findings[0].fix
    assert reports[1].measures["stop_prob"] < 0.01 < 0.9 < reports[3].measures["stop_prob"]
    assert reports[2].findings == reports[3].findings == []


def test_the_first_remedy_of_not_stopping_needs_no_training(tmp_path, monkeypatch):
    folder, data = save(tmp_path / "model", *trained_on(kit.TEXTS)), tmp_path / "FILE.jsonl"
    data.write_text("\n".join(map(json.dumps, kit.COMPLETIONS)))
    status, report = asked("verify", folder, "--data", data, "--max-new-tokens", 32)
    assert (status, codes(report)) == (1, {"not-stopping": "error"})
    command = report["findings"][0]["fix"].partition(";")[0].replace("FILE", data.name)
    assert asked("verify", follow(command, tmp_path, monkeypatch), "--data", data)[0] == 0


@pytest.mark.parametrize(
    ("family", "form"),
    [
        ("plain", "Question: {}\nAnswer:{}\n"),
        ("qwen", "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}\n"),
    ],
)
def test_an_invented_turn_ends_the_sample(family, form):
    texts = [form.format(*pair) * 2 for pair in kit.PAIRS]
    prompts = [form.format(question, "")[:-1] for question in QUESTIONS]
    report = verified(trained_on(texts, family, steps=120), prompts=prompts)
    assert kit.faults(report) == {"not-stopping": "error"}
    assert "invented the next turn" in report.findings[0].message
    assert sorted(one["tokens"] for one in report.samples)[8] < 30


def test_a_stop_row_that_lora_left_untrained_is_named():
    tokenizer = kit.make_tokenizer("qwen")
    model = kit.make_model(tokenizer)
    model.lm_head.weight.data[:4] = 0
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    train(tokenizer, model, kit.chat_rows(tokenizer), steps=10)
    rows = [{"messages": chat} for chat in kit.CHATS]
    report = safepad.verify(model, tokenizer, dataset=rows, max_new_tokens=20)
    assert "(token-untrained)" in kit.finding(report, "not-stopping").message


def test_a_generation_config_that_forbids_the_stop_needs_no_training(sound):
    tokenizer, model = copy.deepcopy(sound)
    model.generation_config.suppress_tokens = model.generation_config.eos_token_id
    found = kit.finding(verified((tokenizer, model)), "not-stopping")
    assert (found.severity, "taught" in found.message) == ("error", False)
    exec(found.fix, {"model": model})
    assert verified((tokenizer, model)).findings == []


def test_prompts_that_end_in_eos_get_empty_answers(tmp_path, monkeypatch):
    tokenizer, model = trained_on([f"{text}</s></s>" for text in kit.TEXTS])
    assert verified((tokenizer, model)).findings == []
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    report = safepad.verify(save(tmp_path / "model", tokenizer, model), prompts=QUESTIONS)
    assert kit.faults(report) == {"stops-at-once": "error"}
    assert "(prompt-ends-in-stop)" in report.findings[0].message
    fixed = follow(report.findings[0].fix, tmp_path, monkeypatch)
    assert safepad.verify(fixed, prompts=QUESTIONS).findings == []
    assert hf.AutoTokenizer.from_pretrained(fixed)("a")["input_ids"][0] == 1


@pytest.mark.parametrize(
    ("ending", "cause"), [("<pad>" * 30, "pad-in-loss"), ("<unk></s>", "unk-heavy")]
)
def test_special_tokens_in_the_answers(ending, cause):
    report = verified(trained_on([text + ending for text in kit.TEXTS]))
    assert kit.faults(report) == {"special-in-output": "error"}
    assert cause in report.findings[0].message


def test_a_long_winded_answer_cannot_be_told_until_the_limit_is_raised():
    story = " " + " ".join(dict.fromkeys(" ".join([*kit.THINGS, *kit.COLOURS]).split()))
    pair = trained_on([f"{question}{story}</s>" for question in QUESTIONS])
    report = verified(pair, max_new_tokens=16)
    (note,) = report.findings
    assert (report.ok, note.severity, "cannot be told" in note.message) == (True, "info", True)
    assert note.fix.startswith("pass max_new_tokens=64") and not report.complete
    report = verified(pair, max_new_tokens=64)
    assert (report.findings, report.complete) == ([], True)


def test_a_reasoning_model_gets_room_to_think(monkeypatch):
    tokenizer = kit.make_tokenizer("qwen")
    tokenizer.add_tokens(["<think>", "</think>"])
    thought = "<think>" + " ".join(kit.THINGS) + "</think>"
    chats = [[user, {**reply, "content": thought + reply["content"]}] for user, reply in kit.CHATS]
    model = train(tokenizer, kit.make_model(tokenizer), kit.chat_rows(tokenizer, chats), steps=120)
    monkeypatch.setattr("safepad.verifying.questions.NEW_TOKENS", 12)
    report = verified((tokenizer, model))
    assert (report.findings, min(one["tokens"] for one in report.samples) > 12) == ([], True)
    assert verified((tokenizer, model), max_new_tokens=12).ok


@pytest.mark.parametrize("family", ["phi3", "gpt-oss", "glm"])
def test_other_ways_to_end_a_turn_pass(family):
    tokenizer = kit.make_tokenizer(family)
    chats = [chat * 2 if family == "glm" else chat for chat in kit.CHATS]
    model = train(tokenizer, kit.make_model(tokenizer), kit.chat_rows(tokenizer, chats))
    if family == "phi3":  # It writes <|end|>, a newline and then EOS, at which it stops.
        model.generation_config.eos_token_id = tokenizer.eos_token_id
    report = safepad.verify(model, tokenizer, dataset=[{"messages": chat} for chat in kit.CHATS])
    assert (report.findings, report.measures["stop_prob"] > 0.9) == ([], True)


@pytest.mark.parametrize("ends", [True, False])
def test_an_encoder_decoder(tokenizer, ends):
    rows = kit.seq2seq_rows(tokenizer)
    rows = [{**row, "labels": row["labels"][1:] + [2] * ends} for row in rows]
    model = train(
        tokenizer, kit.make_model(tokenizer, "t5"), rows, hf.DataCollatorForSeq2Seq(tokenizer)
    )
    report = safepad.verify(model, tokenizer, dataset=rows, max_new_tokens=40)
    assert kit.faults(report).get("not-stopping") == (None if ends else "error")
    assert (report.ok, report.measures["stop_prob"] > 0.05) == (ends, ends)


def test_every_form_of_row_has_its_end_found(sound):
    tokenizer, model = sound
    texts = [tokenizer.apply_chat_template(chat, tokenize=False) for chat in kit.CHATS]
    forms = [
        [{"prompt": chat[:1], "completion": chat[1:]} for chat in kit.CHATS],
        [{"prompt": chat[:1], "chosen": chat[1:], "rejected": chat[1:]} for chat in kit.CHATS],
        [
            {"conversations": [{"from": t["role"], "value": t["content"]} for t in c]}
            for c in kit.CHATS
        ],
        kit.as_dataset(kit.chat_rows(tokenizer)).with_format("torch"),
        iter(texts),
    ]
    for rows in forms:
        report = safepad.verify(model, tokenizer, dataset=rows, samples=4)
        assert (report.findings, report.measures["stop_prob"] > 0.9) == ([], True)
        assert report.samples[0]["prompt"].endswith("assistant\n")


def test_the_command_reads_data_and_writes_a_page(sound, tmp_path):
    folder, data, page = save(tmp_path / "model", *sound), tmp_path / "a.jsonl", tmp_path / "a.html"
    data.write_text("\n".join(json.dumps({"messages": chat}) for chat in kit.CHATS))
    status, out, _ = kit.run("verify", folder, "--data", data, "--samples", 3, "--html", page)
    assert (status, out.count(f".{END}")) == (0, 3)
    assert "3 of 3 samples stopped" in out and "stop probability" in out
    assert page.read_text("utf-8").count("stopped (") == 3


@pytest.fixture
def greedy(monkeypatch):
    monkeypatch.setattr("safepad.verifying.generating._TOP_K", 1)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bloom"])
def test_a_batch_that_shrinks_writes_what_single_rows_do(tokenizer, kind, greedy):
    model, tokens = kit.make_model(tokenizer, kind), Tokens(tokenizer)
    for weight in model.parameters():
        weight.data *= 8
    prompts = [encode_prompt(tokens, question) for question in QUESTIONS]
    options = {"stops": range(2, 200, 9), "max_new_tokens": 20}
    alone = [generate(model, tokens, [prompt], **options)[0] for prompt in prompts]
    sizes = []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: sizes.append(len(ids[0])))
    assert generate(model, tokens, prompts * 2, **options) == alone * 2
    assert End.STOPPED in {one.end for one in alone}
    assert (sizes[0] <= 8, sizes[1], sizes[-1] <= 8) == (True, 16, True)


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize(
    ("kind", "is_shared"), [("llama", True), ("gpt2", True), ("bloom", False), ("gemma2", False)]
)
def test_a_start_that_prompts_share_is_read_once(tokenizer, kind, is_shared, copies, greedy):
    model, tokens = kit.make_model(tokenizer, kind, num_key_value_heads=2), Tokens(tokenizer)
    for weight in model.parameters():
        weight.data *= 8
    prompts = [encode_prompt(tokens, f"{kit.TEXTS[0] * 2} {question}") for question in QUESTIONS]
    options = {"stops": range(2, 200, 9), "max_new_tokens": 12}
    alone = [generate(model, tokens, [prompt], **options)[0] for prompt in prompts]
    read = []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].shape))
    assert generate(model, tokens, prompts * copies, **options) == alone * copies
    first_of_several = next(width for rows, width in read if rows > 1)
    assert (first_of_several < 16) is is_shared


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_are_never_drawn_from(tokenizer, model, value, monkeypatch):
    monkeypatch.delattr(torch, "multinomial")
    model.lm_head.register_forward_hook(
        lambda _, __, logits: logits.index_fill(-1, torch.tensor([9]), value)
    )
    with pytest.raises(ValueError, match="logits are not finite"):
        verified((tokenizer, model))


def test_offloaded_weights_give_the_same_answers(sound, tmp_path):
    tokenizer, model = copy.deepcopy(sound)
    accelerate.disk_offload(model, tmp_path, execution_device=torch.device("cpu"))
    assert model.get_input_embeddings().weight.is_meta
    rows = [{"messages": chat} for chat in kit.CHATS]
    here, there = (safepad.verify(one, tokenizer, dataset=rows) for one in (sound[1], model))
    assert (there.samples, there.measures) == (here.samples, here.measures)


def test_sharded_weights_are_refused_before_a_forward_pass(tokenizer, model):
    model.lm_head.weight.ds_id = 0  # ZeRO-3 marks each weight that it has split in this way.
    with pytest.raises(ValueError, match="Save the model, and verify its folder"):
        verified((tokenizer, model))


def test_bad_input_names_its_cause(tokenizer, model, tmp_path):
    classifier = kit.make_model(tokenizer, head="SequenceClassification")
    short = kit.make_model(tokenizer, "gpt2")
    for arguments, options, cause in [
        ((model,), {}, "needs its tokenizer"),
        ((model, tokenizer), {}, "no chat template"),
        ((model, tokenizer), {"samples": 0}, "samples is 0"),
        ((model, tokenizer), {"prompts": [[{"from": "human", "value": "Hi"}]]}, "'role'"),
        ((model, tokenizer), {"dataset": []}, "empty"),
        ((model, tokenizer), {"dataset": [{"label": 1}]}, "holds no prompt"),
        ((model, tokenizer), {"dataset": {"train": []}}, "one split"),
        ((model, tokenizer), {"prompts": [kit.CHATS[0][:1]]}, "Cannot encode"),
        ((short, tokenizer), {"prompts": ["sky " * 99]}, "too long"),
        ((classifier, tokenizer), {"prompts": "Hi"}, "does not answer text"),
    ]:
        with pytest.raises(ValueError, match=cause):
            safepad.verify(*arguments, **options)
    folder = save(tmp_path / "model", tokenizer, model)
    for arguments, cause in [
        ([folder], "--prompt or --data"),
        ([folder, "--model", "x"], "is for a server"),
        ([folder, "--prompt", " "], "is empty"),
        ([tmp_path / "none"], "not a folder"),
        ([tmp_path / "model.gguf"], "llama-server"),
    ]:
        status, _, errors = kit.run("verify", *arguments)
        assert (status, cause in errors) == (2, True), errors


@pytest.mark.downloads
@pytest.mark.parametrize("name", [kit.SMOL_INSTRUCT, "google/flan-t5-small"])
def test_real_models_pass_with_no_arguments(name):
    status, report = asked("verify", name, "--fail-on", "warning")
    assert (status, report["measures"]["stop_rate"] > 0.9) == (0, True)


@pytest.mark.gpu
def test_a_saved_model_is_asked_on_the_gpu(sound, tmp_path):
    torch.cuda.reset_peak_memory_stats()
    state, before = torch.cuda.get_rng_state(), torch.cuda.max_memory_allocated()
    assert safepad.verify(save(tmp_path, *sound), prompts=QUESTIONS).findings == []
    assert torch.cuda.max_memory_allocated() > before
    assert torch.equal(torch.cuda.get_rng_state(), state)
