"""Faults of the rows themselves."""

import unicodedata

from safepad.checks.registry import Reads, Topic, Verdict, check
from safepad.checks.remedies import NEW_CTC_HEAD, Remedy, safepad_collator
from safepad.model.encoding import encode
from safepad.model.tokens import Tokens
from safepad.read.evidence import Evidence
from safepad.read.split import Split
from safepad.read.text import original_rows, unknown_characters
from safepad.report.errors import Unavailable
from safepad.rows.facts import Fact
from safepad.rows.tally import Count

_UNKNOWN_SHARE = 0.01
_TOKENS_A_WORD = 3
#: Longer "words" mean a script that is written without spaces.
_LETTERS_A_WORD = 15
_JUDGED_WORDS = 500
_PLAIN_ENGLISH = "the old man is at the door and the sky is very dark"


@check(
    Reads.RUN,
    topic=Topic.DATA,
    level="error",
    harm="The run crashes when it reaches that row, which may be hours in.",
    bad='rows[7] = {"input_ids": None, "attention_mask": None}',
    good="""
        rows[7] = {"input_ids": None, "attention_mask": None}
        rows = [row for row in rows if row["input_ids"] is not None]""",
)
def rows_unreadable(evidence: Evidence) -> Verdict | None:
    """Reading a row from the dataset, or collating it, raises an exception."""
    for split in evidence.splits:
        has_pad = evidence.tokens.pad is not None  # Otherwise `pad-missing` names the cause.
        failures = [one for one in split.sample.failures if has_pad or not one.blames_pad]
        if not failures:
            continue
        if split.live and not split.sample.batches:
            raise Unavailable("no row could be read outside the run's own way of reading them")
        first = min(failures, key=lambda failure: failure.index)
        rows = sorted({row for failure in failures for row in failure.index})
        count = split.count_of(rows)
        if first.stage == "Reading" and str(first.error).startswith("IndexError"):
            fix = "make the dataset's __len__ count the rows that __getitem__ can return"
        elif len(first.index) > 1 or not split.sample.batches:
            fix = "correct what the error names"
            if line := safepad_collator(split):
                fix += f", or use {line}"
        else:
            fix = "correct or drop these rows"
        which = f"row {first.index[0]}" if len(first.index) == 1 else f"rows {first.index[:4]}"
        return Verdict(
            "error",
            f"{count} cannot be used, and the run would crash on reaching one. {first.stage} "
            f"{which} raises {first.error!s:.400}",
            Remedy(fix),
            count,
            split=split.source.name,
        )
    return None


@check(
    Reads.ROWS,
    topic=Topic.DATA,
    level="warning from 1% of the supervised tokens",
    harm="""Those characters are lost before the model sees them, and it learns to write the
        unknown token in their place. T5 has no token for ʻ, ā or {.""",
    bad='rows = [tokenizer(text + " ʻā" + tokenizer.eos_token) for text in texts]',
    good="""
        tokenizer.add_tokens(["ʻ", "ā"])
        model.resize_token_embeddings(len(tokenizer))
        rows = [tokenizer(text + " ʻā" + tokenizer.eos_token) for text in texts]""",
)
def unk_heavy(evidence: Evidence, split: Split) -> Verdict | None:
    """Much of the text becomes the unknown token."""
    sums = split.tally_for(Fact.UNKNOWN_TOKEN).sums
    count = split.count(Fact.UNKNOWN_TOKEN)
    unknown = Count(sums["unknown"], sums["judged"], [], count.partial)
    if not unknown or not unknown.at_least(_UNKNOWN_SHARE):
        return None
    characters = unknown_characters(evidence.tokens, original_rows(split.source, count.examples))
    return Verdict(
        "warning",
        f"{unknown.share:.1%} of the tokens, in {count}, are the unknown token. The model cannot "
        "read or write what they stood for."
        + (f" The tokenizer lacks {', '.join(map(repr, characters))}." if characters else ""),
        Remedy(_make_known(split, characters)),
        count,
        split.occurrences(Fact.UNKNOWN_TOKEN),
    )


def _make_known(split: Split, characters: list[str]) -> str:
    tokens = split.context.tokens
    add = f"tokenizer.add_tokens({characters or '[...]'})"
    if split.context.task != "ctc":
        return (
            f"{add} and model.resize_token_embeddings(len(tokenizer)), or choose a model for this "
            "language"
        )
    add += f", and {NEW_CTC_HEAD}"
    cases = [case for case in ("upper", "lower") if _knows(tokens, getattr("e", case)())]
    if len(cases) == 1 and all(_knows(tokens, one.swapcase()) for one in characters[:1]):
        return f"the vocabulary is {cases[0]} case, so tokenize text.{cases[0]}(); or {add}"
    return add


def _knows(tokens: Tokens, text: str) -> bool:
    return tokens.unk not in encode(tokens.tokenizer, text)


@check(
    Reads.ROWS,
    topic=Topic.DATA,
    level="info",
    harm="""Nothing is wrong, but rows are several times as long as they need be, which costs time
        and context.""",
    bad='rows = [tokenizer("zqxj vkwz " * 2 + tokenizer.eos_token) for _ in texts]',
    good="""
        tokenizer.add_tokens(["zqxj", "vkwz"])
        model.resize_token_embeddings(len(tokenizer))
        rows = [tokenizer("zqxj vkwz " * 2 + tokenizer.eos_token) for _ in texts]""",
    known_problems="""Scripts that are written without spaces are not judged. Nor are tokenizers
        that spell out every language, such as those of characters or bytes.""",
)
def fragmented(evidence: Evidence, split: Split) -> Verdict | None:
    """The text takes more than three tokens a word."""
    # Numbers, punctuation and a template's line breaks take many tokens in any language.
    passages = [passage for _, text in split.texts for passage in text.split()]
    passages = [one.strip(".,;:!?\"'()") for one in passages[:: len(passages) // _JUDGED_WORDS + 1]]
    words = [passage for passage in passages if _is_word(passage)]
    if not words or 2 * len(words) < len(passages):
        return None
    tokenizer = evidence.tokens.tokenizer
    rate, english = (
        len(encode(tokenizer, " ".join(sample))) / len(sample)
        for sample in (words, _PLAIN_ENGLISH.split())
    )
    if rate <= _TOKENS_A_WORD or english > _TOKENS_A_WORD:
        return None
    return Verdict(
        "info",
        f"{len(split.texts)} sampled rows take {rate:.1f} tokens a word, where English takes "
        "under 2. That costs time and context.",
        Remedy("consider a model whose tokenizer knows this language"),
    )


def _is_word(text: str) -> bool:
    """Letters and their accents only. Wide letters are those of Chinese, Japanese and Korean."""
    return 0 < len(text) <= _LETTERS_A_WORD and all(
        unicodedata.category(letter)[0] in "LM" and unicodedata.east_asian_width(letter) != "W"
        for letter in text
    )
