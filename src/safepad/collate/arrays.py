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


def pad_integers(rows: Sequence[Any], width: int, pad_value: int, left: bool) -> Matrix:
    """Return a new matrix of `rows`. Raise TypeError for anything but flat rows of integers.

    >>> pad_integers([[5, 6, 7], [8]], width=3, pad_value=-1, left=False).tolist()
    [[5, 6, 7], [8, -1, -1]]
    """
    if type(rows[0]) is list:
        try:
            if pad_value >= 0:
                return _pad_unsigned(rows, width, pad_value, left)
            return _pad_signed(rows, width, pad_value, left)
        except (TypeError, OverflowError, struct.error):
            pass  # The rows hold negative ids or are not all lists. The slower code handles that.
    arrays = [np.asarray(row) for row in rows]
    if any(row.ndim != 1 or (row.dtype.kind not in "iub" and row.size) for row in arrays):
        raise TypeError("not a flat sequence of integers")
    return _fill(np.full((len(rows), width), pad_value, np.int64), arrays, left)


def pad_numbers(rows: Sequence[Any], width: int, pad_value: int, left: bool) -> NDArray[Any]:
    """Like `pad_integers`, but for floats too, and for several values for each token."""
    arrays = [np.asarray(row) for row in rows]
    shape = (len(rows), width, *max(arrays, key=len).shape[1:])
    return _fill(np.full(shape, pad_value, _batch_dtype(rows, arrays)), arrays, left)


def stack(values: Sequence[Any]) -> NDArray[Any]:
    """Stack one value for each row, in the dtype that transformers would give it."""
    if {*map(type, values)} == {int}:  # Class labels, which are common enough for a faster way.
        return np.array(values, np.int64)
    arrays = [np.asarray(value) for value in values]
    return np.array(arrays, dtype=_batch_dtype(values, arrays))


def join(
    parts: list[NDArray[Any]], pad_value: float = 0, left: bool = False, width: int = 0
) -> NDArray[Any]:
    """Concatenate along the first axis, and pad each other axis to its largest size.

    `left` and `width`, which is the least size, apply to the second axis.

    >>> join([np.array([[1, 2], [3, 4]]), np.array([[5]])]).tolist()
    [[1, 2], [3, 4], [5, 0]]
    """
    inner = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    if inner:
        inner[0] = max(inner[0], width)
    joined = np.empty((sum(map(len, parts)), *inner), _batch_dtype(parts, parts))
    start = 0
    for part in parts:
        block = joined[start : start + len(part)]
        start += len(part)
        if block.shape != part.shape:
            block[...] = pad_value
        place = [slice(size) for size in part.shape]
        if left and inner:
            place[1] = slice(inner[0] - part.shape[1], None)
        block[tuple(place)] = part
    return joined


def ones_then_zeros(lengths: list[int], width: int, left: bool) -> Matrix:
    """The attention mask of rows of these lengths.

    >>> ones_then_zeros([3, 1], width=3, left=True).tolist()
    [[1, 1, 1], [0, 0, 1]]
    """
    return _masks_by_length(width, left)[lengths]


@lru_cache(maxsize=64)
def _masks_by_length(width: int, left: bool) -> Matrix:
    """Row n is the mask of a row of length n. The rows are overlapping views of one short array."""
    strip = np.repeat(np.array([0, 1] if left else [1, 0], np.int64), width)
    offset, step = (0, 8) if left else (8 * width, -8)
    return np.ndarray((width + 1, width), np.int64, strip, offset, (step, 8))


def _batch_dtype(values: Sequence[Any], arrays: list[NDArray[Any]]) -> np.dtype[Any]:
    """The dtype for `values`, whichever of them comes first. `arrays` are the same values."""
    # An empty list is float64 to NumPy, which says nothing about the column.
    kinds = {array.dtype.kind for array in arrays if array.size} or {arrays[0].dtype.kind}
    if not kinds <= set("iubf"):
        raise TypeError("not numbers")
    if "f" not in kinds:
        return np.dtype(np.bool_ if kinds == {"b"} else np.int64)
    # torch reads Python floats as float32, and keeps the precision of arrays.
    floats = {
        array.dtype if hasattr(value, "dtype") else np.dtype(np.float32)
        for value, array in zip(values, arrays, strict=True)
        if array.dtype.kind == "f"
    }
    return np.result_type(*floats)


def _fill(matrix: NDArray[Any], rows: list[NDArray[Any]], left: bool) -> NDArray[Any]:
    width = matrix.shape[1]
    for index, row in enumerate(rows):
        if len(row):
            start = width - len(row) if left else 0
            matrix[index, start : start + len(row)] = row
    return matrix


def _pad_unsigned(rows: Sequence[list[int]], width: int, pad_value: int, left: bool) -> Matrix:
    flat = array(_UNSIGNED)
    add_ids, add_padding = flat.fromlist, flat.frombytes
    padding = _padding(pad_value, width)
    if left:
        for row in rows:
            add_padding(padding[8 * len(row) :])
            add_ids(row)
    else:
        for row in rows:
            add_ids(row)
            add_padding(padding[8 * len(row) :])
    return np.ndarray((len(rows), width), np.int64, flat)


def _pad_signed(rows: Sequence[list[int]], width: int, pad_value: int, left: bool) -> Matrix:
    padding = _padding(pad_value, width)
    parts: list[Any] = [None] * (2 * len(rows))
    parts[left::2] = [_packer(len(row))(*row) for row in rows]
    parts[not left :: 2] = [padding[8 * len(row) :] for row in rows]
    return np.ndarray((len(rows), width), np.int64, bytearray().join(parts))


@lru_cache(maxsize=256)
def _padding(pad_value: int, width: int) -> memoryview:
    return memoryview(struct.pack("q", pad_value) * width)


@lru_cache(maxsize=8192)
def _packer(length: int) -> Any:
    return struct.Struct(f"{length}q").pack
