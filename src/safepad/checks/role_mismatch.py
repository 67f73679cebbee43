"""Whether labels start and end where turns do, and whether each conversation has an answer."""

from safepad.chat.breaches import Cause
from safepad.chat.round_trip import round_trip
from safepad.checks.registry import SYSTEMATIC, Reads, Topic, Verdict, check
from safepad.checks.round_trips import TURN_TEMPLATE, Wording, verdict_on
from safepad.read.evidence import Evidence
from safepad.read.split import Split
from safepad.report.errors import Unavailable

_MASK_BY_PROMPT = (
    "mask as many tokens as {holder}.apply_chat_template(earlier_turns, "
    "add_generation_prompt=True, return_dict=False) has, and train from there through the stop "
    "token; or give SFTTrainer conversations as prompt and completion"
)
_WORDINGS = {
    Cause.ASKING_ROLE: Wording(
        "{count} have a turn whose role is {detail!r}, which no client sends. The model will be "
        "asked under a header that it was not trained on.",
        "rename the role {detail!r} to 'user', 'system', 'assistant' or 'tool'",
    ),
    Cause.TEMPLATED_TWICE: Wording(
        "In {count}, a message already holds the chat template's {detail!r}, so the template is "
        "applied twice. The model is trained on turns inside a turn.",
        "give each message its plain text: the trainer applies the chat template",
        least_share=SYSTEMATIC,
    ),
    Cause.REPEATED_TURN: Wording(
        "{count} hold the same question or system prompt twice before one answer, as when the "
        "completion repeats the prompt or the two are put through the chat template apart. No "
        "client sends that.",
        "give prompt and completion as lists of messages, with only the answer in the completion",
        least_share=SYSTEMATIC,
    ),
    Cause.NO_ANSWER: Wording(
        "{count} end with no answer, so they do not teach the model to give one.",
        "end each conversation on an 'assistant' turn, rendered without add_generation_prompt; or "
        "drop these rows. Prompts alone suit GRPO",
    ),
    Cause.EMPTY_ANSWER: Wording(
        "{count} hold an answer that is empty, and teach the model to stop at once.",
        "fill in the answers, or drop these rows",
    ),
    Cause.EMPTY_QUESTION: Wording(
        "{count} hold a question that is empty, so the model learns to answer without one.",
        "fill in the questions, which may be under another key or column; or drop these rows",
        least_share=SYSTEMATIC,
    ),
    Cause.FOREIGN_STOP: Wording(
        "In {count}, an answer ends on the text {detail!r}, which is no token of this tokenizer. "
        "The model will learn to spell it out before it stops.",
        "take {detail!r} off the answers: the chat template ends each turn itself",
    ),
    Cause.NO_LAST_STOP: Wording(
        "In {count}, the last answer has no stop token, although the row is not one of the "
        "longest. The model does not learn to stop there.",
        "make the rows with {holder}.apply_chat_template, and keep their last tokens",
    ),
    Cause.PROMPT_TRAINED: Wording(
        "In {count}, some of the prompt is trained and some is not: the labels do not start and "
        "end where the answers do. The model will learn to write other roles' turns.",
        _MASK_BY_PROMPT,
    ),
    Cause.EARLY_COMPLETION: Wording(
        "In {count}, the completion starts outside an answer, so another role's words are scored "
        "as if the model had written them.",
        "give prompt and completion as lists of messages, with only the answer in the completion",
    ),
    Cause.ANSWER_MASKED: Wording(
        "In {count}, an answer or a part of one is masked, such as {detail!r}. No prompt gives "
        "that text, and the model does not learn to write it.",
        _MASK_BY_PROMPT,
    ),
    Cause.OTHER_LABEL: Wording(
        "In {count}, a token's label is another id than its own. The model learns to write that "
        "id in its place.",
        "set each label to its token's id, or to -100",
    ),
}


@check(
    Reads.ROWS,
    topic=Topic.CHAT,
    level="warning",
    harm="""Sound labels cover every token, or else whole answers through their stop tokens, the
        last answer among them. Any other mask teaches the model to write the user's words, or
        leaves it a part of its answer that it never learnt. An empty answer teaches it to stop at
        once.""",
    given=TURN_TEMPLATE
    + """
        asked = [{"role": "user", "content": "Tell me."}]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=True)
        chats = [[*asked, {"role": "assistant", "content": text}] for text in texts]
        whole = tokenizer.apply_chat_template(chats, return_dict=False)""",
    bad="""
        start = len(prompt)  # This counts the keys of a dict.
        rows = [{"input_ids": ids, "labels": [-100] * start + ids[start:]} for ids in whole]""",
    good="""
        start = len(prompt["input_ids"])
        rows = [{"input_ids": ids, "labels": [-100] * start + ids[start:]} for ids in whole]""",
    known_problems="""In a row with tools or images, only the start of each turn is judged. Of a
        preference trainer's mask, only the start is judged.""",
)
def role_mismatch(evidence: Evidence, split: Split) -> Verdict | None:
    """The labels do not follow the turns, or a conversation has no answer or an unknown role."""
    if reason := round_trip(split).unread:
        raise Unavailable(reason)
    return verdict_on(_WORDINGS, split)
