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
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset

from safepad.files.data.reading import Data
from safepad.read.preparation import Dropped, FileSplit, TrainerFailure
from safepad.read.run import TRAIN, Source
from safepad.report.errors import is_out_of_space
from safepad.rows.ragged import Ints

#: Less work than this does not repay a process, which datasets starts anew for every step.
_BYTES_A_PROCESS = 3_000_000
#: To see what the failing rows have in common, this many are compared with as many others.
_COMPARED = 200


@dataclass
class Trace:
    """What has become of one split. Rows are told by their place in it before any step."""

    batch_size: int
    #: The rows that are left.
    kept: Ints
    #: The length of every row before truncation, once it has token ids.
    lengths: Ints | None = None
    #: The prepared rows are no longer these rows one by one, as after packing.
    is_regrouped: bool = False
    #: The exception of each row on which a step failed.
    errors: dict[int, str] = field(default_factory=dict)

    def __deepcopy__(self, memo: object) -> "Trace":
        return self  # datasets copies a dataset to change its format or its columns.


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
        options |= {**self._options(), "batch_size": self.trace.batch_size}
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
        return {"writer_batch_size": self.trace.batch_size, "new_fingerprint": fingerprint}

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


def file_split(data: Data, trace: Trace) -> FileSplit:
    numbers = array("q", np.asarray(data.numbers)[_left(data, trace)].tobytes())
    return FileSplit(len(data.rows), data.misreadings, numbers, trace.is_regrouped)


def with_rows(source: Source, data: Data, trace: Trace) -> Source:
    """Dropped rows are left out, so that all checks number the others alike."""
    left = _left(data, trace)
    is_whole = len(left) == len(data.rows)
    return replace(source, unprepared=data.rows if is_whole else data.rows.select(left))


def _left(data: Data, trace: Trace) -> Ints:
    """If every row was dropped, the checks look at the file's rows to see why."""
    return trace.kept if len(trace.kept) else np.arange(len(data.rows))


def dropped_from(split: str, data: Data, trace: Trace) -> Dropped | None:
    gone = np.setdiff1d(np.arange(len(data.rows)), trace.kept)
    if not len(gone) or trace.lengths is None:
        return None
    needed = int(np.quantile(trace.lengths, 0.99, method="higher"))
    rows = np.asarray(data.numbers)[gone].tolist()
    return Dropped(split, rows, len(data.rows), int(trace.lengths[gone].min()), needed)


def failure_of(error: Exception, data: dict[str, Data], traces: dict[str, Trace]) -> TrainerFailure:
    split = next((name for name, trace in traces.items() if trace.errors), TRAIN)
    errors, rows = traces[split].errors, data[split].rows
    if not errors:
        return TrainerFailure(described(error), split, len(rows), [], [rows[0]], [])
    commonest = Counter(errors.values()).most_common(1)[0][0]
    failing = [row for row, text in errors.items() if text == commonest]
    passing = np.setdiff1d(np.arange(len(rows)), list(errors))
    return TrainerFailure(
        commonest,
        split,
        len(rows),
        [data[split].numbers[row] for row in dict.fromkeys([*failing[:1], *errors])],
        [rows[row] for row in failing[:_COMPARED]],
        [rows[row] for row in passing[:_COMPARED].tolist()],
    )
