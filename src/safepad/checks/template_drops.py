"""Whether the chat template writes all that the rows hold."""

from collections.abc import Sized
from dataclasses import replace
from itertools import product

from safepad.chat.breaches import Cause
from safepad.chat.conversations import Renderer
from safepad.chat.drops import Drop, drops_in, keeps, sampled_drops
from safepad.chat.tracers import REASONING_KEYS, PartKind
from safepad.chat.trl_templates import fitting_template
from safepad.checks.registry import SYSTEMATIC, Reads, Topic, Verdict, check, worst_of
from safepad.checks.remedies import Remedy
from safepad.checks.round_trips import Wording, verdict_on
from safepad.model.tokens import Tokens
from safepad.read.evidence import Evidence
from safepad.read.example import USUAL_ROLES
from safepad.read.split import Split
from safepad.report.findings import Severity

_A_CALL = {"tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}]}


@check(
    Reads.RUN,
    topic=Topic.CHAT,
    level="error where nothing of an answer is left in 5% of rows; else warning; info for the "
    "reasoning of earlier turns, which templates drop on purpose",
    harm="""A chat template writes the fields and the roles that it knows, and skips the others
        without a word. SmolLM2's drops tool_calls, DeepSeek-R1's the <think> block, and Qwen3's
        every turn whose role is human or gpt. The loss looks normal, and the model never sees that
        part.""",
    given="""
        from datasets import Dataset
        tokenizer.chat_template = (
            "{% for m in messages if m.role in ('user', 'assistant') %}"
            "{{ m.content }}</s>{% endfor %}"
        )
        question = {"role": "user", "content": "Tell me."}""",
    bad="""
        chats = [[question, {"role": "gpt", "content": text}] for text in texts]
        ids = tokenizer.apply_chat_template(chats, return_dict=False)
        data = Dataset.from_dict({"messages": chats, "input_ids": ids})
        report = safepad.audit(tokenizer=tokenizer, model=model, dataset=data)""",
    good="""
        chats = [[question, {"role": "assistant", "content": text}] for text in texts]
        ids = tokenizer.apply_chat_template(chats, return_dict=False)
        data = Dataset.from_dict({"messages": chats, "input_ids": ids})
        report = safepad.audit(tokenizer=tokenizer, model=model, dataset=data)""",
    known_problems="""It reads up to 300 rows, and needs their conversations. Packing, streams,
        remove_columns, a dataset class of your own and the preference trainers of TRL 0.x leave
        only tokens, and in those it can find only answers that came out empty; safepad check reads
        the conversations before TRL prepares them. It does not follow images or audio.""",
)
def template_drops(evidence: Evidence) -> Verdict | None:
    """The chat template leaves out a turn, a tool call or the reasoning that a row holds."""
    if not evidence.tokens.has_template:
        return None
    verdicts = [verdict for split in evidence.splits if (verdict := _in_split(split))]
    return worst_of(verdicts)


def _in_split(split: Split) -> Verdict | None:
    drops, sampled = sampled_drops(split)
    if not sampled:
        return _in_tokens(split)
    if not drops:
        return None
    worst = min(drops, key=_rank)
    alike = [drop for drop in drops if _rank(drop) == _rank(worst)]
    rows = sorted({drop.conversation.index for drop in alike})
    count = split.count_of(rows, sampled)
    if isinstance(given := split.source.unprepared, Sized) and len(given) == sampled:
        count = replace(count, partial=False)  # The trainer may have packed them, or failed.
    what, fix = _cause(worst, drops, Renderer.of(split))
    severity: Severity = "warning"
    harm, explains = "The model is never trained on it.", []
    if worst.is_on_purpose:
        severity, what = "info", f"{worst.part.kind.value} of earlier answers"
        harm = "Templates do that on purpose, but the model is not trained on it."
        fix = "to train on it, make one row for each answer, which ends on that answer"
    elif worst.loses_answer:
        severity = "error" if count.at_least(SYSTEMATIC) else "warning"
        harm = "Nothing of that answer is left to train on."
        explains = ["no-labels", "stop-absent", "stop-masked", "prompt-mismatch", "role-mismatch"]
        if count.share == 1:  # TRL drops rows that have no label, and then has none to train on.
            explains.append("trainer-fails")
    elif not worst.is_in_answer:
        harm = "The model is trained to answer without seeing it."
    elif worst.part.kind is PartKind.REASONING:
        explains = ["prompt-mismatch"]
    if not worst.is_on_purpose and (line := _template_for(worst, Renderer.of(split))):
        fix = f"{line}; or {fix}"
    return Verdict(
        severity,
        f"In {count}, the chat template leaves out {what}, such as {_start(worst.part.text)!r} in "
        f"row {worst.conversation.index}. {harm}",
        Remedy(fix),
        count,
        explains=tuple(explains),
        split=split.source.name,
        numbering="unprepared",
    )


def _template_for(drop: Drop, renderer: Renderer) -> str | None:
    """One of TRL's that writes all of this conversation. A role is better renamed."""

    def drops_nothing(other: Renderer) -> bool:
        lost = (one for one in drops_in(drop.conversation, other) if not one.is_on_purpose)
        return not other.refuses(drop.conversation) and not any(lost)

    if drop.part.kind is PartKind.TEXT:
        return None
    needs = "think|reasoning" if drop.part.kind is PartKind.REASONING else "tool_calls"
    return fitting_template(renderer, drops_nothing, needs)


def _rank(drop: Drop) -> tuple[bool, bool, bool, int]:
    """The smallest is the worst."""
    kind = list(PartKind).index(drop.part.kind)
    return drop.is_on_purpose, not drop.loses_answer, not drop.is_in_answer, kind


def _cause(drop: Drop, drops: list[Drop], renderer: Renderer) -> tuple[str, str]:
    """What is left out, and the remedy."""
    kind, role = drop.part.kind, str(drop.message.get("role"))
    if kind is PartKind.TOOLS and not drop.conversation.options.get("tools"):
        fix = "give the rows a column named 'tools', with the definitions that clients will send"
        return "the definitions of the tools that are called, since the rows give it none", fix
    if kind is PartKind.TOOLS:
        fix = "describe the tools in the system prompt, or use a template that writes them"
        return kind.value, fix
    if drop.is_whole_turn and role not in ("user", "assistant"):
        lost = dict.fromkeys(str(one.message.get("role")) for one in drops if one.is_whole_turn)
        renamed = [f"{one!r} to {USUAL_ROLES[one]!r}" for one in lost if one in USUAL_ROLES]
        fix = f"rename the roles: {', '.join(renamed)}"
        if role not in USUAL_ROLES:
            fix = "put that text in a 'user' or 'assistant' turn, or use a template with this role"
        return f"the turns whose role is {role!r}", fix
    if kind is PartKind.CALL:
        if keeps(renderer, {**_A_CALL, "content": None}, PartKind.CALL):
            fix = "give each call a turn of its own, under 'tool_calls', with None as its content"
            return "some of the tool calls", fix
        return kind.value, _write_calls(renderer.tokens)
    if kind is PartKind.ARGUMENTS:
        return kind.value, "give each call's arguments as a dict, and not as a string of JSON"
    if kind is PartKind.REASONING:
        return kind.value, _where_reasoning_is_kept(renderer)
    is_typed = renderer.tokens.template.needs_typed_content
    form = "[{'type': 'text', 'text': ...}]" if is_typed else "one string"
    fix = f"give each content as {form}, and none beside a tool call; or use another template"
    return f"the text of a turn of the {role}", fix


def _write_calls(tokens: Tokens) -> str:
    return (
        f"set {tokens.template_holder}.chat_template to one that writes tool_calls, or write each "
        "call into the turn's content"
    )


def _where_reasoning_is_kept(renderer: Renderer) -> str:
    forms = {
        f"under the turn's key {key!r}": {key: "Hm", "content": "Yes"} for key in REASONING_KEYS
    }
    forms["in the content, between <think> and </think>"] = {"content": "<think>Hm</think>Yes"}
    for options, (where, answer) in product(({}, {"enable_thinking": True}), forms.items()):
        if keeps(renderer, answer, PartKind.REASONING, **options):
            column = f", and give the rows a column chat_template_kwargs of {options}"
            return (
                f"put the reasoning {where}, where this template keeps it{column * bool(options)}"
            )
    return (
        f"edit {renderer.tokens.template_holder}.chat_template so that it writes the last answer "
        "whole, or write the rows out as text yourself"
    )


def _in_tokens(split: Split) -> Verdict | None:
    """With no conversations to read, an empty answer is the trace that a dropped call leaves."""
    write_calls = _write_calls(split.context.tokens)
    wording = Wording(
        "{count} hold an answer that is empty, and teach the model to stop at once. This chat "
        "template leaves out tool calls, so a turn that has only a call comes out that way.",
        f"{write_calls}; or drop these rows if their answers really are empty",
        least_share=SYSTEMATIC,
    )
    verdict = verdict_on({Cause.EMPTY_ANSWER: wording}, split)
    if verdict is None or keeps(Renderer.of(split), _A_CALL, PartKind.CALL):
        return None
    return replace(verdict, explains=("role-mismatch",), split=split.source.name)


def _start(text: str) -> str:
    return text if len(text) <= 40 else text[:40] + "…"
