"""Conversations that were tokenized as JSON, or as Python prints them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from safepad.chat.conversations import Conversation, Renderer, conversations_of
from safepad.chat.round_trip import round_trip
from safepad.checks.registry import Reads, Topic, Verdict, check
from safepad.checks.remedies import Remedy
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
    return next(_printings(split), None)


def _printings(split: Split) -> Iterator[Verdict]:
    """Each way in which the rows hold printed data, the widest first."""

    def warning(count: Count, says: str, fix: str, *explains: str) -> Verdict:
        return Verdict("warning", f"{count} {says}", Remedy(fix), count, explains=explains)

    trip, template = round_trip(split), split.context.tokens.template_source or ""
    if (count := _texts_with(_TURN, split)).share >= 0.5 and trip.chat_share < 0.5:
        says = (
            "are a conversation written out as JSON, with no chat template. The model will learn "
            "braces and role names instead of turns."
        )
        fix = "parse each into a 'messages' list of roles and contents, and apply the chat template"
        yield warning(count, says, fix, "fragmented", "unk-heavy")
    if (count := _texts_with(_TEXT_PART, split)).share >= 0.5:
        says = (
            "hold a message's content parts printed as a Python list, as in [{'type': 'text', "
            "...}]. The model will learn to read and write those brackets."
        )
        fix = "make each message's content a string, or use a template that takes a list of parts"
        yield warning(count, says, fix, "fragmented", "unk-heavy")
    # A template that encodes a call's arguments as JSON encodes a string of JSON once more.
    escaped = [row.index for row in trip.chats if _ESCAPED_ARGUMENTS.search(row.text)]
    if escaped and "tojson" in template:
        says = (
            "hold a tool call whose arguments were encoded as JSON twice. The model will learn to "
            "write them as one escaped string, where servers parse an object."
        )
        fix = "give each call's arguments as a dict: json.loads(arguments)"
        yield warning(split.count_of(escaped, len(trip.chats)), says, fix, "fragmented")
    conversations = conversations_of(split, [row.index for row in trip.chats])
    if count := _printed_none(split, conversations):
        says = (
            "have a content that is None, which the chat template prints as the word 'None'. The "
            "model is trained on that word."
        )
        yield warning(
            count, says, "give those turns an empty string as their content, or drop them"
        )
    if "tool_calls" in template and (nulls := _null_arguments(split, conversations)):
        says = (
            "hold a tool call that has other calls' arguments, with the value None: a Dataset "
            "gives all dicts of a column the same keys. The model will learn to write them."
        )
        fix = (
            "keep each call's arguments as a string of JSON in the Dataset, and render the rows "
            "yourself with json.loads(arguments)"
        )
        yield warning(nulls, says, fix)


def _texts_with(signs: Sequence[re.Pattern[str]], split: Split) -> Count:
    raw = [row for row, text in split.texts if all(sign.search(text) for sign in signs)]
    return Count(len(raw), len(split.texts), sorted(row for row in raw if row >= 0), True)


def _printed_none(split: Split, conversations: list[Conversation]) -> Count:
    """A turn that only calls a tool often has None as its content."""
    renderer, raw = Renderer.of(split), set()
    for one in conversations:
        turns = [{**turn, "content": turn.get("content") or ""} for turn in one.messages]
        filled = replace(one, messages=list(turns))
        if filled != one and renderer.text(one).count("None") > renderer.text(filled).count("None"):
            raw.add(one.index)
    return split.count_of(sorted(raw), len({one.index for one in conversations}))


def _null_arguments(split: Split, conversations: list[Conversation]) -> Count | None:
    """`datasets` gives every call the arguments of all calls, and fills the gaps with None."""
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
    return None if len(names) < 2 or len(keys) > 1 or count.share < 0.5 else count
