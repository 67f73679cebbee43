"""Faults that keep a model from learning to stop, or from being stopped."""

from __future__ import annotations

from typing import TYPE_CHECKING

from safepad.checks.registry import SYSTEMATIC, Reads, Verdict, by_share, check
from safepad.checks.tokenizer import REPAIR
from safepad.evidence.facts import Fact
from safepad.evidence.run import Unavailable
from safepad.tokens import Tokens

if TYPE_CHECKING:
    from safepad.evidence.evidence import Evidence
    from safepad.evidence.split import Split

_APPEND_EOS = "tokenize text + tokenizer.eos_token"


@check(
    Reads.LABELS,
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
    sightings = split.sightings(Fact.STOP_MASKED)
    token, fix = sightings[0].token, split.collator_fix
    by_id = token == evidence.tokens.pad
    if by_id and not split.is_stored(Fact.STOP_MASKED):
        role = "EOS" if token == evidence.tokens.eos else "that stop token"
        cause = (
            f"{split.collator_name} masks every token equal to the pad id, and here pad is {role}."
        )
    elif token == evidence.tokens.template.end_of_turn and split.has_conversations:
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
        fix,
        count,
        sightings,
        explains=("stop-absent", "stop-truncated"),
    )


@check(
    Reads.LABELS,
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
    if split.holds_blocks:
        if longest.share < 0.9:
            return None
        message = (
            f"{longest} are blocks of {split.longest:,} tokens with no stop token. That suits "
            "pretraining, but it does not teach the model to stop."
        )
        return Verdict("info", message, f"if these are documents, {_APPEND_EOS}", longest)
    if not shorter:
        return None
    count = shorter + longest if _lacks_stops(split) else shorter
    fix = _APPEND_EOS
    if tokens.template.split_marker and split.contains(tokens.template.split_marker):
        cause = f"The template ends a turn on {tokens.template.split_marker!r}, which is no token."
        fix = f"{REPAIR}  # before tokenizing"
    elif split.count(Fact.CLOSED):
        cause = "Other rows have one, so these were cut or put together differently."
        fix = "truncate first and add the stop token afterwards, or drop these rows"
    elif tokens.adds_eos:
        cause = "This tokenizer adds EOS, so it was turned off or cut away."
        fix = "tokenize with add_special_tokens=True, and keep the last token"
    else:
        cause = "This tokenizer adds no EOS by itself."
    if tokens.pad_is_stop and split.collator_may_mask_by_id:
        fix += f"; and since pad is a stop token, {split.collator_fix}"
    return Verdict(
        by_share(count, "warning"),
        f"{count} end on no supervised stop token ({_names(tokens)}). They teach the model to go "
        f"on for ever. {cause}",
        fix,
        count,
        split.sightings(Fact.STOPLESS_SHORTER),
    )


@check(
    Reads.LABELS,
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
    if not count or split.holds_blocks or settings.splits_documents or _lacks_stops(split):
        return None
    at_limit = split.longest == settings.max_length
    if not at_limit and count.count == 1 and not split.count(Fact.STOPLESS_LONGEST):
        return None
    needed = split.length_that_keeps(0.99)
    if needed is None or needed <= split.longest:
        fix = f"raise max_length above {split.longest}, or drop the rows that are longer"
    else:
        fix = f"max_length={needed} keeps 99% of rows whole; or drop the rows that are longer"
        if evidence.shape.positions is not None and needed > evidence.shape.positions:
            fix = f"drop or split the long rows: keeping 99% whole would take {needed} positions"
    if not at_limit and not split.count(Fact.CLOSED):
        fix += f"; if they are whole, {_APPEND_EOS}"
    return Verdict(
        by_share(count, "warning"),
        f"{count} are cut at {split.longest:,} tokens{' (max_length)' * at_limit}, before their "
        "stop token. They teach the model that long answers do not end.",
        fix,
        count,
        split.sightings(Fact.OPEN_LONGEST),
    )


@check(
    Reads.RUN,
    level="warning",
    harm="""The model learns to write its end-of-turn token, and generation runs straight past it.
        Checkpoints are checked too: a LoRA adapter is saved with no generation config, so after a
        reload it stops only where its base model does.""",
    bad="""
        tokenizer.add_tokens("<end_of_turn>", special_tokens=True)
        model.resize_token_embeddings(len(tokenizer))
        tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<end_of_turn>{% endfor %}"
        rows = [tokenizer(text + "<end_of_turn>") for text in texts]""",
    good="""
        tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<end_of_turn>{% endfor %}"
        safepad.repair(tokenizer, model)
        rows = [tokenizer(text + "<end_of_turn>") for text in texts]""",
)
def stop_not_configured(evidence: Evidence) -> Verdict | None:
    """Turns end on a token that is not among the ids at which generation stops."""
    tokens = evidence.tokens
    if not evidence.generates:
        return None
    for split in evidence.labelled_splits:
        count, fact = split.count(Fact.ENDS_ON_MARKER), Fact.ENDS_ON_MARKER
        if not count.at_least(0.5):
            count, fact = split.count(Fact.STOP_UNCONFIGURED), Fact.STOP_UNCONFIGURED
            if not evidence.knows_generation or not count.at_least(SYSTEMATIC):
                continue
        sightings = split.sightings(fact)
        token = sightings[0].token
        return Verdict(
            "warning",
            _runs_past(f"{count} end a turn on", token, tokens),
            _add_stop(token, tokens),
            count,
            sightings,
            explains=("stop-absent", "stop-truncated") if fact is Fact.ENDS_ON_MARKER else (),
            split=split.source.name,
        )
    if not evidence.knows_generation:
        raise Unavailable("no model was given")
    if tokens.template.unresolved and not evidence.turn_ends_are_seen:
        raise Unavailable(tokens.template.unresolved)
    expected = evidence.expected_stop
    if expected is None or expected in tokens.configured:
        return None
    fix = _add_stop(expected, tokens)
    if evidence.run.settings.rollout_stops is not None:
        fix = f"tokenizer.eos_token = {tokens.text(expected)!r}  # before the trainer is made"
    return Verdict("warning", _runs_past("A reply ends on", expected, tokens), fix)


def _lacks_stops(split: Split) -> bool:
    """Whether rows lack a stop token whatever their length."""
    return split.count(Fact.STOPLESS_SHORTER).share > split.count(Fact.CLOSED).share


def _names(tokens: Tokens) -> str:
    return " or ".join(tokens.name(stop) for stop in sorted(tokens.stops) if stop < tokens.size)


def _runs_past(seen: str, token: int, tokens: Tokens) -> str:
    stops = " or ".join(map(tokens.name, sorted(tokens.configured)))
    where = f"only at {stops}" if stops else "at no token"
    return (
        f"{seen} {tokens.name(token)}, but generation stops {where}. "
        "The model will write it and run straight on."
    )


def _add_stop(token: int, tokens: Tokens) -> str:
    return f"model.generation_config.eos_token_id = {[*sorted(tokens.configured), token]}"
