"""What safepad makes of the chat templates that the installed TRL ships."""

import jinja2
import kit_chat
import pytest

import kit
import safepad
from safepad.chat.drops import sampled_drops
from safepad.chat.round_trip import round_trip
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


#: What a rendered row must hold, beside its question and its answer.
WORDS = {
    "tool": ["Oslo", "It rains.", "Tells the weather."],
    "reasoning-field": [kit_chat.THOUGHT],
    "reasoning-text": [kit_chat.THOUGHT],
}


def rendered(tokenizer, template, row):
    """The slow way: the row's ids, and the ids of each answer's prompt."""
    messages = template.readable(row["messages"])
    options = {"tools": row.get("tools"), "return_dict": False}
    prompts = [
        tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True, **options)
        for turn, message in enumerate(messages)
        if message["role"] == "assistant"
    ]
    return messages, tokenizer.apply_chat_template(messages, **options), prompts


@pytest.mark.parametrize("name", kit_chat.TRL_TEMPLATES)
def test_each_alarm_about_a_template_is_true_and_none_is_missed(name):
    tokenizer = kit_chat.trls_tokenizer(name)
    template = Tokens(tokenizer).template
    ending = next((end for start, end in ENDINGS.items() if name.startswith(start)), None)
    if ending is not None:  # TRL may have added a family since.
        assert tokenizer.convert_ids_to_tokens(template.end_of_turn) == ending
    rows, lossy, otherwise = [], set(), set()
    for kind, make in kit_chat.KINDS.items():
        row = make(*kit.CHATS[0])
        try:
            messages, ids, prompts = rendered(tokenizer, template, row)
        except (jinja2.TemplateError, TypeError):
            assert kind == "tool"  # It refuses aloud, so no run would start.
            continue
        text, start = tokenizer.decode(ids), len(prompts[-1])
        words = [*(turn["content"] for turn in kit.CHATS[0]), *WORDS.get(kind, [])]
        source = {**row, "messages": messages, "input_ids": ids, "labels": ids}
        if any(word not in text for word in words):
            lossy.add(len(rows))
            rows.append(source)
        elif any(ids[: len(prompt)] != prompt for prompt in prompts):
            otherwise.add(len(rows))
            rows.append(source)
        else:
            last_answer = [-100] * start + ids[start:]
            rows += [source, {**source, "labels": last_answer}]
            rows += [{"input_ids": ids, "labels": labels} for labels in (ids, last_answer)]
    split = kit_chat.evidence_of(tokenizer, rows).splits[0]
    drops, _ = sampled_drops(split)
    assert {drop.conversation.index for drop in drops} == lossy
    trip = round_trip(split)
    assert len(trip.chats) == len(rows)
    assert {breach.row.index for breach in trip.breaches} - lossy == otherwise, [
        (breach.row.index, breach.cause.name) for breach in trip.breaches
    ]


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
