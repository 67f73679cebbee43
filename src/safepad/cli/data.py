"""Reading `--data`, and telling which of its columns hold the rows."""

from pathlib import Path
from typing import Any

import datasets
import pandas as pd

from safepad.cli.errors import BadInput, blamed_on

MAX_ROW_BYTES = 16_000_000
_ROWS_A_READ = 1000
_READERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".parquet": "parquet",
    ".txt": "text",
}
_FORMS = (("input_ids",), ("prompt", "completion"), ("messages",), ("conversations",), ("text",))
_KEPT = ("labels", "assistant_masks", "completion_mask", "tools", "chat_template_kwargs")


def load(name: str, scratch: Path) -> Any:
    path = Path(name)
    if path.is_dir():
        with blamed_on(f"Cannot read the folder {name}", "Give a file, or a save_to_disk folder."):
            loaded = datasets.load_from_disk(str(path))
    elif path.exists():
        loaded = _load_file(path, scratch)
    elif path.suffix.lower() in _READERS or name.count("/") > 1 or name.startswith((".", "/")):
        raise BadInput(f"{name} does not exist. Check the path given to --data.")
    else:
        with blamed_on(f"{name} is no file, and the hub does not give it", "Check the name."):
            loaded = datasets.load_dataset(name)
    if isinstance(loaded, dict):
        if "train" not in loaded and len(loaded) != 1:
            raise BadInput(
                f"{name} has the splits {list(loaded)} and no 'train'. Give one of them."
            )
        loaded = loaded.get("train", next(iter(loaded.values())))
    return loaded.with_format(None)


def _load_file(path: Path, scratch: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix not in _READERS:
        raise BadInput(f"Cannot tell the format of {path}. Name it {', '.join(_READERS)}.")
    with blamed_on(f"Cannot read {path}", f"Mend it, and save it as UTF-8 {suffix}."):
        with path.open("rb") as file:
            if not file.read(4096).removeprefix(b"\xef\xbb\xbf").strip() and not file.read(1):
                raise BadInput(f"{path} is empty. Give a file with at least one row.")
        # datasets reads a name as a glob pattern, so brackets in it would match nothing.
        link = scratch / f"data{suffix}"
        link.symlink_to(path.resolve())
        reader = _READERS[suffix]
        options: dict[str, Any] = {} if reader == "parquet" else {"encoding": "utf-8-sig"}
        if reader == "csv":  # Every cell is text: "007" is no number, and "None" is no null.
            options["sep"] = "\t" if suffix == ".tsv" else ","
            names = pd.read_csv(link, nrows=0, **options).columns
            _refuse_other_separators(path, list(names))
            # Under a header, pandas would take a field too many for an index, and say nothing.
            pd.read_csv(link, nrows=2, header=None, **options)
            features = datasets.Features(dict.fromkeys(names, datasets.Value("string")))
            options.update(features=features, keep_default_na=False, na_values=[""])
        try:
            rows = datasets.load_dataset(
                reader, data_files=str(link), cache_dir=str(scratch), split="train", **options
            )
        except ValueError as error:
            if "corresponds to no data" in str(error):
                raise BadInput(f"{path} is empty. Give a file with at least one row.") from None
            raise
    return rows.filter(str.strip, input_columns="text") if reader == "text" else rows


def _refuse_other_separators(path: Path, names: list[str]) -> None:
    if len(names) == 1 and (separator := next((c for c in ";\t|" if c in names[0]), None)):
        raise BadInput(
            f"{path} has the one column {names[0]!r}, so it seems to be separated by "
            f"{'semicolons' if separator == ';' else repr(separator)}. Save it with commas."
        )


def row_columns(dataset: Any, name: str, text_column: str | None) -> tuple[str, ...]:
    """The columns that hold each row's text or ids."""
    names = dataset.column_names
    if not len(dataset):
        raise BadInput(f"{name} is empty. Give data with at least one row.")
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


def validated(dataset: Any, name: str, columns: tuple[str, ...]) -> Any:
    """Only the columns that matter, once no cell of them is null and no row is too large."""
    wanted = {*columns, *_KEPT, *(("prompt", "completion") if "input_ids" in columns else ())}
    dataset = dataset.select_columns([one for one in dataset.column_names if one in wanted])
    for number, table in enumerate(dataset.with_format("arrow").iter(_ROWS_A_READ)):
        first = number * _ROWS_A_READ
        for column in columns:
            if table[column].null_count:
                row = first + table[column].is_null().to_pylist().index(True)
                raise BadInput(
                    f"{name}: row {row} has a null or empty {column!r}. Fill or drop it."
                )
        for row in range(len(table) if table.nbytes > MAX_ROW_BYTES else 0):
            if (size := table.slice(row, 1).nbytes) > MAX_ROW_BYTES:
                raise BadInput(
                    f"{name}: row {first + row} holds {size / 1e6:,.1f} MB, past the limit of "
                    f"{MAX_ROW_BYTES // 10**6} MB a row. Split it into several rows."
                )
    return dataset
