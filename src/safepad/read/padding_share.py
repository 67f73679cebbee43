"""How much of a run's batches will be padding."""

from dataclasses import dataclass, replace

import numpy as np

from safepad.read.split import Split
from safepad.rows.facts import Fact
from safepad.rows.outline import Outline
from safepad.rows.ragged import Ints

_SIMULATED_ROWS = 20_000
#: Trainer's length-grouped sampler sorts the rows of this many batches at a time.
_SORTED_BATCHES = 50


@dataclass(frozen=True)
class PaddingShare:
    """Shares of all positions. The last two are None where the collator's rule is not known."""

    expected: float
    #: If each batch were padded only to its longest row.
    at_longest: float | None = None
    #: If, as well, rows of like length were batched together.
    grouped: float | None = None


@dataclass(frozen=True)
class _Lengths:
    """For each row of the dataset. A preference pair is one row that takes two lines of a batch."""

    index: Ints
    tokens: Ints
    widest: Ints
    lines: int


def padding_share(split: Split) -> PaddingShare | None:
    """Learn from the sample how wide the collator makes a batch, and apply that to all rows."""
    batches = [batch for batch in split.sample.batches if "input_ids" in batch.collated]
    if split.marks is None or not batches or split.source.collator is None:
        return None
    lines = [batch.collated["input_ids"].lengths for batch in batches]
    outline, positions = Outline.of(split.marks), sum(int(widths.sum()) for widths in lines)
    observed = PaddingShare(1 - outline.lengths.sum() / max(positions, 1))
    if split.live:  # These are the run's own batches.
        return observed
    if split.source.own_batching or split.source.may_skip_rows:
        return None
    lines_a_row, uneven = divmod(len(lines[0]), len(batches[0].index))
    sampled = _lengths(outline, lines_a_row)
    if uneven or set(sampled.index.tolist()) != {row for batch in batches for row in batch.index}:
        return observed
    longest = [sampled.widest[np.isin(sampled.index, batch.index)].max() for batch in batches]
    multiple = _multiple(np.array(longest), np.array([widths.max() for widths in lines]))
    if multiple is None:
        return observed
    rows = _of_the_whole_split(split, sampled)
    size, is_grouped = split.source.batch_size, split.run.settings.groups_by_length
    sorted_batches = min(max((split.size or 0) // (4 * size), 1), _SORTED_BATCHES)
    own_window = sorted_batches if is_grouped else 1
    return PaddingShare(
        _simulated(rows, size, multiple, own_window),
        _simulated(rows, size, 1, own_window),
        _simulated(rows, size, 1, sorted_batches),
    )


def _lengths(outline: Outline, lines: int) -> _Lengths:
    index, row = np.unique(outline.index, return_inverse=True)
    tokens, widest = np.zeros((2, len(index)), np.int64)
    np.add.at(tokens, row, outline.lengths)
    np.maximum.at(widest, row, outline.lengths)
    # The documents of a packed row share one line.
    return _Lengths(index, tokens, tokens if lines == 1 else widest, lines)


def _multiple(longest: Ints, widths: Ints) -> int | None:
    """The least `pad_to_multiple_of` that gives these widths. A fixed width is one too."""
    common = int(np.gcd.reduce(widths))
    divisors = (one for one in range(1, common + 1) if common % one == 0)
    return next((one for one in divisors if (_rounded_up(longest, one) == widths).all()), None)


def _rounded_up(lengths: Ints, multiple: int) -> Ints:
    rounded: Ints = -(-lengths // multiple) * multiple
    return rounded


def _of_the_whole_split(split: Split, sampled: _Lengths) -> _Lengths:
    if split.scan is None or split.stored is None or split.sample.tried == split.size:
        return sampled
    if np.array_equal(_lengths(Outline.of(split.stored), sampled.lines).tokens, sampled.tokens):
        return _lengths(split.scan.outline, sampled.lines)
    # The collator changes lengths. The longest row was sampled on purpose, and would bias them.
    fair = ~np.isin(sampled.index, split.scan.examples[Fact.LONGEST][:1])
    return replace(
        sampled, index=sampled.index[fair], tokens=sampled.tokens[fair], widest=sampled.widest[fair]
    )


def _simulated(rows: _Lengths, batch_size: int, multiple: int, sorted_batches: int) -> float:
    """The share of padding over some shuffled epochs."""
    count, window = len(rows.widest), batch_size * sorted_batches
    epochs = -(-_SIMULATED_ROWS // count)
    shuffled = np.random.default_rng(0).permuted(np.tile(rows.widest, (epochs, 1)), axis=1)
    # -1 stands for the rows that an epoch's last batch lacks.
    filled = np.pad(shuffled, [(0, 0), (0, -count % window)], constant_values=-1)
    batches = np.sort(filled.reshape(-1, window))[:, ::-1].reshape(-1, batch_size)
    positions = _rounded_up(batches.max(axis=1), multiple) @ (batches >= 0).sum(axis=1)
    return float(1 - epochs * rows.tokens.sum() / max(positions * rows.lines, 1))
