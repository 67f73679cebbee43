"""Faults of the tokenizer's pad and EOS."""

from safepad.checks.registry import Reads, Topic, Verdict, check
from safepad.checks.remedies import MASK_BY_POSITION, Remedy, by_repairing_pair
from safepad.model.encoding import in_vocabulary
from safepad.read.evidence import Evidence


@check(
    Reads.RUN,
    topic=Topic.TOKENIZER,
    level="error if the run's collator needs a pad token, else info",
    harm="""The first batch crashes with "Asking to pad but the tokenizer does not have a padding
        token". The usual fix, pad = EOS, often causes stop-masked.""",
    known_problems="A stream's collator is not tried ahead of the run, so there it is an info.",
    given="tokenizer.pad_token = None",
    bad="collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)",
    good="""
        safepad.repair(tokenizer, model)
        collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)""",
)
def pad_missing(evidence: Evidence) -> Verdict | None:
    """The tokenizer has no pad token."""
    tokens = evidence.tokens
    if tokens.tokenizer.pad_token is not None:
        return None
    split = evidence.split_that_needs_pad
    if split is None:
        message = "The tokenizer has no pad token. No batch here needed one, but batched use will."
        return Verdict("info", message, by_repairing_pair(evidence.run))
    message = (
        f"The tokenizer has no pad token, and {split.source.collator_name} cannot pad without one. "
        "The first batch would crash."
    )
    if tokens.tokenizer.eos_token is None:
        message += " It has no EOS either, so pad_token = eos_token only sets None."
    return Verdict("error", message, by_repairing_pair(evidence.run), split=split.source.name)


@check(
    Reads.RUN,
    topic=Topic.TOKENIZER,
    level="warning; error if the run's collator then has no id to pad with",
    harm="""Assigning a pad token does not add it. It resolves to UNK now, and after a save and a
        reload to a new id past the embedding.""",
    bad='tokenizer.pad_token = "[PAD]"',
    good="""
        tokenizer.add_special_tokens({"pad_token": "[PAD]"})
        model.resize_token_embeddings(len(tokenizer))""",
)
def pad_not_in_vocab(evidence: Evidence) -> Verdict | None:
    """The pad token is a string that the vocabulary does not have."""
    tokens = evidence.tokens
    named = tokens.tokenizer.pad_token
    if named is None or in_vocabulary(tokens.tokenizer, named):
        return None
    now = "has no id" if tokens.pad is None else f"silently resolves to {tokens.name(tokens.pad)}"
    return Verdict(
        "warning" if evidence.split_that_needs_pad is None else "error",
        f"The pad token {named!r} is not in the vocabulary, and {now}. After a save and a reload "
        "it can become a new id, which the model may have no embedding for.",
        by_repairing_pair(evidence.run),
    )


@check(
    Reads.RUN,
    topic=Topic.TOKENIZER,
    level="warning; info where no text can produce that token, or it is also EOS, as on GPT-2",
    harm="""Code that masks by the pad id also masks the text's unknown characters. Some choose
        this on purpose: ignore the code if you did.""",
    known_problems="""It is a warning even where the run masks by position and the rows hold no
        unknown token, because the tokenizer is saved this way for whoever uses it next.""",
    bad="tokenizer.pad_token = tokenizer.unk_token",
    good="""
        tokenizer.pad_token = tokenizer.unk_token
        safepad.repair(tokenizer, model)""",
)
def pad_is_unk(evidence: Evidence) -> Verdict | None:
    """The pad token is the unknown token."""
    tokens = evidence.tokens
    is_real = in_vocabulary(tokens.tokenizer, tokens.tokenizer.pad_token)
    if tokens.pad is None or tokens.pad != tokens.unk or not is_real:
        return None
    seen = f"The pad token {tokens.name(tokens.pad)} is also the unknown token"
    if tokens.pad in (tokens.eos, tokens.bos) or not tokens.emits_unk:
        message = f"{seen}. That is safe while padding is masked by position."
        return Verdict("info", message, Remedy(f"keep it, and {MASK_BY_POSITION}"))
    note = (
        "if no token is spare, this adds one, and an adapter then saves the whole embedding; if "
        "you chose this pad token, ignore the code 'pad-is-unk'"
    )
    return Verdict(
        "warning",
        f"{seen}. Code that masks by the pad id will also hide the text's unknown characters from "
        "attention and from the loss.",
        by_repairing_pair(evidence.run, note),
    )


@check(
    Reads.RUN,
    topic=Topic.TOKENIZER,
    level="warning",
    harm="No token can end a text, so generation always runs to its length limit.",
    bad='tokenizer.eos_token = "<end>"',
    good="""
        tokenizer.eos_token = "<end>"
        safepad.repair(tokenizer, model)
        rows = [tokenizer(text + tokenizer.eos_token) for text in texts]""",
)
def eos_missing(evidence: Evidence) -> Verdict | None:
    """The model generates, and EOS is unset or is no token of the vocabulary."""
    tokens = evidence.tokens
    named = tokens.tokenizer.eos_token
    # An encoder's tokenizer has no EOS, and a decoder built on it stops at SEP.
    stops_elsewhere = named is None and tokens.configured & tokens.added
    if not evidence.generates or tokens.eos is not None or stops_elsewhere:
        return None
    seen = "has no EOS" if named is None else f"names {named!r} as EOS, which is not a token of it"
    return Verdict(
        "warning",
        f"The tokenizer {seen}. Nothing marks a text's end, so the model cannot learn to stop.",
        by_repairing_pair(evidence.run, "then end each text on tokenizer.eos_token"),
        explains=("stop-absent", "stop-truncated", "stop-not-configured"),
    )
