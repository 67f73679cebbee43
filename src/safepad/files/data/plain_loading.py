"""Whether the user's own `load_dataset` call gets the rows that are written in the files."""

import glob
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from datasets import Dataset, concatenate_datasets

from safepad.files.data import conversions
from safepad.files.data.file_rows import FileRows
from safepad.files.data.forms import Form
from safepad.files.data.origins import dataset_rows
from safepad.files.data.text_formats import Row, RowFault
from safepad.read.example import OPTION_COLUMNS
from safepad.read.preparation import Misreading
from safepad.report.console import counted
from safepad.report.errors import is_out_of_space, reason_of
from safepad.report.findings import Severity

SAVE_ROWS = (
    "run this command with --save-rows rows.parquet, which writes the columns that were read, and "
    "train on load_dataset('parquet', data_files='rows.parquet', split='train')"
)
_WITHOUT_BLANKS = ".filter(lambda row: any(str(cell or '').strip() for cell in row.values()))"


@dataclass(frozen=True)
class _Call:
    builder: str
    paths: list[str]
    options: dict[str, Any]
    drops_blanks: bool = False

    def with_options(self, **options: Any) -> "_Call":
        return replace(self, options={**self.options, **options})

    def __str__(self) -> str:
        files = self.paths if self.paths[1:] else self.paths[0]
        options = "".join(f", {key}={value!r}" for key, value in self.options.items())
        call = f"load_dataset({self.builder!r}, data_files={files!r}, split='train'{options})"
        return call.replace(repr(str), "str") + _WITHOUT_BLANKS * self.drops_blanks


@dataclass(frozen=True)
class _Difference:
    words: str
    rows: Sequence[int] = ()


def plainly_loaded(files: FileRows, count: int, scratch: Path) -> Dataset | Misreading | None:
    """What the plain call gives, if it is the files' `count` rows. None if it is not known."""
    texts = [one.file for one in files.origins if one.file is not None]
    if len({one.builder for one in files.origins}) > 1:
        return Misreading("info", "One load_dataset call does not read several formats.", SAVE_ROWS)
    if not texts:
        return _joined([one.loaded for one in files.origins if one.loaded is not None])
    # datasets reads a name as a glob pattern, so brackets in it would match nothing.
    plain = _Call(str(files.origins[0].builder), [glob.escape(str(one.path)) for one in texts], {})
    found = _loaded(plain, files, count, scratch)
    if isinstance(found, Dataset):
        return found
    told = plain.with_options(**texts[0].dialect)
    beyond = found if told == plain else _loaded(told, files, count, scratch)
    # With the wrong separator, encoding or field a run fails at once, so the user's script most
    # likely has the right one. Quotes that are taken away go unnoticed.
    if isinstance(beyond, Dataset):
        level: Severity = "warning" if "quoting" in told.options else "info"
        return Misreading(level, f"The plain load_dataset call {found.words}.", f"use {told}")
    careful = _careful(told, files)
    is_right = isinstance(_loaded(careful, files, count, scratch), Dataset)
    return Misreading(
        "warning",
        f"Your run may not get the rows that were checked: load_dataset {beyond.words}.",
        f"use {careful}" if is_right else SAVE_ROWS,
        beyond.rows,
    )


def _joined(tables: list[Dataset]) -> Dataset | Misreading | None:
    if any(not set(one.column_names) <= set(tables[0].column_names) for one in tables):
        words = "A later file has a column that the first lacks, so load_dataset cannot join them."
        return Misreading("warning", words, SAVE_ROWS)
    are_alike = tables and all(one.features == tables[0].features for one in tables)
    return concatenate_datasets(tables) if are_alike else None


def _careful(call: _Call, files: FileRows) -> _Call:
    """A call that takes less for granted."""
    call = replace(call, drops_blanks=not all(row for _, _, row in files))
    if call.builder == "csv":
        labels = (*conversions.PARTS["label"], files.form.renamed.get("label"))
        as_text = {name: str for name in files.names if name not in labels}
        return call.with_options(keep_default_na=False, converters=as_text)
    if call.builder == "json":  # The first chunk decides the columns and their types.
        sizes = [Path(one.name).stat().st_size for one in files.origins]
        return call.with_options(chunksize=max(sizes))
    return call


def _loaded(call: _Call, files: FileRows, count: int, scratch: Path) -> Dataset | _Difference:
    try:
        # The same builder as load_dataset's, which would also report its use to a server.
        load = getattr(Dataset, f"from_{call.builder}")
        dataset = load(call.paths, cache_dir=mkdtemp(dir=scratch), **call.options)
    except Exception as error:
        if is_out_of_space(error):
            raise
        return _Difference(f"fails: {reason_of(error):.200}")
    # Integers are never read as something else, and comparing them would take long.
    are_ids = "input_ids" in files.form.columns and "input_ids" in dataset.column_names
    if are_ids and len(dataset) == count:
        return dataset
    written: Iterable[Row] = files.converted()
    loaded: Iterable[Row] = dataset_rows(dataset)
    if call.drops_blanks:
        written = filter(None, written)
        loaded = (row for row in loaded if any(str(cell or "").strip() for cell in row.values()))
    first, rows = "", []
    for number, (ours, theirs) in enumerate(zip_longest(written, loaded)):
        if ours is None or theirs is None:
            return _Difference(f"makes {len(dataset):,} rows of {dataset.column_names!r:.100}")
        if words := _row_difference(files.form, ours, theirs):
            rows.append(number)
            first = first or f"in row {number} it {words}"
    if not rows:
        return dataset
    if not set(files.names) <= set(dataset.column_names):
        return _Difference(f"finds the columns {dataset.column_names!r:.100}")
    return _Difference(f"differs in {counted(len(rows), 'row')}; {first}", rows)


def _row_difference(form: Form, ours: Row, theirs: Row) -> str:
    if not ours:
        return "keeps a blank row"
    try:
        converted = form.read(theirs)
    except RowFault:
        return f"gives {theirs!r:.100}"
    if converted == ours:
        return ""
    for name in (*form.columns, *OPTION_COLUMNS):
        if _without_nulls(converted.get(name)) != _without_nulls(ours.get(name)):
            return f"gives {name!r} as {converted.get(name)!r:.60}, not {ours.get(name)!r:.60}"
    return ""


def _without_nulls(cell: Any) -> Any:
    """Arrow gives every turn the keys that only some have."""
    if isinstance(cell, dict):
        return {key: _without_nulls(value) for key, value in cell.items() if value is not None}
    return [_without_nulls(one) for one in cell] if isinstance(cell, list) else cell
