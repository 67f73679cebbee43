"""The round trip: seeded mutations, sound ways to make rows, and faults that need a source row."""

import importlib.resources
import json
import os
import random
import re
from pathlib import Path

import kit_chat
import kit_mutants
import pytest
import torch
import transformers
from kit_chat import CALL, CALLING, WEATHER, alarms, judged
from kit_mutants import MUTATIONS, ROWS, TEMPLATES, VARIATIONS, world_of
from tokenizers import Regex, normalizers

import kit
import safepad

pytestmark = pytest.mark.filterwarnings("ignore::safepad.SafePadWarning")
CODES = {"prompt-mismatch", "role-mismatch", "labels-shifted", "template-drops"}
MANUAL = Path(__file__).parents[2] / "docs" / "performance.md"
SYSTEM = "<|im_start|>system\nYou help.<|im_end|>\n"


def test_the_score_of_the_mutations():
    """Each is made under two templates, or with SAFEPAD_ALL_MUTANTS=1 under all."""
    tried, missed, is_whole = 0, [], "SAFEPAD_ALL_MUTANTS" in os.environ
    for name, spoil in MUTATIONS.items():
        for template in TEMPLATES if is_whole else random.Random(name).sample(TEMPLATES, 2):
            world = world_of(template)
            for spoilt in (range(ROWS), [random.Random(name + template).randrange(ROWS)]):
                if rows := kit_mutants.mutants(world, spoil, spoilt):
                    tried += 1
                    missed += [] if alarms(world.tokenizer, rows) else [(name, template)]
    assert len(missed) <= 0.05 * tried, missed
    if is_whole and len(TEMPLATES) == len(kit_mutants.FAMILIES + kit_mutants.TRLS):
        stated = re.search(r"(\d+) of (\d+) spoilt", " ".join(MANUAL.read_text("utf-8").split()))
        assert (tried - len(missed), tried) == tuple(map(int, stated.groups())), missed


@pytest.mark.parametrize("name", VARIATIONS)
def test_sound_rows_raise_nothing(name):
    for template in random.Random(name).sample(TEMPLATES, 4):
        world = world_of(template)
        found = judged(world.tokenizer, VARIATIONS[name](world))
        assert [one for one in found if one.code in CODES] == [], template


def test_a_fault_in_one_long_row_of_a_hundred():
    world = world_of("qwen")
    rows = [kit_mutants.joined(world.pieces(number % ROWS) * 8) for number in range(1000)]
    for row in rows[50::100]:
        row["labels"][-3] = -100
    found = kit.finding(safepad.audit(tokenizer=world.tokenizer, dataset=rows), "role-mismatch")
    assert found.severity == "warning" and {row % 100 for row in found.all_rows} == {50}


def test_rows_of_one_length_are_not_taken_for_blocks():
    tokenizer = kit.make_tokenizer("qwen")
    for role, expected in (("user", []), ("human", ["prompt-mismatch"])):
        ids = tokenizer(texts_of(kit.CHATS[0]).replace("user", role))["input_ids"]
        assert alarms(tokenizer, [{"input_ids": ids, "labels": ids}] * 4) == expected


def beside(chats, texts, template=kit.CHATML):
    """The findings for rows of `texts` that keep `chats` beside them."""
    tokenizer = kit.make_tokenizer("qwen", chat_template=template)
    ids = tokenizer(texts)["input_ids"]
    rows = [
        {"messages": chat, "input_ids": one, "labels": one}
        for chat, one in zip(chats, ids, strict=True)
    ]
    return {one.code: one for one in judged(tokenizer, rows) if one.code in CODES}


def texts_of(chats):
    return kit.make_tokenizer("qwen").apply_chat_template(chats, tokenize=False)


def test_another_system_prompt_than_the_templates_default():
    chats, own = kit.CHATS[:4], {"role": "system", "content": "Be a heron."}
    briefed = [[own, *chat] for chat in chats]
    template = f"{{% if messages[0].role != 'system' %}}{SYSTEM}{{% endif %}}{kit.CHATML}"
    found = beside(chats, texts_of(briefed), template)["prompt-mismatch"]
    assert found.severity == "warning"
    assert "»Be a heron«" in found.excerpts[0] and "»You help«" in found.excerpts[1]
    assert beside(chats, texts_of(chats), template)["prompt-mismatch"].severity == "warning"
    assert beside(briefed, texts_of(briefed), template) == {}


@pytest.mark.parametrize(
    ("old", "new", "level"),
    [
        ("colour is ", "", "warning"),
        ("What colour is", "What colour is What colour is", "warning"),
        ("\nThe", "\n The", "warning"),
        ("?", "? Think first.", "info"),
    ],
)
def test_text_that_differs_from_the_source_row(old, new, level):
    texts = [text.replace(old, new) for text in texts_of(kit.CHATS[:4])]
    assert beside(kit.CHATS[:4], texts)["prompt-mismatch"].severity == level


