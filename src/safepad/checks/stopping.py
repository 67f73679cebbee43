"""Faults that keep a model from learning to stop: the stop token is masked, or is not there."""

from __future__ import annotations

from typing import TYPE_CHECKING

from safepad.checks.levels import by_rows
from safepad.checks.registry import Reads, Topic, Verdict, check
from safepad.checks.remedies import APPEND_EOS, collator_or, repair_pair
from safepad.core.remedy import Cure, Remedy
from safepad.evidence.lengths import holds_blocks, is_cut_before_padding, lacks_stops_at_any_length
from safepad.evidence.open_answers import (
    is_next_roles_marker,
    open_rows,
    spelled_stop,
    template_leaves_answers_open,
)
from safepad.evidence.text import has_conversations
from safepad.model.tokens import Tokens
from safepad.rows.facts import Fact

if TYPE_CHECKING:
    from safepad.evidence.evidence import Evidence
    from safepad.evidence.split import Split

_MASK_BY_POSITION = "mask the labels where attention_mask is 0, not where they equal the pad id"
_CLOSE_THE_TEMPLATE = "in the chat template, put {{ eos_token }} after each answer"


@check(
    Reads.LABELS,
    topic=Topic.STOPS,
    level="error",
    harm="""The loss looks normal, but no gradient ever favours the stop token, so the model talks
        until it is cut off. The usual causes are pad = EOS under a collator that masks by id, and
        an assistant mask that closes before the end-of-turn token.""",
    bad="""
        tokenizer.pad_token = tokenizer.eos_token
        collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)""",
    good="""
        tokenizer.pad_token = tokenizer.eos_token
        collator = SafePadCollator(tokenizer)""",
    known_problems="""Where pad is a stop token and no attention mask shows the padding, a cut row
        looks like one whose stop token is masked. If only the longest rows look so, they are taken
        to be cut.""",
)
def stop_masked(evidence: Evidence, split: Split) -> Verdict | None:
    """A run of supervised labels ends just before a real stop token, whose label is -100."""
    count, occurrences = split.count(Fact.STOP_MASKED), split.occurrences(Fact.STOP_MASKED)
    if not count or is_cut_before_padding(split):
        return None
    token, fix = occurrences[0].token, collator_or(split, _MASK_BY_POSITION)
    if is_next_roles_marker(split, token):
        return None
    by_id = token == evidence.tokens.pad
    if by_id and not split.is_stored(Fact.STOP_MASKED):
        role = "EOS" if token == evidence.tokens.eos else "that stop token"
        cause = (
            f"{split.source.collator_name} masks every token equal to the pad id, "
            f"and here pad is {role}."
        )
    elif token == evidence.tokens.template.end_of_turn and has_conversations(split.source):
        cause = "The assistant mask closes before the end-of-turn token."
        fix = "in the chat template, move that token inside {% generation %}...{% endgeneration %}"
    elif by_id and "labels" in split.stored_names:
        cause = "The rows' own labels leave it out, as they do when made by masking the pad id."
    else:
        cause = "The labels, or the mask that they are made from, close one token too early."
        fix = "extend each answer's labels or loss mask over its stop token"
    return Verdict(
        "error",
        f"The stop token {evidence.tokens.name(token)} ends a supervised passage in {count}, but "
        f"its label is -100 there. The loss will look normal, and those rows will never teach "
        f"the model to stop. {cause}",
        Remedy(fix, cure=Cure.LABEL_STOPS),
        count,
        occurrences,
        explains=("stop-absent", "stop-truncated"),
    )


@check(
    Reads.LABELS,
    topic=Topic.STOPS,
    level="""warning from 5% of rows, else info; info for pretraining blocks, and where only a
        conversation's last answer lacks one""",
    harm="""The model never sees where a text ends, so it does not learn to stop. Llama's and
        GPT-2's tokenizers add no EOS by themselves. The chat template may also end no answer, or
        the stop token may have been tokenized as ordinary text.""",
    bad="rows = [tokenizer(text) for text in texts]",
    good="rows = [tokenizer(text + tokenizer.eos_token) for text in texts]",
    known_problems="Rows that all have one length and no masked prompt are taken to be blocks.",
)
def stop_absent(evidence: Evidence, split: Split) -> Verdict | None:
    """Rows that were not cut short hold no supervised stop token."""
    tokens = evidence.tokens
    if verdict := _template_ends_no_answer(split):
        return verdict
    shorter, longest = split.count(Fact.STOPLESS_SHORTER), split.count(Fact.STOPLESS_LONGEST)
    spelled = spelled_stop(split) if shorter or longest else None
    if holds_blocks(split) and spelled is None:
        if longest.share < 0.9:
            return None
        message = (
            f"{longest} are blocks of {split.longest:,} tokens with no stop token. That suits "
            "pretraining, but it does not teach the model to stop."
        )
        return Verdict("info", message, Remedy(f"if these are documents, {APPEND_EOS}"), longest)
    are_whole = spelled is not None or lacks_stops_at_any_length(split)
    count = shorter + longest if are_whole else shorter
    if not count:
        return _last_answers_are_open(split) if are_whole else None
    cause, remedy = _spelled_out(split, spelled) if spelled else _left_out(split)
    if tokens.pad_is_stop and _may_mask_by_id(split):
        also = f"; and since pad is a stop token, {collator_or(split, _MASK_BY_POSITION)}"
        remedy = Remedy(remedy.text + also, remedy.command, remedy.cure)
    return Verdict(
        by_rows(split, count, "warning"),
        f"{count} end on no supervised stop token ({_names(tokens)}). They teach the model to go "
        f"on for ever. {cause}",
        remedy,
        count,
        open_rows(split) if are_whole else split.occurrences(Fact.STOPLESS_SHORTER),
        explains=("stop-truncated",) if are_whole else (),
    )


