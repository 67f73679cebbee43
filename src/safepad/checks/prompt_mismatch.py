"""Whether answers are trained after the prompt that the model will be given."""

from safepad.chat.breaches import Cause
from safepad.checks.registry import SYSTEMATIC, Reads, Topic, Verdict, check, rule
from safepad.checks.remedies import Remedy
from safepad.checks.round_trips import TURN_TEMPLATE, Wording, verdict_on
from safepad.read.evidence import Evidence
from safepad.read.split import Split
from safepad.verifying.generations import Generations, Templating

_HARM = "The model will be asked to answer after tokens that it was not trained on."
_USE_THE_TEMPLATE = (
    "make the rows with {holder}.apply_chat_template; or, if your format is meant, write it as "
    "{holder}.chat_template, so that it is saved with the model"
)
_SAME_HEADER = (
    "edit {holder}.chat_template so that its generation prompt is what it writes before an answer"
)
_WORDINGS = {
    Cause.ANSWERING_ROLE: Wording(
        "In {count}, the answer has the role {detail!r}, but servers ask for 'assistant'. " + _HARM,
        "rename the role {detail!r} to 'assistant', and the asking role to 'user'",
    ),
    Cause.NO_GENERATION_PROMPT: Wording(
        "In {count}, an answer follows {detail!r}, but the chat template ignores "
        f"add_generation_prompt, so no prompt ends on that. {_HARM}",
        "end {holder}.chat_template on {{% if add_generation_prompt %}}{{{{ {detail!r} }}}}"
        "{{% endif %}}",
    ),
    Cause.TEMPLATE_DISAGREES: Wording(
        "In {count}, the chat template writes {detail!r} before the answer, but it ends a prompt "
        f"on {{served!r}}. {_HARM}",
        "{or_template}start each answer with {surplus!r}, or " + _SAME_HEADER,
    ),
    Cause.HALF_OF_OPTION: Wording(
        "In {count}, an answer has the header that {detail} gives. That option also changes the "
        f"start of the prompt, and the rows lack that. {_HARM}",
        "{or_template}if the answers hold reasoning, pass {detail} to the chat template in "
        "training (chat_template_kwargs) and at inference; if not, " + _SAME_HEADER,
    ),
    Cause.NO_HEADER: Wording(
        "{count} are prompts that do not end on the generation prompt {detail!r}. The model will "
        "learn to write that header itself, although a server sends it.",
        "give the prompts as lists of messages, or render them with add_generation_prompt=True",
    ),
    Cause.HEADER_REPEATED: Wording(
        "In {count}, the answer starts on {detail!r}, on which its prompt already ends. The model "
        "will learn to write it a second time.",
        "take {detail!r} off the start of the answers",
    ),
    Cause.OTHER_FRAME: Wording(
        "{count} have {trained!r} where the chat template writes {written!r}. " + _HARM,
        _USE_THE_TEMPLATE,
    ),
    Cause.OTHER_SYSTEM_PROMPT: Wording(
        "{count} start otherwise than the chat template starts their conversations: with another "
        f"system prompt, or without its own. {_HARM}",
        "put the system prompt that you train with into the conversations and into every request; "
        "or " + _USE_THE_TEMPLATE,
    ),
    Cause.OTHER_CONTENT: Wording(
        "{count} lack or repeat some of the text of the conversation that is stored beside them. "
        "The model is trained on other text than the data holds.",
        "make the rows with {holder}.apply_chat_template; if you edit the text on purpose, edit "
        "it in the conversations",
    ),
    Cause.OTHER_TOKENS: Wording(
        "{count} have other tokens or spaces than their conversation encodes to, as when its "
        f"pieces are tokenized apart or a marker is spelt out. {_HARM}",
        "tokenize each conversation whole with {holder}.apply_chat_template, after every token "
        "has been added to the tokenizer",
    ),
    Cause.MERGED_SPACE: Wording(
        "In {count}, the end of the generation prompt {served!r} and the start of the answer are "
        f"one token. A server's prompt ends on a token of its own there. {_HARM}",
        "edit {holder}.chat_template so that the generation prompt ends on a newline or on a "
        "marker: a space belongs to the answer",
        least_share=0.5,
    ),
    Cause.UNTRIMMED: Wording(
        "{count} have whitespace around a turn's content, which the chat template strips. " + _HARM,
        "strip each content, or make the rows with {holder}.apply_chat_template",
        least_share=SYSTEMATIC,
    ),
    Cause.NEEDS_OPTION: Wording(
        "In {count}, an answer follows the prompt that {detail} gives, and not the default one.",
        "pass {detail} to apply_chat_template, or in chat_template_kwargs, wherever the model is "
        "served",
        "info",
        0.5,
    ),
    Cause.MERGED_NEWLINE: Wording(
        "In {count}, the generation prompt {served!r} is followed by a newline, and the two "
        "newlines become one token. At inference the prompt ends on another token.",
        "take the newline off the start of the answers; if it stands in an empty <think> block, "
        "give the answers their reasoning",
        "info",
        0.5,
    ),
    Cause.NO_SYSTEM_PROMPT: Wording(
        "{count} have no system prompt, but the chat template writes one where a request has none.",
        _USE_THE_TEMPLATE,
        "info",
    ),
    Cause.ADDED_TEXT: Wording(
        "{count} hold text that the conversation stored beside them lacks.",
        "send that text in every request too",
        "info",
        0.5,
    ),
    Cause.OTHER_HISTORY: Wording(
        "In {count}, an earlier answer is trained in another form than it is served in. The chat "
        "template rewrites earlier turns on purpose.",
        "to train each answer as it is asked for, make one row for each, and train its last answer",
        "info",
    ),
    Cause.OTHER_FORMAT: Wording(
        "{count} have a format of their own, but the chat template ends a prompt on {detail!r}. "
        "That is fine if you will prompt the model in your own format.",
        _USE_THE_TEMPLATE,
        "info",
        0.5,
    ),
}