def test_source_rows_that_the_users_code_has_read_in_its_own_way():
    chats = kit.CHATS[:4]
    sharegpt = [[{**q, "role": "human"}, {**a, "role": "gpt"}] for q, a in chats]
    assert beside(sharegpt, texts_of(chats)) == {}
    assert beside([chat + kit.CHATS[-1] for chat in chats], texts_of(chats)) == {}
    dated = "<|im_start|>system\nToday is %s.<|im_end|>\n"
    texts = [dated % "9 May 2024" + text for text in texts_of(chats)]
    assert beside(chats, texts, dated % "10 May 2024" + kit.CHATML) == {}


@pytest.mark.parametrize(
    ("spoil", "says"),
    [
        (lambda q, a: [q], "no answer"),
        (lambda q, a: [q, {**a, "content": ""}], "empty"),
        (lambda q, a: [q, {**a, "content": "Red.<|eot_id|>"}], "'<|eot_id|>'"),
        (lambda q, a: [{**q, "role": "User"}, a], "'User'"),
    ],
)
def test_conversations_that_teach_no_answer(spoil, says):
    chats = [spoil(*chat) for chat in kit.CHATS[:4]]
    found = beside(chats, texts_of(chats))
    assert list(found) == ["role-mismatch"] and says in found["role-mismatch"].message


def test_a_generation_prompt_that_ends_on_a_space():
    for header, levels in (("assistant: ", ["warning"]), ("assistant\n", [])):
        template = kit.chat_template(
            "<|im_start|>" + header.replace("assistant", "%s"), "<|im_end|>"
        )
        tokenizer = kit.make_tokenizer("qwen", chat_template=template)
        rows = [{**row, "labels": row["input_ids"]} for row in kit.chat_rows(tokenizer)]
        assert [one.severity for one in judged(tokenizer, rows) if one.code in CODES] == levels


def test_arguments_that_are_encoded_twice():
    calls = '{% for c in m.tool_calls or [] %}{"arguments": {{ c.function.arguments | tojson }}}'
    source = "{{ tools }}" + kit.CHATML.replace("{% endgen", calls + "{% endfor %}{% endgen")
    tokenizer = kit.make_tokenizer("qwen", chat_template=source)
    for encode, expected in ((json.dumps, True), (dict, False)):
        function = {"name": "weather", "arguments": encode(CALL["function"]["arguments"])}
        chat = [kit.CHATS[0][0], {**CALLING, "tool_calls": [{"function": function}]}]
        ids = tokenizer.apply_chat_template(chat, tools=[WEATHER], return_dict=False)
        found = alarms(tokenizer, [{"input_ids": ids, "labels": ids}])
        assert ("raw-conversation" in found) is expected


def test_a_content_of_none_that_the_template_prints():
    tokenizer = kit.make_tokenizer("qwen")
    for content in (None, "None"):
        chat = [kit.CHATS[0][0], {"role": "assistant", "content": content}]
        ids = tokenizer.apply_chat_template(chat, return_dict=False)
        found = alarms(tokenizer, [{"messages": chat, "input_ids": ids, "labels": ids}])
        # Some versions of transformers write nothing for None, which leaves the answer empty.
        fault = "raw-conversation" if "None" in tokenizer.decode(ids) else "role-mismatch"
        assert found == ([fault] if content is None else [])


def test_text_that_the_tokenizer_loses():

    tokenizer = kit.make_tokenizer("qwen")
    chats = [[q, {**a, "content": "Voilà: ñ"}] for q, a in kit.CHATS[:4]]
    for loses in (False, True):
        if loses:
            tokenizer.backend_tokenizer.normalizer = normalizers.Replace(Regex("[àñ]"), "")
        ids = tokenizer.apply_chat_template(chats, return_dict=False)
        rows = [{"messages": chats[0], "input_ids": ids[0], "labels": ids[0]}]
        assert alarms(tokenizer, rows) == ["tokenizer-mismatch"] * loses


@pytest.mark.skipif(not kit_chat.TRL_TEMPLATES, reason="TRL ships no templates")
@pytest.mark.parametrize(
    ("name", "kind", "code"),
    [("smollm2", "tool", "template-drops"), ("gemma4_v10", "plain", "prompt-mismatch")],
)
def test_the_template_that_a_remedy_names_works(name, kind, code):

    tokenizer = kit_chat.trls_tokenizer(name)

    def found():
        rows = kit_chat.templated(tokenizer, kit_chat.rows_of(kind, 2))
        findings = judged(tokenizer, [{**row, "labels": row["input_ids"]} for row in rows])
        return {one.code: one for one in findings if one.code in CODES}

    exec(found()[code].fix.partition("; or ")[0], {"tokenizer": tokenizer, "importlib": importlib})
    assert found() == {}


