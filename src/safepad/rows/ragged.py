"""The one form in which stored rows, sampled batches and live batches are all judged."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[Any]
Flags = NDArray[np.bool_]


def offsets_of(lengths: ArrayLike) -> Ints:
    """
    >>> offsets_of([2, 0, 3]).tolist()
    [0, 2, 2, 5]
    """
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def positions_between(begins: Ints, ends: Ints) -> Ints:
    """
    >>> positions_between(np.array([1, 7]), np.array([3, 8])).tolist()
    [1, 2, 7]
    """
    offsets = offsets_of(ends - begins)
    positions: Ints = np.repeat(begins - offsets[:-1], ends - begins) + np.arange(offsets[-1])
    return positions


def rare_positions(flags: Flags) -> Ints:
    """As `np.flatnonzero`, but faster where few flags are set, since it tests eight at a time.

    >>> rare_positions(np.arange(20) % 9 == 0).tolist()
    [0, 9, 18]
    """
    whole = len(flags) // 8 * 8
    words = np.ascontiguousarray(flags[:whole]).view(np.uint64)
    word = np.flatnonzero(words != 0)
    within = np.flatnonzero(words[word].view(np.bool_))
    rest = whole + np.flatnonzero(flags[whole:])
    return np.concatenate([word[within >> 3] * 8 + (within & 7), rest])


def runs(flags: Flags, offsets: Ints) -> tuple[Ints, Ints, Ints]:
    """The row, the begin and the end of each run of True. No run crosses rows.

    >>> [part.tolist() for part in runs(np.array([0, 1, 1, 1], bool), np.array([0, 3, 4]))]
    [[0, 1], [1, 3], [3, 4]]
    """
    edges = np.empty(len(flags) + 1, bool)
    np.not_equal(flags[1:], flags[:-1], out=edges[1:-1])
    edges[offsets] = True
    cuts = rare_positions(edges)
    true = flags[cuts[:-1]]
    begins, ends = cuts[:-1][true], cuts[1:][true]
    return row_at(begins, offsets), begins, ends


def row_at(positions: Ints, offsets: Ints) -> Ints:
    """
    >>> row_at(np.array([0, 2, 4]), np.array([0, 2, 5])).tolist()
    [0, 1, 1]
    """
    return np.searchsorted(offsets, positions, "right") - 1


def outer_bounds(flags: Flags, offsets: Ints) -> tuple[Ints, Ints]:
    """For each row, the range from its first True to its last. It is empty if there is none."""
    row, begins, ends = runs(flags, offsets)
    start, end = offsets[:-1].copy(), offsets[:-1].copy()
    start[row[::-1]] = begins[::-1]
    end[row] = ends
    return start, end


@dataclass(frozen=True)
class Ragged:
    """A column of integer sequences: row `i` is `values[offsets[i]:offsets[i + 1]]`."""

    values: Ints
    offsets: Ints

    @property
    def lengths(self) -> Ints:
        return np.diff(self.offsets)

    def lines_up_with(self, other: Ragged) -> bool:
        return np.array_equal(self.offsets, other.offsets)

    @staticmethod
    def of(column: Any) -> Ragged | None:
        """From a tensor or a list of rows. None if it holds anything but sequences of integers."""
        try:
            if hasattr(column, "shape"):
                matrix = as_array(column)
                if matrix.ndim < 2:
                    return None
                count = int(np.prod(matrix.shape[:-1]))
                values, lengths = matrix.ravel(), [matrix.shape[-1]] * count
            else:
                rows = [as_array(row) for row in column]
                lengths = [len(row) for row in rows]
                values = np.concatenate([row for row in rows if len(row)] or [np.zeros(0, int)])
        except (TypeError, ValueError):
            return None
        whole = values.dtype.kind in "iub" or (
            values.dtype.kind == "f" and bool(np.isin(values, (0, 1)).all())
        )
        if values.ndim != 1 or not whole:
            return None
        return Ragged(values.astype(np.int64), offsets_of(lengths))


def as_array(value: Any) -> Ints:
    """From a tensor on any device, or from a list."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value  # NumPy has no bfloat16.
    return np.asarray(value)


@dataclass(frozen=True)
class Rows:
    """Token rows laid end to end. A packed row appears once for each of its documents.

    For an encoder-decoder these are the targets, and `source` holds the encoder's input.
    """

    ids: Ints
    offsets: Ints
    #: Each row's place in its dataset, or -1.
    index: Ints
    labels: Ints | None = None
    attended: Flags | None = None
    #: Rows whose labels were not as many as their ids.
    unequal: Flags | None = None
    #: Targets whose `decoder_input_ids` are their labels, with no shift.
    given_to_decoder: Flags | None = None
    #: Within each row, where the dataset's own tokens begin and end, or -1 if that is not known.
    own: Ints | None = None
    source: Rows | None = None

    def __len__(self) -> int:
        return len(self.index)

    def attended_bounds(self) -> tuple[Ints, Ints]:
        """For each row, the flat range from its first attended token to its last."""
        if self.attended is None or self.attended.all():
            return self.offsets[:-1].copy(), self.offsets[1:].copy()
        return outer_bounds(self.attended, self.offsets)

    def between(self, begins: Ints, ends: Ints) -> Rows:
        """The same rows, each cut to its flat range."""
        keep = positions_between(begins, ends)
        return replace(
            self,
            ids=self.ids[keep],
            offsets=offsets_of(ends - begins),
            labels=None if self.labels is None else self.labels[keep],
            attended=None if self.attended is None else self.attended[keep],
        )

    @staticmethod
    def joined(parts: Sequence[Rows]) -> Rows:
        def optional(name: str, default: Callable[[Rows], Ints]) -> Ints | None:
            values = [getattr(part, name) for part in parts]
            if all(value is None for value in values):
                return None
            pairs = zip(values, parts, strict=True)
            joined: Ints = np.concatenate([default(p) if v is None else v for v, p in pairs])
            return joined

        sources = [part.source for part in parts if part.source is not None]
        return Rows(
            ids=np.concatenate([part.ids for part in parts]),
            offsets=offsets_of(np.concatenate([np.diff(part.offsets) for part in parts])),
            index=np.concatenate([part.index for part in parts]),
            labels=optional("labels", lambda part: part.ids),
            attended=optional("attended", lambda part: np.ones(len(part.ids), bool)),
            unequal=optional("unequal", lambda part: np.zeros(len(part), bool)),
            given_to_decoder=optional("given_to_decoder", lambda part: np.zeros(len(part), bool)),
            own=optional("own", lambda part: np.full((len(part), 2), -1)),
            source=Rows.joined(sources) if sources else None,
        )