@check(
    Reads.ROWS,
    topic=Topic.CHAT,
    level="warning; info where the rows use none of the template's markers, where an option such "
    "as enable_thinking gives their prompt, or where the template rewrites earlier turns",
    harm="""A server puts each request through the chat template. A model that was trained after
        other tokens meets a prompt that it never saw, and may answer as it did before training, or
        start by writing the rest of the header.""",
    given=TURN_TEMPLATE,
    bad='rows = [tokenizer(f"<turn>user:Tell me.</s><turn>bot:{text}</s>") for text in texts]',
    good="""
        question = {"role": "user", "content": "Tell me."}
        chats = [[question, {"role": "assistant", "content": text}] for text in texts]
        rows = [tokenizer.apply_chat_template(chat, return_dict=True) for chat in chats]""",
    known_problems="""It cannot know that you will serve the model with another template than the
        tokenizer's. Where only tokens are left of a row, any system prompt is taken to be meant,
        and of a row with tools or images only the answers' headers are compared.""",
)
def prompt_mismatch(evidence: Evidence, split: Split) -> Verdict | None:
    """Answers are trained after other tokens than a server sends for their conversation."""
    return verdict_on(_WORDINGS, split)


@rule("prompt-mismatch", Reads.GENERATIONS)
def server_misapplies_its_template(seen: Generations) -> Verdict | None:
    if seen.templating is Templating.MISSING:
        return Verdict(
            "error",
            "The server applies no chat template: it counts no tokens for a conversation but those "
            "of its words. A chat model then gets a bare question, which it was not trained on. "
            "Ollama does this when the Modelfile has no TEMPLATE. If the model was trained on "
            "plain text, ask it with rows of that text.",
            Remedy(
                "give the server the model's chat template; for Ollama, run safepad fix MODEL "
                "--out fixed, then ollama create NAME -f fixed/Modelfile"
            ),
            explains=("not-stopping", "stop-not-configured", "stops-at-once"),
        )
    if seen.templating is Templating.AROUND_TEXT:
        return Verdict(
            "warning",
            "The server puts its chat template around plain text too, as Ollama does. So the model "
            "did not get these prompts as they stand in the data, and may answer them otherwise.",
            Remedy("give rows of messages, or serve a model for plain text with no template"),
        )
    return None
