"""A dataset that keeps track of its rows while a trainer prepares them.

A trainer keeps only the end result. Its `map` and `filter` steps also show how long each row was
before it was cut, which rows were dropped, and on which rows it fails. TRL passes them no
`writer_batch_size`, so this is also the only place to bound their memory.
"""

import os
import sys
import uuid
from array import array
from collections import Counter
from typing import Any

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset

from safepad.files.data.reading import Data
from safepad.read.preparation import Dropped, FileSplit, TrainerFailure
from safepad.report.errors import is_out_of_space
from safepad.rows.ragged import Ints

#: Less work than this does not repay a process, which datasets starts anew for every step.
_BYTES_A_PROCESS = 3_000_000
#: To see what the failing rows have in common, this many are compared with as many others.
_COMPARED = 200


class Trace:
    """What has become of one split. Rows are told by their place in it before any step."""

    def __init__(self, split: str, data: Data) -> None:
        self.split, self.data = split, data
        self._all = np.arange(len(data.rows))
        #: The rows that are left.
        self.kept: Ints = self._all
        #: The length of every row before truncation, once it has token ids.
        self.lengths: Ints | None = None
        #: The prepared rows are no longer these rows one by one, as after packing.
        self.is_regrouped = False
        #: The exception of each row on which a step failed.
        self.errors: dict[int, str] = {}

    def __deepcopy__(self, memo: object) -> "Trace":
        return self  # datasets copies a dataset to change its format or its columns.

    def unprepared(self) -> Dataset:
        """Dropped rows are left out, so that all checks number the others alike."""
        rows = self.data.rows
        return rows.select(self.kept) if 0 < len(self.kept) < len(rows) else rows

    def file_split(self) -> FileSplit:
        """If every row was dropped, the checks look at the file's rows to see why."""
        numbers = array("q", self._in_files(self.kept if len(self.kept) else self._all).tobytes())
        return FileSplit(len(self._all), self.data.misreadings, numbers, self.is_regrouped)

    def dropped(self) -> Dropped | None:
        gone = np.setdiff1d(self._all, self.kept)
        if not len(gone) or self.lengths is None:
            return None
        needed = int(np.quantile(self.lengths, 0.99, method="higher"))
        shortest = int(self.lengths[gone].min())
        return Dropped(self.split, self._in_files(gone).tolist(), len(self._all), shortest, needed)

    def failure(self, error: Exception) -> TrainerFailure:
        errors, rows = self.errors, self.data.rows
        if not errors:
            return TrainerFailure(described(error), self.split, len(rows), [], [rows[0]], [])
        commonest = Counter(errors.values()).most_common(1)[0][0]
        failing = [row for row, text in errors.items() if text == commonest]
        passing = np.setdiff1d(self._all, list(errors))
        return TrainerFailure(
            commonest,
            self.split,
            len(rows),
            [self.data.numbers[row] for row in dict.fromkeys([*failing[:1], *errors])],
            [rows[row] for row in failing[:_COMPARED]],
            [rows[row] for row in passing[:_COMPARED].tolist()],
        )

    def _in_files(self, rows: Ints) -> Ints:
        return np.asarray(self.data.numbers)[rows]


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.600}".removesuffix(": ")


def processes_for(rows: Dataset) -> int | None:
    """The `num_proc` with which to prepare `rows` on this machine."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    count = min(cores, len(rows), rows.data.nbytes // _BYTES_A_PROCESS)
    return count if count > 1 else None


class TracedRows(Dataset):  # type: ignore[misc]
    trace: Trace

    def map(self, function: Any = None, **options: Any) -> Dataset:
        try:
            mapped = untraced(self).map(function, **{**options, **self._options()})
        except Exception as error:
            if not options.get("batched") and not is_out_of_space(error):
                self._find_failing_rows(function, options.get("fn_kwargs") or {})
            raise
        is_packing = "seq_lengths" in set(mapped.column_names) - set(self.column_names)
        self.trace.is_regrouped |= is_packing or len(mapped) != len(self)
        return traced(mapped, self.trace)

    def filter(self, function: Any, **options: Any) -> Dataset:
        options |= {**self._options(), "batch_size": self.trace.data.batch_size}
        left = untraced(self).filter(function, **options)
        if len(left) == len(self):
            return self  # Without an index mapping, it is faster to read.
        if not self.trace.is_regrouped:
            self.trace.kept = self.trace.kept[left._indices.column(0).to_numpy().astype(np.int64)]
        return traced(left, self.trace)

    def shuffle(self, *_: Any, **__: Any) -> Dataset:
        """The order does not matter to a check, and findings name rows by their place."""
        return self

    def _options(self) -> dict[str, Any]:
        # Nothing is cached for later, so hashing the tokenizer for a fingerprint is lost time.
        fingerprint = uuid.uuid4().hex[:16]
        return {"writer_batch_size": self.trace.data.batch_size, "new_fingerprint": fingerprint}

    def _find_failing_rows(self, function: Any, options: dict[str, Any]) -> None:
        if self.trace.is_regrouped:
            return
        for number, row in zip(self.trace.kept.tolist(), self, strict=True):
            try:
                function(row, **options)
            except Exception as error:
                self.trace.errors[number] = sys.intern(described(error))


def traced(rows: Dataset, trace: Trace) -> TracedRows:
    """When `rows` first have token ids, their lengths are noted, and added as a column."""
    names = [name for name in rows.column_names if name.endswith("_ids")]
    if names and trace.lengths is None:
        prompt, answers = np.zeros((2, len(rows)), np.int64)
        for name in names:
            lengths = pc.list_value_length(rows.data.column(name)).to_numpy()
            side = prompt if name.startswith("prompt") else answers
            np.maximum(side, lengths, out=side)
        trace.lengths = prompt + answers
        rows = rows.add_column("uncut_length", trace.lengths)
    twin: TracedRows = TracedRows.__new__(TracedRows)
    twin.__dict__ = {**vars(rows), "trace": trace}
    return twin


def untraced(rows: Any) -> Any:
    """The same rows as a plain `Dataset`. Anything else is returned as it is."""
    if not isinstance(rows, TracedRows):
        return rows
    twin = Dataset.__new__(Dataset)
    twin.__dict__ = {key: value for key, value in vars(rows).items() if key != "trace"}
    return twin
