"""Reading `--data` into one dataset that has TRL's column names."""

import codecs
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import datasets

from safepad.files.data.file_rows import FileRows, stored, surveyed
from safepad.files.data.forms import Form, Hints
from safepad.files.data.origins import Origin, origins_of
from safepad.files.data.plain_loading import SAVE_ROWS, plainly_loaded
from safepad.files.data.text_formats import Row
from safepad.files.data.unread_columns import losses
from safepad.read.preparation import Misreading
from safepad.report.errors import BadInput, blamed_on, is_out_of_space

_CONVERT = f"convert them alike in your script, or {SAVE_ROWS}"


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
    origins: Sequence[Origin]
    form: Form
    #: On disk, in a folder of its own. It has only the columns that TRL reads.
    rows: datasets.Dataset
    #: The place of each row in the files, where blank rows count too.
    numbers: Sequence[int]
    #: This many rows can be held in memory at a time, also once they are tokenized.
    batch_size: int
    unread_columns: list[str]
    misreadings: tuple[Misreading, ...]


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
    files = FileRows(origins, hints, limit)
    survey = surveyed(files)
    if not files.forms:
        raise BadInput(f"{name} is empty. Give data with at least one row.")
    form = files.form
    plain = None if limit else plainly_loaded(files, len(survey.numbers), scratch)
    is_converted = any(one.is_foreign or one.renamed for one in files.forms.values())
    if isinstance(plain, datasets.Dataset) and not is_converted:
        rows = plain.select_columns([one for one in survey.kinds if one in plain.column_names])
    else:
        with blamed_on(f"Cannot store the rows of {name}", "Give a column one type in all rows."):
            rows = stored(files, survey, scratch)
    misreadings = list(filter(None, [_needed_conversion(form, hints)]))
    if isinstance(plain, Misreading):
        if plain.fix == SAVE_ROWS:  # The saved rows need no more than that.
            misreadings = [replace(one, fix=SAVE_ROWS) for one in misreadings]
        misreadings.insert(0, plain)
    unread = list(files.unread)
    misreadings += losses(form, unread, survey.unweighted)
    return Data(
        name, origins, form, rows, survey.numbers, survey.batch_size, unread, tuple(misreadings)
    )


def _needed_conversion(form: Form, hints: Hints) -> Misreading | None:
    if form.missed:
        words = (
            f"Given these rows as they are, TRL would train without reading {form.missed!r}. "
            "They were converted for this check."
        )
        return Misreading("warning", words, _CONVERT, code="template-drops")
    if form.is_foreign:
        words = "TRL does not read rows of this format, so they were converted for this check."
        return Misreading("info", words, _CONVERT)
    respelt = {old: new for new, old in form.renamed.items() if new not in hints.renamed}
    if respelt and hints.text_column is None:
        words = f"TRL does not know the columns {list(respelt)}, so this check renamed them."
        return Misreading("info", words, f"call dataset.rename_columns({respelt})")
    return None
