"""Reading `--data` into one dataset that has TRL's column names."""

import codecs
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import datasets

from safepad.files.data.cells import checked_size, empty_cell, holds_conversations
from safepad.files.data.forms import Form, Hints, form_of
from safepad.files.data.origins import Origin, origins_of
from safepad.files.data.store import stored
from safepad.files.data.text_formats import Row
from safepad.report.errors import BadInput, blamed_on, is_out_of_space

#: The columns of this many rows decide what kind of rows a file holds.
_FIRST_ROWS = 20
_MEDIA = {"image", "images", "audio", "audios", "video", "videos"}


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
    #: On disk, in a folder of its own. It has only the columns that TRL reads.
    rows: datasets.Dataset
    #: The columns that hold each row's text or ids.
    columns: tuple[str, ...]
    #: What kind of rows these are, in a few words.
    read_as: str
    #: The file has images, audio or video, which are not in `rows`.
    has_media: bool


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder for the rows. If its disk fills up, the command ends with a message."""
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


def read_data(
    files: DataFiles, scratch: Path, limit: int | None = None, as_chat: bool = True
) -> Data:
    """The first `limit` rows, or all. With `as_chat`, Alpaca rows become conversations."""
    hints = Hints(files.renamed, files.text_column, as_chat)
    return read_origins(files.origins(files.split, scratch), hints, scratch, limit)


def read_rows(files: DataFiles, count: int, as_chat: bool = True) -> list[Row]:
    """Up to `count` rows with TRL's column names, spread over the first thousand or more."""
    with scratch_folder() as scratch:
        rows = read_data(files, scratch, max(count, 1024), as_chat).rows
        count = min(count, len(rows))
        return [rows[step * len(rows) // count] for step in range(count)]


def read_origins(origins: Sequence[Origin], hints: Hints, scratch: Path, limit: int | None) -> Data:
    name = origins[0].name + (f" and {len(origins) - 1} more" if len(origins) > 1 else "")
    reading = _Reading(hints)
    rows = islice(chain.from_iterable(map(reading.sized_rows, origins)), limit)
    first = next(rows, None)
    if first is None or reading.form is None:
        raise BadInput(f"{name} is empty. Give data with at least one row.")
    with blamed_on(f"Cannot store the rows of {name}", "Give a column one type in all rows."):
        dataset = stored(chain([first], rows), Path(mkdtemp(dir=scratch), "rows.arrow"))
    return Data(name, dataset, reading.form.columns, reading.form.read_as, reading.has_media)


class _Reading:
    """Converts and checks the rows of one file after another. The first file sets their kind."""

    def __init__(self, hints: Hints) -> None:
        self.hints = hints
        self.form: Form | None = None
        self.has_media = False
        self._are_turns: bool | None = None

    def sized_rows(self, origin: Origin) -> Iterator[tuple[Row, int]]:
        with blamed_on(f"Cannot read {origin.name}", "Save it again, as UTF-8."):
            rows = origin.rows()
            first_rows = list(islice(rows, _FIRST_ROWS))
            if not first_rows:
                return
            form = self._form_of(first_rows, origin.name)
            for number, row in enumerate(chain(first_rows, rows)):
                where = f"{origin.name}: row {number}"
                converted = _converted(form, row, where)
                if self._are_turns is None:
                    self._are_turns = holds_conversations(converted, form.columns)
                yield converted, checked_size(converted, form.columns, self._are_turns, where)

    def _form_of(self, first_rows: list[Row], name: str) -> Form:
        form = form_of(first_rows, name, self.hints)
        self.form = self.form or form
        self.has_media |= not _MEDIA.isdisjoint(first_rows[0])
        if form.columns != self.form.columns:
            raise BadInput(
                f"{name} holds {form.read_as}, but the data before it holds {self.form.read_as}. "
                "A trainer takes one kind of rows, so check them separately."
            )
        return form


def _converted(form: Form, row: Row, where: str) -> Row:
    try:
        return form.convert(row)
    except KeyError as error:
        raise empty_cell(error.args[0], where) from None
    except (TypeError, ValueError, AttributeError) as error:
        raise BadInput(f"{where} does not fit {form.read_as}: {error}. Fix or drop it.") from None
