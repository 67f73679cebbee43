"""Attention masks that say more than where the padding is."""

from typing import Any

import numpy as np

from safepad.rows.ragged import Ints, as_array, row_at


def document_numbers(mask: Any, shape: tuple[int, ...]) -> Ints | None:
    """From a mask of queries by keys, the number of each token's document. Padding gets 0.

    `shape` is that of the ids. Returns None if the mask is not of that kind. It may hold booleans,
    ones and zeros, or what is added to the attention scores.

    >>> sees = np.array([[[[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0]]]])
    >>> document_numbers(sees, (1, 4)).tolist()
    [[1, 1, 2, 0]]
    >>> document_numbers((sees - 1) * 1e9, (1, 4)).tolist()
    [[1, 1, 2, 0]]
    """
    given = tuple(getattr(mask, "shape", ()))
    if len(shape) != 2 or len(given) not in (3, 4) or (given[0], *given[-2:]) != (*shape, shape[1]):
        return None
    square = mask[:, 0] if len(given) == 4 else mask
    # Only two entries are read for each token, since the whole mask can take gigabytes.
    line, query = np.indices(shape)
    own = as_array(square[line, query, query])
    is_additive = own.dtype.kind == "f" and own.max(initial=0) <= 0

    def sees(scores: Ints) -> Ints:
        visible: Ints = scores == 0 if is_additive else scores != 0
        return visible

    is_real = sees(own)
    last_real = np.maximum.accumulate(np.where(is_real, query, -1), axis=1)
    previous = np.pad(last_real[:, :-1], [(0, 0), (1, 0)], constant_values=-1)
    continues = (previous >= 0) & sees(as_array(square[line, query, np.maximum(previous, 0)]))
    numbers: Ints = np.cumsum(is_real & ~continues, axis=1) * is_real
    return numbers


def keeps_documents_apart(mask: Any) -> bool:
    """Whether this tensor is a mask of queries by keys, or numbers the documents of a row.

    >>> keeps_documents_apart(np.array([[1, 1, 0]])), keeps_documents_apart(np.array([[1, 2, 0]]))
    (False, True)
    """
    return hasattr(mask, "ndim") and bool(mask.ndim != 2 or (mask > 1).any())


def document_starts(numbers: Ints, offsets: Ints) -> Ints:
    """Where a row's second and later documents start, in a mask that numbers them from 1.

    >>> document_starts(np.array([1, 1, 2, 3, 0, 1, 2]), np.array([0, 5, 7])).tolist()
    [2, 3, 6]
    """
    real = np.flatnonzero(numbers)
    starts = real[1:][numbers[real[1:]] > numbers[real[:-1]]]
    before = real[np.searchsorted(real, starts) - 1]
    within_row: Ints = starts[row_at(starts, offsets) == row_at(before, offsets)]
    return within_row
