"""Watching the `map` and `filter` steps with which a trainer prepares its rows.

A trainer keeps only the end result. The steps also show how long each row was before it was cut,
which rows were dropped, and on which row it failed. TRL passes them no `writer_batch_size`, so
this is also the only place to bound their memory.
"""

import ctypes
import os
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, partialmethod
from pathlib import Path
from typing import Any
from unittest.mock import patch

import datasets
import numpy as np
import numpy.typing as npt
import pyarrow.compute as pc
from datasets import Dataset

from safepad.read.preparation import Dropped
from safepad.rows.tally import EXAMPLES

_MAP, _FILTER = Dataset.map, Dataset.filter
_BYTES_A_BATCH, _ROWS_A_BATCH = 500_000, 1000
#: If a batch holds fewer rows than this, each of them takes tens of megabytes to tokenize.
_FEW_ROWS = 5
#: Less work than this does not repay a process, which datasets starts anew for every step.
_BYTES_A_PROCESS = 3_000_000
#: From this size, the steps take long enough to show a progress bar.
_SLOW_BYTES = 1_000_000


class RowFailed(Exception):
    """Its arguments are the split, the row's number and the error's text."""


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.600}".removesuffix(": ")


def processes_for(rows: Dataset) -> int | None:
    """The `num_proc` with which to prepare `rows` on this machine."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    count = min(cores, len(rows), rows.data.nbytes // _BYTES_A_PROCESS)
    return count if count > 1 else None


class MapSteps:
    def __init__(self, splits: dict[str, Dataset]) -> None:
        """Each of `splits` must be on disk in a folder of its own, where its steps will be too."""
        self._names = {_folder(rows): name for name, rows in splits.items()}
        widest = max(rows.data.nbytes // len(rows) for rows in splits.values())
        self._batch_size = min(max(_BYTES_A_BATCH // max(widest, 1), 1), _ROWS_A_BATCH)
        self._is_slow = any(rows.data.nbytes > _SLOW_BYTES for rows in splits.values())
        #: For each split, the length of every row before truncation.
        self.lengths: dict[str, npt.NDArray[np.int64]] = {}
        self.dropped: list[Dropped] = []
        #: What to hand to the trainer.
        self.splits = {name: self._measured(rows) for name, rows in splits.items()}

    @contextmanager
    def watching(self) -> Iterator[None]:
        def as_method(step: Callable[..., Dataset]) -> Any:
            return partialmethod(lambda rows, *args, **options: step(rows, *args, **options))

        steps = {"map": self._map, "filter": self._filter, "shuffle": _in_order}
        had_bars = datasets.is_progress_bar_enabled()
        if not (self._is_slow and sys.stderr.isatty()):
            datasets.disable_progress_bars()
        try:
            with patch.multiple(Dataset, **{name: as_method(one) for name, one in steps.items()}):
                yield
        finally:
            if had_bars:
                datasets.enable_progress_bars()

    def dropped_all(self, split: str) -> bool:
        return any(one.split == split and one.count == one.total for one in self.dropped)

    def _map(self, rows: Dataset, function: Any = None, **options: Any) -> Dataset:
        if function is not None and not options.get("batched") and not options.get("with_indices"):
            function = partial(_on_row, self._split_of(rows), function)
            options["with_indices"] = True
            if self._batch_size < _FEW_ROWS:
                function = partial(_after_returning_memory, function)
        return self._measured(_MAP(rows, function, **{**options, **self._options(options)}))

    def _filter(self, rows: Dataset, function: Any, **options: Any) -> Dataset:
        options |= {**self._options(options), "batch_size": self._batch_size}
        kept, split = _FILTER(rows, function, **options), self._split_of(rows)
        if len(kept) == len(rows):
            return rows  # Without an index mapping, it is faster to read.
        gone = np.setdiff1d(np.arange(len(rows)), kept._indices.column(0).to_numpy())
        lengths = self.lengths.get(split, np.zeros(len(rows), np.int64))
        needed = int(np.quantile(lengths, 0.99, method="higher"))
        examples = tuple(gone[:EXAMPLES].tolist())
        shortest = int(lengths[gone].min())
        self.dropped.append(Dropped(split, len(gone), len(rows), examples, shortest, needed))
        return kept

    def _options(self, given: dict[str, Any]) -> dict[str, Any]:
        # Nothing is cached for later, so hashing the tokenizer for a fingerprint is lost time.
        fingerprint = given.get("new_fingerprint") or uuid.uuid4().hex[:16]
        return {"writer_batch_size": self._batch_size, "new_fingerprint": fingerprint}

    def _measured(self, rows: Dataset) -> Dataset:
        """When a split first has token ids, note their lengths and add them as a column."""
        names = [name for name in rows.column_names if name.endswith("_ids")]
        if not names or self._split_of(rows) in self.lengths:
            return rows
        prompt, answers = np.zeros((2, len(rows)), np.int64)
        for name in names:
            lengths = pc.list_value_length(rows.data.column(name)).to_numpy()
            side = prompt if name.startswith("prompt") else answers
            np.maximum(side, lengths, out=side)
        self.lengths[self._split_of(rows)] = prompt + answers
        return rows.add_column("uncut_length", prompt + answers)

    def _split_of(self, rows: Dataset) -> str:
        return self._names.get(_folder(rows), "")


def _folder(rows: Dataset) -> Path | None:
    return Path(rows.cache_files[0]["filename"]).parent if rows.cache_files else None


def _in_order(rows: Dataset, *_: Any, **__: Any) -> Dataset:
    """Stands in for `shuffle`, so that a finding names a row by its place in the file."""
    return rows


def _on_row(split: str, function: Callable[..., Any], row: Any, number: int, **options: Any) -> Any:
    try:
        return function(row, **options)
    except Exception as error:
        raise RowFailed(split, number, described(error)) from None


def _after_returning_memory(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """glibc keeps much of what tokenizing a very long row has freed, and that adds up."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
    return function(*arguments, **options)
