"""A question as token ids, and the chance that the model stops where its reference answer ends."""

from __future__ import annotations

import inspect
import math
from dataclasses import dataclass
from typing import Any

from safepad.model.encoding import encode
from safepad.model.late import torch
from safepad.model.limits import limits_of
from safepad.model.observing import observing
from safepad.model.protocols import Model
from safepad.model.structure import text_config, unwrap
from safepad.model.templates import chat_ids
from safepad.model.tokens import Tokens
from safepad.read.example import template_options
from safepad.read.text import encode_prompt
from safepad.report.errors import Unavailable
from safepad.rows.schema import IGNORE
from safepad.verifying.questions import Question


@dataclass(frozen=True)
class Encoded:
    prompt: list[int]
    #: All that the decoder reads before it should stop. None without a reference answer.
    reference: list[int] | None = None


def encoded(tokens: Tokens, question: Question, is_seq2seq: bool) -> Encoded:
    """The prompt as stock code encodes it, and the reference as a trainer does."""
    prompt, answer, row = question.prompt, question.answer, question.row
    if question.is_whole:
        ids = _encode_text(tokens, prompt) if isinstance(prompt, str) else prompt
        if is_seq2seq:
            target = [token for token in row.get("labels") or () if token != IGNORE]
            return Encoded(ids, _without_stop(tokens, target) or None)
        whole = _without_stop(tokens, ids)
        return Encoded(whole[: _answer_start(tokens, whole, row.get("labels"))], whole)
    if isinstance(prompt, str):
        ids = _encode_text(tokens, prompt)
    else:
        prompt = tokens.template.readable(prompt)
        ids = encode_prompt(tokens, prompt, row)
    if answer is None:
        return Encoded(ids)
    if is_seq2seq:
        text = answer if isinstance(answer, str) else answer[-1]["content"]
        return Encoded(ids, _without_stop(tokens, encode(tokens.tokenizer, text, specials=True)))
    if isinstance(prompt, str):
        return Encoded(ids, _without_stop(tokens, _encode_text(tokens, prompt + str(answer))))
    assert not isinstance(answer, str)  # A row's prompt and answer are of one kind.
    turns = [*prompt, *tokens.template.readable(answer)]
    whole = chat_ids(tokens.tokenizer, tokens.template_source, turns, **template_options(row))
    # Some templates go on to open another turn. Each stop token of the prompt ends an earlier one.
    closing = tokens.template.end_of_turn
    ends = [place for place, token in enumerate(whole) if token == closing]
    end = ends[-1] if len(ends) > sum(token == closing for token in ids) else len(whole)
    return Encoded(ids, _without_stop(tokens, whole[:end]))


def _encode_text(tokens: Tokens, text: str) -> list[int]:
    """Text that was rendered with the chat template has its BOS already."""
    plain = encode(tokens.tokenizer, text)
    return plain if plain[:1] == [tokens.bos] else encode(tokens.tokenizer, text, specials=True)


def _without_stop(tokens: Tokens, ids: list[int]) -> list[int]:
    """`ids` up to the stop token that they end on. Padding and whitespace may follow that token."""
    end = place = len(ids)
    closing = {*tokens.stops, tokens.pad}
    while place and (ids[place - 1] in closing or tokens.is_blank(ids[place - 1])):
        place -= 1
        end = place if ids[place] in closing else end
    return ids[:end]


def _answer_start(tokens: Tokens, ids: list[int], labels: list[int] | None) -> int:
    """After the last reply header, else after the last masked token, else half way."""
    header = list(tokens.template.reply_header)
    for end in range(len(ids), len(header), -1) if header else ():
        if ids[end - len(header) : end] == header:
            return end
    masked = [place for place, label in enumerate((labels or [])[: len(ids)]) if label == IGNORE]
    return masked[-1] + 1 if masked and masked[-1] else max(len(ids) // 2, 1)


def chance_of_stopping(model: Model, tokens: Tokens, asked: Encoded, stops: list[int]) -> float:
    """The probability of one of `stops` after the reference answer, from one forward pass."""
    limits, plain, ids = limits_of(model), unwrap(model), asked.reference or []
    is_seq2seq = plain.config.is_encoder_decoder
    rows = (is_seq2seq and limits.output_rows) or limits.input_rows or math.inf
    # On a GPU, an index out of range is an assertion that ends the process.
    if not all(0 <= one < rows for one in ids):
        raise Unavailable("a row holds an id that the model has no embedding row for")
    with observing(model, tokens.tokenizer) as device:
        read = torch.tensor([asked.prompt if is_seq2seq else ids], device=device)
        inputs: dict[str, Any] = {"input_ids": read, "attention_mask": torch.ones_like(read)}
        if is_seq2seq:
            inputs["labels"] = torch.tensor([[*ids, stops[0]]], device=device)
        elif "logits_to_keep" in inspect.signature(plain.forward).parameters:
            inputs["logits_to_keep"] = 1
        logits = model(**inputs).logits[0, -1].float()
    # Unsloth can return hidden states under this name.
    hidden_size = getattr(text_config(plain), "hidden_size", None)
    if len(logits) <= max(stops) or len(logits) == hidden_size != limits.output_rows:
        raise Unavailable("the model's logits are not scores of its vocabulary")
    return float(logits.softmax(-1)[stops].sum())