def _template_ends_no_answer(split: Split) -> Verdict | None:
    tokens, marker = split.context.tokens, split.context.tokens.template.end_of_turn
    if not template_leaves_answers_open(split) or marker in tokens.configured:
        return None
    masked = split.occurrences(Fact.STOP_MASKED)
    count = split.count(Fact.OPEN_SHORTER) + split.count(Fact.OPEN_LONGEST)
    if masked and masked[0].token == marker:
        count += split.count(Fact.STOP_MASKED)
    if count.share < 0.5:  # The rows were given their stop tokens in another way.
        return None
    return Verdict(
        "warning",
        f"In {count}, an answer ends on no stop token, because the chat template puts nothing "
        "after an answer. The model will learn to go on with the next turn.",
        Remedy(_CLOSE_THE_TEMPLATE),
        count,
        [*open_rows(split), *masked],
        explains=("stop-truncated", "stop-not-configured"),
    )


def _last_answers_are_open(split: Split) -> Verdict | None:
    count = split.count(Fact.OPEN_SHORTER) + split.count(Fact.OPEN_LONGEST)
    if not count:
        return None
    return Verdict(
        "info",
        f"In {count}, the last answer ends on no stop token. The earlier answers do, so the model "
        "learns to stop from those alone.",
        Remedy(_append_stop(split)),
        count,
        open_rows(split),
    )


def _spelled_out(split: Split, text: str) -> tuple[str, Remedy]:
    tokens = split.context.tokens
    if text == tokens.template.split_marker:
        cause = f"The template ends a turn on {text!r}, which is no token."
        return cause, repair_pair(split.run, "before tokenizing", cure=None)
    if text in map(tokens.text, tokens.stops):
        cause = f"They end on the text {text!r}, but it was split into pieces of ordinary text."
        fix = "tokenize with split_special_tokens=False, or append the stop token's id to the ids"
    else:
        cause = f"They end on the text {text!r}, which this tokenizer splits into ordinary pieces."
        fix = f"write tokenizer.eos_token in place of {text!r}"
    return cause, Remedy(fix)


def _left_out(split: Split) -> tuple[str, Remedy]:
    """A cure is given only where nothing suggests that the shorter rows were cut."""
    tokens = split.context.tokens
    if template_leaves_answers_open(split):
        cause = "The chat template ends an answer only by opening the next turn."
        return cause, Remedy(_append_stop(split))
    if split.count(Fact.CLOSED):
        cause = "Other rows have one, so these were cut or put together differently."
        return cause, Remedy("truncate first and add the stop token afterwards, or drop these rows")
    if tokens.adds_eos:
        cause = "This tokenizer adds EOS, so it was turned off or cut away."
        fix = "tokenize with add_special_tokens=True, and keep the last token"
    else:
        cause, fix = "This tokenizer adds no EOS by itself.", APPEND_EOS
    return cause, Remedy(fix, cure=Cure.APPEND_STOP)


def _append_stop(split: Split) -> str:
    tokens, marker = split.context.tokens, split.context.tokens.template.end_of_turn
    if marker is None or not any(text.templated for text in split.texts):
        return APPEND_EOS
    return f"end each conversation on {tokens.text(marker)!r}, and train that token"


def _names(tokens: Tokens) -> str:
    return " or ".join(tokens.name(stop) for stop in sorted(tokens.stops) if stop < tokens.size)


def _may_mask_by_id(split: Split) -> bool:
    """safepad's and TRL's collators are known to mask by position."""
    collator = split.source.own_collator
    library = str(getattr(collator, "__module__", "")).partition(".")[0]
    return collator is not None and library not in ("safepad", "trl")
