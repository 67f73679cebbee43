"""Telling rows that are whole from rows that truncation may have cut."""

from dataclasses import dataclass, replace

import numpy as np

from safepad.model.tokens import Tokens
from safepad.read.evidence import Evidence
from safepad.read.split import Split
from safepad.read.text import original_rows, uncut_lengths
from safepad.rows.facts import Fact, Marks
from safepad.rows.ragged import Flags, Ints, offsets_of, positions_between
from safepad.rows.schema import IGNORE

#: This share of the shorter rows must end on one character before it counts as how rows end.
_USUAL = 0.9


@dataclass(frozen=True)
class WholeRows:
    """Truncation leaves rows of one greatest length, so a row that is shorter was not cut."""

    #: Rows with fewer tokens than this, and with fewer trained tokens than that, are whole.
    below_length: int
    below_trained: int
    #: Lengths to which an evaluation set was cut. The same collator makes its batches.
    cut_lengths: tuple[int, ...] = ()

    def among(self, marks: Marks) -> Flags:
        lengths, trained = _sizes(marks)
        is_shorter = (lengths < self.below_length) & (trained < self.below_trained)
        whole: Flags = is_shorter & ~np.isin(lengths, self.cut_lengths)
        return whole


def whole_rows_of(evidence: Evidence) -> WholeRows | None:
    """The training set sets the limits, whichever split lacks its stop tokens.

    None if the training set was not read, since any of its rows may then have been cut.
    """
    if not evidence.splits or evidence.splits[0].marks is None:
        return None
    training, *others = evidence.read_splits
    cut_lengths = [length for split in others if (length := _cut_length(split)) is not None]
    return replace(_within(training), cut_lengths=tuple(cut_lengths))


def _cut_length(split: Split) -> int | None:
    """The greatest length, if several rows have it with no stop token and may have been cut."""
    marks = split.marks
    assert marks is not None
    longest = int(_sizes(marks)[0].max())
    is_shared = marks.flags(Fact.STOPLESS_LONGEST).sum() > 1
    return longest if is_shared and _within(split).below_length == longest else None


def _within(split: Split) -> WholeRows:
    """A split's longest rows count as cut, unless something shows that they are whole."""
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

    last = np.array([tokens.decode([token])[-1:] for token in ids[marks.end[filled] - 1].tolist()])
    endings, others = np.unique(last[is_longest[filled]]), last[~is_longest[filled]]
    if not len(others) or np.isin(others, endings).mean() < _USUAL:
        return False
    inner = np.unique(ids[positions_between(marks.start[filled], marks.end[filled] - 1)])
    inner_text = "".join(tokens.decode([token]) for token in inner.tolist())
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
