"""From a list of rows to a list of values for each column."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from safepad.collate import arrays, bad_rows
from safepad.rows.schema import PER_TOKEN_COLUMNS

ColumnValues = dict[str, list[Any]]
Arrays = dict[str, NDArray[Any]]

_LABEL_ALIASES = ("label", "label_ids")
#: Text in one of these columns is an error. Any other column of text is left out.
_MUST_BE_NUMBERS = frozenset(
    (*(name for name, column in PER_TOKEN_COLUMNS.items() if column.ndim == 2), *_LABEL_ALIASES)
)
_PLAIN_TYPES = frozenset((list, int, float, np.ndarray))


def to_columns(rows: Any, optional: Container[str], takes_classes: bool) -> ColumnValues:
    """Return new lists that hold the rows' own values, so callers must not edit those values.

    Tensors become NumPy arrays, and `label` becomes `labels`. A row that lacks one of the
    `optional` columns gets None there.

    >>> to_columns([{"input_ids": (7, 8), "label": 1, "text": "a b"}], (), takes_classes=True)
    {'input_ids': [[7, 8]], 'labels': [1]}
    """
    if type(rows) is not list and isinstance(rows, Mapping):
        rows = [dict(zip(rows, cells, strict=True)) for cells in zip(*rows.values(), strict=True)]
    if not len(rows):
        raise ValueError("The batch is empty. Check the dataset, its filters and the sampler.")
    if type(rows[0]) is not dict and not isinstance(rows[0], Mapping):
        rows = [{"input_ids": row} for row in rows]
    if "seq_lengths" in rows[0]:
        raise ValueError(
            "Row 0 is packed (it has 'seq_lengths'), and padding it as one row would let its "
            "documents attend to each other. Leave data_collator unset, so that SFTTrainer uses "
            "TRL's DataCollatorForLanguageModeling."
        )
    columns = _transpose(rows, optional)
    for name, values in list(columns.items()):
        if name not in _MUST_BE_NUMBERS or not _PLAIN_TYPES.issuperset(map(type, values)):
            _convert(columns, name)
    for alias in _LABEL_ALIASES:
        if alias in columns:
            values = columns.pop(alias)
            # Trainer keeps a classification set's `label` when a language model trains on its text.
            if "labels" not in columns and (takes_classes or np.ndim(values[0])):
                columns["labels"] = values
    return columns


def _transpose(rows: Sequence[Any], optional: Container[str]) -> ColumnValues:
    try:
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        if sum(map(len, rows)) == len(columns) * len(rows):
            return columns
    except (KeyError, TypeError, IndexError):
        pass  # The rows differ, which the slower code below allows or explains.
    for index, row in enumerate(rows):
        names = set(row) if isinstance(row, Mapping) else set()
        if differing := sorted(name for name in names ^ set(rows[0]) if name not in optional):
            raise ValueError(
                f"Row {index} and row 0 differ in having {differing}. "
                "Give every row the same columns."
            )
    all_names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in all_names}


def _convert(columns: ColumnValues, name: str) -> None:
    values = columns[name]
    if name != "input_ids" and all(value is None for value in values):
        del columns[name]
    elif name not in _MUST_BE_NUMBERS and _is_raw_column(values):
        del columns[name]  # No tensor can hold it, and no model reads it.
    elif not _PLAIN_TYPES.issuperset(map(type, values)):
        columns[name] = list(map(_to_plain, values))


def _is_raw_column(values: list[Any]) -> bool:
    filled = (value for value in values if value is not None and (type(value) is not list or value))
    return bad_rows.is_raw_data(next(filled, None))


def _to_plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    return list(value) if isinstance(value, tuple) else value


def lengths_of(columns: ColumnValues, name: str) -> list[int]:
    try:
        return list(map(len, columns[name]))
    except TypeError:
        raise bad_rows.bad_values(name, columns[name]) from None


def require_lengths(
    columns: ColumnValues,
    name: str,
    lengths: list[int],
    remedy: str = "Truncate and extend every per-token column together.",
) -> None:
    """Raise unless column `name` has a value for each id. `lengths` are those of `input_ids`."""
    found = lengths_of(columns, name)
    if found != lengths:
        for suspect in ("input_ids", name):
            if error := bad_rows.first_bad_value(suspect, columns[suspect]):
                raise error
        row = next(index for index, length in enumerate(found) if length != lengths[index])
        raise ValueError(
            f"Row {row} has {lengths[row]} 'input_ids' but {found[row]} {name!r}. {remedy}"
        )


def stack_column(
    name: str,
    values: list[Any],
    remedy: str = "Give it one value for each token or the same shape in each row, or remove it.",
) -> NDArray[Any]:
    try:
        return arrays.stack(values)
    except (TypeError, ValueError, OverflowError):
        raise bad_rows.unstackable(name, values, remedy) from None
