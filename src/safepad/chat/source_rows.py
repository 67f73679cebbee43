"""Comparing a row with what a server makes of the conversation that is stored beside it."""

import re
from collections import Counter
from dataclasses import dataclass, replace

from safepad.chat.breaches import Breach, Cause, ChatRow
from safepad.chat.conversations import Conversation, Renderer
from safepad.chat.frame import Frame, Role
from safepad.chat.parsing import Parse
from safepad.chat.spelling import TAG, shared_length
from safepad.read.text import text_in
from safepad.rows.facts import Fact

_CLIENTS_ROLES = ("system", "developer", "user", "assistant", "tool")
_DATE = re.compile(r"\d\d? \w{3,9} \d{4}|\d{4}-\d\d-\d\d")
_WORD = re.compile(r"\w+")


@dataclass(frozen=True)
class Comparison:
    conversation: Conversation
    #: The row is what a template makes of it, so all of its markers are the template's own.
    is_rendered: bool
    breach: Breach | None = None
    #: The whole prompt of the last answer, spelt, unless it ends in the usual way.
    prompt: str = ""


def compare(
    row: ChatRow, parse: Parse, conversations: list[Conversation], trainers: Renderer
) -> Comparison | None:
    """None where the conversation is not the row's, as when the user's code renamed roles."""
    shipped = replace(trainers, source=row.tokens.template_source)
    rendered = [(shipped.ids(one), one) for one in conversations]
    ids, conversation = max(rendered, key=lambda pair: shared_length(row.ids, pair[0]))
    last = parse.turns[-1]
    # What follows the last content is the frame's to judge.
    needed = max(row.token_at(last.end), 1)
    is_shipped = shared_length(row.ids, ids) >= needed
    is_rendered = is_shipped or (
        trainers != shipped
        and any(shared_length(row.ids, trainers.ids(one)) >= needed for one in conversations)
    )
    roles, source = conversation.roles, shipped.source or ""
    odd = [
        r
        for r in roles
        if r not in _CLIENTS_ROLES and not re.search(f"['\"]{re.escape(r)}['\"]", source)
    ]
    answers = [turn for turn, role in enumerate(roles) if role == "assistant"]
    if not ids or (odd and not is_rendered):
        return None
    if odd:
        answered = roles[-1] in odd and not conversation.is_prompt and len(roles) > 1
        role = roles[-1] if answered else odd[0]
        cause = Cause.ANSWERING_ROLE if answered else Cause.ASKING_ROLE
        return Comparison(
            conversation, True, Breach(cause, row, max(row.text.find(role), 0), None, role)
        )
    # Where the header is plain words, a message may quote it.
    header = row.frame.opener.strip()
    if is_rendered and row.frame.marker.search(header) and header in text_in(conversation.messages):
        twice = Breach(Cause.TEMPLATED_TWICE, row, max(row.text.find(header), 0), None, header)
        return Comparison(conversation, True, twice)
    if not answers or conversation.is_prompt:
        if is_rendered and not conversation.is_prompt and set(roles) <= set(_CLIENTS_ROLES):
            return Comparison(conversation, True, Breach(Cause.NO_ANSWER, row, last.end))
        return Comparison(conversation, True) if is_rendered else None
    if not is_rendered and not parse.is_partial and 0 < len(parse.answers) < len(answers):
        # Some pipelines make a row for each answer, and keep the whole conversation beside it.
        answers = answers[: len(parse.answers)]
        conversation = replace(conversation, messages=conversation.messages[: answers[-1] + 1])
        ids = shipped.ids(conversation)
        is_shipped = shared_length(row.ids, ids) >= needed
    prompt = _unusual_prompt(conversation.prompt_of(answers[-1]), row.frame, shipped)
    if is_shipped or last.opening is None or parse.turns[0].opening is None:
        return Comparison(conversation, is_rendered, None, prompt)
    breach = _difference(row, parse, ids, is_rendered)
    return Comparison(conversation, is_rendered, breach, prompt)


def _unusual_prompt(asked: Conversation, frame: Frame, shipped: Renderer) -> str:
    """Its spelling. Empty if it ends as the frame's does, which saves encoding it."""
    follows_question = asked.roles[-1:] == ["user"] and frame.closer
    if follows_question and shipped.text(asked).endswith(frame.generation_prompt):
        return ""
    return frame.spell(shipped.ids(asked)).text


def _difference(row: ChatRow, parse: Parse, ids: list[int], by_trainer: bool) -> Breach | None:
    if row.facts & {Fact.BOS_MISSING, Fact.BOS_DOUBLED}:
        return None
    bos = row.tokens.bos
    if row.tokens.adds_bos and bos is not None and row.ids[0] == bos != ids[0]:
        ids = [bos, *ids]
    last = parse.turns[-1]
    place, served = row.places[shared_length(row.ids, ids)], row.frame.spell(ids).text
    if place >= last.end:
        return None
    trained, rest = _DATE.sub("", row.text[: last.end]), _DATE.sub("", served)
    if rest.startswith(trained) and not served.startswith(row.text[: last.end]):
        return None  # The template writes today's date.
    if last.closing is None:  # The row was cut, so only as much can be compared as it holds.
        rest = rest[: len(trained) // 2].rpartition(" ")[0] if len(rest) > len(trained) else rest
    mine, theirs = (Counter(_WORD.findall(TAG.sub(" ", text))) for text in (trained, rest))
    question = next((one.begin for one in parse.turns if one.role is Role.USER), 0)
    if "".join(served.split()).startswith("".join(row.text[: last.end].split())):
        cause = Cause.OTHER_TOKENS
    elif place < question and (theirs - mine or parse.lacks_system_prompt):
        cause = Cause.OTHER_SYSTEM_PROMPT
    elif by_trainer or not (theirs - mine or mine - theirs):
        is_history = len(parse.answers) > 1 and place < (last.opening or 0)
        return Breach(Cause.OTHER_HISTORY, row, place, served[place:]) if is_history else None
    elif theirs - mine or (
        last.closing and set(mine) <= set(theirs) and (mine - theirs).total() > 2
    ):
        cause = Cause.OTHER_CONTENT
    else:
        cause = Cause.ADDED_TEXT
    return Breach(cause, row, place, served[place:])
