"""What a trainer did with the rows of the files, told by the rows' numbers there."""

from array import array
from collections import Counter
from dataclasses import replace

import numpy as np

from safepad.files.data.reading import Data
from safepad.files.jobs.traced_rows import Trace, described
from safepad.read.preparation import Dropped, FileSplit, TrainerFailure
from safepad.read.run import TRAIN, Source
from safepad.rows.ragged import Ints

#: To see what the failing rows have in common, this many are compared with as many others.
_COMPARED = 200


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
        [data[split].numbers[row] for row in errors],
        [rows[row] for row in failing[:_COMPARED]],
        [rows[row] for row in passing[:_COMPARED].tolist()],
    )
