"""Faults of the rows themselves."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from safepad.checks.registry import Reads, Topic, Verdict, check
from safepad.checks.remedies import use_safepad_collator
from safepad.core.errors import Unavailable
from safepad.core.remedy import Remedy
from safepad.evidence.pad_needs import other_failures
from safepad.evidence.text import original_rows, unknown_characters
from safepad.rows.facts import Fact
from safepad.rows.tally import Count

if TYPE_CHECKING:
    from safepad.evidence.evidence import Evidence
    from safepad.evidence.split import Split

_UNKNOWN_SHARE = 0.01
_TOKENS_A_WORD = 3
#: Longer "words" mean a script that is written without spaces.
_LETTERS_A_WORD = 15
_QUOTE = r"""\s*\\?['"]\s*"""
_SPEAKER = re.compile(rf"(from|role){_QUOTE}:{_QUOTE}(human|gpt|user|assistant|system){_QUOTE}")
_SPEECH = re.compile(rf"(value|content){_QUOTE}:")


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
        failures = other_failures(split)
        if not failures:
            continue
        if split.source.read_differently and not split.sample.batches:
            raise Unavailable("no row could be read outside the run's own way of reading them")
        first = min(failures, key=lambda failure: failure.index)
        rows = sorted({row for failure in failures for row in failure.index})
        count = Count(len(rows), split.sample.tried, rows, split.sample.tried != split.size)
        if first.stage == "Reading" and isinstance(first.error, IndexError):
            fix = "make the dataset's __len__ count the rows that __getitem__ can return"
        elif len(first.index) > 1 or not split.sample.batches:
            fix = f"mend what the error names, or use {use_safepad_collator(split)}"
        else:
            fix = "mend or drop these rows"
        which = f"row {first.index[0]}" if len(first.index) == 1 else f"rows {first.index[:4]}"
        return Verdict(
            "error",
            f"{count} cannot be used, and the run would crash on reaching one. {first.stage} "
            f"{which} raises {type(first.error).__name__}: {first.error!s:.400}",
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
        Remedy(
            f"tokenizer.add_tokens({characters or '[...]'}) and "
            "model.resize_token_embeddings(len(tokenizer)), or choose a model for this language"
        ),
        count,
        split.occurrences(Fact.UNKNOWN_TOKEN),
    )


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
)
def fragmented(evidence: Evidence, split: Split) -> Verdict | None:
    """The text takes more than three tokens a word."""
    words = [word for text in split.texts for word in text.words.split()]
    tokens = sum(text.ordinary_tokens for text in split.texts)
    if not words or sum(map(len, words)) > _LETTERS_A_WORD * len(words):
        return None
    if tokens <= _TOKENS_A_WORD * len(words):
        return None
    return Verdict(
        "info",
        f"{len(split.texts)} sampled rows take {tokens / len(words):.1f} tokens a word, where "
        "English takes under 2. That costs time and context.",
        Remedy("consider a model whose tokenizer knows this language"),
    )


@check(
    Reads.ROWS,
    topic=Topic.DATA,
    level="warning from half of the sampled rows",
    harm="""The model learns to write JSON with braces and role names, and does not learn the turns
        that the chat template will give it at inference.""",
    bad="""
        chats = [[{"role": "user", "content": text}] for text in texts]
        rows = [tokenizer(str(chat) + tokenizer.eos_token) for chat in chats]""",
    good="""
        chats = [[{"role": "user", "content": text}] for text in texts]
        tokenizer.chat_template = "{{ bos_token + messages[0].content + eos_token }}"
        rows = [tokenizer.apply_chat_template(chat, return_dict=True) for chat in chats]""",
)
def raw_conversation(evidence: Evidence, split: Split) -> Verdict | None:
    """A conversation was tokenized as JSON text, without the chat template."""
    raw = [
        text.index
        for text in split.texts
        if not text.templated and _SPEAKER.search(text.words) and _SPEECH.search(text.words)
    ]
    count = Count(len(raw), len(split.texts), sorted(row for row in raw if row >= 0), True)
    if count.share < 0.5 or not evidence.generates:
        return None
    return Verdict(
        "warning",
        f"{count} are a conversation written out as JSON, with no chat template. The model will "
        "learn braces and role names instead of turns.",
        Remedy(
            "parse each into a 'messages' list of roles and contents, and apply the chat template"
        ),
        count,
        explains=("fragmented", "unk-heavy"),
    )
