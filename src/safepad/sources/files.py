"""Reading `--data`, and telling which of its columns hold the rows."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import pandas as pd

from safepad.core.errors import BadInput, blamed_on

Row = dict[str, Any]

MAX_ROW_SIZE = 16_000_000
_ROWS_A_READ = 256
_READERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".parquet": "parquet",
    ".txt": "text",
}
_FORMS = (("input_ids",), ("prompt", "completion"), ("messages",), ("conversations",), ("text",))


@dataclass(frozen=True)
class Data:
    name: str
    rows: Callable[[], Iterator[Row]]
    #: Those that hold each row's text or ids.
    columns: tuple[str, ...]
    first: Row
    size: int


def read(name: str, text_column: str | None, scratch: Path, limit: int | None) -> Data:
    """The first `limit` rows, gone through once so that a bad one is refused before any work."""
    every_row = _open(name, scratch)

    def rows() -> Iterator[Row]:
        with blamed_on(f"Cannot read {name}", "Mend it, and save it as UTF-8."):
            yield from islice(every_row(), limit)

    first = next(rows(), None)
    if first is None:
        raise _empty(name)
    columns, size = _row_columns(list(first), name, text_column), 0
    for size, row in enumerate(rows(), 1):
        for column in columns:
            if row.get(column) is None:
                raise BadInput(
                    f"{name}: row {size - 1} has a null or empty {column!r}. Fill or drop it."
                )
    return Data(name, rows, columns, first, size)


def _open(name: str, scratch: Path) -> Callable[[], Iterator[Row]]:
    path = Path(name)
    reader = _READERS.get(path.suffix.lower())
    if path.is_dir():
        with blamed_on(f"Cannot read the folder {name}", "Give a file, or a save_to_disk folder."):
            loaded = datasets.load_from_disk(str(path))
    elif not path.exists():
        if reader or name.count("/") > 1 or name.startswith((".", "/")):
            raise BadInput(f"{name} does not exist. Check the path given to --data.")
        with blamed_on(f"{name} is no file, and the hub does not give it", "Check the name."):
            loaded = datasets.load_dataset(name)
    elif reader is None:
        raise BadInput(f"Cannot tell the format of {name}. Name it {', '.join(_READERS)}.")
    elif reader == "json":
        return partial(_json_rows, path)
    else:
        with blamed_on(f"Cannot read {name}", f"Mend it, and save it as UTF-8 {path.suffix}."):
            loaded = _load_file(path, reader, scratch)
    if isinstance(loaded, dict):
        if "train" not in loaded and len(loaded) != 1:
            raise BadInput(f"{name} has the splits {list(loaded)}, and no 'train'. Give one.")
        loaded = loaded.get("train", next(iter(loaded.values())))
    return partial(_table_rows, loaded, name)


def _json_rows(path: Path) -> Iterator[Row]:
    """Not by datasets, which turns text that looks like a date into one, fails on a row of 1 MB or
    on a key that comes late, and names no line.
    """
    with path.open(encoding="utf-8-sig") as file:
        is_array = file.read(4096).lstrip().startswith("[")
        file.seek(0)
        if is_array:
            for number, row in enumerate(json.load(file)):
                yield _checked(row, len(str(row)), f"{path}: row {number}")
            return
        for number, line in enumerate(iter(partial(file.readline, MAX_ROW_SIZE + 1), ""), 1):
            if line.strip():
                where = f"{path}: line {number}"
                _refuse_large(len(line), where)
                try:
                    yield _checked(json.loads(line), 0, where)
                except json.JSONDecodeError as error:
                    raise BadInput(
                        f"{where} is not valid JSON: {error.msg}, column {error.colno}. Mend it, "
                        "with one object on each line."
                    ) from None


def _checked(row: Any, size: int, where: str) -> Row:
    _refuse_large(size, where)
    if not isinstance(row, dict):
        raise BadInput(f'{where} is {row!r:.40}. Make each row an object, as in {{"text": ...}}.')
    return row


def _table_rows(dataset: Any, name: str) -> Iterator[Row]:
    plain = dataset.with_format(None)
    for number, table in enumerate(dataset.with_format("arrow").iter(_ROWS_A_READ)):
        first = number * _ROWS_A_READ
        for row in range(len(table) if table.nbytes > MAX_ROW_SIZE else 0):
            _refuse_large(table.slice(row, 1).nbytes, f"{name}: row {first + row}")
        columns = plain[first : first + len(table)]
        for cells in zip(*columns.values(), strict=True):
            yield dict(zip(columns, cells, strict=True))


def _load_file(path: Path, reader: str, scratch: Path) -> Any:
    if not path.stat().st_size:
        raise _empty(path)
    # datasets reads a name as a glob pattern, so brackets in it would match nothing.
    link = scratch / f"data{path.suffix.lower()}"
    link.symlink_to(path.resolve())
    options: dict[str, Any] = {} if reader == "parquet" else {"encoding": "utf-8-sig"}
    if reader == "csv":  # Every cell is text: "007" is no number, and "None" is no null.
        options |= {"sep": "\t" if link.suffix == ".tsv" else ",", "keep_default_na": False}
        columns = dict.fromkeys(_csv_header(path, options), datasets.Value("string"))
        options |= {"features": datasets.Features(columns), "na_values": [""]}
    try:
        rows = datasets.load_dataset(
            reader, data_files=str(link), cache_dir=str(scratch), split="train", **options
        )
    except ValueError as error:
        if "corresponds to no data" in str(error):
            raise _empty(path) from None
        raise
    return rows.filter(str.strip, input_columns="text") if reader == "text" else rows


def _csv_header(path: Path, options: dict[str, Any]) -> list[str]:
    names = list(pd.read_csv(path, nrows=0, **options).columns)
    if len(names) == 1 and (separator := next((c for c in ";\t|" if c in names[0]), None)):
        raise BadInput(
            f"{path} has the one column {names[0]!r}, so it seems to be separated by "
            f"{'semicolons' if separator == ';' else repr(separator)}. Save it with commas."
        )
    # Under a header, pandas would take a field too many for an index, and say nothing.
    header = [name for name in pd.read_csv(path, nrows=2, header=None, **options).iloc[0] if name]
    if len(set(header)) < len(header):
        raise BadInput(f"{path} names a column twice in {header}. Give each its own name.")
    return names


def _row_columns(names: list[str], name: str, text_column: str | None) -> tuple[str, ...]:
    if text_column is not None:
        if text_column not in names:
            raise BadInput(f"{name} has no column {text_column!r}, only {names}.")
        return (text_column,)
    for form in _FORMS:
        if set(form) <= set(names):
            return form
    raise BadInput(
        f"{name} has the columns {names}, and none is known. Name them text, prompt and "
        "completion, messages, conversations or input_ids, or pass --text-column."
    )


def _refuse_large(size: int, where: str) -> None:
    if size > MAX_ROW_SIZE:
        raise BadInput(
            f"{where} is past the limit of {MAX_ROW_SIZE // 10**6} MB a row. Split it into several."
        )


def _empty(name: str | Path) -> BadInput:
    return BadInput(f"{name} is empty. Give data with at least one row.")
