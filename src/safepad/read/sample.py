"""What the run's own collator makes of some of the run's own rows."""

from __future__ import annotations

import copy
import pickle
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

from safepad.model.late import datasets
from safepad.read.budget import Budget
from safepad.read.child import portable
from safepad.read.isolation import isolated, skip_if_caused_by_fork
from safepad.read.run import Source
from safepad.report.errors import Unavailable
from safepad.rows.attention_masks import keeps_documents_apart
from safepad.rows.layouts import TOKEN_COLUMNS, Columns, column_names, token_columns
from safepad.rows.ragged import Ragged
from safepad.rows.schema import LOSS_MASKS
from safepad.rows.settings import Settings

_MAX_FAILURES = 16


@dataclass(frozen=True)
class Batch:
    index: list[int]
    #: The dataset's own token columns of these rows.
    stored: Columns
    #: The names of the batch's columns, and those of them that hold tokens.
    names: list[str]
    collated: Columns
    #: Every key of the rows that the collator got. Empty for a live batch.
    row_names: tuple[str, ...] = ()
    #: Its attention mask keeps packed documents apart, so `repair` must not edit that mask.
    has_packing_mask: bool = False
    #: All that the collator returned. Only a sample's first batch keeps it, and only if it pickles.
    whole: Mapping[str, Any] | None = None

    @staticmethod
    def of(index: list[int], stored: Columns, made: Any, row_names: tuple[str, ...] = ()) -> Batch:
        """`made` is what the collator returned."""
        names = column_names(made)
        packs = "attention_mask" in names and keeps_documents_apart(made["attention_mask"])
        whole = dict(made) if isinstance(made, Mapping) else None
        return Batch(index, stored, names, token_columns(made), row_names, packs, whole)


@dataclass(frozen=True)
class Failure:
    index: list[int]
    #: "Reading" or "Collating".
    stage: str
    error: Exception

    @property
    def blames_pad(self) -> bool:
        signs = ("does not have a padding token", "pad token", "padding_value")
        return any(sign in str(self.error) for sign in signs)


@dataclass(frozen=True)
class Sample:
    batches: tuple[Batch, ...] = ()
    failures: tuple[Failure, ...] = ()
    #: How many rows were asked for, those that failed included.
    tried: int = 0
    #: Why reading had to be given up after these rows, if it had to.
    interrupted: str | None = None


def stored_names(source: Source, settings: Settings) -> list[str]:
    """The token columns that reach the collator, and the loss masks that the trainer dropped."""
    names = [name for name in source.dataset.format["columns"] if name in TOKEN_COLUMNS]
    if source.original is not None:
        names += [m for m in LOSS_MASKS if m in source.original.column_names and m not in names]
    return [n for n in names if n != "completion_mask" or not settings.ignores_completion_mask]


def take_sample(
    source: Source,
    settings: Settings,
    order: list[int],
    at_least: int,
    reply_header: tuple[int, ...] = (),
) -> Sample:
    """Collate the rows `order` in batches of the run's size, until the budget runs out.

    Raises `Unavailable` if no row can be read without a risk to the run.
    """
    parts: list[Sample] = []
    interrupted = None
    budget = Budget(at_least, reply_header)
    reading = isolated(source, lambda own: _parts(own, settings, order, budget))
    try:
        with closing(reading):
            for part in reading:
                parts.append(part)
    except Unavailable as reason:
        interrupted = str(reason)
    batches = tuple(batch for part in parts for batch in part.batches)
    failures = tuple(failure for part in parts for failure in part.failures)
    if interrupted is not None and not batches:
        raise Unavailable(interrupted)
    return Sample(batches, failures, sum(part.tried for part in parts), interrupted)


def _parts(
    source: Source, settings: Settings, order: list[int], budget: Budget
) -> Iterator[Sample]:
    """A sample of one batch at a time, so that a row that hangs does not cost the earlier ones."""
    size, failed, has_made_a_batch = source.batch_size, 0, False
    for begin in range(0, len(order), size):
        group = order[begin : begin + size]
        if len(group) < size and begin and len(order) < len(source.dataset):
            return  # The run makes no batch this small.
        rows, failures = _read_rows(source.dataset, group, budget)
        tried = len(rows) + len(failures)
        try:
            part = _collated(source, settings, rows, budget) if rows else Sample()
        except Exception as error:
            skip_if_caused_by_fork(error, of_every_row=True)  # The rows may be tensors on a GPU.
            raise
        failures += part.failures
        # Where rows fail only together, each of them was read and collated here.
        alone = [failure for failure in failures if len(failure.index) == 1]
        for failure in alone:
            skip_if_caused_by_fork(failure.error, of_every_row=not begin and len(alone) == tried)
        batches = tuple(_sendable(batch, is_first=not has_made_a_batch) for batch in part.batches)
        yield Sample(batches, tuple(replace(f, error=portable(f.error)) for f in failures), tried)
        failed, has_made_a_batch = failed + len(failures), has_made_a_batch or bool(batches)
        if budget.has_enough or failed >= _MAX_FAILURES:
            return


def _sendable(batch: Batch, *, is_first: bool) -> Batch:
    if is_first:
        with suppress(Exception):
            pickle.dumps(batch.whole)
            return batch
    return replace(batch, whole=None)


def _read_rows(
    dataset: Any, group: list[int], budget: Budget
) -> tuple[dict[int, Any], list[Failure]]:
    rows, failures = {}, []
    fetch = (
        None if isinstance(dataset, datasets.Dataset) else getattr(dataset, "__getitems__", None)
    )
    for index in group:
        try:
            rows[index] = fetch([index])[0] if fetch else dataset[index]
        except Exception as error:
            failures.append(Failure([index], "Reading", error))
        budget.count_row(rows.get(index))
        if budget.has_run_out:
            break
    return rows, failures


def _collated(source: Source, settings: Settings, read: dict[int, Any], budget: Budget) -> Sample:
    index, rows, collator = list(read), list(read.values()), source.collator
    stored = _stored_columns(source, settings, index, rows)
    row_names = tuple(rows[0]) if isinstance(rows[0], Mapping) else ()
    if collator is None:
        budget.count_batch(None, stored)
        return Sample((Batch(index, stored, column_names(rows[0]), stored, row_names),))
    try:
        batch = collator([_editable(row) for row in rows])
    except Exception as error:
        return Sample(failures=tuple(_failures(source, read, error, budget)))
    read_batch = Batch.of(index, stored, batch, row_names)
    budget.count_batch(batch, read_batch.collated)
    return Sample((read_batch,))


def _failures(
    source: Source, read: dict[int, Any], error: Exception, budget: Budget
) -> list[Failure]:
    """The rows that fail by themselves, or else the batch, if the run could make such a one."""
    assert source.collator is not None
    alone, size = [], min(source.batch_size, len(source.dataset))
    for index, row in read.items():
        try:
            source.collator([_editable(row) for _ in range(size)])
        except Exception as own_error:
            alone.append(Failure([index], "Collating", own_error))
        if budget.is_out_of_time:
            break
    is_the_runs = len(read) == size and not source.may_skip_rows
    return alone if alone or not is_the_runs else [Failure(list(read), "Collating", error)]


def _editable(row: Any) -> Any:
    """Collators pop keys and extend lists, and a row is collated again after a failure."""
    if not isinstance(row, MutableMapping):
        return list(row) if type(row) is list else row
    twin = copy.copy(row)
    twin.update({name: list(value) for name, value in row.items() if type(value) is list})
    return twin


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
