"""Reading every row of a `datasets.Dataset`, a slice of its Arrow table at a time."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from threading import Lock

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from safepad.report.libraries import progress
from safepad.rows.facts import Fact
from safepad.rows.layouts import Columns, read_rows
from safepad.rows.marking import RowContext, mark
from safepad.rows.ragged import Flags, Ints, Ragged, offsets_of, row_at
from safepad.rows.settings import Settings
from safepad.rows.tally import Tally

_ROWS_A_READ = 16_384
#: Larger slices take more memory. With smaller ones, threads wait for each other's GIL.
_TOKENS_A_SLICE = 3_000_000
_MAX_THREADS = 4


def scan(
    dataset: Dataset,
    names: list[str],
    context: RowContext,
    settings: Settings,
    part: int = 0,
    parts: int = 1,
) -> Tally:
    """Tally the columns `names` over the share `part` of `parts` of the rows."""
    table, tally, lock = StoredTable(dataset, names), Tally(len(dataset)), Lock()
    begin, end = (len(dataset) * edge // parts for edge in (part, part + 1))
    context.tokens.fill_caches()
    # glibc keeps freed memory for reuse only up to the size of the largest block yet freed. Without
    # this one, every slice gets fresh pages from the system, which takes a third of the time.
    np.empty(30 * 2**20, np.uint8)

    def read(first: int) -> int:
        last = min(first + _ROWS_A_READ, end)
        for index, columns, malformed in table.slices(first, last):
            if (rows := read_rows(columns, index, context.task, settings)) is not None:
                marks = mark(rows, context)
                if malformed.any():
                    marks.add_rows(Fact.MALFORMED, np.isin(rows.index, index[malformed]))
                with lock:
                    tally.add(marks)
        return last - first

    # NumPy and Arrow release the GIL, so threads share the work.
    pool = ThreadPoolExecutor(max(min((os.cpu_count() or 1) // parts, _MAX_THREADS), 1))
    try:
        with progress("safepad: reading rows", end - begin, shown=part == 0) as bar:
            for count in pool.map(read, range(begin, end, _ROWS_A_READ)):
                bar.update(count)
    finally:
        pool.shutdown(cancel_futures=True)
    return tally


class StoredTable:
    """After `shuffle`, `filter` or `train_test_split`, `datasets` fetches one row at a time through
    a mapping of indices. This reads the same rows in the order in which they are stored.

    >>> dataset = Dataset.from_dict({"input_ids": [[5], [6, 6], [7]]}).select([2, 0])
    >>> ((index, columns, _),) = StoredTable(dataset, ["input_ids"]).slices(0, 2)
    >>> index.tolist(), columns["input_ids"].values.tolist()
    ([1, 0], [5, 7])
    """

    def __init__(self, dataset: Dataset, names: list[str]) -> None:
        self._table = dataset.data.table.select(names)
        mapping = getattr(dataset, "_indices", None)
        self._places = None if mapping is None else mapping.column(0).to_numpy().astype(np.int64)
        self._order = None if self._places is None else np.argsort(self._places)

    def slices(self, first: int, last: int) -> Iterator[tuple[Ints, Columns, Flags]]:
        """The rows `first` to `last` of that order: each one's index in the dataset, their columns
        of integer lists, and which of them may make a collator raise.
        """
        index = np.arange(first, last) if self._order is None else self._order[first:last]
        places = index if self._places is None else self._places[index]
        table, rows = self._table.slice(places[0], places[-1] - places[0] + 1), places - places[0]
        lists = [name for name in table.column_names if _is_integer_list(table[name])]
        if not lists:
            return
        stored = {name: offsets_of(_lengths(table[name])) for name in lists}
        lengths = {name: stored[name][rows + 1] - stored[name][rows] for name in lists}
        malformed = np.zeros(len(rows), bool)
        for column in table.columns:
            if column.null_count:
                malformed |= column.is_null().to_numpy()[rows]
        if {"input_ids", "attention_mask"} <= lengths.keys():
            malformed |= lengths["input_ids"] != lengths["attention_mask"]
        slice_of_row = offsets_of(np.max([*lengths.values()], axis=0))[:-1] // _TOKENS_A_SLICE
        for begin, end in pairwise([0, *(np.flatnonzero(np.diff(slice_of_row)) + 1), len(rows)]):
            columns, has_nulls = _columns(table, rows[begin:end], stored)
            yield index[begin:end], columns, malformed[begin:end] | has_nulls


def _is_integer_list(column: pa.ChunkedArray) -> bool:
    item = getattr(column.type, "value_type", None)
    return item is not None and (pa.types.is_integer(item) or pa.types.is_boolean(item))


def _lengths(column: pa.ChunkedArray) -> Ints:
    counts = pc.list_value_length(column)
    lengths: Ints = (counts.fill_null(0) if counts.null_count else counts).to_numpy()
    return lengths


def _columns(table: pa.Table, rows: Ints, stored: dict[str, Ints]) -> tuple[Columns, Flags]:
    """These `rows` of the columns whose offsets are in `stored`, and which of them hold a null."""
    columns, has_nulls = {}, np.zeros(len(rows), bool)
    # Most masks are all ones. Beside `position_ids`, even such a mask says that none is packed.
    may_skip_mask = "input_ids" in stored and "position_ids" not in stored
    for name, offsets in stored.items():
        flat = pc.list_flatten(table[name].slice(rows[0], rows[-1] - rows[0] + 1))
        begins, ends = (offsets[edge] - offsets[rows[0]] for edge in (rows, rows + 1))
        if flat.null_count:
            nulls = offsets_of(flat.is_null().to_numpy())
            has_nulls |= nulls[ends] > nulls[begins]
            flat = flat.cast(pa.int64()).fill_null(0)
        chunks = [np.asarray(chunk) for chunk in flat.chunks] or [np.zeros(0, np.int32)]
        is_ones = (one.min(initial=1) == one.max(initial=1) for one in chunks)
        if not (name == "attention_mask" and may_skip_mask and all(is_ones)):
            columns[name] = Ragged(_copied(chunks, begins, ends), offsets_of(ends - begins))
    return columns, has_nulls


def _copied(chunks: list[Ints], begins: Ints, ends: Ints) -> Ints:
    """These ranges of `chunks`. Adjacent ones are copied at once, which Arrow's `take` does not."""
    starts = offsets_of([len(chunk) for chunk in chunks])[:-1]
    chunk = row_at(begins, starts)
    is_gap = np.concatenate([[True], (begins[1:] != ends[:-1]) | (chunk[1:] != chunk[:-1]), [True]])
    first, last = is_gap[:-1], is_gap[1:]
    bounds = chunk[first], (begins - starts[chunk])[first], (ends - starts[chunk])[last]
    runs = [chunks[c][b:e] for c, b, e in zip(*(one.tolist() for one in bounds), strict=True)]
    # Ids and labels are compared quickest in 32 bits. But a -100 that was once stored unsigned is
    # 2**32 - 100, and must not become -100 again.
    wide = (chunks[c] for c in set(chunk.tolist()) if not np.can_cast(chunks[c].dtype, np.int32))
    fits = all(values.max(initial=0) < 2**31 for values in wide)
    joined: Ints = np.concatenate(runs, dtype=np.int32 if fits else np.int64, casting="unsafe")
    return joined
