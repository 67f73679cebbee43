"""`prompt-mismatch`, each fault beside the rows that its remedy makes."""

import kit_chat
import pytest

import kit
import safepad

pytestmark = pytest.mark.filterwarnings("ignore::safepad.SafePadWarning")

ASKS = "<|im_start|>user\n%s<|im_end|>\n"
HEADER = "<|im_start|>assistant\n"


def chatml(generation_prompt):
    turns = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    )
    return f"{turns}{{% if add_generation_prompt %}}{generation_prompt}{{% endif %}}".replace(
        "\n", "{{ '\\n' }}"
    )


PLAIN, THINKS = chatml(HEADER), chatml(HEADER + "<think>\n")
SWITCHES = chatml(HEADER + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}")


def by_hand(tokenizer, prompt, masked=True, start="", pairs=kit.PAIRS):
    rows = []
    for question, answer in pairs:
        ids = tokenizer(prompt % question + start + answer.strip() + "<|im_end|>")["input_ids"]
        hidden = len(tokenizer(prompt % question)["input_ids"]) if masked else 0
        rows.append({"input_ids": ids, "labels": [-100] * hidden + ids[hidden:]})
    return rows


def mismatch(source, prompt, **options):
    tokenizer = kit_chat.tokenizer_for(source)
    return in_rows(tokenizer, by_hand(tokenizer, prompt, **options))


def in_rows(tokenizer, rows):
    report = safepad.audit(tokenizer=tokenizer, dataset=kit.as_dataset(rows))
    assert report.complete
    return kit_chat.chat_findings(report).get("prompt-mismatch")


def under(kind, source, rows, **settings):
    tokenizer = kit_chat.tokenizer_for(source)
    trainer = kit.trl_trainer(kind, tokenizer, kit.make_model(tokenizer), rows, **settings)
    return kit_chat.chat_findings(safepad.audit(trainer)).get("prompt-mismatch")


@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize(
    "prompt",
    [
        ASKS + "<|im_start|>bot\n",
        ASKS + "<|im_start|>assistant: ",
        ASKS.rstrip() + HEADER,
        "<|im_start|>user\n%s\n" + HEADER,
    ],
)
def test_a_header_that_was_written_by_hand(prompt, masked):
    found = mismatch(PLAIN, prompt, masked=masked)
    assert found.severity == "warning"
    assert "apply_chat_template" in found.fix


@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("system", ["", "<|im_start|>system\nBe brief.<|im_end|>\n"])
def test_the_right_header_after_any_system_prompt(system, masked):
    source = "<|im_start|>system\nYou help.<|im_end|>\n" + PLAIN
    found = mismatch(source, system + ASKS + HEADER, masked=masked)
    assert found is None if system else (found.severity, found.count) == ("info", 32)


def test_the_finding_shows_what_is_trained_above_what_is_served():
    trained, served = mismatch(PLAIN, ASKS + "<|im_start|>bot\n").excerpts
    assert trained.startswith("trained  … ") and served.startswith("served   … ")
    assert "apple?<|im_end|>\n<|im_start|>»bot«\n" in trained
    assert "apple?<|im_end|>\n<|im_start|>»assistant«\n" in served
    assert trained.index("»") == served.index("»")


def test_a_newline_that_only_one_side_has_is_named():
    trained, served = mismatch(PLAIN, ASKS.rstrip() + HEADER).excerpts
    assert "<|im_end|>»«<|im_start|>" in trained
    assert "<|im_end|>»\n«<|im_start|>" in served


@pytest.mark.parametrize("wrong", [8, 1])
def test_a_mixture_of_rows(wrong):
    tokenizer = kit_chat.tokenizer_for(PLAIN)
    rows = by_hand(tokenizer, ASKS + "<|im_start|>bot\n")[:wrong]
    found = in_rows(tokenizer, rows + by_hand(tokenizer, ASKS + HEADER)[wrong:])
    assert (found.severity, found.all_rows) == ("warning", list(range(wrong)))


def test_a_format_without_the_templates_markers_may_be_meant():
    assert mismatch(PLAIN, "### Instruction:\n%s\n\n### Response:\n").severity == "info"
    assert mismatch(PLAIN, "<|user|>\n%s\n<|assistant|>\n", masked=False).severity == "info"
    assert mismatch(PLAIN, "%s ", masked=False) is None


