"""What a chat template puts around a turn, found by rendering conversations."""

import re
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from safepad.model.encoding import encode

_TURNS = [("user", "Alpha"), ("assistant", "Bravo"), ("user", "Delta"), ("assistant", "Kilo")]
_LOOKS_LIKE_A_MARKER = re.compile(r"\s*(<[^<>\s]+>)")


@dataclass(frozen=True)
class Template:
    end_of_turn: int | None = None
    #: The text that ends a turn, where the tokenizer has no single token for it.
    split_marker: str | None = None
    #: From the end of a user's words to where the model starts to write.
    reply_header: tuple[int, ...] = ()
    first_token: int | None = None
    #: The special tokens of a rendered conversation.
    markers: frozenset[int] = frozenset()
    #: Why `end_of_turn` is None although there is a template.
    unresolved: str | None = None


def read_template(tokenizer: Any, source: Any, special: frozenset[int]) -> Template:
    """Read the template `source` with `tokenizer`, whose special tokens' ids are `special`."""
    if not source:
        return Template()
    try:
        prompt, exchange, dialogue = _render(tokenizer, source)
    except Exception as error:  # A template is a program, and may refuse any conversation.
        return Template(unresolved=f"the chat template does not render a conversation ({error})")

    def visible_tokens(text: str) -> list[int]:
        return [token for token in encode(tokenizer, text) if tokenizer.decode([token]).strip()]

    final_text = exchange.partition("Bravo")[2]
    final = visible_tokens(final_text)
    inner = visible_tokens(dialogue.partition("Bravo")[2].partition("Delta")[0])
    end_of_turn = _end_of_turn(final, inner, special)
    split = _LOOKS_LIKE_A_MARKER.match(final_text) if end_of_turn is None else None
    whole = encode(tokenizer, dialogue)
    return Template(
        end_of_turn=end_of_turn,
        split_marker=split[1] if split else None,
        reply_header=tuple(encode(tokenizer, prompt.partition("Alpha")[2])),
        first_token=whole[0],
        markers=special.intersection(whole),
        unresolved="the chat template ends a turn on no special token"
        if end_of_turn is None
        else None,
    )


def _end_of_turn(final: list[int], inner: list[int], special: frozenset[int]) -> int | None:
    """Choose among the tokens after a last answer (`final`) and after an earlier one (`inner`)."""
    if not final:  # GLM: the next role's marker ends the turn.
        return inner[0] if inner and inner[0] in special else None
    closing = list(takewhile(special.__contains__, final))
    if not closing:
        return final[-1] if final[-1] in special else None
    if len(closing) < len(final):  # The template went on to open another turn.
        return closing[0]
    # Phi-3 adds EOS to the last turn only; gpt-oss ends the last turn on a token of its own.
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(closing, inner, strict=False))
    return ([token for token, _ in pairs] or closing)[-1]


def _render(tokenizer: Any, source: Any) -> tuple[str, str, str]:
    """A prompt, one exchange and two. Multimodal templates want typed parts for content."""
    if isinstance(source, dict):
        source = source["default"]

    def render(turns: int, typed: bool) -> str:
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if typed else text}
            for role, text in _TURNS[:turns]
        ]
        text: str = tokenizer.apply_chat_template(
            messages, chat_template=source, tokenize=False, add_generation_prompt=turns == 1
        )
        if messages[-1]["role"] == "assistant" and _TURNS[turns - 1][1] not in text:
            raise ValueError("it leaves out the answer")
        return text

    try:
        return render(1, False), render(2, False), render(4, False)
    except Exception:
        return render(1, True), render(2, True), render(4, True)
