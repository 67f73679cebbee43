"""What safepad makes of the chat templates that the installed TRL ships."""

import os

import jinja2
import kit_chat
import pytest

import kit
import safepad
from safepad.model.tokens import Tokens

EOS = "<|endoftext|>"
# By the start of the file's name. The first match holds.
ENDINGS = {
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseek": "<｜end▁of▁sentence｜>",
    "diffusion_gemma": "<turn|>",
    "gemma4": "<turn|>",
    "gemma": "<end_of_turn>",
    "glm": "<|user|>",
    "gptoss": "<|return|>",
    "inkling": "<|content_model_end_sampling|>",
    "laguna": "</assistant>",
    "llama3": "<|eot_id|>",
    "llava": "</s>",
    "muse": "<|eot|>",
    **{f"olmo3_instruct{v}_training": "<|im_end|>" for v in ("", "_v2", "_v3")},
    **dict.fromkeys(("idefics", "smolvlm"), "<end_of_utterance>"),
    **dict.fromkeys(("mistral", "olmo"), EOS),
    **dict.fromkeys(("phi3", "phi4_mini"), "<|end|>"),
    **dict.fromkeys(("lfm2", "nemotron", "phi4", "qwen", "smollm2"), "<|im_end|>"),
}


#: One of each design. With SAFEPAD_ALL_TEMPLATES=1, the sweep takes them all.
DESIGNS = """deepseek_r1_distill gemma4_v10 gptoss mistral_v3
    qwen3 qwen3_8 smollm2 smolvlm"""
SWEPT = [
    name
    for name in kit_chat.TRL_TEMPLATES
    if name in DESIGNS.split() or os.environ.get("SAFEPAD_ALL_TEMPLATES")
]
#: What a rendered row must hold, beside its question and its answer.
WORDS = {
    "tool": ["Oslo", "It rains.", "Tells the weather."],
    "reasoning-field": [kit_chat.THOUGHT],
    "reasoning-text": [kit_chat.THOUGHT],
}


@pytest.mark.parametrize("name", kit_chat.TRL_TEMPLATES)
def test_trls_templates(name):
    tokenizer = kit_chat.trls_tokenizer(name)
    template = Tokens(tokenizer).template
    expected = next((end for start, end in ENDINGS.items() if name.startswith(start)), None)
    if expected is None:
        pytest.skip("TRL has added this family since. Add its ending to ENDINGS.")
    assert tokenizer.convert_ids_to_tokens(template.end_of_turn) == expected


def prompts_start_the_row(tokenizer, row):
    """The slow way: render the prompt of each answer, and compare it with the row's ids."""
    for turn, message in enumerate(row["messages"]):
        if message["role"] == "assistant":
            prompt = tokenizer.apply_chat_template(
                row["messages"][:turn],
                tools=row.get("tools"),
                add_generation_prompt=True,
                return_dict=False,
            )
            yield row["input_ids"][: len(prompt)] == prompt


@pytest.mark.parametrize("name", SWEPT)
def test_each_alarm_about_a_template_is_true_and_none_is_missed(name):
    tokenizer = kit_chat.trls_tokenizer(name)
    for kind in kit_chat.KINDS:
        try:
            data = kit_chat.templated(tokenizer, kit_chat.rows_of(kind, 2))
        except (jinja2.TemplateError, TypeError):
            assert kind == "tool"  # It refuses aloud, so no run would start.
            continue
        report = safepad.audit(tokenizer=tokenizer, dataset=data)
        found, row = kit_chat.chat_findings(report), data[0]
        assert report.complete
        text = tokenizer.decode(row["input_ids"])
        words = [*(turn["content"] for turn in kit.CHATS[0]), *WORDS.get(kind, [])]
        assert ("template-drops" in found) == any(word not in text for word in words), kind
        if "template-drops" not in found:  # That finding speaks for both.
            matches = any(prompts_start_the_row(tokenizer, row))
            assert ("prompt-mismatch" in found) == (not matches), kind


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{{ raise_exception('no') }}", "does not render"),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", "no special token"),
    ],
)
def test_a_template_that_cannot_be_told_is_a_listed_skip(model, template, reason):
    report = safepad.audit(tokenizer=kit.make_tokenizer(chat_template=template), model=model)
    assert report.findings == []
    assert any(one.startswith("stop-not-configured") and reason in one for one in report.skipped)
