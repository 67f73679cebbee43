"""Conversations of several kinds, and tokenizers for the chat templates that TRL ships."""

import functools
import importlib.util
import re
from dataclasses import replace
from pathlib import Path

from datasets import Dataset
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

import kit
from safepad.checks.judge import judge_run
from safepad.model.templates import with_typed_content
from safepad.model.tokens import Tokens
from safepad.read.gather import unread_evidence
from safepad.read.marked_sample import with_sample
from safepad.read.sample import Batch, Sample
from safepad.read.trainer import read_run
from safepad.report.exceptions import Guard
from safepad.rows.layouts import token_columns

_TRL = importlib.util.find_spec("trl")
TRL_TEMPLATES = {
    path.stem: path for path in sorted(Path(_TRL.origin).parent.glob("chat_templates/*.jinja"))
}
_MARKER = re.compile(r"""<[^<>\s{}'"\\]{1,40}>|\[/?[A-Z_]{3,}\]""")
CHAT_CODES = ("template-drops", "prompt-mismatch")

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Tells the weather.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Where."}},
            "required": ["city"],
        },
    },
}
CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "weather", "arguments": {"city": "Oslo"}},
}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "name": "weather", "tool_call_id": "call00001", "content": "It rains."}
THOUGHT = "Let me look at it."


def thinking_aloud(answer):
    return {**answer, "content": f"<think>\n{THOUGHT}\n</think>\n\n{answer['content']}"}


#: Each makes a row from a question and its answer.
KINDS = {
    "plain": lambda q, a: {"messages": [q, a]},
    "multi-turn": lambda q, a: {"messages": [*kit.CHATS[-1], q, a]},
    "tool": lambda q, a: {"messages": [q, CALLING, RESULT, a], "tools": [WEATHER]},
    "reasoning-field": lambda q, a: {"messages": [q, {**a, "reasoning_content": THOUGHT}]},
    "reasoning-text": lambda q, a: {"messages": [q, thinking_aloud(a)]},
}


def rows_of(kind, count=8):
    return [KINDS[kind](*chat) for chat in kit.CHATS[:count]]


@functools.cache
def _backend():
    """As in Qwen's and Llama 3's tokenizers, two newlines are one token."""
    backend = Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(r"\n+| ?\w+| ?[^\w\s]+| +"), "isolated")
    letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.Sequence([words, letters]),
        decoders.ByteLevel(),
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([*kit.TEXTS, "user", "assistant", "system", "\n\n"], trainer)
    return backend.to_str()


def tokenizer_for(template):
    """Whatever looks like a marker in the template's source is a special token."""
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_backend()),
        bos_token="<BOS>",
        eos_token="<|endoftext|>",
        pad_token="<PAD>",
        model_input_names=["input_ids", "attention_mask"],
    )
    tokenizer.chat_template = template
    tokenizer.add_tokens(sorted(set(_MARKER.findall(template))), special_tokens=True)
    return tokenizer


def trls_tokenizer(name):
    return tokenizer_for(TRL_TEMPLATES[name].read_text(encoding="utf-8"))


def templated(tokenizer, rows):
    """The rows with their ids beside them, as SFTTrainer leaves them."""
    typed = Tokens(tokenizer).template.needs_typed_content
    made = []
    for row in rows:
        messages = with_typed_content(row["messages"]) if typed else row["messages"]
        options = {"tools": row.get("tools"), **row.get("chat_template_kwargs", {})}
        ids = tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]
        made.append({**row, "messages": messages, "input_ids": ids})
    # Arrow would give each turn every other turn's keys, as None.
    return Dataset.from_list(made, on_mixed_types="use_json")


def chat_findings(report):
    return {one.code: one for one in report.findings if one.code in CHAT_CODES}


def evidence_of(tokenizer, rows):
    """As an audit gathers it, but in this process: a sweep makes too many to fork for each."""
    evidence = unread_evidence(
        read_run(None, tokenizer=tokenizer, model=None, dataset=rows, collator=None)
    )
    columns = {name: [row[name] for row in rows] for name in ("input_ids", "labels")}
    batch = Batch.of(list(range(len(rows))), token_columns(columns), columns)
    split = with_sample(evidence.splits[0], Sample((batch,), tried=len(rows)))
    return replace(evidence, splits=(split,))


def judged(tokenizer, rows):
    guard = Guard()
    faults, _ = judge_run(evidence_of(tokenizer, rows), guard)
    assert not guard.skipped, guard.skipped
    return [fault.finding for fault in faults]


def alarms(tokenizer, rows):
    """The codes of the warnings and errors."""
    return sorted({one.code for one in judged(tokenizer, rows) if one.reaches("warning")})
