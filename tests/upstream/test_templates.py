"""The end-of-turn token of every chat template that the installed TRL ships."""

import importlib.util
import re
from pathlib import Path

import pytest

import kit
import safepad
from safepad.model.tokens import Tokens

TRL = importlib.util.find_spec("trl")
TEMPLATES = sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja")) if TRL else []
MARKER = re.compile(r"""<[^<>\s{}'"\\]{1,40}>|\[/?[A-Z_]{3,}\]""")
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


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_trls_templates(path):
    source = path.read_text(encoding="utf-8")
    tokenizer = kit.make_tokenizer("gpt2", chat_template=source)
    tokenizer.add_special_tokens({"bos_token": "<BOS>"})
    tokenizer.add_tokens(sorted(set(MARKER.findall(source))), special_tokens=True)
    template = Tokens(tokenizer).template
    expected = next((end for name, end in ENDINGS.items() if path.stem.startswith(name)), None)
    if expected is None:
        pytest.skip("TRL has added this family since. Add its ending to ENDINGS.")
    assert tokenizer.convert_ids_to_tokens(template.end_of_turn) == expected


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
