"""Reading every row of a `datasets.Dataset`, in Arrow slices and constant memory."""

from collections.abc import Iterator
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
    tally = Tally()
    table = dataset.with_format("arrow", columns=names)
    begin, end = (len(dataset) * edge // parts for edge in (part, part + 1))
    with progress("safepad: reading rows", end - begin, shown=part == 0) as bar:
        for first in range(begin, end, _ROWS_A_READ):
            read = table[first : min(first + _ROWS_A_READ, end)]
            for offset, piece in _slices(read):
                index = np.arange(len(piece)) + first + offset
                columns, malformed = _columns(piece)
                rows = read_rows(columns, index, lens.task, settings)
                if rows is not None:
                    marks = mark(rows, lens)
                    marks.add_rows(Fact.MALFORMED, np.isin(rows.index, index[malformed]))
                    tally.absorb(Tally.of(marks))
            bar.update(len(read))
    return tally


def _is_integer_list(column: Any) -> bool:
    item = getattr(column.type, "value_type", None)
    return item is not None and (pa.types.is_integer(item) or pa.types.is_boolean(item))


def _lengths(column: Any) -> Ints:
    lengths: Ints = pc.list_value_length(column).fill_null(0).to_numpy()
    return lengths


def _slices(table: Any) -> Iterator[tuple[int, Any]]:
    lengths = [_lengths(column) for column in table.columns if _is_integer_list(column)]
    if lengths:
        slice_of_row = np.cumsum(np.max(lengths, axis=0), dtype=np.int64) // _TOKENS_A_SLICE
        cuts = [0, *(np.flatnonzero(np.diff(slice_of_row)) + 1).tolist(), len(table)]
        for begin, end in pairwise(cuts):
            yield begin, table.slice(begin, end - begin)


def _columns(table: Any) -> tuple[Columns, Ints]:
    """The integer-list columns, and the rows that a collator may choke on."""
    columns, malformed = {}, np.zeros(len(table), bool)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if column.null_count:
            malformed |= column.is_null().to_numpy()
        if not _is_integer_list(column):
            continue
        lengths, values = _lengths(column), pc.list_flatten(column)
        if values.null_count:
            malformed[np.repeat(np.arange(len(table)), lengths)[values.is_null().to_numpy()]] = True
            values = values.cast(pa.int64()).fill_null(0)
        columns[name] = Ragged(values.to_numpy(), offsets_of(lengths))
    if "input_ids" in columns and "attention_mask" in columns:
        malformed |= columns["input_ids"].lengths != columns["attention_mask"].lengths
    return columns, malformed
