"""Tokenizers of other makes, and the pad token that is also UNK."""

import warnings
from pathlib import Path

import kit_chat
import mistral_common
import pytest
import transformers
from mistral_common.protocol.instruct.validator import ValidationMode
from transformers import tokenization_mistral_common as mistral

import kit
import safepad
from safepad.model.tokens import Tokens
from safepad.read.text import encode_prompt

pytestmark = pytest.mark.xdist_group("mistral")
MISTRAL = getattr(mistral, "MistralCommonBackend", None) or mistral.MistralCommonTokenizer
FILES = Path(mistral_common.__file__).parent / "data"
needs_transformers_5 = pytest.mark.skipif(
    transformers.__version__ < "5", reason="TRL and SentencePiece need MistralCommonBackend"
)


@pytest.fixture(scope="module")
def tekken():
    return MISTRAL(FILES / "tekken_240911.json", mode=ValidationMode.finetuning)


def chat_ids(tokenizer):
    return [tokenizer.apply_chat_template(chat, return_dict=False) for chat in kit.CHATS[:8]]


def test_mistrals_format_is_read_without_a_template(tekken):
    tokens = Tokens(tekken)
    assert tokens.has_template
    assert tokens.text(tokens.template.end_of_turn) == "</s>"
    assert [tokens.text(token) for token in tokens.template.reply_header] == ["[/INST]"]


def test_every_entry_point_takes_mistrals_tokenizer(tekken, capsys):
    rows = [{"input_ids": ids} for ids in chat_ids(tekken)]
    model, callback = kit.make_model(tekken, hidden_size=8), safepad.SafePadCallback()
    assert safepad.repair(tekken, model) == []
    safepad.show(tokenizer=tekken, dataset=rows)
    assert "[/INST]" in capsys.readouterr().out
    kit.make_trainer(tekken, model, rows, callbacks=[callback], max_steps=1).train()
    assert (callback.report.findings, callback.report.skipped) == ([], [])
    unended = [{"input_ids": row["input_ids"][:-1]} for row in rows]
    assert kit.faults(kit.audit(tekken, model, unended)) == {"stop-absent": "warning"}


@needs_transformers_5
def test_mistrals_conversations_under_sft(tekken):
    model, rows = kit.make_model(tekken, hidden_size=8), kit_chat.rows_of("multi-turn")
    report = safepad.audit(kit.trl_trainer("SFT", tekken, model, rows))
    assert (kit.faults(report), report.skipped) == ({}, [])


@needs_transformers_5
def test_mistrals_sentencepiece_tokenizer_has_no_real_pad_token():
    tokenizer = MISTRAL(FILES / "mistral_instruct_tokenizer_240323.model.v3")
    prompt = encode_prompt(Tokens(tokenizer), kit.CHATS[0][:1])
    assert prompt == tokenizer.apply_chat_template(kit.CHATS[0][:1], return_dict=False)
    scope = {"safepad": safepad, "tokenizer": tokenizer, "model": None}
    exec(kit.finding(safepad.audit(tokenizer=tokenizer), "pad-not-in-vocab").fix, scope)
    assert kit.faults(safepad.audit(tokenizer=tokenizer)) == {}


@pytest.mark.parametrize(("family", "pad"), [("gemma", "<unk>"), ("gpt2", "<|endoftext|>")])
def test_a_safe_unk_as_pad_is_an_info_that_says_to_keep_it(family, pad):
    tokenizer = kit.make_tokenizer(family, pad_token=pad)
    found = kit.finding(safepad.audit(tokenizer=tokenizer), "pad-is-unk")
    assert found.severity == "info"
    assert found.fix.startswith("keep it")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        safepad.SafePadCollator(tokenizer)


def test_only_a_report_says_how_to_ignore_an_unk_that_text_produces():
    tokenizer = kit.make_tokenizer(pad_token="<unk>")
    found = kit.finding(safepad.audit(tokenizer=tokenizer), "pad-is-unk")
    assert found.severity == "warning"
    assert "ignore the code" in found.fix
    with pytest.warns(safepad.SafePadWarning, match="pad-is-unk") as caught:
        safepad.SafePadCollator(tokenizer)
    assert "ignore" not in str(caught[0].message)
