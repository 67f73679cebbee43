"""Whether the user's own `load_dataset` call gets the rows that are written in the files."""

import glob
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from datasets import Dataset

from safepad.files.data.cells import ID_COLUMNS, RowFault
from safepad.files.data.forms import Form
from safepad.files.data.origins import Origin, builder_of, dataset_rows
from safepad.files.data.text_formats import Row, TextFile
from safepad.read.example import OPTION_COLUMNS
from safepad.read.preparation import Misreading
from safepad.report.console import counted
from safepad.report.errors import is_out_of_space, reason_of
from safepad.report.findings import Severity

SAVE_ROWS = (
    "run this command with --save-rows rows.parquet, and train on "
    "load_dataset('parquet', data_files='rows.parquet', split='train')"
)
CONVERT = f"convert them alike in your script, or {SAVE_ROWS}"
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


def plain_misreading(
    origins: Sequence[Origin], form: Form, written: Callable[[], Iterable[Row]], scratch: Path
) -> Misreading | None:
    """None if the plain call reads what `written` gives: each converted row, or {} if blank."""
    files = [one.file for one in origins if one.file is not None]
    builders = {one.file and builder_of(one.file.path) for one in origins}
    if len(builders) > 1:
        return Misreading("info", "One load_dataset call does not read several formats.", SAVE_ROWS)
    if not files:
        return None

    names = set(next(filter(None, origins[0].rows()), ()))

    def difference(call: _Call) -> _Difference | None:
        with TemporaryDirectory(dir=scratch) as cache:
            return _difference(call, form, names, written(), cache)

    # datasets reads a name as a glob pattern, so brackets in it would match nothing.
    plain = _Call(builder_of(files[0].path), [glob.escape(str(one.path)) for one in files], {})
    # Most of the plain call's time goes into a search for cells of mixed types, which few have.
    if plain.builder == "json" and difference(plain.with_options(on_mixed_types=None)) is None:
        return None
    if (found := difference(plain)) is None:
        return None
    told = plain.with_options(**files[0].dialect)
    # With the wrong separator, encoding or field a run fails at once, so the user's script most
    # likely has the right one. Quotes that are taken away go unnoticed.
    if told != plain and (beyond := difference(told)) is None:
        level: Severity = "warning" if "quoting" in told.options else "info"
        return Misreading(level, f"The plain load_dataset call {found.words}.", f"use {told}")
    found = found if told == plain else beyond or found
    calls = _careful_calls(told, files, sorted(names), has_blanks=not all(written()))
    right = next((call for call in calls if call != told and difference(call) is None), None)
    return Misreading(
        "warning",
        f"Your run may not get the rows that were checked: load_dataset {found.words}.",
        SAVE_ROWS if right is None else f"use {right}",
        found.rows,
    )


def _careful_calls(
    call: _Call, files: list[TextFile], names: list[str], has_blanks: bool
) -> list[_Call]:
    """Calls that take less for granted, the plainest first."""
    call = replace(call, drops_blanks=has_blanks)
    if call.builder == "csv":
        as_text = dict.fromkeys(names, str)
        without_nulls = call.with_options(keep_default_na=False)
        return [call, without_nulls, without_nulls.with_options(converters=as_text)]
    if call.builder == "json":  # The first chunk decides the columns and their types.
        size = max(one.path.stat().st_size for one in files)
        return [call.with_options(chunksize=size)]
    return [call]


def _difference(
    call: _Call, form: Form, names: set[str], written: Iterable[Row], cache: str
) -> _Difference | None:
    try:
        # The same builder as load_dataset's, which would also report its use to a server.
        load = getattr(Dataset, f"from_{call.builder}")
        dataset = load(call.paths, cache_dir=cache, **call.options)
    except Exception as error:
        if is_out_of_space(error):
            raise
        return _Difference(f"fails: {reason_of(error):.200}")
    loaded: Iterable[Row] = dataset_rows(dataset)
    if call.drops_blanks:
        written = filter(None, written)
        loaded = (row for row in loaded if any(str(cell or "").strip() for cell in row.values()))
    first, rows = "", []
    for number, (ours, theirs) in enumerate(zip_longest(written, loaded)):
        if ours is None or theirs is None:
            return _Difference(f"makes {len(dataset):,} rows of {dataset.column_names!r:.100}")
        if words := _row_difference(form, ours, theirs):
            rows.append(number)
            first = first or f"in row {number} it {words}"
    if rows and not names.issubset(dataset.column_names):
        return _Difference(f"finds the columns {dataset.column_names!r:.100}")
    return _Difference(f"differs in {counted(len(rows), 'row')}; {first}", rows) if rows else None


def _row_difference(form: Form, ours: Row, theirs: Row) -> str:
    if not ours:
        return "keeps a blank row"
    try:
        converted = form.read(theirs)
    except RowFault:
        converted = {}
    if converted == ours:
        return ""
    if not converted:
        return f"gives {theirs!r:.100}"
    for name in (*form.columns, *OPTION_COLUMNS, *(ID_COLUMNS if "input_ids" in ours else ())):
        if _without_nulls(converted.get(name)) != _without_nulls(ours.get(name)):
            return f"gives {name!r} as {converted.get(name)!r:.60}, not {ours.get(name)!r:.60}"
    return ""


def _without_nulls(cell: Any) -> Any:
    """Arrow gives every turn the keys that only some have."""
    if isinstance(cell, dict):
        return {key: _without_nulls(value) for key, value in cell.items() if value is not None}
    return [_without_nulls(one) for one in cell] if isinstance(cell, list) else cell
