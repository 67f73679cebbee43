"""Reading every row of a `datasets.Dataset`, a slice of its Arrow table at a time."""

import os
from concurrent.futures import ThreadPoolExecutor
from threading import Lock

import numpy as np
import pyarrow as pa
from datasets import Dataset

from safepad.read.arrow_slices import ArrowSlices, is_integer_list, lengths_of
from safepad.report.progress import progress
from safepad.rows.facts import Fact
from safepad.rows.layouts import Columns, read_rows
from safepad.rows.marking import RowContext, mark
from safepad.rows.ragged import Ints, Ragged, offsets_of
from safepad.rows.settings import Settings
from safepad.rows.tally import Tally

_ROWS_A_READ = 8192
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
    slices = ArrowSlices(dataset, names)
    begin, end = (len(dataset) * edge // parts for edge in (part, part + 1))
    context.tokens.settle()

    tally, lock = Tally(len(dataset)), Lock()

    def read(first: int) -> int:
        last = min(first + _ROWS_A_READ, end)
        for index, table in slices.between(first, last):
            columns, malformed = _columns(table)
            rows = read_rows(columns, index, context.task, settings)
            if rows is not None:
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


def _columns(table: pa.Table) -> tuple[Columns, Ints]:
    """The integer-list columns, and the rows that may make a collator raise."""
    columns, malformed = {}, np.zeros(len(table), bool)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if column.null_count:
            malformed |= column.is_null().to_numpy()
        if not is_integer_list(column):
            continue
        (array,) = column.chunks
        lengths, values = lengths_of(array), array.flatten()
        if values.null_count:
            row_of_value = np.repeat(np.arange(len(table)), lengths)
            malformed[row_of_value[np.asarray(values.is_null())]] = True
            values = values.cast(pa.int64()).fill_null(0)
        columns[name] = Ragged(np.asarray(values), offsets_of(lengths))
    if "input_ids" in columns and "attention_mask" in columns:
        malformed |= columns["input_ids"].lengths != columns["attention_mask"].lengths
        mask = columns["attention_mask"].values
        if "position_ids" not in columns and np.count_nonzero(mask) == len(mask):
            del columns["attention_mask"]  # It says nothing, and would be read several times.
    return columns, malformed
