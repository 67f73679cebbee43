"""Conversations that were tokenized as JSON, or as Python prints them."""

import re
from collections.abc import Sequence
from dataclasses import replace

from safepad.chat.breaches import ChatRow
from safepad.chat.conversations import Conversation, Renderer, conversations_of
from safepad.chat.round_trip import round_trip
from safepad.checks.registry import Reads, Topic, Verdict, check
from safepad.checks.remedies import Remedy
from safepad.model.templates import Message
from safepad.read.evidence import Evidence
from safepad.read.split import Split
from safepad.rows.tally import Count

_QUOTE = r"""\s*\\?['"]\s*"""
_TURN = (
    re.compile(rf"(from|role){_QUOTE}:{_QUOTE}(human|gpt|user|assistant|system){_QUOTE}"),
    re.compile(rf"(value|content){_QUOTE}:"),
)
#: Python prints a list of dicts with single quotes, which JSON in a text does not have. A table's
#: columns may have the type 'text' too, but they have no key 'text' that holds a string.
_TEXT_PART = (
    re.compile(r"[{,] ?'type' ?: ?'text' ?[,}]"),
    re.compile(r"""[{,] ?'text' ?: ?['"]"""),
)
_ESCAPED_ARGUMENTS = re.compile(r'"(?:arguments|parameters)": ?"\{ ?\\"')


@check(
    Reads.ROWS,
    topic=Topic.DATA,
    level="warning from half of the sampled rows",
    harm="""The model learns to write JSON with braces and role names, and does not learn the turns
        that the chat template will give it at inference. A template that expects a string does
        the like to content that is a list of parts: it prints the list.""",
    given='chats = [[{"role": "user", "content": text}] for text in texts]',
    bad="rows = [tokenizer(str(chat) + tokenizer.eos_token) for chat in chats]",
    good="""
        tokenizer.chat_template = "{{ bos_token + messages[0].content + eos_token }}"
        rows = [tokenizer.apply_chat_template(chat, return_dict=True) for chat in chats]""",
)
def raw_conversation(evidence: Evidence, split: Split) -> Verdict | None:
    """A conversation, a list of content parts or a call's arguments became printed data."""
    if not evidence.generates:
        return None
    printed = _printed_conversation(split) or _printed_parts(split)
    if printed or not (chats := round_trip(split).chats):
        return printed
    conversations = conversations_of(split, [row.index for row in chats])
    return (
        _escaped_arguments(split, chats)
        or _printed_none(split, conversations)
        or _null_arguments(split, conversations)
    )


def _escaped_arguments(split: Split, rows: Sequence[ChatRow]) -> Verdict | None:
    """A template that encodes a call's arguments as JSON encodes a string of JSON once more."""
    if "tojson" not in (split.context.tokens.template_source or ""):
        return None
    raw = [row for row in rows if _ESCAPED_ARGUMENTS.search(row.text)]
    if not raw:
        return None
    count = split.count_of([row.index for row in raw], len(rows))
    return Verdict(
        "warning",
        f"{count} hold a tool call whose arguments were encoded as JSON twice. The model will "
        "learn to write them as one escaped string, where servers parse an object.",
        Remedy("give each call's arguments as a dict: json.loads(arguments)"),
        count,
        explains=("fragmented",),
    )


def _printed_none(split: Split, conversations: list[Conversation]) -> Verdict | None:
    """A turn that only calls a tool often has None as its content."""
    renderer, raw = Renderer.of(split), set()
    for one in conversations:
        filled: list[Message] = [
            {**turn, "content": turn.get("content") or ""} for turn in one.messages
        ]
        if filled != one.messages:
            printed, without = (
                renderer.text(c).count("None") for c in (one, replace(one, messages=filled))
            )
            raw |= {one.index} if printed > without else set()
    if not raw:
        return None
    count = split.count_of(sorted(raw), len({one.index for one in conversations}))
    return Verdict(
        "warning",
        f"In {count}, the chat template prints a content that is None as the word 'None'. The "
        "model is trained on that word.",
        Remedy("give those turns an empty string as their content, or drop them"),
        count,
    )


def _null_arguments(split: Split, conversations: list[Conversation]) -> Verdict | None:
    """`datasets` gives every call the arguments of all calls, and fills the gaps with None."""
    if "tool_calls" not in (split.context.tokens.template_source or ""):
        return None
    calls = [
        (one.index, function)
        for one in conversations
        for turn in one.messages
        for call in turn.get("tool_calls") or ()
        if isinstance(call, dict) and isinstance(function := call.get("function", call), dict)
        if isinstance(function.get("arguments"), dict)
    ]
    names = {function.get("name") for _, function in calls}
    keys = {frozenset(function["arguments"]) for _, function in calls}
    filled = {row for row, function in calls if None in function["arguments"].values()}
    count = split.count_of(sorted(filled), len({row for row, _ in calls}))
    # A None may be meant, but not where several functions have just the same arguments.
    if len(names) < 2 or len(keys) > 1 or count.share < 0.5:
        return None
    return Verdict(
        "warning",
        f"In {count}, a tool call has other calls' arguments, with the value None: a Dataset gives "
        "all dicts of a column the same keys. The model will learn to write them.",
        Remedy(
            "keep each call's arguments as a string of JSON in the Dataset, and render the rows "
            "yourself with json.loads(arguments)"
        ),
        count,
    )


def _texts_with(signs: Sequence[re.Pattern[str]], split: Split) -> Count:
    raw = [row for row, text in split.texts if all(sign.search(text) for sign in signs)]
    return Count(len(raw), len(split.texts), sorted(row for row in raw if row >= 0), True)


def _printed_parts(split: Split) -> Verdict | None:
    if (count := _texts_with(_TEXT_PART, split)).share < 0.5:
        return None
    return Verdict(
        "warning",
        f"{count} hold a message's content parts printed as a Python list, as in [{{'type': "
        "'text', ...}]. The model will learn to read and write those brackets.",
        Remedy(
            "make each message's content a string, or use a template that takes a list of parts"
        ),
        count,
        explains=("fragmented", "unk-heavy"),
    )


def _printed_conversation(split: Split) -> Verdict | None:
    count = _texts_with(_TURN, split)
    if count.share < 0.5 or round_trip(split).chat_share >= 0.5:
        return None
    return Verdict(
        "warning",
        f"{count} are a conversation written out as JSON, with no chat template. The model will "
        "learn braces and role names instead of turns.",
        Remedy(
            "parse each into a 'messages' list of roles and contents, and apply the chat template"
        ),
        count,
        explains=("fragmented", "unk-heavy"),
    )
