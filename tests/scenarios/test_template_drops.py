"""`template-drops` under real trainers, each fault beside the rows that its remedy makes."""

import json

import kit_chat
import kit_media
import pytest
from kit_chat import CALL, CALLING, RESULT, THOUGHT, WEATHER, thinking_aloud

import kit
import safepad
from safepad.model.templates import with_typed_content

pytestmark = pytest.mark.filterwarnings("ignore::safepad.SafePadWarning")

TURN = "<|im_start|>{{ m.role }}{{ '\\n' }}%s<|im_end|>{{ '\\n' }}"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
CALLS = (
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments }}{% endfor %}"
)


def template(body="{{ m.content }}", loop="messages", start=""):
    return f"{start}{{% for m in {loop} %}}{TURN % body}{{% endfor %}}{PROMPT}"


KNOWS_TWO_ROLES = template(loop="messages if m.role in ('user', 'assistant')")
CUTS_REASONING = template("{{ m.content.split('</think>')[-1] }}")
CUTS_OLD_REASONING = template("{{ m.content if loop.last else m.content.split('</think>')[-1] }}")
WRITES_CALLS = template("{{ m.content }}" + CALLS, start="{{ tools or '' }}")


def drops(source, rows, kind="SFT", **settings):
    tokenizer = kit.make_tokenizer("qwen", chat_template=source)
    trainer = kit.trl_trainer(kind, tokenizer, kit.make_model(tokenizer), rows, **settings)
    return kit_chat.chat_findings(safepad.audit(trainer)).get("template-drops")


def chats(make, count=8):
    return [{"messages": make(*chat)} for chat in kit.CHATS[:count]]


def with_tools(rows):
    return [{**row, "tools": [WEATHER]} for row in rows]


def test_calls_of_tools_that_the_rows_do_not_define():
    found = drops(WRITES_CALLS, chats(lambda q, a: [q, CALLING]))
    assert (found.severity, "a column named 'tools'" in found.fix) == ("warning", True)


def test_a_dropped_tool_call_stops_the_run_before_its_first_step():
    tokenizer = kit.make_tokenizer("qwen")
    rows = chats(lambda q, a: [q, CALLING])
    callback = safepad.SafePadCallback()
    trainer = kit.trl_trainer(
        "SFT", tokenizer, kit.make_model(tokenizer), rows, callbacks=[callback]
    )
    with pytest.raises(safepad.SafePadError, match="the tool calls"):
        trainer.train()
    assert kit.faults(callback.report) == {"template-drops": "error"}
    assert trainer.state.global_step == 0


def test_both_remedies_for_tool_calls_work():
    assert drops(WRITES_CALLS, with_tools(chats(lambda q, a: [q, CALLING]))) is None
    written = {**CALLING, "content": json.dumps(CALL["function"])}
    assert drops(template(), chats(lambda q, a: [q, written])) is None


def test_one_lost_answer_in_many_does_not_stop_the_run():
    rows = chats(lambda q, a: [q, a], 31) + chats(lambda q, a: [q, CALLING], 1)
    found = drops(template(), rows)
    assert (found.severity, found.rows) == ("warning", [31])


def test_a_tools_name_in_the_prompt_does_not_hide_its_dropped_call():
    rows = [
        {"messages": [q, {**CALLING, "content": "I ask for the weather."}]} for q, _ in kit.CHATS
    ]
    found = drops(template(start="{{ tools }}"), [{**row, "tools": [WEATHER]} for row in rows])
    assert found.severity == "warning"
    assert "the tool calls" in found.message


