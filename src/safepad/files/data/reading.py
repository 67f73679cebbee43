"""Reading `--data` into one dataset that has TRL's column names."""

import codecs
import sys
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import datasets

from safepad.files.data.cells import ID_COLUMNS, RowFault, checked_size, holds_conversations
from safepad.files.data.forms import Form, Hints, form_of
from safepad.files.data.origins import Origin, origins_of
from safepad.files.data.plain_loading import CONVERT, plain_misreading
from safepad.files.data.text_formats import Row
from safepad.files.data.unread_columns import MEDIA, lost_column, unread_columns
from safepad.read.preparation import Misreading
from safepad.report.console import listed
from safepad.report.errors import BadInput, blamed_on, is_out_of_space

#: The columns of this many rows decide what kind of rows a file holds.
_FIRST_ROWS = 50
_BYTES_A_BATCH, _ROWS_A_BATCH = 500_000, 1000
_TEXT = datasets.Value("string")
_FEATURES = {
    "text": _TEXT,
    "flag": datasets.Value("bool"),
    "ids": [datasets.Value("int64")],
    ("role", "content"): [{"role": _TEXT, "content": _TEXT}],
    ("from", "value"): [{"from": _TEXT, "value": _TEXT}],
}


@dataclass(frozen=True)
class DataFiles:
    """The data that a command was given, and what its options say about it."""

    #: Files, folders, glob patterns or datasets on the Hub.
    names: tuple[str, ...]
    split: str | None = None
    #: Each new name, with the column that gets it.
    renamed: Mapping[str, str] = field(default_factory=dict)
    text_column: str | None = None
    encoding: str | None = None

    def origins(self, split: str | None, scratch: Path) -> list[Origin]:
        with blamed_on("Cannot use --encoding", "Give a name that Python knows, such as cp1252."):
            encoding = codecs.lookup(self.encoding or "utf-8").name
        return [one for name in self.names for one in origins_of(name, split, encoding, scratch)]


@dataclass(frozen=True)
class Data:
    name: str
    form: Form
    #: On disk, in a folder of its own. It has only the columns that TRL reads.
    rows: datasets.Dataset
    #: The place of each row in the files, where blank rows count too.
    numbers: Sequence[int]
    #: This many rows can be held in memory at a time, also once they are tokenized.
    batch_size: int
    unread_columns: list[str]
    #: The file has images, audio or video, which are not in `rows`.
    has_media: bool
    misreadings: tuple[Misreading, ...]
    lost_column: Misreading | None


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder for the rows. If its disk fills up, the command ends with a message."""
    had_bars = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    with TemporaryDirectory(prefix="safepad-", ignore_cleanup_errors=True) as folder:
        try:
            yield Path(folder)
        except Exception as error:
            if not is_out_of_space(error):
                raise
            raise BadInput(
                f"There is no space left for the prepared rows in {Path(folder).parent}. Free "
                "some, or set TMPDIR to a folder on a larger disk."
            ) from error
        finally:
            (datasets.enable_progress_bars if had_bars else datasets.disable_progress_bars)()


def read_rows(files: DataFiles, count: int, as_chat: bool = True) -> list[Row]:
    """Up to `count` rows with TRL's column names, spread over the first thousand or more."""
    with scratch_folder() as scratch:
        rows = read_data(files, scratch, max(count, 1024), as_chat).rows
        count = min(count, len(rows))
        return [rows[step * len(rows) // count] for step in range(count)]


def read_data(
    files: DataFiles, scratch: Path, limit: int | None = None, as_chat: bool = True
) -> Data:
    """The first `limit` rows, or all. With `as_chat`, Alpaca rows become conversations."""
    hints = Hints(files.renamed, files.text_column, as_chat)
    return read_origins(files.origins(files.split, scratch), hints, scratch, limit)


def read_origins(origins: Sequence[Origin], hints: Hints, scratch: Path, limit: int | None) -> Data:
    """Only where all rows are read is it seen whether the user's run would get the same."""
    name = origins[0].name + (f" and {len(origins) - 1} more" if len(origins) > 1 else "")
    files = _Files(origins, hints, limit)
    if not files.forms:
        raise BadInput(f"{name} is empty. Give data with at least one row.")
    form, survey = files.forms[0][1], _survey(files)
    batch_size = min(max(_BYTES_A_BATCH * len(survey.numbers) // survey.size, 1), _ROWS_A_BATCH)
    with blamed_on(f"Cannot store the rows of {name}", "Give a column one type in all rows."):
        rows = _stored(files, survey.kinds, batch_size, scratch)
    unread = list(dict.fromkeys(files.unread))
    plain = None if limit else plain_misreading(origins, form, files.converted, scratch)
    return Data(
        name,
        form,
        rows,
        survey.numbers,
        batch_size,
        unread,
        files.has_media,
        tuple(filter(None, [plain, _needed_conversion(form, hints)])),
        lost_column(form, unread, islice(rows, _ROWS_A_BATCH)),
    )


class _Files:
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
class _Survey:
    numbers: "array[int]" = field(default_factory=lambda: array("q"))
    #: For each column, the kinds of its cells.
    kinds: dict[str, set[Any]] = field(default_factory=dict)
    #: In bytes.
    size: int = 0


def _survey(files: _Files) -> _Survey:
    """Look at every row before refusing any, so that one message names all that are unfit."""
    survey, are_turns = _Survey(), None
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
    """A key of `_FEATURES`, None for an empty cell, or "other"."""
    if not isinstance(cell, list):
        return {str: "text", bool: "flag", type(None): None}.get(type(cell), "other")
    if all(isinstance(turn, dict) and set(map(type, turn.values())) == {str} for turn in cell):
        keys = {frozenset(turn) for turn in cell}
        return next((one for one in _FEATURES if keys == {frozenset(one)}), "other")
    return "ids" if column in (*ID_COLUMNS, "seq_lengths") else "other"


def _feature(kinds: set[Any]) -> Any:
    kind, *others = kinds or {"text"}
    return _FEATURES[kind] if kind in _FEATURES and not others else datasets.Json()


def _stored(files: _Files, kinds: dict[str, set[Any]], batch_size: int, scratch: Path) -> Any:
    """Cells of mixed shapes are kept as JSON where datasets can do so, as its own loader does."""
    features = None
    if hasattr(datasets, "Json"):
        features = datasets.Features(
            {name: _feature(seen - {None}) for name, seen in kinds.items()}
        )

    def rows() -> Iterator[Row]:
        return ({name: row.get(name) for name in kinds} for row in files.converted() if row)

    return datasets.Dataset.from_generator(
        rows, features, mkdtemp(dir=scratch), writer_batch_size=batch_size
    )


def _needed_conversion(form: Form, hints: Hints) -> Misreading | None:
    if form.is_foreign and not form.missed:
        words = "TRL does not read rows of this format, so they were converted for this check."
        return Misreading("info", words, CONVERT)
    respelt = {old: new for new, old in form.renamed.items() if new not in hints.renamed}
    if respelt and hints.text_column is None:
        words = f"TRL does not know the columns {list(respelt)}, so this check renamed them."
        return Misreading("info", words, f"call dataset.rename_columns({respelt})")
    return None
