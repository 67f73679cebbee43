"""Rendering conversations with a chat template, and what that shows of how it ends a turn."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from safepad.model import mistral
from safepad.model.encoding import encode
from safepad.model.mistral import is_mistral_common
from safepad.model.protocols import Tokenizer

#: One turn of a conversation: its role, its content, and perhaps reasoning or tool calls.
Message = Mapping[str, Any]
#: No template writes these words itself, so what stands between them is the template's own text.
DIALOGUE: list[Message] = [
    {"role": "user", "content": "Alpha"},
    {"role": "assistant", "content": "Bravo"},
    {"role": "user", "content": "Delta"},
    {"role": "assistant", "content": "Kilo"},
]
_LOOKS_LIKE_A_MARKER = re.compile(r"\s*(<[^<>\s]+>)")


def is_conversation(value: object, keys: tuple[str, ...] = ("role", "from")) -> bool:
    """Whether `value` is a list of turns that name their speaker by one of `keys`.

    >>> is_conversation([{"from": "human", "value": "Hi"}]), is_conversation(["Hi"])
    (True, False)
    """
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(turn, Mapping) and any(key in turn for key in keys) for turn in value)


def chat_text(
    tokenizer: Tokenizer, source: str | None, messages: Sequence[Message], **options: Any
) -> str:
    """`messages` as the template `source` writes them. `options` go to `apply_chat_template`."""
    if is_mistral_common(tokenizer):
        return tokenizer.decode(chat_ids(tokenizer, source, messages, **options))
    text: str = tokenizer.apply_chat_template(
        list(messages), chat_template=source, tokenize=False, **options
    )
    return text


def chat_ids(
    tokenizer: Tokenizer, source: str | None, messages: Sequence[Message], **options: Any
) -> list[int]:
    """The ids of `chat_text`."""
    if is_mistral_common(tokenizer):
        return mistral.chat_ids(tokenizer, messages, **options)
    return encode(tokenizer, chat_text(tokenizer, source, messages, **options))


def with_typed_content(messages: Sequence[Message]) -> list[Message]:
    """Each text as a list of one part, which is the form that multimodal templates read.

    >>> with_typed_content([{"role": "user", "content": "Hi"}])
    [{'role': 'user', 'content': [{'type': 'text', 'text': 'Hi'}]}]
    """
    return [
        {**message, "content": [{"type": "text", "text": message["content"]}]}
        if isinstance(message.get("content"), str)
        else message
        for message in messages
    ]


@dataclass(frozen=True)
class Template:
    """What rendering a short conversation shows of a chat template."""

    #: The token that the model writes to end its turn.
    end_of_turn: int | None = None
    #: The text that ends a turn, where the tokenizer has no single token for it.
    split_marker: str | None = None
    #: The tokens from the end of a user's words to where the model starts to write.
    reply_header: tuple[int, ...] = ()
    #: The first token of a rendered conversation.
    first_token: int | None = None
    #: The special tokens of a rendered conversation.
    markers: frozenset[int] = frozenset()
    #: Those that a prompt holds. Inference supplies them, so the model need not write them.
    prompt_markers: frozenset[int] = frozenset()
    #: Why `end_of_turn` is None although there is a template.
    unresolved: str | None = None
    #: It reads content only as a list of typed parts, as multimodal templates do.
    needs_typed_content: bool = False
    #: Only whitespace follows the last answer, as in GLM's template or in one that forgot EOS.
    leaves_answer_open: bool = False

    def readable(self, messages: Sequence[Message]) -> list[Message]:
        """`messages` in the form that this template reads."""
        return with_typed_content(messages) if self.needs_typed_content else list(messages)


def read_template(tokenizer: Tokenizer, source: str | None, special: frozenset[int]) -> Template:
    """Read the template `source` with `tokenizer`, whose special tokens' ids are `special`."""
    if is_mistral_common(tokenizer):
        return _mistrals_format(tokenizer, special)
    if not source:
        return Template()
    for typed in (False, True):
        try:
            prompt, exchange, dialogue = _render(tokenizer, source, typed)
            break
        except Exception as error:  # A template is a program, and may refuse any conversation.
            refusal = f"the chat template does not render a conversation ({error})"
    else:
        return Template(unresolved=refusal)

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
        prompt_markers=special.intersection(encode(tokenizer, prompt)),
        unresolved="the chat template ends a turn on no special token"
        if end_of_turn is None
        else None,
        needs_typed_content=typed,
        leaves_answer_open=not final,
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


def _render(tokenizer: Tokenizer, source: str, typed: bool) -> tuple[str, str, str]:
    """A prompt, a conversation with one answer, and a conversation with two."""

    def render(turns: int) -> str:
        messages = with_typed_content(DIALOGUE[:turns]) if typed else DIALOGUE[:turns]
        text = chat_text(tokenizer, source, messages, add_generation_prompt=turns == 1)
        if turns > 1 and DIALOGUE[turns - 1]["content"] not in text:
            raise ValueError("it leaves out the answer")
        return text

    return render(1), render(2), render(4)


def _mistrals_format(tokenizer: Tokenizer, special: frozenset[int]) -> Template:
    """Every version of it writes `<s>[INST]question[/INST]answer</s>`."""
    try:
        ids = chat_ids(tokenizer, None, DIALOGUE[:3])
    except Exception:  # In its fine-tuning mode, a conversation must end on an answer.
        ids = chat_ids(tokenizer, None, DIALOGUE[:2])
    eos = tokenizer.eos_token_id
    before_answer = [token for token in takewhile(lambda one: one != eos, ids) if token in special]
    return Template(
        end_of_turn=eos,
        # After BOS and [INST]. In the first version [INST] and [/INST] are ordinary text.
        reply_header=tuple(before_answer[2:]),
        first_token=ids[0],
        markers=special.intersection(ids),
        prompt_markers=frozenset(before_answer),
    )
