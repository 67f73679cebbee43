"""Faults that keep a model from learning to stop."""

from __future__ import annotations

from typing import TYPE_CHECKING

from safepad.checks.registry import Reads, Topic, Verdict, by_share, check
from safepad.checks.remedies import repair_pair, use_safepad_collator
from safepad.core.remedy import Cure, Remedy
from safepad.evidence.lengths import holds_blocks, length_that_keeps
from safepad.evidence.text import has_conversations
from safepad.model.tokens import Tokens
from safepad.rows.facts import Fact

if TYPE_CHECKING:
    from safepad.evidence.evidence import Evidence
    from safepad.evidence.split import Split

_APPEND_EOS = "tokenize text + tokenizer.eos_token"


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
)
def stop_masked(evidence: Evidence, split: Split) -> Verdict | None:
    """A run of supervised labels ends just before a real stop token, whose label is -100."""
    count = split.count(Fact.STOP_MASKED)
    if not count:
        return None
    occurrences = split.occurrences(Fact.STOP_MASKED)
    token, fix = occurrences[0].token, use_safepad_collator(split)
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
    level="warning from 5% of rows, else info; info for pretraining blocks",
    harm="""The model never sees where a text ends, so it does not learn to stop. Llama's and
        GPT-2's tokenizers add no EOS by themselves.""",
    bad="rows = [tokenizer(text) for text in texts]",
    good="rows = [tokenizer(text + tokenizer.eos_token) for text in texts]",
)
def stop_absent(evidence: Evidence, split: Split) -> Verdict | None:
    """Rows that were not cut short hold no supervised stop token."""
    tokens = evidence.tokens
    shorter, longest = split.count(Fact.STOPLESS_SHORTER), split.count(Fact.STOPLESS_LONGEST)
    if holds_blocks(split):
        if longest.share < 0.9:
            return None
        message = (
            f"{longest} are blocks of {split.longest:,} tokens with no stop token. That suits "
            "pretraining, but it does not teach the model to stop."
        )
        return Verdict("info", message, Remedy(f"if these are documents, {_APPEND_EOS}"), longest)
    if not shorter:
        return None
    count = shorter + longest if _lacks_stops(split) else shorter
    fix = _APPEND_EOS
    # Only rows that are known to be whole may be given a stop token.
    cure: Cure | None = Cure.APPEND_STOP
    command = None
    if tokens.template.split_marker and any(
        tokens.template.split_marker in row.words for row in split.texts
    ):
        cause = f"The template ends a turn on {tokens.template.split_marker!r}, which is no token."
        remedy = repair_pair(evidence.run, "before tokenizing")
        fix, command, cure = remedy.text, remedy.command, None
    elif split.count(Fact.CLOSED):
        cause = "Other rows have one, so these were cut or put together differently."
        fix = "truncate first and add the stop token afterwards, or drop these rows"
        cure = None
    elif tokens.adds_eos:
        cause = "This tokenizer adds EOS, so it was turned off or cut away."
        fix = "tokenize with add_special_tokens=True, and keep the last token"
    else:
        cause = "This tokenizer adds no EOS by itself."
    if tokens.pad_is_stop and _may_mask_by_id(split):
        fix += f"; and since pad is a stop token, {use_safepad_collator(split)}"
    return Verdict(
        by_share(count, "warning"),
        f"{count} end on no supervised stop token ({_names(tokens)}). They teach the model to go "
        f"on for ever. {cause}",
        Remedy(fix, command, cure),
        count,
        split.occurrences(Fact.STOPLESS_SHORTER),
    )


@check(
    Reads.LABELS,
    topic=Topic.STOPS,
    level="warning from 5% of rows, else info",
    harm="""SFTTrainer appends EOS and then truncates, so a long row loses it. The model learns
        that long answers do not end.""",
    bad="""
        ended = [text + tokenizer.eos_token for text in texts]
        rows = [tokenizer(text, truncation=True, max_length=12) for text in ended]""",
    good="""
        rows = [tokenizer(text + tokenizer.eos_token) for text in texts]
        rows = [row for row in rows if len(row["input_ids"]) <= 12]""",
)
def stop_truncated(evidence: Evidence, split: Split) -> Verdict | None:
    """The longest rows end on no stop token: truncation cut it off."""
    count, settings = split.count(Fact.OPEN_LONGEST), evidence.run.settings
    if not count or holds_blocks(split) or settings.splits_documents or _lacks_stops(split):
        return None
    at_limit = split.longest == settings.max_length
    if not at_limit and count.count == 1 and not split.count(Fact.STOPLESS_LONGEST):
        return None
    needed = length_that_keeps(split, 0.99)
    if needed is None or needed <= split.longest:
        fix = f"raise max_length above {split.longest}, or drop the rows that are longer"
    else:
        fix = f"max_length={needed} keeps 99% of rows whole; or drop the rows that are longer"
        if evidence.limits.positions is not None and needed > evidence.limits.positions:
            fix = f"drop or split the long rows: keeping 99% whole would take {needed} positions"
    if not at_limit and not split.count(Fact.CLOSED):
        fix += f"; if they are whole, {_APPEND_EOS}"
    limit = f"{split.longest:,} tokens (max_length)" if at_limit else f"{split.longest:,} tokens"
    return Verdict(
        by_share(count, "warning"),
        f"{count} are cut at {limit}, before their "
        "stop token. They teach the model that long answers do not end.",
        Remedy(fix),
        count,
        split.occurrences(Fact.OPEN_LONGEST),
    )


def _lacks_stops(split: Split) -> bool:
    """Whether rows lack a stop token whatever their length."""
    return split.count(Fact.STOPLESS_SHORTER).share > split.count(Fact.CLOSED).share


def _names(tokens: Tokens) -> str:
    return " or ".join(tokens.name(stop) for stop in sorted(tokens.stops) if stop < tokens.size)


def _may_mask_by_id(split: Split) -> bool:
    """safepad's and TRL's collators are known to mask by position."""
    collator = split.source.own_collator
    library = str(getattr(collator, "__module__", "")).partition(".")[0]
    return collator is not None and library not in ("safepad", "trl")
