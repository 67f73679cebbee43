"""Putting `verify`'s questions to a server, and reading its replies from outside."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from safepad.read.example import USUAL_ROLES
from safepad.report.errors import BadInput
from safepad.report.libraries import progress
from safepad.saved.runtimes import STOP_NAME
from safepad.verifying.endings import REASONING, STRAY_NAME, USER_LABEL, Draft, Token, TokenKind
from safepad.verifying.generations import TEMPERATURE, End, Generation, Generations, Templating
from safepad.verifying.questions import (
    REASONING_TOKENS,
    Prompt,
    Question,
    Request,
    as_user,
    repeated,
    token_limit,
)
from safepad.verifying.server import Refusal, Reply, Server

_STOP_REASONS = ("stop", "eos", "eos_token", "stop_sequence", "tool_calls", "function_call")
#: A turn's header as the server shows it: whole, or without its special tokens.
_HEADERS = [
    f"{before}{role}{after}"
    for role in ("user", "assistant")
    for before in (*"\n.!?", "<|im_start|>", "<start_of_turn>", "<|start_header_id|>")
    for after in ("\n", "<|end_header_id|>")
] + ["<|user|>", "[INST]"]
#: Stands in for a tokenizer where the server lists no tokens.
_PIECE = re.compile(rf"{STOP_NAME.pattern}|{STRAY_NAME.pattern}| ?\w{{1,4}}|(?s:.)")
#: Read backwards, the text of a reply that Ollama has ended for repeating one token.
_ONE_TOKEN_REPEATED = re.compile(r"(?s)(.{1,40}?)\1{15}")
#: One token of text, with BOS and a leading space.
_BARE_LENGTH = 3


def sample_server(server: Server, request: Request, rows: list[Question]) -> Generations:
    """Ask one question at a time, so that a server with one slot keeps none of them waiting."""
    prompts = request.prompts_beside(rows)
    asked = repeated([*map(as_user, prompts), *map(_prompt_of, rows)], request.samples)
    lengths = [len(_PIECE.findall(str(row.answer))) for row in rows if row.answer]
    limit = budget = request.max_new_tokens or token_limit(lengths)
    written, counts_prompts = [], False
    with progress("Asking", len(asked)) as bar:
        bar.unit = " samples"
        for seed, prompt in enumerate(asked):
            reply, sample = _sample(server, prompt, budget, seed)
            is_reasoning = reply and (reply.reasoning or REASONING.match(reply.text.lstrip()))
            may_grow = not request.max_new_tokens and budget < REASONING_TOKENS
            if is_reasoning and sample.end is End.LIMIT and may_grow:
                budget = REASONING_TOKENS
                reply, sample = _sample(server, prompt, budget, seed)
            written.append(sample)
            counts_prompts |= bool(reply and reply.prompt_length)
            bar.update()
    if all(sample.end is End.FAILED for sample in written):
        raise BadInput(written[0].text)
    return Generations(
        tuple(written),
        limit,
        has_own_prompts=not request.prompts and not rows,
        templating=_templating(server, asked) if counts_prompts else Templating.UNKNOWN,
    )


def _sample(
    server: Server, prompt: Prompt, limit: int, seed: int
) -> tuple[Reply | None, Generation]:
    """llama-server fails on an answer that it cannot parse. Asking until it can would hide that."""
    shown = prompt if isinstance(prompt, str) else str(prompt[-1].get("content"))
    try:
        reply = server.ask(prompt, max_tokens=limit, temperature=TEMPERATURE, seed=seed)
    except Refusal as refusal:
        if refusal.status != 500:
            raise
        return None, Generation(shown, str(refusal), End.FAILED, 0)
    labels = USER_LABEL.findall(prompt) if isinstance(prompt, str) else []
    # A reply that used every token was cut, whatever reason the server gives for its end.
    length = reply.length or len(reply.tokens) or len((reply.reasoning + reply.text).split())
    is_cut = reply.finish_reason == "length" or length >= limit
    has_stopped = not is_cut and reply.finish_reason in _STOP_REASONS
    answer, tokens = Draft(shown, [*_HEADERS, *labels], _joined), _tokens_of(reply, has_stopped)
    for token in [*tokens, Token(TokenKind.STOP, "")] if has_stopped else tokens:
        if answer.end is None:
            answer.add(token)
    if answer.end is None:
        answer.cut()
    text = reply.reasoning + reply.text if has_stopped else "".join(map(_shown, tokens))
    sample = replace(answer.result(), text=text, length=reply.length or len(tokens))
    if sample.end is not End.LIMIT or is_cut:
        return reply, sample
    if _ONE_TOKEN_REPEATED.match(text[::-1]):
        return reply, replace(sample, end=End.LOOP)
    problem = (
        f"{server.url} ended the reply {text!r:.80}, and its finish_reason is "
        f"{reply.finish_reason!r:.40}. Ollama gives none where a model repeats one token, even a "
        "hidden one. Run safepad verify on the model's folder."
    )
    return reply, replace(sample, end=End.FAILED, text=problem)


def _joined(tokens: Sequence[Token]) -> str:
    return "".join(token.text for token in tokens)


def _shown(token: Token) -> str:
    return token.text or ("<hidden token>" if token.id is None else f"<hidden token {token.id}>")


def _tokens_of(reply: Reply, has_stopped: bool) -> list[Token]:
    whole = reply.reasoning + reply.text
    listed = list(reply.tokens) or [(None, piece) for piece in _PIECE.findall(whole)]
    # Every visible token is at least one byte, so the others were special tokens.
    if not reply.tokens and reply.length > 2 * len(whole.encode("utf-8", "replace")) > 0:
        listed += [(None, "")] * 4
    texts = [text for _, text in listed]
    # Special tokens also close reasoning and tool calls, and a reply may open with some.
    reasons = bool(reply.reasoning or REASONING.search("".join(texts)))
    first_word = next((place for place, text in enumerate(texts) if text.strip()), len(texts))
    tokens = []
    for place, (id_, text) in enumerate(listed):
        if text:
            ends_turn = STOP_NAME.fullmatch(text) and not (reasons and text == "<|end|>")
            plain = TokenKind.WORD if text.strip() else TokenKind.BLANK
            kind = TokenKind.TURN_END if ends_turn else plain
            tokens.append(Token(kind, text, id_, bool(STRAY_NAME.fullmatch(text))))
        elif place > first_word and not (has_stopped or reasons):
            hidden = _hidden_kind(texts[place + 1 : place + 5])
            if hidden is not None:
                tokens.append(Token(hidden, "", id_))
    return tokens


def _hidden_kind(following: list[str]) -> TokenKind | None:
    """What a token with no text is, going by the next four. None for a part of a character.

    vLLM gives a character's text with its last byte, and a reply may be cut before that.
    """
    text = "".join(following)
    if not text[:1].isascii() or (not text and len(following) < 3):
        return None
    opens_turn = following[0] and text.startswith(("user", "assistant"))
    return TokenKind.HEADER if opens_turn else TokenKind.TURN_END


def _templating(server: Server, asked: list[Prompt]) -> Templating:
    """Every chat template spends tokens on a turn, so the server's count of them gives it away."""

    def length(prompt: Prompt) -> int:
        return server.ask(prompt, max_tokens=1).prompt_length

    # No tokenizer joins a letter and a digit, so these turns are one token each.
    turns = [*as_user("a"), {"role": "assistant", "content": "1"}, *as_user("a")]
    chats = [prompt for prompt in asked if not isinstance(prompt, str)]
    # A prompt such as "Question: ... Answer:" has its format already, and needs no template.
    needs_template = any(not USER_LABEL.search(str(chat[-1].get("content"))) for chat in chats)
    try:
        is_short = needs_template and (one := length(turns[:1])) <= _BARE_LENGTH
        if is_short and length(turns) == one + 2:
            return Templating.MISSING
        if len(chats) < len(asked) and length("a") > _BARE_LENGTH:
            return Templating.AROUND_TEXT
    except Refusal:
        return Templating.UNKNOWN
    return Templating.AS_ASKED


def _prompt_of(row: Question) -> Prompt:
    if isinstance(row.prompt, str):
        first_half = row.prompt[: len(row.prompt) // 2 + 1].rsplit(" ", 1)[0]
        return first_half if row.is_whole else row.prompt
    if row.is_whole:
        raise BadInput("A server cannot be asked with token ids. Give data with text or messages.")
    return [_as_openai_turn(turn) for turn in row.prompt]


def _as_openai_turn(turn: dict[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in turn.items() if value is not None}
    return given | {"role": USUAL_ROLES.get(turn["role"], turn["role"])}
