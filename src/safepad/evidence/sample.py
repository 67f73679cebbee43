"""What the run's own collator makes of some of the run's own rows."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from safepad.core.late import datasets
from safepad.core.run import Source
from safepad.core.schema import LOSS_MASKS
from safepad.core.settings import Settings
from safepad.rows.layouts import TOKEN_COLUMNS, Columns, column_names, token_columns
from safepad.rows.ragged import Ragged
from safepad.sources.isolation import collator_copy, dataset_copy, undisturbed

MAX_ROWS = 512
MAX_TOKENS = 50_000
_MIN_ROWS = 32
_MAX_FAILURES = 16


class Uncopyable(Exception):
    """The collator cannot be tried without the run noticing."""


@dataclass(frozen=True)
class Batch:
    index: list[int]
    #: The dataset's own token columns of these rows.
    stored: Columns
    #: The names of the batch's columns, and those of them that hold tokens.
    names: list[str]
    collated: Columns


@dataclass(frozen=True)
class Failure:
    index: list[int]
    stage: str
    error: Exception


@dataclass(frozen=True)
class Sample:
    batches: tuple[Batch, ...] = ()
    failures: tuple[Failure, ...] = ()
    #: How many rows were asked for, those that failed included.
    tried: int = 0


@dataclass
class _Draft:
    batches: list[Batch] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    tried: int = 0


def choose_rows(size: int, nominated: list[int]) -> list[int]:
    """`nominated`, the first and the last row, then others in an order that stays well spread."""
    generator = np.random.default_rng(0)
    spread = generator.choice(size, min(size, MAX_ROWS), replace=False).tolist()
    return list(dict.fromkeys([*nominated, 0, size - 1, *spread]))[: max(MAX_ROWS, len(nominated))]


def stored_names(source: Source, settings: Settings) -> list[str]:
    """The token columns that reach the collator, and the loss masks that the trainer dropped."""
    names = [name for name in source.dataset.format["columns"] if name in TOKEN_COLUMNS]
    if source.original is not None:
        names += [m for m in LOSS_MASKS if m in source.original.column_names and m not in names]
    return [n for n in names if n != "completion_mask" or not settings.ignores_completion_mask]


def take_sample(source: Source, settings: Settings, order: list[int], at_least: int) -> Sample:
    """Collate the rows `order` in batches of the run's size, until the token budget is spent."""
    try:
        collator = collator_copy(source.collator)
    except Exception as error:
        raise Uncopyable(f"the collator cannot be copied ({error})") from error
    sample, tokens = _Draft(), 0
    with undisturbed(source.dataset, collator):
        for index, rows in _groups(source, order, sample):
            stored = _stored_columns(source, settings, index, rows)
            if collator is None:
                sample.batches.append(Batch(index, stored, column_names(rows[0]), stored))
            else:
                _collate(collator, source, index, rows, stored, sample)
            if sample.batches:
                columns = sample.batches[-1].collated.values()
                tokens += max((len(column.values) for column in columns), default=10_000)
            enough = tokens > MAX_TOKENS and sample.tried >= max(at_least, _MIN_ROWS)
            if enough or len(sample.failures) >= _MAX_FAILURES:
                break
    return Sample(tuple(sample.batches), tuple(sample.failures), sample.tried)


def _groups(source: Source, order: list[int], sample: _Draft) -> Iterator[tuple[list[int], Any]]:
    dataset, size = dataset_copy(source.dataset), source.batch_size
    for begin in range(0, len(order), size):
        group = order[begin : begin + size]
        if len(group) < size and begin and (source.drop_last or len(order) < len(dataset)):
            return  # The run makes no batch this small.
        sample.tried += len(group)
        rows = {}
        for index in group:
            try:
                rows[index] = _read(dataset, index)
            except Exception as error:
                sample.failures.append(Failure([index], "Reading", error))
        if rows:
            yield list(rows), list(rows.values())


def _read(dataset: Any, index: int) -> Any:
    if isinstance(dataset, datasets.Dataset):
        return dataset[index]
    # Collators pop from rows and extend their lists, and these rows may be the dataset's own.
    fetch = getattr(dataset, "__getitems__", None)
    return _detached(fetch([index])[0] if fetch else dataset[index])


def _detached(row: Any) -> Any:
    if type(row) is dict:
        return {name: _detached(value) for name, value in row.items()}
    if isinstance(row, list) and row and type(row[0]) is int:
        return list(row)
    return copy.deepcopy(row)


def _stored_columns(source: Source, settings: Settings, index: list[int], rows: Any) -> Columns:
    if not all(isinstance(row, Mapping) for row in rows):
        found = Ragged.of(rows)
        return {} if found is None else {"input_ids": found}
    columns = {name: [row.get(name) for row in rows] for name in rows[0] if name in TOKEN_COLUMNS}
    if source.original is not None:
        dropped = [name for name in stored_names(source, settings) if name not in columns]
        if dropped:
            columns.update(source.original.with_format(None, columns=dropped)[index])
    if settings.ignores_completion_mask:
        columns.pop("completion_mask", None)
    return token_columns(columns)


def _collate(
    collator: Any, source: Source, index: list[int], rows: Any, stored: Columns, sample: _Draft
) -> None:
    try:
        batch = collator(_detached_all(rows))
    except Exception as error:
        alone = []
        for one, row in zip(index, rows, strict=True):
            try:
                collator(_detached_all([row] * len(rows)))
            except Exception as own_error:
                alone.append(Failure([one], "Collating", own_error))
        if alone or not source.own_batching:
            sample.failures += alone or [Failure(index, "Collating", error)]
        return
    sample.batches.append(Batch(index, stored, column_names(batch), token_columns(batch)))


def _detached_all(rows: list[Any]) -> list[Any]:
    return [_detached(row) for row in rows]


def needs_pad(source: Source) -> bool:
    """Whether the collator refuses rows for want of a pad token, going by two made-up ones."""
    rows = [{"input_ids": [1] * length, "attention_mask": [1] * length} for length in (2, 3)]
    try:
        collator = collator_copy(source.collator)
        with undisturbed(collator):
            collator(rows)
    except Exception as error:
        return blames_pad(error)
    return False


def blames_pad(error: Exception) -> bool:
    text = str(error)
    return "does not have a padding token" in text or "pad token" in text or "padding_value" in text
