"""Padding as plain functions over sequences, with no tokenizer in sight."""

import struct
from array import array
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.int64]

# Nearly all of a collator's time goes into reading Python ints. `array` reads them twice as fast
# as `struct` and several times as fast as NumPy or torch, but only for its unsigned types.
_UNSIGNED = "L" if array("L").itemsize == 8 else "Q"


def pad_integers(rows: Sequence[Any], width: int, filler: int, left: bool) -> Matrix:
    """A new matrix of `rows`. Raises TypeError for anything but flat rows of integers.

    >>> pad_integers([[5, 6, 7], [8]], width=3, filler=-1, left=False).tolist()
    [[5, 6, 7], [8, -1, -1]]
    """
    if type(rows[0]) is list:
        try:
            if filler >= 0:
                return _pad_unsigned(rows, width, filler, left)
            return _pad_signed(rows, width, filler, left)
        except (TypeError, OverflowError, struct.error):
            pass  # Negative ids, or mixed containers; the general way takes them or says why not.
    arrays = [np.asarray(row) for row in rows]
    if any(row.ndim != 1 or (row.dtype.kind not in "iub" and row.size) for row in arrays):
        raise TypeError("not a flat sequence of integers")
    return _fill(np.full((len(rows), width), filler, np.int64), arrays, left)


def pad_numbers(rows: Sequence[Any], width: int, filler: int, left: bool) -> NDArray[Any]:
    """Like `pad_integers`, for floats too, and for several values a token."""
    arrays = [np.asarray(row) for row in rows]
    filled = [row for row in arrays if len(row)] or arrays
    shape = (len(rows), width, *filled[0].shape[1:])
    return _fill(np.full(shape, filler, _batch_dtype(rows[0], filled)), arrays, left)


def stack(values: Sequence[Any]) -> NDArray[Any]:
    """One value a row, in the dtype that transformers would give it."""
    arrays = [np.asarray(value) for value in values]
    return np.array(arrays, dtype=_batch_dtype(values[0], arrays))


def ones_then_zeros(lengths: list[int], width: int, left: bool) -> Matrix:
    """The attention mask of rows of these lengths.

    >>> ones_then_zeros([3, 1], width=3, left=True).tolist()
    [[1, 1, 1], [0, 0, 1]]
    """
    return _masks_by_length(width, left)[lengths]


@lru_cache(maxsize=64)
def _masks_by_length(width: int, left: bool) -> Matrix:
    """Row n is the mask of a row of length n: overlapping windows on one short strip."""
    strip = np.repeat(np.array([0, 1] if left else [1, 0], np.int64), width)
    offset, step = (0, 8) if left else (8 * width, -8)
    return np.ndarray((width + 1, width), np.int64, strip, offset, (step, 8))


def _batch_dtype(first: Any, arrays: list[NDArray[Any]]) -> np.dtype[Any]:
    dtype = np.result_type(*{row.dtype for row in arrays})
    if dtype.kind not in "iubf":
        raise TypeError("not numbers")
    if dtype.kind in "iu":
        return np.dtype(np.int64)
    # torch reads Python floats as float32, and keeps the precision of arrays.
    return np.dtype(np.float32) if dtype.kind == "f" and not hasattr(first, "dtype") else dtype


def _fill(matrix: NDArray[Any], rows: list[NDArray[Any]], left: bool) -> NDArray[Any]:
    width = matrix.shape[1]
    for index, row in enumerate(rows):
        if len(row):
            start = width - len(row) if left else 0
            matrix[index, start : start + len(row)] = row
    return matrix


def _pad_unsigned(rows: Sequence[list[int]], width: int, filler: int, left: bool) -> Matrix:
    flat = array(_UNSIGNED)
    add_ids, add_padding = flat.fromlist, flat.frombytes
    padding = memoryview(struct.pack("q", filler) * width)
    if left:
        for row in rows:
            add_padding(padding[8 * len(row) :])
            add_ids(row)
    else:
        for row in rows:
            add_ids(row)
            add_padding(padding[8 * len(row) :])
    return np.ndarray((len(rows), width), np.int64, flat)


def _pad_signed(rows: Sequence[list[int]], width: int, filler: int, left: bool) -> Matrix:
    padding = memoryview(struct.pack("q", filler) * width)
    parts: list[Any] = [None] * (2 * len(rows))
    parts[left::2] = [_packer(len(row))(*row) for row in rows]
    parts[not left :: 2] = [padding[8 * len(row) :] for row in rows]
    return np.ndarray((len(rows), width), np.int64, bytearray().join(parts))


@lru_cache(maxsize=8192)
def _packer(length: int) -> Any:
    return struct.Struct(f"{length}q").pack
