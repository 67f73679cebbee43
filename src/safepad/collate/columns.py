"""From a list of rows to columns, with an error that names the row for whatever does not fit."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from safepad.core.schema import LOSS_MASKS

Columns = dict[str, list[Any]]

TARGET_COLUMNS = ("labels", "decoder_input_ids", "decoder_attention_mask")
_PER_TOKEN = frozenset(
    ("attention_mask", "token_type_ids", "special_tokens_mask", "position_ids", *LOSS_MASKS)
)
_READ = _PER_TOKEN | {"input_ids", "labels", "label", "label_ids"}
_PLAIN = frozenset((list, int, float, np.ndarray))
_TOKENIZE = "Tokenize the dataset first: dataset.map(lambda row: tokenizer(row['text']))."


def to_columns(rows: Any, takes_classes: bool) -> Columns:
    """New lists of the rows' own values, which callers must not edit. Labels go by `labels`."""
    if type(rows) is not list and isinstance(rows, Mapping):
        rows = [dict(zip(rows, cells, strict=True)) for cells in zip(*rows.values(), strict=True)]
    if not len(rows):
        raise ValueError("The batch is empty. Check the dataset, its filters and the sampler.")
    if type(rows[0]) is not dict and not isinstance(rows[0], Mapping):
        rows = [{"input_ids": row} for row in rows]
    first = rows[0]
    if "input_ids" not in first:
        raise ValueError(f"Row 0 has no 'input_ids', only {list(first)}. {_TOKENIZE}")
    if "seq_lengths" in first:
        raise ValueError(
            "Row 0 is packed (it has 'seq_lengths'), and padding it as one row would let its "
            "documents attend to each other. Leave data_collator unset, so that SFTTrainer uses "
            "TRL's DataCollatorForLanguageModeling."
        )
    try:
        columns = {name: [row[name] for row in rows] for name in first}
    except (KeyError, TypeError, IndexError):
        raise _uneven_rows(rows) from None
    if sum(map(len, rows)) != len(first) * len(rows):
        raise _uneven_rows(rows)
    for name in first:
        if name not in _READ or type(columns[name][0]) not in _PLAIN:
            _convert(columns, name)
    for alias in ("label", "label_ids"):
        if alias in columns:
            values = columns.pop(alias)
            # Trainer keeps a classification set's `label` when a language model trains on its text.
            if "labels" not in columns and (takes_classes or np.ndim(values[0])):
                columns["labels"] = values
    return columns


def _convert(columns: Columns, name: str) -> None:
    values = columns[name]
    if hasattr(values[0], "detach"):
        columns[name] = [_from_tensor(value) for value in values]
    elif isinstance(values[0], tuple):
        columns[name] = [list(value) for value in values]
    elif name != "input_ids" and all(value is None for value in values):
        del columns[name]
    elif name not in _READ and _is_text(values[0]):
        del columns[name]  # No tensor can hold it, and no model reads it.


def _from_tensor(value: Any) -> Any:
    if not hasattr(value, "detach"):
        return value
    return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)


def _is_text(value: Any) -> bool:
    if isinstance(value, list) and value:
        return _is_text(value[0])
    return isinstance(value, str | Mapping)


def _uneven_rows(rows: Sequence[Any]) -> ValueError:
    for index, row in enumerate(rows):
        names = set(row) if isinstance(row, Mapping) else set()
        if differing := sorted(names ^ set(rows[0])):
            return ValueError(
                f"Row {index} and row 0 differ in having {differing}. "
                "Give every row the same columns."
            )
    return ValueError("The rows cannot be read. Give each as a dict with 'input_ids'.")


def lengths_of(columns: Columns, name: str) -> list[int]:
    try:
        return list(map(len, columns[name]))
    except TypeError:
        raise bad_values(columns, name) from None


def per_token_columns(columns: Columns, lengths: list[int], labels: bool) -> list[str]:
    """The columns with a value for each id, `input_ids` aside. `labels` says if they are one."""
    names = []
    for name, values in columns.items():
        if name in _PER_TOKEN or (name == "labels" and labels):
            require_lengths(columns, name, lengths)
            names.append(name)
        elif name not in ("input_ids", *TARGET_COLUMNS) and _follows(name, values, lengths):
            names.append(name)
    return names


def _follows(name: str, values: list[Any], lengths: list[int]) -> bool:
    if [len(v) if isinstance(v, list) or np.ndim(v) else None for v in values] != lengths:
        return False
    # Three channels beside rows of three tokens are chance.
    return name == "offset_mapping" or len(set(lengths)) > 1 or np.ndim(values[0]) == 1


def require_lengths(columns: Columns, name: str, lengths: list[int], remedy: str = "") -> None:
    found = lengths_of(columns, name)
    if found != lengths:
        row = next(index for index, length in enumerate(found) if length != lengths[index])
        if error := first_bad_value(columns, "input_ids") or first_bad_value(columns, name):
            raise error
        raise ValueError(
            f"Row {row} has {lengths[row]} 'input_ids' but {found[row]} {name!r}. "
            + (remedy or "Truncate and extend every per-token column together.")
        )


def first_bad_value(columns: Columns, name: str) -> ValueError | None:
    """The error for the first row where `name` is not a flat sequence of integers."""
    for index, value in enumerate(columns[name]):
        items = value.tolist() if hasattr(value, "tolist") else value
        where = f"Row {index}, column {name!r}"
        if _is_text(items):
            remedy = _TOKENIZE if name == "input_ids" else "Map it to numbers first."
            return ValueError(f"{where} holds text in place of ids. {remedy}")
        if not isinstance(items, list | tuple):
            return ValueError(
                f"{where} is {items!r}, not a sequence of integers. Mend or drop that row."
            )
        for item in items:
            if isinstance(item, list):
                return ValueError(
                    f"{where} is nested. Tokenize without return_tensors, one text to a row."
                )
            if not isinstance(item, int | np.integer):
                return ValueError(f"{where} holds {item!r}, not an integer. Mend or drop that row.")
    return None


def bad_values(columns: Columns, name: str) -> ValueError:
    return first_bad_value(columns, name) or ValueError(
        f"Column {name!r} holds integers that do not fit in 64 bits. Mend or drop those rows."
    )


def unstackable(columns: Columns, name: str) -> ValueError:
    values = columns[name]
    for index, value in enumerate(values):
        if value is None or _is_text(value):
            return ValueError(
                f"Row {index}, column {name!r} holds {value!r:.40}. Map it to numbers first."
            )
        if np.shape(value) != np.shape(values[0]):
            return ValueError(
                f"Row {index}, column {name!r} has shape {np.shape(value)}, and row 0 has "
                f"{np.shape(values[0])}. Give it one value a token or one shape, or remove it."
            )
    return ValueError(f"Column {name!r} does not hold numbers. Map it to numbers, or remove it.")
