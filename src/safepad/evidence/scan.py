"""Reading every row of a `datasets.Dataset`, a slice of its Arrow table at a time."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from safepad.core.progress import progress
from safepad.core.settings import Settings
from safepad.evidence.closing_tokens import closing_sums
from safepad.rows.facts import Fact
from safepad.rows.layouts import Columns, read_rows
from safepad.rows.marking import RowContext, mark
from safepad.rows.ragged import Ints, Ragged, offsets_of
from safepad.rows.tally import Tally

_ROWS_A_READ = 8192
_MAX_THREADS = 4
#: Small enough for the processor's cache, large enough to hide NumPy's overhead.
_TOKENS_A_SLICE = 1_000_000


def scan(
    dataset: Any,
    names: list[str],
    context: RowContext,
    settings: Settings,
    part: int = 0,
    parts: int = 1,
) -> Tally:
    """Tally the columns `names` over the share `part` of `parts` of the rows."""
    read = _reader(dataset, names)
    begin, end = (len(dataset) * edge // parts for edge in (part, part + 1))
    context.tokens.settle()

    def tally_of(first: int) -> tuple[Tally, int]:
        tally, (indices, table) = Tally(), read(first, min(first + _ROWS_A_READ, end))
        for offset, piece in _slices(table):
            index = indices[offset : offset + len(piece)]
            columns, malformed = _columns(piece)
            rows = read_rows(columns, index, context.task, settings)
            if rows is not None:
                marks = mark(rows, context)
                if malformed.any():
                    marks.add_rows(Fact.MALFORMED, np.isin(rows.index, index[malformed]))
                marks.sums.update(closing_sums(marks))
                tally.absorb(Tally.of(marks))
        return tally, len(table)

    total = Tally()
    # NumPy and Arrow let go of the interpreter, so threads share the work.
    pool = ThreadPoolExecutor(max(min((os.cpu_count() or 1) // parts, _MAX_THREADS), 1))
    try:
        with progress("safepad: reading rows", end - begin, shown=part == 0) as bar:
            for tally, count in pool.map(tally_of, range(begin, end, _ROWS_A_READ)):
                total.absorb(tally)
                bar.update(count)
    finally:
        pool.shutdown(cancel_futures=True)
    return total


def _reader(dataset: Any, names: list[str]) -> Callable[[int, int], tuple[Ints, Any]]:
    """Gives a range of the rows, in the order that is quickest, and their indices in `dataset`."""
    mapping = getattr(dataset, "_indices", None)
    if mapping is None:
        view = dataset.with_format("arrow", columns=names)
        return lambda first, last: (np.arange(first, last), view[first:last])
    # After shuffle, filter or train_test_split, datasets would fetch one row at a time.
    places = mapping.column(0).to_numpy().astype(np.int64)
    order, chunks = np.argsort(places), dataset.data.table.select(names).to_batches()
    edges = offsets_of(np.array([len(chunk) for chunk in chunks], np.int64))

    def read(first: int, last: int) -> tuple[Ints, Any]:
        wanted = places[order[first:last]]
        chunk = np.searchsorted(edges, wanted, side="right") - 1
        # Runs of neighbours are sliced in place. `take` would copy them all at once.
        apart = np.flatnonzero((np.diff(wanted) != 1) | (np.diff(chunk) != 0)) + 1
        runs = [
            chunks[chunk[begin]].slice(wanted[begin] - edges[chunk[begin]], end - begin)
            for begin, end in pairwise([0, *apart.tolist(), len(wanted)])
        ]
        return order[first:last], pa.Table.from_batches(runs)

    return read


def _is_integer_list(column: Any) -> bool:
    item = getattr(column.type, "value_type", None)
    return item is not None and (pa.types.is_integer(item) or pa.types.is_boolean(item))


def _lengths(column: Any) -> Ints:
    counts = pc.list_value_length(column)
    lengths: Ints = (counts.fill_null(0) if counts.null_count else counts).to_numpy()
    return lengths


def _slices(table: Any) -> Iterator[tuple[int, Any]]:
    lengths = [_lengths(column) for column in table.columns if _is_integer_list(column)]
    if not lengths:
        return
    tokens = offsets_of(np.max(lengths, axis=0))
    cuts = [0]
    # A slice within one stored chunk is read in place. Only small chunks are worth copying.
    for edge in np.cumsum([len(chunk) for chunk in table.columns[0].chunks]).tolist():
        if tokens[edge] - tokens[cuts[-1]] >= _TOKENS_A_SLICE // 4 or edge == len(table):
            part = tokens[cuts[-1] : edge] - tokens[cuts[-1]]
            cuts += [*(np.flatnonzero(np.diff(part // _TOKENS_A_SLICE)) + 1 + cuts[-1]), edge]
    for begin, end in pairwise(cuts):
        if begin < end:
            yield int(begin), table.slice(begin, end - begin)


def _columns(table: Any) -> tuple[Columns, Ints]:
    """The integer-list columns, and the rows that a collator may choke on."""
    columns, malformed = {}, np.zeros(len(table), bool)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if column.null_count:
            malformed |= column.is_null().to_numpy()
        if not _is_integer_list(column):
            continue
        array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        lengths, values = _lengths(array), array.flatten()
        if values.null_count:
            malformed[np.repeat(np.arange(len(table)), lengths)[np.asarray(values.is_null())]] = (
                True
            )
            values = values.cast(pa.int64()).fill_null(0)
        columns[name] = Ragged(np.asarray(values), offsets_of(lengths))
    if "input_ids" in columns and "attention_mask" in columns:
        malformed |= columns["input_ids"].lengths != columns["attention_mask"].lengths
        mask = columns["attention_mask"].values
        if "position_ids" not in columns and np.count_nonzero(mask) == len(mask):
            del columns["attention_mask"]  # It says nothing, and would be read several times.
    return columns, malformed