@pytest.mark.parametrize("kind", ["GRPO", "Reward"])
def test_rows_that_were_rendered_ahead_of_the_trainer(kind):
    def found(header):
        tokenizer = kit.make_tokenizer("qwen")
        prompts = [f"<|im_start|>user\n{q}<|im_end|>\n{header}" for q, _ in kit.PAIRS[:8]]
        rows = [{"prompt": prompt} for prompt in prompts]
        if kind == "Reward":
            rows = [
                {"chosen": one + "Red<|im_end|>", "rejected": one + "No<|im_end|>"}
                for one in prompts
            ]
        head = "SequenceClassification" if kind == "Reward" else "CausalLM"
        model = kit.make_model(tokenizer, head=head, num_labels=1)
        return kit.faults(safepad.audit(kit.trl_trainer(kind, tokenizer, model, rows)))

    assert found("<|im_start|>assistant\n") == {}
    assert found("" if kind == "GRPO" else "<|im_start|>bot\n") == {"prompt-mismatch": "warning"}


def test_verify_compares_the_template_with_rendered_rows():
    tokenizer = kit.make_tokenizer("qwen")
    model = kit.make_model(tokenizer)
    for role, expected in (("assistant", False), ("bot", True)):
        rows = [{"text": text.replace("assistant", role)} for text in texts_of(kit.CHATS[:2])]
        report = safepad.verify(model, tokenizer, dataset=rows, samples=2, max_new_tokens=1)
        assert ("prompt-mismatch" in kit.faults(report)) is expected


def test_a_checkpoint_that_is_saved_with_another_template(tmp_path):
    tokenizer = kit.make_tokenizer("qwen")

    class Edits(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            tokenizer.chat_template = SYSTEM + kit.CHATML

    callback = safepad.SafePadCallback(fail_on=None)
    kit.make_trainer(
        *(tokenizer, kit.make_model(tokenizer), kit.chat_rows(tokenizer)),
        callbacks=[callback, Edits()],
        **{"max_steps": 1, "save_strategy": "steps", "save_steps": 1, "output_dir": tmp_path},
    ).train()
    assert kit.finding(callback.report, "prompt-mismatch").split == "checkpoint"
    out = kit.run("check", kit.save(tmp_path, "qwen"))[1]
    assert "prompt-mismatch" in out and "checkpoint-1" in out
    (tmp_path / "chat_template.jinja").write_text(tokenizer.chat_template)
    assert "prompt-mismatch" not in kit.run("check", tmp_path)[1]


def _rendered(tokenizer, messages, asks=False):
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=asks)


def _pair(tokenizer, question, answer, fault):
    """A preference row as text, made wrongly in the way that `fault` names."""
    prompt = _rendered(tokenizer, [question], asks=True)
    lead = ""
    if fault == "the completion repeats the prompt":
        prompt, lead = _rendered(tokenizer, [question]), prompt
    elif fault == "the prompt ends inside the question":
        prompt, space, lead = prompt.rpartition(" ")
        lead = space + lead
    elif fault == "the completion repeats the header":
        lead = "<|im_start|>assistant\n"
    return {"prompt": prompt, "chosen": lead + answer["content"], "rejected": lead + "No."}


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("the completion repeats the prompt", {"role-mismatch": "warning"}),
        ("the prompt ends inside the question", {"role-mismatch": "warning"}),
        ("the completion repeats the header", {"prompt-mismatch": "warning"}),
        ("none", {}),
        ("none, as the remedy has it", {}),
    ],
)
def test_a_pair_is_split_where_the_answer_starts(fault, expected):
    tokenizer = kit.make_tokenizer("qwen")
    rows = [_pair(tokenizer, *chat, fault) for chat in kit.CHATS[:8]]
    if "remedy" in fault:
        rows = [
            {"prompt": [question], "chosen": [answer], "rejected": [{**answer, "content": "No."}]}
            for question, answer in kit.CHATS[:8]
        ]
    trainer = kit.trl_trainer("DPO", tokenizer, kit.make_model(tokenizer), rows)
    assert kit.faults(safepad.audit(trainer)) == expected


def _messages(tokenizer, chats):
    rows = kit_chat.templated(tokenizer, [{"messages": one} for one in chats])
    found = judged(tokenizer, [{**row, "labels": row["input_ids"]} for row in rows])
    return " ".join(one.message for one in found if one.reaches("warning"))


