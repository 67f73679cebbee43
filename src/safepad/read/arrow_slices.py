"""The rows of a `datasets.Dataset` as slices of its Arrow table, in the order that is quickest."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from safepad.rows.ragged import Ints, fits_32_bits, offsets_of

#: With smaller slices, the scan's threads spend their time waiting for each other's GIL.
_TOKENS_A_SLICE = 5_000_000


class ArrowSlices:
    """After `shuffle`, `filter` or `train_test_split`, `datasets` fetches one row at a time through
    a mapping of indices. This reads the same rows in the order in which they are stored.

    >>> dataset = Dataset.from_dict({"input_ids": [[5], [6, 6], [7]]}).select([2, 0])
    >>> ((index, table),) = ArrowSlices(dataset, ["input_ids"]).between(0, 2)
    >>> index.tolist(), table.to_pydict()
    ([1, 0], {'input_ids': [[5], [7]]})
    """

    def __init__(self, dataset: Dataset, names: list[str]) -> None:
        self._table = dataset.data.table.select(names)
        mapping = getattr(dataset, "_indices", None)
        self._places = None if mapping is None else mapping.column(0).to_numpy().astype(np.int64)
        self._order = None if self._places is None else np.argsort(self._places)

    def between(self, first: int, last: int) -> Iterator[tuple[Ints, pa.Table]]:
        """The rows `first` to `last` of that order, with each one's index in the dataset."""
        index = np.arange(first, last) if self._order is None else self._order[first:last]
        places = index if self._places is None else self._places[index]
        table, rows = _span(self._table, places)
        lengths = [lengths_of(column)[rows] for column in table.columns if is_integer_list(column)]
        if not lengths:
            return
        slice_of_row = offsets_of(np.max(lengths, axis=0))[:-1] // _TOKENS_A_SLICE
        for begin, end in pairwise([0, *(np.flatnonzero(np.diff(slice_of_row)) + 1), len(rows)]):
            yield index[begin:end], _picked(*_span(table, rows[begin:end]))


def is_integer_list(column: pa.Array | pa.ChunkedArray) -> bool:
    item = getattr(column.type, "value_type", None)
    return item is not None and (pa.types.is_integer(item) or pa.types.is_boolean(item))


def lengths_of(column: pa.Array | pa.ChunkedArray) -> Ints:
    counts = pc.list_value_length(column)
    lengths: Ints = (counts.fill_null(0) if counts.null_count else counts).to_numpy()
    return lengths


def _span(table: pa.Table, rows: Ints) -> tuple[pa.Table, Ints]:
    """The part of `table` from the first of `rows` to the last, and their places in that part."""
    return table.slice(rows[0], rows[-1] - rows[0] + 1), rows - rows[0]


def _picked(table: pa.Table, rows: Ints) -> pa.Table:
    """These rows of `table`, with each column in one chunk."""
    batches = table.to_batches()
    if len(batches) == 1 and (np.diff(rows) == 1).all():
        return pa.Table.from_batches(batches)
    starts = offsets_of([len(batch) for batch in batches])
    bounds = np.searchsorted(rows, starts)
    chosen = [
        (batch, rows[begin:end] - start)
        for batch, start, (begin, end) in zip(batches, starts, pairwise(bounds), strict=False)
        if begin < end
    ]
    kinds = {field.name: getattr(field.type, "value_type", None) for field in table.schema}
    # Labels are stored in 64 bits, and compared with the ids in 32. One copy does both jobs.
    narrowed = "labels" if kinds.get("input_ids") == pa.int32() else None
    columns = [
        _take([(batch.column(name), own) for batch, own in chosen], name == narrowed)
        for name in table.column_names
    ]
    return pa.table(columns, names=table.column_names)


def _take(chunks: list[tuple[pa.Array, Ints]], narrows: bool) -> pa.Array:
    """The given rows of each chunk of a column, as one array.

    Arrow's `take` copies a list's items one by one. This copies each run of rows at once.
    """
    if not all(_is_plain_list(chunk) for chunk, _ in chunks):
        return pa.concat_arrays([chunk.take(rows) for chunk, rows in chunks])
    parts, lengths = [], []
    for chunk, rows in chunks:
        offsets, values = chunk.offsets.to_numpy(), chunk.values.to_numpy()
        begins, ends = offsets[rows], offsets[rows + 1]
        parts += _runs(values, begins, ends)
        lengths.append(ends - begins)
        narrows = narrows and fits_32_bits(values[begins[0] : ends[-1]])
    joined = np.concatenate(parts, dtype=np.int32 if narrows else None, casting="unsafe")
    return pa.LargeListArray.from_arrays(offsets_of(np.concatenate(lengths)), joined)


def _runs(values: Ints, begins: Ints, ends: Ints) -> list[Ints]:
    """The ranges of `values`, in as few pieces as will do."""
    if values.itemsize == 1 and len(span := values[begins[0] : ends[-1]]):
        total = (ends - begins).sum()
        if total <= len(span) and span.min() == span.max():  # Most masks are all ones.
            return [span[:total]]
    is_gap = np.concatenate([[True], begins[1:] != ends[:-1], [True]])
    pairs = zip(begins[is_gap[:-1]].tolist(), ends[is_gap[1:]].tolist(), strict=True)
    return [values[begin:end] for begin, end in pairs]


def _is_plain_list(chunk: pa.Array) -> bool:
    if not isinstance(chunk, pa.ListArray | pa.LargeListArray):
        return False
    has_nulls = chunk.null_count or chunk.values.null_count
    return pa.types.is_integer(chunk.type.value_type) and not has_nulls