def test_an_empty_block_of_reasoning_in_the_prompt():
    prompt = ASKS + HEADER + "<think>\n\n</think>\n\n"
    assert mismatch(PLAIN, prompt).severity == "warning"
    found = mismatch(SWITCHES, prompt)
    assert found.severity == "info"
    assert "enable_thinking=False" in found.fix
    # Where the block is trained, the model learns to write it.
    assert mismatch(SWITCHES, ASKS + HEADER, start="<think>\n\n</think>\n\n") is None


def test_rows_that_give_the_option_themselves():
    options = {"chat_template_kwargs": {"enable_thinking": False}}
    source = chatml(HEADER + "{% if enable_thinking is not false %}<think>\n{% endif %}")
    rows = kit_chat.rows_of("plain")
    assert under("SFT", source, rows).severity == "info"
    assert under("SFT", source, [row | options for row in rows]) is None


def test_both_remedies_for_a_generation_prompt_that_opens_the_reasoning():
    found = under("SFT", THINKS, kit_chat.rows_of("plain"))
    assert found.severity == "warning"
    assert repr("<think>\n") in found.fix
    assert under("SFT", PLAIN, kit_chat.rows_of("plain")) is None
    assert under("SFT", THINKS, kit_chat.rows_of("reasoning-text")) is None


def test_a_template_with_no_generation_prompt():
    found = under("SFT", chatml(""), kit_chat.rows_of("plain"))
    assert found.severity == "warning"
    ending = found.fix.removeprefix("end tokenizer.chat_template on ")
    assert under("SFT", chatml("") + ending, kit_chat.rows_of("plain")) is None


def test_sharegpts_roles_under_a_template_that_writes_any_role():
    rows = [{"messages": [{**q, "role": "human"}, {**a, "role": "gpt"}]} for q, a in kit.CHATS]
    assert "rename the role 'gpt'" in under("SFT", PLAIN, rows).fix


@pytest.mark.parametrize("kind", ["DPO", "KTO"])
def test_preference_pairs(kind):
    rows = [
        {"prompt": [q], "chosen": [a], "rejected": [kit.CHATS[-1][1]]} for q, a in kit.CHATS[:8]
    ]
    assert under(kind, THINKS, rows).severity == "warning"
    assert under(kind, PLAIN, rows) is None


@pytest.mark.parametrize("settings", [{}, {"packing": True, "packing_strategy": "wrapped"}])
@pytest.mark.parametrize("max_length", [12, 20])
def test_rows_that_are_cut_anywhere(max_length, settings):
    rows = kit_chat.rows_of("multi-turn", 32)
    found = under("SFT", PLAIN, rows, max_length=max_length, **settings)
    assert found is None


def test_an_answer_that_starts_with_a_newline():
    assert "one token" in mismatch(PLAIN, ASKS + HEADER, masked=False, start="\n").message


@pytest.mark.downloads
@pytest.mark.parametrize("masked", [True, False])
def test_smollm2_whose_bos_opens_every_turn(masked):
    tokenizer = kit.real_tokenizer(kit.SMOL_INSTRUCT)
    wrong = in_rows(tokenizer, by_hand(tokenizer, ASKS + "<|im_start|>bot\n", masked))
    assert wrong.severity == "warning"
    system = "<|im_start|>system\nBe brief.<|im_end|>\n"
    assert in_rows(tokenizer, by_hand(tokenizer, system + ASKS + HEADER, masked)) is None


@pytest.mark.parametrize("masked", [True, False])
def test_a_template_whose_markers_are_ordinary_text(masked):
    tokenizer = kit.make_tokenizer(
        "qwen", chat_template=kit.chat_template("<|%s|>\n", "<|im_end|>")
    )
    rows = by_hand(tokenizer, "<|user|>\n%s<|im_end|><|bot|>\n", masked)
    assert in_rows(tokenizer, rows).severity == "warning"
    rows = by_hand(tokenizer, "<|user|>\n%s<|im_end|><|assistant|>\n", masked)
    assert in_rows(tokenizer, rows) is None


def test_blocks_in_which_only_a_users_turn_opens_under_a_role_token():
    template = kit.chat_template("<|TURN|><|%s|>", "<|END|>").replace(
        "m.role }}", "m.role | upper }}"
    )
    tokenizer = kit_chat.tokenizer_for(template.replace("<|assistant|>", "<|ASSISTANT|>"))
    tokenizer.add_tokens("<|USER|>", special_tokens=True)
    texts = [f"{answer}<|END|><|TURN|><|USER|>{question}" for question, answer in kit.PAIRS]
    rows = [{"input_ids": tokenizer(text).input_ids} for text in texts]
    report = kit.audit(tokenizer, kit.make_model(tokenizer), rows)
    assert kit_chat.chat_findings(report) == {}
