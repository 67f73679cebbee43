"""The errors for rows that cannot be collated. Each names the row, the column and the remedy."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

TOKENIZE = "Tokenize the dataset first: dataset.map(lambda row: tokenizer(row['text']))."
_FIX_THE_ROW = "Fix or drop that row."


def is_raw_data(value: object) -> bool:
    """Whether `value` is text, a dict or a PIL image, which no model takes as it is."""
    if isinstance(value, list) and value:
        return is_raw_data(value[0])
    return isinstance(value, str | Mapping) or hasattr(value, "getpixel")


def no_inputs(names: list[str], has_processor: bool) -> ValueError:
    remedy = TOKENIZE
    if has_processor:
        remedy = (
            "Run the processor on each row first, and keep what it returns: 'input_ids' and "
            "'pixel_values' for images, or 'input_features' or 'input_values' for speech."
        )
    return ValueError(f"Row 0 has no 'input_ids', only {names}. {remedy}")


def first_bad_value(name: str, values: Sequence[Any]) -> ValueError | None:
    """The error for the first of `values` that is not a flat sequence of integers."""
    for index, value in enumerate(values):
        items = value.tolist() if hasattr(value, "tolist") else value
        where = f"Row {index}, column {name!r}"
        if is_raw_data(items):
            remedy = TOKENIZE if name == "input_ids" else "Map it to numbers first."
            return ValueError(f"{where} holds text in place of ids. {remedy}")
        if not isinstance(items, list | tuple):
            return ValueError(f"{where} is {items!r}, not a sequence of integers. {_FIX_THE_ROW}")
        for item in items:
            if isinstance(item, list):
                return ValueError(
                    f"{where} is nested. Tokenize without return_tensors, one text to a row."
                )
            if not isinstance(item, int | np.integer):
                return ValueError(f"{where} holds {item!r}, not an integer. {_FIX_THE_ROW}")
    return None


def bad_values(name: str, values: Sequence[Any]) -> ValueError:
    return first_bad_value(name, values) or ValueError(
        f"Column {name!r} holds integers that do not fit in 64 bits. Fix or drop those rows."
    )


def unstackable(name: str, values: Sequence[Any], remedy: str) -> ValueError:
    for index, value in enumerate(values):
        if value is None or is_raw_data(value):
            return ValueError(
                f"Row {index}, column {name!r} holds {value!r:.40}. Map it to numbers first."
            )
        if np.shape(value) != np.shape(values[0]):
            return ValueError(
                f"Row {index}, column {name!r} has shape {np.shape(value)}, and row 0 has "
                f"{np.shape(values[0])}. {remedy}"
            )
    return ValueError(f"Column {name!r} does not hold numbers. Map it to numbers, or remove it.")
