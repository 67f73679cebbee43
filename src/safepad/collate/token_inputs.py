"""Padding `input_ids`, and every column that has a value for each of them."""

from typing import Any

import numpy as np

from safepad.collate import arrays, stops, trim
from safepad.collate.columns import Arrays, ColumnValues, lengths_of, require_lengths, stack_column
from safepad.collate.padder import Padder
from safepad.model.objective import Task
from safepad.rows.schema import PER_TOKEN_COLUMNS, TARGET_COLUMNS


def pad_inputs(
    columns: ColumnValues, lengths: list[int], task: Task, padder: Padder
) -> tuple[Arrays, list[int], bool]:
    """Remove the padding that the rows arrived with, and pad them again. It edits `columns`.

    Return the padded columns, each row's real length, and whether stop tokens that the rows' own
    attention mask had hidden were put back.
    """
    per_token, doubtful = _per_token_columns(columns, lengths, task)
    given_width, left = lengths[0], padder.left
    starts, stops_restored = trim.strip_padding(columns, per_token, padder.tokens, task == "causal")
    if starts:
        lengths = lengths_of(columns, "input_ids")
    appends_stop = padder.append_eos and task != "seq2seq"
    if doubtful and not appends_stop and _can_stay_in_place(lengths, starts, given_width, padder):
        width = given_width
    else:
        if doubtful:
            per_token += _trim_doubtful(columns, doubtful, lengths, starts, task)
        if appends_stop:
            stops.append_stop(columns, "input_ids", per_token, padder, task == "causal")
            lengths = lengths_of(columns, "input_ids")
        width = padder.width(lengths, "input_ids")

    batch = {
        "input_ids": padder.pad("input_ids", columns["input_ids"], width, left),
        "attention_mask": arrays.ones_then_zeros(lengths, width, left),
    }
    for name in per_token:
        batch[name] = padder.pad(name, columns[name], width, left)
    if "start_positions" in columns and task != "causal":
        batch |= _answer_positions(columns, _shifts(lengths, starts, width, left))
    return batch, lengths, stops_restored


def _per_token_columns(
    columns: ColumnValues, lengths: list[int], task: Task
) -> tuple[list[str], list[str]]:
    """Name the columns that have a value for each id, and those that may only seem to.

    Where all rows have one length, a column of that length could also be a vector of features.
    """
    per_token: list[str] = []
    doubtful: list[str] = []
    labels_follow_ids = task not in ("seq2seq", "classification")
    for name, values in columns.items():
        if name == "input_ids":
            continue
        if name in TARGET_COLUMNS and not (name == "labels" and labels_follow_ids):
            continue
        column = PER_TOKEN_COLUMNS.get(name)
        if column is not None and column.ndim is not None:
            if column.optional:
                _fill_missing(values, lengths, column.ndim)
            require_lengths(columns, name, lengths)
            per_token.append(name)
        elif [len(one) if type(one) is list or np.ndim(one) else None for one in values] == lengths:
            is_certain = column is not None or len(set(lengths)) > 1
            (per_token if is_certain else doubtful).append(name)
    return per_token, doubtful


def _fill_missing(values: list[Any], lengths: list[int], batch_ndim: int) -> None:
    """Give a row of plain text zeros, which say that no token of it belongs to an image."""
    for index, value in enumerate(values):
        if value is None:
            values[index] = np.zeros((lengths[index], *[0] * (batch_ndim - 2)), np.int64)


def _shifts(lengths: list[int], starts: dict[int, int], width: int, left: bool) -> list[int]:
    """How far each row's tokens move to the right, from the row as given to the batch."""
    return [
        (width - length if left else 0) - starts.get(row, 0) for row, length in enumerate(lengths)
    ]


def _can_stay_in_place(
    lengths: list[int], starts: dict[int, int], width: int, padder: Padder
) -> bool:
    """Whether the options allow every token to stay where it is, in rows that keep their width.

    A doubtful column can then be stacked as it is, which is right whatever it holds.
    """
    if any(_shifts(lengths, starts, width, padder.left)):
        return False
    if padder.strategy == "max_length":
        return padder.width(lengths, "input_ids") == width
    return padder.width([width], "input_ids") == width


def _trim_doubtful(
    columns: ColumnValues,
    doubtful: list[str],
    lengths: list[int],
    starts: dict[int, int],
    task: Task,
) -> list[str]:
    """The tokens must move, so decide which doubtful columns move with them. Return their names."""
    # With more than two axes it is an image, whose three channels match three tokens by chance.
    names = [name for name in doubtful if np.ndim(columns[name][0]) <= 2]
    if names and starts and task == "classification":
        raise ValueError(
            f"The rows are already padded, and column {names[0]!r} has the same length. It could "
            "hold a value for each token or a vector of features, so the rows cannot be padded in "
            "another way. Tokenize without padding."
        )
    for name in names:
        for row, start in starts.items():
            columns[name][row] = columns[name][row][start : start + lengths[row]]
    return names


def _answer_positions(columns: ColumnValues, shifts: list[int]) -> Arrays:
    """In question answering, positions count from the start of the row, so they move with it."""
    batch: Arrays = {}
    for name in ("start_positions", "end_positions"):
        if name in columns:
            positions = stack_column(name, columns[name])
            batch[name] = np.where(positions < 0, positions, (positions.T + shifts).T)
    return batch
