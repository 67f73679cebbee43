"""Telling rows that are whole from rows that truncation may have cut."""

from dataclasses import dataclass

import numpy as np

from safepad.core.schema import IGNORE
from safepad.evidence.split import Split
from safepad.evidence.text import original_rows, uncut_lengths
from safepad.model.tokens import Tokens
from safepad.rows.facts import Marks
from safepad.rows.ragged import Flags, Ints, offsets_of, positions_between

#: This share of the shorter rows must end on one character before it counts as how rows end.
_USUAL = 0.9


@dataclass(frozen=True)
class WholeRows:
    """Truncation leaves rows of one greatest length, so a row that is shorter was not cut."""

    #: Rows with fewer tokens than this, and with fewer trained tokens than that, are whole.
    below_length: int
    below_trained: int

    def among(self, marks: Marks) -> Flags:
        lengths, trained = _sizes(marks)
        whole: Flags = (lengths < self.below_length) & (trained < self.below_trained)
        return whole


def whole_rows_of(split: Split) -> WholeRows:
    """The longest rows count as cut, unless something shows that they are whole."""
    marks = split.marks
    assert marks is not None
    lengths, trained = _sizes(marks)
    # An answer may have been cut by itself, before it was joined to its prompt.
    is_longest = (lengths == lengths.max()) | (trained == trained.max())
    limit = split.run.settings.max_length
    is_whole = (limit is None or lengths.max() < limit) and (
        _end_as_the_others_do(marks, is_longest, split.context.tokens)
        or _keep_all_their_text(split, marks, is_longest)
    )
    return WholeRows(int(lengths.max()) + is_whole, int(trained.max()) + is_whole)


def _sizes(marks: Marks) -> tuple[Ints, Ints]:
    lengths, labels = marks.end - marks.start, marks.rows.labels
    if labels is None:
        return lengths, lengths
    totals = offsets_of(labels != IGNORE)
    return lengths, totals[marks.end] - totals[marks.start]


def _end_as_the_others_do(marks: Marks, is_longest: Flags, tokens: Tokens) -> bool:
    """Whether they end on a character that ends the other rows, and that stands nowhere else."""
    ids, filled = marks.rows.ids, marks.end > marks.start

    def text_of(token: int) -> str:
        return tokens.tokenizer.decode([token]) if 0 <= token < tokens.size else ""

    last = np.array([text_of(token)[-1:] for token in ids[marks.end[filled] - 1].tolist()])
    endings, others = np.unique(last[is_longest[filled]]), last[~is_longest[filled]]
    if not len(others) or np.isin(others, endings).mean() < _USUAL:
        return False
    inner = np.unique(ids[positions_between(marks.start[filled], marks.end[filled] - 1)])
    inner_text = "".join(map(text_of, inner.tolist()))
    return not any(ending in inner_text for ending in endings)


def _keep_all_their_text(split: Split, marks: Marks, is_longest: Flags) -> bool:
    """Whether their text, where the dataset still has it, needs no more tokens than they hold."""
    index, tokens = marks.rows.index[is_longest], split.context.tokens
    if (index < 0).any() or split.context.task != "causal":
        return False
    rows = original_rows(split.source, index.tolist())
    uncut = uncut_lengths(tokens, rows, split.run.settings.text_column)
    # The uncut lengths count the EOS that SFTTrainer would append.
    return uncut is not None and np.array_equal((marks.end - marks.start)[is_longest] + 1, uncut)
