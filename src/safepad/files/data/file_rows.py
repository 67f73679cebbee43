"""Going through the rows of the files: to refuse those that are unfit, and to store them all."""

import sys
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import datasets

from safepad.files.data.cells import ID_COLUMNS, RowFault, checked_size, holds_conversations
from safepad.files.data.forms import Form, Hints, form_of
from safepad.files.data.origins import Origin
from safepad.files.data.text_formats import Row
from safepad.files.data.unread_columns import MEDIA, unread_columns
from safepad.report.console import listed
from safepad.report.errors import BadInput, blamed_on

#: The columns of this many rows decide what kind of rows a file holds.
_FIRST_ROWS = 50
_BYTES_A_BATCH, _ROWS_A_BATCH = 500_000, 1000
_TEXT = datasets.Value("string")
_FEATURES = {
    "text": _TEXT,
    "flag": datasets.Value("bool"),
    "ids": [datasets.Value("int64")],
    ("content", "role"): [{"role": _TEXT, "content": _TEXT}],
    ("from", "value"): [{"from": _TEXT, "value": _TEXT}],
}


class FileRows:
    """The rows of one file after another, as often as they are needed."""

    def __init__(self, origins: Sequence[Origin], hints: Hints, limit: int | None) -> None:
        self.forms: list[tuple[Origin, Form]] = []
        self.unread: list[str] = []
        self.has_media, self._limit = False, limit or sys.maxsize
        for origin in origins:
            if first_rows := list(islice(filter(None, _rows_of(origin)), _FIRST_ROWS)):
                form = form_of(first_rows, origin.name, hints)
                self.forms.append((origin, form))
                self.unread += unread_columns(form, first_rows)
                self.has_media |= not MEDIA.isdisjoint(first_rows[0])
                if form.columns != (first := self.forms[0][1]).columns:
                    raise BadInput(
                        f"{origin.name} holds {form.read_as}, but the data before it holds "
                        f"{first.read_as}. A trainer takes one kind of rows, so check them apart."
                    )

    def __iter__(self) -> Iterator[tuple[str, int, Form, Row]]:
        """Each row with its file's name, its place there, and its form. A blank row is {}."""
        left = self._limit
        for origin, form in self.forms:
            for place, row in enumerate(_rows_of(origin)):
                yield origin.name, place, form, row
                if not (left := left - bool(row)):
                    return

    def converted(self) -> Iterator[Row]:
        return (row and form.read(row) for _, _, form, row in self)


def _rows_of(origin: Origin) -> Iterator[Row]:
    with blamed_on(f"Cannot read {origin.name}", "Save it again, as UTF-8."):
        yield from origin.rows()


@dataclass
class Survey:
    numbers: "array[int]" = field(default_factory=lambda: array("q"))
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
    faults: dict[str, tuple[str, list[int]]] = {}
    for number, (name, place, form, row) in enumerate(files):
        if not row:
            continue
        survey.numbers.append(number)
        try:
            row = form.read(row)
            if are_turns is None and all(row.get(one) is not None for one in form.columns):
                are_turns = holds_conversations(row, form.columns)
            survey.size += checked_size(row, form.columns, bool(are_turns))
        except RowFault as fault:
            what, remedy = fault.args
            faults.setdefault(remedy, (f"{name}: row {place} {what}", []))[1].append(number)
            continue
        for column, cell in row.items():
            survey.kinds.setdefault(column, set()).add(_kind_of(column, cell))
    if faults:
        total = len(survey.numbers)
        sentences = [_refusal(*fault, remedy, total) for remedy, fault in faults.items()]
        raise BadInput(" ".join(sentences), [row for _, rows in faults.values() for row in rows])
    return survey


def _refusal(first: str, rows: list[int], remedy: str, total: int) -> str:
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
