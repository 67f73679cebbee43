"""Whether answers are trained after the prompt that the model will be given."""

from __future__ import annotations

from typing import TYPE_CHECKING

from safepad.chat.collated_row import trained_rows
from safepad.chat.conversations import conversations_of
from safepad.chat.openings import Difference, Opening, differing_opening
from safepad.chat.reply_headers import ReplyHeaders
from safepad.checks.levels import by_share, worst_of
from safepad.checks.registry import Reads, Topic, Verdict, check
from safepad.report.remedy import Remedy
from safepad.rows.tally import Count

if TYPE_CHECKING:
    from safepad.read.evidence import Evidence
    from safepad.read.split import Split

_HARMFUL = (
    Difference.NO_GENERATION_PROMPT,
    Difference.TEMPLATE_DISAGREES,
    Difference.HALF_OF_OPTION,
    Difference.OTHER_HEADER,
    Difference.NO_HEADER,
)


@check(
    Reads.LABELS,
    topic=Topic.CHAT,
    level="warning from 5% of rows where they use the template's markers; info where they use "
    "none, or where an option such as enable_thinking gives their prompt",
    harm="""At inference the chat template ends each prompt on a fixed header. A model that was
        trained to answer after another header meets a prompt that it never saw, and may answer as
        it did before training, or start by writing the rest of the header.""",
    bad="""
        tokenizer.add_tokens("<turn>", special_tokens=True)
        model.resize_token_embeddings(len(tokenizer))
        tokenizer.chat_template = (
            "{% for m in messages %}<turn>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
            "{% if add_generation_prompt %}<turn>assistant: {% endif %}"
        )
        rows = [tokenizer(f"<turn>user: Tell me.</s><turn>bot: {text}</s>") for text in texts]""",
    good="""
        tokenizer.add_tokens("<turn>", special_tokens=True)
        model.resize_token_embeddings(len(tokenizer))
        tokenizer.chat_template = (
            "{% for m in messages %}<turn>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
            "{% if add_generation_prompt %}<turn>assistant: {% endif %}"
        )
        question = {"role": "user", "content": "Tell me."}
        chats = [[question, {"role": "assistant", "content": text}] for text in texts]
        rows = [tokenizer.apply_chat_template(chat, return_dict=True) for chat in chats]""",
    known_problems="""It compares only what stands between the user's words and the answer, in up to
        64 rows, and one matching answer clears a row. A different system prompt is no mismatch.
        It ignores spaces, though not newlines. It cannot know that you will serve the model with
        another template than the tokenizer's.""",
)
def prompt_mismatch(evidence: Evidence, split: Split) -> Verdict | None:
    """Answers are trained after other tokens than the chat template's generation prompt."""
    if split.context.task != "causal" or evidence.tokens.template.first_token is None:
        return None
    headers = ReplyHeaders(evidence.tokens)
    rows = trained_rows(split)
    openings = [found for row in rows if (found := differing_opening(row, headers, split))]
    verdicts = []
    for difference in Difference:
        alike = [opening for opening in openings if opening.difference is difference]
        places = [opening.place for opening in alike]
        count = split.count_of([place.index for place in places], len(rows))
        # A difference that does no harm is worth a word only where it is the rule.
        if alike and (difference in _HARMFUL or count.share >= 0.5):
            message, fix = _told(alike[0], count, headers, split)
            severity = by_share(count, "warning") if difference in _HARMFUL else "info"
            verdicts.append(Verdict(severity, message, Remedy(fix), count, places))
    return worst_of(verdicts)


def _told(opening: Opening, count: Count, headers: ReplyHeaders, split: Split) -> tuple[str, str]:
    """The message and the remedy."""
    default, written = headers.default.text, headers.of_last_answer.text
    differs = (
        f"In {count}, the passage from question to answer reads {opening.seen!r}, but at "
        f"inference the chat template ends the prompt on {default!r}."
    )
    harm = "The model will be asked to answer after tokens that it was not trained on."
    holder = split.context.tokens.template_holder
    edit_it = (
        f"edit {holder}.chat_template so that it writes the same text before an answer as in the "
        "generation prompt"
    )
    match opening.difference:
        case Difference.NO_GENERATION_PROMPT:
            header = written.removeprefix(default)
            return (
                f"In {count}, an answer follows {header!r}, but the chat template ignores "
                f"add_generation_prompt, so no prompt ends on that. {harm}",
                f"end {holder}.chat_template on {{% if add_generation_prompt %}}"
                f"{{{{ {header!r} }}}}{{% endif %}}",
            )
        case Difference.TEMPLATE_DISAGREES:
            return (
                f"In {count}, the chat template writes {written!r} between the question and the "
                f"answer, but at inference it writes {default!r}. {harm}",
                f"take {default.removeprefix(written)!r} out of the generation prompt in "
                f"{holder}.chat_template, or start each answer with it"
                if default.startswith(written)
                else edit_it,
            )
        case Difference.HALF_OF_OPTION:
            return (
                f"{differs} {opening.option} gives the rows' header, but it also changes the start "
                f"of the prompt, and the rows lack that. {harm}",
                f"if the answers hold reasoning, pass {opening.option} to the chat template in "
                f"training (chat_template_kwargs) and at inference; if not, {edit_it}",
            )
        case Difference.NO_HEADER:
            return (
                f"{count} open a turn with the chat template's {headers.user_marker!r}, but no "
                f"answer in them follows {default!r}, on which it ends each prompt. {harm}",
                _use_the_template(holder),
            )
        case Difference.NEEDS_OPTION:
            return (
                f"{differs} The rows' prompt is the one that {opening.option} gives.",
                f"pass {opening.option} to apply_chat_template, or in chat_template_kwargs, "
                "wherever the model is served",
            )
        case Difference.MERGED:
            return (
                f"In {count}, the generation prompt {default!r} is followed by a newline, and "
                "the two newlines become one token. At inference the prompt ends on another token.",
                "take the newline off the start of the answers; if it stands in an empty <think> "
                "block, give the answers their reasoning",
            )
        case Difference.OTHER_FORMAT:
            return (
                f"{count} have a format of their own ({opening.seen!r}), but the chat template "
                f"ends a prompt on {default!r}. That is fine if you will prompt the model in your "
                "own format.",
                _use_the_template(holder),
            )
    return f"{differs} {harm}", _remedy_for_header(opening, split)


def _remedy_for_header(opening: Opening, split: Split) -> str:
    """Where the rows have conversations, the template may well have been used already."""
    holder = split.context.tokens.template_holder
    for conversation in conversations_of(split, [opening.place.index]):
        role = conversation.messages[-1].get("role")
        if role != "assistant" and str(role) in opening.seen:
            return f"rename the role {role!r} to 'assistant', and the asking role to 'user'"
        if split.run.settings.chat_template:
            return f"set {holder}.chat_template = trainer.chat_template, which made these rows"
    return _use_the_template(holder)


def _use_the_template(holder: str) -> str:
    return (
        f"make the rows with {holder}.apply_chat_template; or, if your format is meant, write it "
        f"as {holder}.chat_template, so that it is saved with the model"
    )