def test_arguments_that_are_a_string_where_the_template_reads_a_dict():
    source = WRITES_CALLS.replace("arguments }}", "arguments if c.function.arguments is mapping }}")
    call = {**CALL, "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    found = drops(source, with_tools(chats(lambda q, a: [q, {**CALLING, "tool_calls": [call]}])))
    assert "as a dict" in found.fix
    assert drops(source, with_tools(chats(lambda q, a: [q, CALLING]))) is None


def test_a_list_of_tools_that_the_model_never_sees():
    source = template("{{ m.content }}" + CALLS)
    rows = [{**row, "tools": [WEATHER]} for row in chats(lambda q, a: [q, CALLING, RESULT, a])]
    assert "the list of tools" in drops(source, rows).message
    system = {"role": "system", "content": "You may call weather."}
    assert drops(source, [{**row, "messages": [system, *row["messages"]]} for row in rows]) is None


def test_sharegpts_roles():
    def turns(q, a, answerer="gpt"):
        return [{"from": "user", "value": q["content"]}, {"from": answerer, "value": a["content"]}]

    found = drops(KNOWS_TWO_ROLES, [{"conversations": turns(*chat)} for chat in kit.CHATS])
    assert found.severity == "error"
    assert "'gpt' to 'assistant'" in found.fix
    renamed = [{"conversations": turns(*chat, "assistant")} for chat in kit.CHATS]
    assert drops(KNOWS_TWO_ROLES, renamed) is None


def test_a_dropped_system_prompt_is_a_warning():
    system = {"role": "system", "content": "Be brief."}
    found = drops(KNOWS_TWO_ROLES, chats(lambda q, a: [system, q, a]))
    assert found.severity == "warning"
    assert "'system'" in found.message


def test_reasoning_is_a_warning_in_the_last_answer_and_an_info_in_earlier_ones():
    rows = chats(lambda q, a: [q, thinking_aloud(a), q, thinking_aloud(a)])
    assert drops(CUTS_REASONING, rows).severity == "warning"
    assert drops(CUTS_OLD_REASONING, rows).severity == "info"
    assert drops(CUTS_OLD_REASONING, chats(lambda q, a: [q, thinking_aloud(a)])) is None


def test_the_remedy_names_the_key_that_the_template_reads():
    source = template("{{ m.reasoning or '' }}{{ m.content }}")
    found = drops(source, chats(lambda q, a: [q, {**a, "reasoning_content": THOUGHT}]))
    assert "'reasoning'" in found.fix
    both = {"reasoning_content": THOUGHT, "reasoning": THOUGHT}
    assert drops(source, chats(lambda q, a: [q, {**a, **both}])) is None


def test_a_template_that_trims_and_escapes_drops_nothing():
    odd = {"role": "assistant", "content": '  Say "é"\n<b>twice</b> & stop.\n'}
    assert drops(template("{{ m.content | trim | tojson }}"), chats(lambda q, a: [q, odd])) is None


@pytest.mark.parametrize("kind", ["SFT", "DPO", "KTO"])
def test_prompts_and_answers_in_columns_of_their_own(kind):
    if kind != "SFT" and kit.TRL < (1,):
        pytest.skip("these trainers of TRL 0.x overwrite the conversations with text")

    def rows(answer):
        names = ["chosen", "rejected"] if kind == "DPO" else ["completion"]
        return [
            {"prompt": [q], **{name: [answer(a)] for name in names}}
            | ({"label": bool(number % 2)} if kind == "KTO" else {})
            for number, (q, a) in enumerate(kit.CHATS[:8])
        ]

    assert THOUGHT in drops(CUTS_REASONING, rows(thinking_aloud), kind).message
    assert drops(CUTS_REASONING, rows(dict), kind) is None


def test_the_prompts_of_grpo():
    rows = [{"prompt": [{**q, "role": "human"}]} for q, _ in kit.CHATS[:8]]
    assert "'human' to 'user'" in drops(KNOWS_TWO_ROLES, rows, "GRPO").fix


def test_packed_rows_show_a_dropped_call_as_an_empty_answer():
    packing = {"packing": True, "max_length": 128}
    assert "empty" in drops(template(), chats(lambda q, a: [q, CALLING]), **packing).message
    assert drops(template(), chats(lambda q, a: [q, a]), **packing) is None


@pytest.mark.parametrize("max_length", [24, 1024])
def test_rows_that_the_user_wrote_out_whole_beside_their_conversations(max_length):
    tokenizer = kit.make_tokenizer("qwen", chat_template=template())
    rows = kit_chat.templated(tokenizer, chats(lambda q, a: [q, thinking_aloud(a)], 32)).to_list()
    rows = [{**row, "input_ids": row["input_ids"][:max_length]} for row in rows]
    assert drops(CUTS_REASONING, rows) is None


def test_rows_that_the_user_tokenized_with_the_template_and_a_system_prompt():
    tokenizer = kit.make_tokenizer("qwen", chat_template="Be brief." + CUTS_REASONING)
    rows = kit_chat.templated(tokenizer, chats(lambda q, a: [q, thinking_aloud(a)])).to_list()
    assert drops(CUTS_REASONING, rows).severity == "warning"


@pytest.mark.skipif("qwen3_training" not in kit_chat.TRL_TEMPLATES, reason="TRL ships no templates")
def test_trls_training_template_is_the_one_that_is_judged():
    tokenizer = kit_chat.trls_tokenizer("qwen3")
    rows = chats(lambda q, a: [q, thinking_aloud(a), q, thinking_aloud(a)])
    found = {}
    for masks in (False, True):
        model = kit.make_model(tokenizer)
        trainer = kit.trl_trainer("SFT", tokenizer, model, rows, assistant_only_loss=masks)
        findings = kit_chat.chat_findings(safepad.audit(trainer)).values()
        found[masks] = [(one.code, one.severity) for one in findings]
    # It trains on the earlier reasoning, which the shipped template leaves out of later prompts.
    assert found == {False: [("template-drops", "info")], True: [("prompt-mismatch", "info")]}


@pytest.mark.parametrize("answerer", ["gpt", "assistant"])
def test_check_names_it_in_a_file(tmp_path, answerer):
    folder = kit.save(tmp_path / "model", "qwen", chat_template=KNOWS_TWO_ROLES)
    asker = "human" if answerer == "gpt" else "user"
    rows = [
        {"conversations": [{"from": asker, "value": q}, {"from": answerer, "value": a.strip()}]}
        for q, a in kit.PAIRS
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    status, out, _ = kit.run("check", folder, "--data", tmp_path / "rows.jsonl")
    assert (status, "template-drops" in out) == ((1, True) if answerer == "gpt" else (0, False))


@pytest.mark.parametrize("container", [list, kit.as_dataset])
def test_a_processors_template_and_rows_that_a_collator_renders(container):
    processor, model = kit_media.llava()
    turn = "{{ m.role }}: {{ m.content[0].text }}%s</s>"
    loop = "{%% for m in messages %%}%s{%% endfor %%}"
    rows = chats(lambda q, a: with_typed_content([q, {**a, "tool_calls": [CALL]}]))

    def collator(rows):
        texts = [processor.apply_chat_template(row["messages"]) for row in rows]
        return safepad.SafePadCollator(processor, model)(kit.ended(processor.tokenizer, texts))

    def found():
        parts = {"tokenizer": processor, "model": model, "collator": collator}
        return kit_chat.chat_findings(safepad.audit(dataset=container(rows), **parts))

    processor.chat_template = loop % (turn % "")
    assert found()["template-drops"].fix.startswith("set processor.chat_template")
    processor.chat_template = loop % (turn % CALLS)
    assert "template-drops" not in found()
