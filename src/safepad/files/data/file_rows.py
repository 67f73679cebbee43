"""Going through the rows of the files: to refuse those that are unfit, and to store them all."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import datasets

from safepad.files.data.cells import ID_COLUMNS, checked_size, holds_conversations
from safepad.files.data.forms import Form, Hints, form_of
from safepad.files.data.origins import Origin
from safepad.files.data.text_formats import Row, RowFault
from safepad.files.data.unread_columns import has_unweighted_answer, unread_columns
from safepad.report.console import listed
from safepad.report.errors import BadInput, blamed_on

_FIRST_ROWS = 50
_LABELS_IN_CSV = {"true": True, "false": False, "1": True, "0": False}
_BYTES_A_BATCH, _ROWS_A_BATCH = 500_000, 1000
_TEXT = datasets.Value("string")
_FEATURES = {
    "text": _TEXT,
    "flag": datasets.Value("bool"),
    "ids": [datasets.Value("int64")],
    ("content", "role"): [{"role": _TEXT, "content": _TEXT}],
}


class FileRows:
    """The rows of one file after another, as often as they are needed."""

    def __init__(self, origins: Sequence[Origin], hints: Hints, limit: int | None) -> None:
        self.origins, self._limit = origins, limit
        self.forms: dict[str, Form] = {}
        #: The columns of the files as they are written, and those of them that are not read.
        self.names: dict[str, None] = {}
        self.unread: dict[str, None] = {}
        for origin in origins:
            if sample := _sample_of(origin, limit):
                form = self.forms[origin.name] = form_of(sample, origin.name, hints)
                self.names |= dict.fromkeys(name for row in sample for name in row)
                self.unread |= dict.fromkeys(unread_columns(form, sample))
                if form.columns != self.form.columns:
                    raise BadInput(
                        f"{origin.name} holds {form.read_as}, but the data before it holds "
                        f"{self.form.read_as}. A trainer takes one kind of rows, so check them "
                        "apart."
                    )

    @property
    def form(self) -> Form:
        return next(iter(self.forms.values()))

    def __iter__(self) -> Iterator[tuple[Origin, int, Row | RowFault]]:
        """Each row with its file and its place there. A blank row is {}."""
        filled = 0
        for origin in self.origins:
            for place, row in enumerate(_rows_of(origin)):
                yield origin, place, row
                filled += bool(row)
                if filled == self._limit:
                    return

    def read(self, origin: Origin, row: Row | RowFault) -> Row:
        """The row in TRL's columns. Raises `RowFault`."""
        if isinstance(row, RowFault):
            raise row
        form = self.forms[origin.name]
        row = form.read(row)
        if "label" in form.columns:
            label = row.get("label")
            # Elsewhere "false" stays text in the user's run, and TRL takes any text for true.
            if not isinstance(label, str) or origin.builder == "csv":
                row["label"] = _LABELS_IN_CSV.get(str(label).lower(), label)
        return row

    def converted(self) -> Iterator[Row]:
        return (self.read(origin, row) if row else {} for origin, _, row in self)


def _rows_of(origin: Origin) -> Iterator[Row | RowFault]:
    with blamed_on(f"Cannot read {origin.name}", "Save it again, as UTF-8."):
        yield from origin.rows()


def _sample_of(origin: Origin, limit: int | None) -> list[Row]:
    """The first rows, and each later one that is the first to fill a column."""
    sample: list[Row] = []
    seen: set[str] = set()
    for row in islice((row for row in _rows_of(origin) if row and isinstance(row, dict)), limit):
        filled = {name for name, cell in row.items() if cell not in (None, "", [])}
        if len(sample) < _FIRST_ROWS or not filled <= seen:
            sample.append(row)
            seen |= filled
        elif "input_ids" in seen:  # No other column can change how these rows are read.
            break
    return sample


@dataclass
class Survey:
    numbers: "array[int]" = field(default_factory=lambda: array("q"))
    #: The rows with an answer that is marked as not to be trained on.
    unweighted: "array[int]" = field(default_factory=lambda: array("q"))
    #: For each column, the kinds of its cells.
    kinds: dict[str, set[Any]] = field(default_factory=dict)
    #: In bytes.
    size: int = 0

    @property
    def batch_size(self) -> int:
        return min(max(_BYTES_A_BATCH * len(self.numbers) // self.size, 1), _ROWS_A_BATCH)


def surveyed(files: FileRows) -> Survey:
    """Look at every row before refusing any, so that one message names all that are unfit."""
    survey, are_turns = Survey(), None
    firsts: dict[str, str] = {}
    unfit: dict[str, dict[int, str]] = {}
    for number, (origin, place, written) in enumerate(files):
        if not written:
            continue
        survey.numbers.append(number)
        try:
            row, columns = files.read(origin, written), files.form.columns
            if are_turns is None:
                are_turns = holds_conversations(row, columns)
            survey.size += checked_size(row, columns, are_turns)
        except RowFault as fault:
            line = fault.line and f"line {fault.line}"
            firsts.setdefault(fault.remedy, f"{origin.name}: {line or f'row {place}'} {fault.what}")
            unfit.setdefault(fault.remedy, {})[number] = line or str(number)
            continue
        if are_turns and has_unweighted_answer(row, columns):
            survey.unweighted.append(number)
        for column, cell in row.items():
            survey.kinds.setdefault(column, set()).add(_kind_of(column, cell))
    if unfit:
        total = len(survey.numbers)
        sentences = [_refusal(firsts[one], [*unfit[one].values()], one, total) for one in unfit]
        raise BadInput(" ".join(sentences), [row for rows in unfit.values() for row in rows])
    return survey


def _refusal(first: str, rows: list[str], remedy: str, total: int) -> str:
    alike = f" {len(rows):,} of {total:,} rows are like that: {listed(rows)}." if rows[1:] else ""
    dropping = f", or drop {'them' if rows[1:] else 'the row'}" if len(rows) <= total / 2 else ""
    return f"{first}.{alike} {remedy}{dropping}."


def _kind_of(column: str, cell: Any) -> Any:
    """None for an empty cell. A kind that is not in `_FEATURES` is stored as JSON."""
    if not isinstance(cell, list):
        return {str: "text", bool: "flag", type(None): None}.get(type(cell), "other")
    if column in (*ID_COLUMNS, "seq_lengths") and (not cell or isinstance(cell[0], int)):
        return "ids"
    if all(isinstance(turn, dict) and set(map(type, turn.values())) == {str} for turn in cell):
        keys = {tuple(sorted(turn)) for turn in cell}
        return keys.pop() if len(keys) == 1 else "other"
    return "other"


def _feature(kinds: set[Any]) -> Any:
    kind, *others = kinds or {"text"}
    return _FEATURES[kind] if kind in _FEATURES and not others else datasets.Json()


def stored(files: FileRows, survey: Survey, scratch: Path) -> Any:
    """Cells of mixed shapes are kept as JSON where datasets can do so, as its own loader does."""
    features, kinds = None, survey.kinds
    if hasattr(datasets, "Json"):
        features = datasets.Features(
            {name: _feature(seen - {None}) for name, seen in kinds.items()}
        )

    def rows() -> Iterator[Row]:
        return ({name: row.get(name) for name in kinds} for row in files.converted() if row)

    return datasets.Dataset.from_generator(
        rows, features, mkdtemp(dir=scratch), writer_batch_size=survey.batch_size
    )