def test_a_message_that_was_already_rendered():
    tokenizer = kit.make_tokenizer("qwen")
    twice = [[{**q, "content": _rendered(tokenizer, [q], True)}, a] for q, a in kit.CHATS[:8]]
    assert "applied twice" in _messages(tokenizer, twice)
    assert not _messages(tokenizer, kit.CHATS[:8])


def test_an_empty_question_needs_a_system_prompt_that_sets_the_task():
    tokenizer, task = kit.make_tokenizer("qwen"), {"role": "system", "content": "Name a colour."}
    chats = [[{**q, "content": ""}, a] for q, a in kit.CHATS[:8]]
    assert "question that is empty" in _messages(tokenizer, chats)
    assert not _messages(tokenizer, [[task, *chat] for chat in chats])


def test_a_greeting_is_no_answer():
    tokenizer = kit.make_tokenizer("qwen")
    assert "no answer" in _messages(tokenizer, [[a, q] for q, a in kit.CHATS[:8]])
    assert not _messages(tokenizer, [[a, q, a] for q, a in kit.CHATS[:8]])


@pytest.mark.parametrize("tag", ["</legend>", "</recommendation>", "<|end_of_solution|>"])
def test_a_tag_of_the_datas_own_is_no_stop_token(tag):
    chats = [[q, {**a, "content": f"{a['content']} {tag}"}] for q, a in kit.CHATS[:8]]
    assert not _messages(kit.make_tokenizer("qwen"), chats)


def test_reasoning_that_is_opened_twice():
    tokenizer = kit_chat.tokenizer_for(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ '<think>\n' if m.role == 'assistant' }}{{ m.content }}<|endoftext|>{% endfor %}"
        "{{ '<|im_start|>assistant\n<think>\n' if add_generation_prompt }}"
    )

    def opened(lead):
        return [[q, {**a, "content": f"{lead}Hm</think>Red"}] for q, a in kit.CHATS[:8]]

    assert "starts on '<think>'" in _messages(tokenizer, opened("<think>"))
    assert not _messages(tokenizer, opened(""))


def test_rows_that_were_decoded_without_their_markers():
    world = world_of("qwen")
    rows = []
    for number in range(ROWS):
        pieces = world.pieces(number)[:2]
        words = [one for one in pieces[0].ids if one not in world.tokens.added]
        pieces[0].put(0, len(pieces[0].ids), words)
        rows.append(kit_mutants.joined(pieces))
    assert alarms(world.tokenizer, rows) == ["prompt-mismatch"]


@pytest.mark.parametrize(("others", "is_named"), [({"unit": None}, True), ({}, False)])
def test_arguments_that_a_dataset_filled_with_none(others, is_named):
    tokenizer = kit_chat.tokenizer_for(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{{ m.tool_calls | tojson if m.tool_calls }}<|endoftext|>{% endfor %}"
        "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )
    calls = [{"function": {"name": name, "arguments": {"city": "Oslo", **others}}} for name in "fg"]
    chats = [[q, {**a, "tool_calls": calls}] for q, a in kit.CHATS[:8]]
    assert ("the value None" in _messages(tokenizer, chats)) is is_named


@pytest.mark.parametrize(("role", "expected"), [("assistant", {}), ("bot", {"prompt-mismatch"})])
def test_answers_that_a_model_sampled_may_have_any_tokens(role, expected):
    tokenizer = kit.make_tokenizer("qwen")
    model = kit.make_model(tokenizer)
    with safepad.watch(model, tokenizer, fail_on=None) as watcher:
        for question, answer in kit.CHATS[:8]:
            prompt = _rendered(tokenizer, [question], asks=True).replace("assistant", role)
            asked = tokenizer.encode(prompt, add_special_tokens=False)
            letters = tokenizer(list(answer["content"]), add_special_tokens=False)["input_ids"]
            sampled = [*(one for letter in letters for one in letter), tokenizer.eos_token_id]
            ids, labels = (
                torch.tensor([start + sampled] * 4) for start in (asked, [-100] * len(asked))
            )
            model(input_ids=ids, labels=labels).loss.backward()
    assert CODES.intersection(kit.faults(watcher.report)) == set(expected)


def test_a_mask_that_covers_only_the_first_header():
    """As when a prompt's length is taken from a dict, which has two keys."""
    tokenizer = kit.make_tokenizer("qwen")
    whole = tokenizer(texts_of(kit.CHATS[:8]))["input_ids"]
    rows = [{"input_ids": ids, "labels": [-100] * 2 + ids[2:]} for ids in whole]
    assert alarms(tokenizer, rows) == ["role-mismatch"]
