"""`safepad fix --data` teaches a trained model to stop."""

import copy
import functools
import json
import random

import peft
import pytest
import torch
import transformers as hf
from kit_verify import save
from safetensors.torch import load_file

import kit
from safepad.model.tokens import Tokens
from safepad.repairing.fixing.endings import Answer, answers_in, read_positions


@functools.cache
def trained(family, kind="llama", tied=False, masked=True):
    """Masked, it is taught to go on after the answer, as a base model would by itself."""
    tokenizer = kit.make_tokenizer(family)
    own = {"gemma2": {"head_dim": 16, "num_key_value_heads": 2}, "cohere": {"logit_scale": 1.0}}
    model = kit.make_model(tokenizer, kind, tie_word_embeddings=tied, **own.get(kind, {}))
    rows = kit.chat_rows(tokenizer) if tokenizer.chat_template else kit.ended(tokenizer)
    batch = tokenizer.pad(rows, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    if masked:
        labels[labels == Tokens(tokenizer).reply_end] = -100
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(50):
        model(**batch, labels=labels).loss.backward()
        optimizer.step(), optimizer.zero_grad()
    return tokenizer, model.eval()


def data(folder, rows):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "rows.jsonl"


def fix(folder, rows, *options):
    out = folder.with_name("fixed")
    return out, *kit.run("fix", folder, "--data", data(folder.parent, rows), "--out", out, *options)


def prompt_of(tokenizer, number):
    if not tokenizer.chat_template:
        return torch.tensor([tokenizer(kit.PAIRS[number][0])["input_ids"]])
    options = {"add_generation_prompt": True, "return_dict": True, "return_tensors": "pt"}
    return tokenizer.apply_chat_template(kit.CHATS[number][:1], **options)["input_ids"]


def whole_answers(folder):
    """Of four answers by stock code, how many stop after their first full stop."""
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    model, whole = hf.AutoModelForCausalLM.from_pretrained(folder), 0
    for number in range(4):
        prompt = prompt_of(tokenizer, number)
        new = model.generate(prompt, max_new_tokens=20)[0, prompt.shape[1] :]
        text = tokenizer.decode(new, skip_special_tokens=True)
        whole += len(new) < 20 and text.count(".") == 1 and text.endswith(".")
    return whole


CHATS = [{"messages": chat} for chat in kit.CHATS]
TEXTS = [{"text": text} for text in kit.TEXTS]


@pytest.mark.parametrize(
    ("family", "tied", "dtype", "rows"),
    [
        ("plain", False, torch.float32, kit.COMPLETIONS),
        ("plain", False, torch.float16, TEXTS),
        ("qwen", True, torch.bfloat16, CHATS),
    ],
)
def test_one_row_changes_and_the_model_stops(tmp_path, family, tied, dtype, rows):
    tokenizer, model = trained(family, tied=tied)
    folder = save(tmp_path / "model", tokenizer, copy.deepcopy(model).to(dtype))
    out, status, said, errors = fix(folder, rows)
    assert (status, whole_answers(folder), whole_answers(out)) == (0, 0, 4), said + errors
    assert "0 of 16  16 of 16" in said
    assert {one.dtype for one in load_file(out / "model.safetensors").values()} == {dtype}
    before, after = (hf.AutoModelForCausalLM.from_pretrained(one) for one in (folder, out))
    prompt = prompt_of(tokenizer, 0)
    changed = (before(prompt).logits != after(prompt).logits).any(1).nonzero()[:, 1]
    assert changed.tolist() == [tokenizer.eos_token_id]


def test_gemma_stays_tied_since_its_converter_takes_no_other_head(tmp_path):
    tokenizer, model = trained("gemma", "gemma2", tied=True)
    out, status, said, errors = fix(save(tmp_path / "model", tokenizer, model), CHATS)
    assert (status, whole_answers(out)) == (0, 4), said + errors
    after = hf.AutoModelForCausalLM.from_pretrained(out)
    changed = (after.lm_head.weight != model.lm_head.weight).any(1).nonzero().flatten().tolist()
    assert (after.config.tie_word_embeddings, changed) == (True, [tokenizer.eos_token_id])


def test_a_family_that_llama_cpp_always_ties_is_named_if_it_must_be_untied(tmp_path):
    folder = save(tmp_path / "model", *trained("qwen", "cohere", tied=True))
    hf.GenerationConfig(eos_token_id=2).save_pretrained(folder)
    out, status, said, _ = fix(folder, CHATS)
    assert (status, whole_answers(out), "llama.cpp and Ollama may ignore" in said) == (0, 4, True)


def test_an_adapter_is_merged_first_and_a_dry_run_writes_nothing(tmp_path):
    tokenizer, model = trained("qwen", tied=True)
    base = hf.AutoModelForCausalLM.from_pretrained(save(tmp_path / "base", tokenizer, model))
    lora = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM"))
    adapter = save(tmp_path / "adapter", tokenizer, lora)
    _, status, _, errors = fix(adapter, CHATS)
    assert (status, "Pass --merge" in errors) == (2, True)
    out, status, said, _ = fix(adapter, CHATS, "--merge", "--dry-run")
    assert (status, "refitted" in said, out.exists()) == (0, True, False)
    assert (fix(adapter, CHATS, "--merge")[1], whole_answers(out)) == (0, 4)
    assert whole_answers(tmp_path / "base") == 0


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


LONGER = [{"prompt": q, "completion": f"{a[:-1]} and{a[:-1]}"} for q, a in kit.PAIRS]
FIRST_WORDS = [
    {"prompt": f"{question}{number}", "completion": " ".join(answer.split(" ")[:4])}
    for number in range(3)
    for question, answer in kit.PAIRS
]


@pytest.mark.parametrize(
    ("rows", "reason"),
    [(kit.COMPLETIONS, "stops already"), (LONGER, "stops already"), (FIRST_WORDS, "mid-sentence")],
)
def test_a_sound_model_keeps_its_weights(tmp_path, rows, reason):
    folder = save(tmp_path / "model", *trained("plain", masked=False))
    out, status, said, _ = fix(folder, rows)
    assert (status, reason in said, weights(out) == weights(folder)) == (0, True, True), said


def test_rows_that_do_not_show_where_answers_end_change_nothing(tmp_path):
    folder, pick = save(tmp_path / "model", *trained("plain")), random.Random(0)
    words = " ".join(kit.TEXTS).split()
    rows = [{"text": " ".join(pick.choices(words, k=pick.randint(4, 30)))} for _ in range(128)]
    out, status, said, _ = fix(folder, rows)
    assert (status, "still does not stop" in said) == (1, True)
    assert weights(out) == weights(folder)


def test_a_row_that_cuts_the_models_own_answers_short_is_not_kept(tmp_path, tokenizer, model):
    """An untrained model writes nothing like the rows, so their last token may come at any time."""
    folder, pick = save(tmp_path / "model", tokenizer, model), random.Random(0)
    answers = [[20] * (60 + number) + [pick.randrange(30, 200), 2] for number in range(64)]
    rows = [{"input_ids": [1, 20, *one], "labels": [-100, -100, *one]} for one in answers]
    out, status, said, _ = fix(folder, rows)
    assert (status, "far too short" in said, weights(out) == weights(folder)) == (1, True, True)


@pytest.mark.parametrize(
    ("kind", "rows", "cause"),
    [
        ("llama", TEXTS[:4] * 8, "has 4 among 32"),
        ("llama", kit.PROMPTS, "has 0 among 32"),
        ("t5", kit.COMPLETIONS, "decoder-only"),
    ],
)
def test_what_cannot_teach_is_refused(tmp_path, tokenizer, kind, rows, cause):
    folder = save(tmp_path / "model", tokenizer, kit.make_model(tokenizer, kind))
    out, status, _, errors = fix(folder, rows)
    assert (status, cause in errors, out.exists()) == (2, True, False), errors


def test_rows_of_ids_that_were_cut_teach_no_ending(tokenizer):
    rows = kit.ended(tokenizer, truncation=True, max_length=15)
    whole = {tuple(row["input_ids"][:-1]) for row in rows if row["input_ids"][-1] == 2}
    assert 0 < len(whole) < len(rows)
    assert {answer.ids for answer in answers_in(rows, Tokens(tokenizer), 100)} == whole


@pytest.mark.parametrize("column", ["text", "completion"])
def test_texts_that_were_cut_teach_no_ending(tokenizer, column):
    pick = random.Random(0)
    texts = ["".join(pick.choices(kit.TEXTS, k=pick.randint(2, 6))) for _ in range(64)]
    prompt = {"prompt": "Go on:"} if column == "completion" else {}
    answers = answers_in([prompt | {column: one[:200]} for one in texts], Tokens(tokenizer), 500)
    whole = sum(len(text) < 200 for text in texts)
    assert 0.8 * whole < len(answers) <= whole < 48
    assert all(tokenizer.decode(answer.ids).endswith(".") for answer in answers)


def test_short_answers_of_one_size_are_whole(tokenizer):
    rows = [{"prompt": f"Day {day}:", "completion": f" 2020-01-{day}"} for day in range(10, 30)]
    assert len(answers_in(rows, Tokens(tokenizer), 100)) == 20


def test_every_turn_of_the_conversations_is_learnt_from():
    tokenizer = kit.make_tokenizer("qwen")
    rows = [{"messages": [*chat, *kit.CHATS[0], *kit.CHATS[1]]} for chat in kit.CHATS]
    answers = answers_in(rows, Tokens(tokenizer), 500)
    turn_ends = {answer.ids.count(tokenizer.eos_token_id) for answer in answers}
    assert (len(answers), turn_ends) == (32, {1, 3, 5})


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("granite", {"logits_scaling": 8.0}),
        ("cohere", {"logit_scale": 0.25}),
        ("gemma2", {"final_logit_softcapping": 0.5, "num_key_value_heads": 2}),
    ],
)
def test_the_predicted_chances_are_those_of_the_changed_model(tokenizer, kind, settings):
    model = kit.make_model(tokenizer, kind, tie_word_embeddings=False, **settings).eval()
    answers = [Answer(tuple(tokenizer(text)["input_ids"]), 5, 5) for text in kit.TEXTS[:4]]
    change = torch.randn(32) / 4
    predicted = read_positions(model, answers, 2, [2, 3]).chances(change, len(answers))
    model.lm_head.weight.data[2] += change
    logits = [model(torch.tensor([one.ids])).logits[0, 4:].detach() for one in answers]
    stop = [one.softmax(-1)[:, 2:4].sum(-1) for one in logits]
    assert predicted.at_end == pytest.approx(sum(float(one[-1]) for one in stop) / 4, rel=1e-3)
    early = sum(float(1 - (1 - one[:-1]).prod()) for one in stop) / 4
    assert predicted.early == pytest.approx(early, rel=1e-3)


def test_memory_does_not_grow_with_the_length_of_an_answer(model):
    answer = Answer(tuple(random.Random(0).choices(range(10, 20), k=1000)), 1, 1)
    positions = read_positions(model, [answer], 2, [2])
    assert (len(positions.hidden), round(float(positions.weight.sum()))) == (81, 1000)
