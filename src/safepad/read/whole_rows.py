"""Telling rows that are whole from rows that were cut, which must never get a stop token.

A cut leaves two traces. Rows pile up at one size, in tokens, characters or words. And they end
wherever the cut fell, so their last words are the same as the words inside the texts.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product
from statistics import median

from safepad.model.tokens import Tokens
from safepad.rows.facts import Fact, Marks
from safepad.rows.schema import IGNORE

#: A word or one sign. Chinese and Japanese have no spaces, so each character counts as a word.
_WORD = re.compile(r"[^\W\d_\u2e80-\U0003ffff]+|\S")
_SENTENCE_END = re.compile(r"(\.\.\.|[.!?…。！？؟।۔։።])[\"'”’»」)\]*\s]*$")
#: No text ends on these. An ellipsis marks a cut, and the last is a part of a character.
_NEVER_LAST = frozenset(",:([{、，…\ufffd")
Unit = tuple[str, str]
_UNITS = list(product(("row", "answer"), ("tokens", "characters", "words")))
_TAIL_TOKENS = 8
#: Short answers share a few sizes by nature, so only larger sizes count as a pile.
_SMALLEST_CUT = 8
_LONGEST_ROWS = 24


@dataclass(frozen=True)
class StoplessRow:
    ids: tuple[int, ...]
    #: Those of them that are in the loss. An answer may be cut before its prompt is joined on.
    trained: tuple[int, ...]

    def size(self, unit: Unit, tokens: Tokens) -> int:
        part, counted = unit
        ids = self.ids if part == "row" else self.trained
        if counted == "tokens":
            return len(ids)
        text = tokens.words(ids)
        return len(text) if counted == "characters" else len(text.split())

    def last_word(self, tokens: Tokens) -> str:
        """A full stop stands for every way to end a sentence."""
        tail = tokens.words(self.ids[-_TAIL_TOKENS:])
        if sign := _SENTENCE_END.search(tail):
            return "…" if sign[1] in ("...", "…") else "."
        return "".join(_WORD.findall(tail)[-1:])


def stopless_rows(marks: Marks) -> dict[int, StoplessRow]:
    """By number, the rows that end on a trained token and have no stop token."""
    ids, labels, found = marks.rows.ids, marks.rows.labels, {}
    stopless = marks.flags(Fact.STOPLESS_SHORTER) | marks.flags(Fact.STOPLESS_LONGEST)
    for row in stopless.nonzero()[0].tolist():
        real = slice(marks.start[row], marks.end[row])
        own = ids[real] if labels is None else labels[real]
        if own[-1] == ids[real][-1]:  # Otherwise it ends on a prompt, which the model must answer.
            found[row] = StoplessRow(tuple(ids[real].tolist()), tuple(own[own != IGNORE].tolist()))
    return found


@dataclass(frozen=True)
class WholeRows:
    """What a sample of the data shows about how its texts end."""

    #: The sizes at which rows were cut, each as (unit, size).
    cut_sizes: frozenset[tuple[Unit, int]]
    #: The words that end a text.
    endings: frozenset[str]
    #: Where texts end on all kinds of words, the words that do not end one. Otherwise None.
    never_last: frozenset[str] | None = None

    def includes(self, row: StoplessRow, tokens: Tokens) -> bool:
        word = row.last_word(tokens)
        if word not in self.endings and (self.never_last is None or word in self.never_last):
            return False
        return not self.has_cut_size(row, tokens)

    def has_cut_size(self, row: StoplessRow, tokens: Tokens) -> bool:
        units = {unit for unit, _ in self.cut_sizes}
        return not self.cut_sizes.isdisjoint((unit, row.size(unit, tokens)) for unit in units)


def whole_rows_of(samples: Sequence[Marks], tokens: Tokens, is_stream: bool = False) -> WholeRows:
    """`samples` has one entry for each split, since each may have been cut at a size of its own."""
    splits = [list(dict.fromkeys(stopless_rows(marks).values())) for marks in samples]
    return whole_rows_among(splits, tokens, is_stream)


def whole_rows_among(
    splits: list[list[StoplessRow]], tokens: Tokens, is_stream: bool = False
) -> WholeRows:
    last = {row: row.last_word(tokens) for split in splits for row in split}
    texts = {row: tokens.words(row.ids) for row in last}
    inner = Counter(word for text in texts.values() for word in _WORD.findall(text)[:-1])
    inner_pairs = {pair for text in texts.values() for pair in pairwise(text.split()[:-1])}
    sizes = {row: {unit: row.size(unit, tokens) for unit in _UNITS} for row in last}

    def is_open(row: StoplessRow, unit: Unit, endings: Collection[str]) -> bool:
        # Rows made from a template have one number of words too, but end as no text goes on.
        may_go_on = unit[1] != "words" or tuple(texts[row].split()[-2:]) in inner_pairs
        return may_go_on and last[row] not in endings

    def cut_sizes(endings: Collection[str], units: list[Unit]) -> frozenset[tuple[Unit, int]]:
        return frozenset(
            (unit, size)
            for split, unit in product(splits, units)
            for size in _piles(
                unit, [(sizes[row][unit], is_open(row, unit, endings)) for row in split]
            )
        )

    # Rows that were cut at one place often end on one word, which must not pass for an ending.
    piles = cut_sizes({"."}, [unit for unit in _UNITS if unit[0] == "row"])
    spread = {row: word for row, word in last.items() if piles.isdisjoint(sizes[row].items())}
    endings = frozenset({".", *_fixed_endings(spread, inner, len(last))})
    whole = WholeRows(cut_sizes(endings, _UNITS), endings)
    by_length = sorted(last, key=lambda row: len(row.ids))
    uncut = [row for row in by_length if whole.cut_sizes.isdisjoint(sizes[row].items())]
    others = [last[row] for row in uncut if last[row] not in endings]
    linking, share = _linking_words(inner)
    # A few odd endings among many sentences are no evidence that texts end like that.
    are_enough = share * len(others) >= 4 or 2 * len(others) > len(uncut)
    # A cut at a size that cannot be measured here, as by another tokenizer, hits the longest rows.
    if not are_enough or any(
        sum(word in linking for word in words) > share * len(words) / 4
        for words in (others, others[-_LONGEST_ROWS:])
    ):
        return whole
    if is_stream:  # Its later rows may be cut at any size, so they must end as its first ones do.
        return replace(whole, endings=endings | set(others) - linking)
    return replace(whole, never_last=linking)


def _fixed_endings(last: dict[StoplessRow, str], inner: Counter[str], rows: int) -> set[str]:
    """The few words, such as class names or a closing brace, on which all other texts end."""
    counts = Counter(word for word in last.values() if word != ".")
    lengths = Counter(word for word, _ in {(word, len(row.ids)) for row, word in last.items()})
    fixed = {
        word
        for word, count in counts.items()
        if lengths[word] > 1
        and word not in _NEVER_LAST
        and count / counts.total() >= 4 * inner[word] / (inner.total() or 1)
        # A prompt may list each class once. A word that every text repeats is no class.
        and not (word.isalpha() and inner[word] > 1.5 * rows)
    }
    return fixed if sum(counts[word] for word in fixed) >= 0.9 * counts.total() else set()


def _piles(unit: Unit, rows: list[tuple[int, bool]]) -> list[int]:
    """The sizes where rows that end in mid-text pile up. Each row is (size, ends in mid-text).

    Truncation cuts by length in tokens, so there even one longest row counts.
    """
    counts = Counter(size for size, _ in rows)
    in_mid_text = Counter(size for size, is_open in rows if is_open)

    def is_cut(size: int, count: int) -> bool:
        # A cut may fall on a full stop by chance, and a few rows lose little without the cure.
        is_among_few = size == max(counts) and 2 * counts[size] < len(rows)
        if 4 * count < counts[size] and not is_among_few:
            return False
        if size == max(counts):
            return unit == ("row", "tokens") or (size >= _SMALLEST_CUT and count > 1)
        usual = max(median(counts[size + side * step] for step in (1, 2, 3)) for side in (-1, 1))
        return size >= _SMALLEST_CUT and count >= 4 and counts[size] > 3 * (usual + 1)

    return [size for size, count in in_mid_text.items() if is_cut(size, count)]


def _linking_words(inner: Counter[str]) -> tuple[frozenset[str], float]:
    """The commonest words, such as "the", and the share of the text that they make up."""
    linking, total = set(_NEVER_LAST), inner.total() or 1
    count = sum(inner[sign] for sign in _NEVER_LAST)
    for word, times in inner.most_common():
        if count >= total / 4:
            break
        if word.isalpha():
            linking.add(word)
            count += times
    return frozenset(linking), count / total
