"""Reading every row of a `datasets.Dataset`, in Arrow slices and constant memory."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from safepad.evidence.facts import Fact, Tally
from safepad.evidence.layouts import Columns, read_rows
from safepad.evidence.marking import Lens, mark
from safepad.evidence.rows import Ints, Ragged, offsets_of
from safepad.evidence.run import Settings
from safepad.render.progress import progress

_ROWS_A_READ = 8192
_MAX_THREADS = 4
#: Small enough for the processor's cache, large enough to hide NumPy's overhead.
_TOKENS_A_SLICE = 1_000_000


def is_arrow(dataset: Any) -> bool:
    """Whether the rows that `dataset` yields are the ones in its table."""
    return (
        isinstance(dataset, Dataset)
        and dataset.format["type"] != "custom"
        and type(dataset).__getitem__ is Dataset.__getitem__
    )


def scan(
    dataset: Any, names: list[str], lens: Lens, settings: Settings, part: int = 0, parts: int = 1
) -> Tally:
    """Tally the columns `names` over the share `part` of `parts` of the rows."""
    table = dataset.with_format("arrow", columns=names)
    begin, end = (len(dataset) * edge // parts for edge in (part, part + 1))
    lens.tokens.settle()

    def tally_of(first: int) -> tuple[Tally, int]:
        tally, read = Tally(), table[first : min(first + _ROWS_A_READ, end)]
        for offset, piece in _slices(read):
            index = np.arange(len(piece)) + first + offset
            columns, malformed = _columns(piece)
            rows = read_rows(columns, index, lens.task, settings)
            if rows is not None:
                marks = mark(rows, lens)
                if malformed.any():
                    marks.add_rows(Fact.MALFORMED, np.isin(rows.index, index[malformed]))
                tally.absorb(Tally.of(marks))
        return tally, len(read)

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
