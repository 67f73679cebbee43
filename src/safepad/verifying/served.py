"""Putting `verify`'s questions to a server, and judging its replies from outside."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from safepad.report.errors import BadInput
from safepad.report.progress import progress
from safepad.verifying.generations import TEMPERATURE, End, Generation, Generations
from safepad.verifying.questions import (
    REASONING_TOKENS,
    Prompt,
    Question,
    Request,
    as_user,
    repeated,
    token_limit,
)
from safepad.verifying.running_on import (
    REASONING,
    STOP_NAME,
    STRAY_NAME,
    Repeats,
    opens_turn,
    says_nothing_new,
    user_labels,
)
from safepad.verifying.server import Reply, Server

#: What is left of a turn's header once the server has dropped its special tokens, or all of it.
_HEADER = re.compile(
    r"(?:(?<=[\n.!?])|<\|im_start\|>|<start_of_turn>|<\|start_header_id\|>)"
    r"(?:user|assistant)(?:<\|end_header_id\|>)?\n|<\|user\|>|\[INST\]"
)
#: Stands in for a tokenizer where the server lists no tokens.
_PIECE = re.compile(r"\w{1,4}|\n|\S")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def interview_server(
    server: Server,
    request: Request,
    rows: list[Question],
) -> Generations:
    """Ask one question at a time, so that a server with one slot keeps none of them waiting."""
    prompts = request.prompts_beside(rows)
    asked = repeated([*map(as_user, prompts), *map(_prompt_of, rows)], request.samples)
    lengths = [len(_PIECE.findall(str(row.answer))) for row in rows if row.answer]
    limit = budget = request.max_new_tokens or token_limit(lengths)
    written = []
    with progress("Asking", len(asked)) as bar:
        bar.unit = " samples"
        for seed, prompt in enumerate(asked):
            reply = _reply_to(server, prompt, budget, seed)
            is_reasoning = reply.reasoning or REASONING.match(reply.text.lstrip())
            is_cut = generation_of(prompt, reply).end is End.LIMIT
            if is_reasoning and is_cut and not request.max_new_tokens and budget < REASONING_TOKENS:
                budget = REASONING_TOKENS
                reply = _reply_to(server, prompt, budget, seed)
            written.append(generation_of(prompt, reply))
            bar.update()
    return Generations(tuple(written), limit, has_own_prompts=not request.prompts and not rows)


def _reply_to(server: Server, prompt: Prompt, limit: int, seed: int) -> Reply:
    """A reply that used every token was cut, whatever reason the server gives for its end."""
    reply = server.ask(prompt, max_tokens=limit, temperature=TEMPERATURE, seed=seed)
    return replace(reply, has_stopped=False) if (reply.length or 0) >= limit else reply


def _prompt_of(row: Question) -> Prompt:
    if isinstance(row.prompt, str):
        first_half = row.prompt[: len(row.prompt) // 2 + 1].rsplit(" ", 1)[0]
        return first_half if row.is_whole else row.prompt
    if row.is_whole:
        raise BadInput("A server cannot be asked with token ids. Give data with text or messages.")
    return [_as_openai_turn(turn) for turn in row.prompt]


def _as_openai_turn(turn: dict[str, Any]) -> dict[str, Any]:
    if "from" in turn:
        return {"role": _SHAREGPT_ROLES.get(turn["from"], turn["from"]), "content": turn["value"]}
    return {key: value for key, value in turn.items() if value is not None}


def generation_of(prompt: Prompt, reply: Reply) -> Generation:
    """
    >>> reply = Reply("Paris.<|im_end|>Rome is", "", has_stopped=False, length=9, tokens=())
    >>> generation_of("The capital of France is", reply).end
    <End.PASSED_STOP: 'ran past its stop token'>
    """
    asked = prompt if isinstance(prompt, str) else str(prompt[-1].get("content"))
    shown = "".join(text or f"<hidden token {token}>" for token, text in reply.tokens)
    pieces = [text for _, text in reply.tokens] or _PIECE.findall(reply.reasoning + reply.text)
    text = shown if reply.tokens and not reply.has_stopped else reply.reasoning + reply.text
    passed = _passed_stop(reply)
    if passed is not None:
        end = End.PASSED_STOP
    elif _opens_turn(prompt, reply):
        end = End.NEXT_TURN
    elif reply.has_stopped:
        end = End.STOPPED
    else:
        repeats = Repeats()
        for piece in pieces:
            repeats.add(piece)
        loops = repeats.is_loop(at_limit=True) or says_nothing_new(reply.reasoning + reply.text)
        end = End.LOOP if loops else End.LIMIT
    return Generation(
        asked,
        text,
        end,
        reply.length or len(pieces),
        is_empty=reply.has_stopped and not (reply.reasoning + reply.text).strip(),
        stop_id=passed[0] if passed else None,
        stop_text=passed[1] or None if passed else None,
        stray_tokens=tuple(dict.fromkeys(found[0] for found in STRAY_NAME.finditer(text))),
    )


def _opens_turn(prompt: Prompt, reply: Reply) -> bool:
    if isinstance(prompt, str) and opens_turn(reply.text, user_labels(prompt)):
        return True
    return bool(_HEADER.search(reply.text))


def _passed_stop(reply: Reply) -> tuple[int | None, str] | None:
    """The id and the text of a stop token that generation ran past, as far as they can be seen."""
    seen = "".join(text for _, text in reply.tokens) or reply.text
    if found := STOP_NAME.search(seen):
        wrote_more = STOP_NAME.sub("", seen[found.end() :]).strip()
        return (None, found[0]) if wrote_more or not reply.has_stopped else None
    if reply.has_stopped or reply.reasoning:
        return None
    texts = [text for _, text in reply.tokens]
    words = next((place for place, text in enumerate(texts) if text.strip()), len(texts))
    if "" in texts[words:]:
        place = texts.index("", words)
        # A hidden token straight before a role's name opens a turn, and ends none.
        is_header = "".join(texts[place + 1 : place + 4]).startswith(("user", "assistant"))
        return None if is_header and texts[place + 1] else (reply.tokens[place][0], "")
    # Every visible token is at least one byte, so the others were special tokens.
    is_mostly_hidden = (reply.length or 0) > 2 * len(reply.text.encode("utf-8", "replace")) > 0
    return (None, "") if is_mostly_hidden else None
