"""From what `--data` names to the files and datasets that hold the rows."""

import glob
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import datasets

from safepad.files.data.forms import KNOWN_COLUMNS
from safepad.files.data.text_formats import (
    COMPRESSIONS,
    Row,
    RowFault,
    TextFile,
    json_values,
    table_rows,
    text_rows,
)
from safepad.model.templates import is_conversation
from safepad.read.example import CONTENT_COLUMNS
from safepad.report.errors import BadInput, blamed_on

T = TypeVar("T")

#: Each suffix, with the name by which `load_dataset` knows its format.
_BUILDERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **{".txt": "text", ".parquet": "parquet", ".arrow": "arrow"},
}
_FORMATS = tuple(_BUILDERS)
_SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_BYTES_A_READ, _ROWS_A_READ = 2_000_000, 256


@dataclass(frozen=True)
class Origin:
    """One file, or one split of a dataset."""

    name: str
    #: A blank row has no cells.
    rows: Callable[[], Iterator[Row | RowFault]]
    #: The name by which `load_dataset` knows a file's format.
    builder: str | None = None
    #: None where it is datasets that reads the rows.
    file: TextFile | None = None
    #: The rows of a Parquet or Arrow file, as datasets has copied them to the scratch folder.
    loaded: datasets.Dataset | None = None


class NoSuchSplit(BadInput):
    pass


def require_found(name: str) -> None:
    """Refuse a path that leads nowhere. Any other name may be a dataset on the Hub."""
    path = Path(name)
    if path.exists() or _matches(name):
        return
    if glob.escape(name) != name:
        raise BadInput(f"No file matches {name}. Check the pattern given to --data.")
    is_file_name = _format(path) in (*_FORMATS, *_SPREADSHEETS)
    if is_file_name or name.count("/") > 1 or name.startswith((".", "/", "~")):
        raise BadInput(f"{name} does not exist. Check the path given to --data.")


def origins_of(name: str, split: str | None, encoding: str, scratch: Path) -> list[Origin]:
    """`name` is a file, a folder, a glob pattern or a dataset on the Hub."""
    require_found(name)
    path = Path(name)
    if _is_saved_dataset(path):
        with blamed_on(f"Cannot read the folder {name}", "Save it again with save_to_disk."):
            return [dataset_origin(name, datasets.load_from_disk(name), split)]
    if path.is_dir():
        remedy = f"Give a folder of {', '.join(_FORMATS)} files, or one made by save_to_disk."
        with blamed_on(f"Cannot read the folder {name}", remedy):
            builder = datasets.load_dataset_builder(str(path.absolute()), cache_dir=str(scratch))
        shards = _chosen(builder.config.data_files, split, name)
        return [_file_origin(Path(shard), None, encoding, scratch) for shard in shards]
    if files := [name] if path.exists() else _matches(name):
        return [_file_origin(Path(file), split, encoding, scratch) for file in files]
    with blamed_on(f"{name} is no file, and the Hub does not give it", "Check the name."):
        return [dataset_origin(name, datasets.load_dataset(name), split)]


def dataset_origin(name: str, loaded: Any, split: str | None) -> Origin:
    """`loaded` is a `Dataset` or a `DatasetDict`."""
    dataset = _chosen(loaded if isinstance(loaded, dict) else {"train": loaded}, split, name)
    return Origin(name, partial(dataset_rows, dataset))


def unread_files(name: str, origins: Iterable[Origin]) -> list[str]:
    """If `name` is a folder, its data files that are not among `origins`."""
    folder = Path(name)
    if not folder.is_dir() or _is_saved_dataset(folder):
        return []
    read = {Path(one.name).resolve() for one in origins}
    # Unlike pathlib, glob leaves out hidden files, as datasets does.
    files = map(Path, _matches(f"{glob.escape(name)}/**"))
    return [str(one) for one in files if _format(one) in _FORMATS and one.resolve() not in read]


def _is_saved_dataset(path: Path) -> bool:
    return (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()


def _matches(pattern: str) -> list[str]:
    return sorted(name for name in glob.glob(pattern, recursive=True) if Path(name).is_file())


def _format(path: Path) -> str:
    is_compressed = path.suffix.lower() in COMPRESSIONS
    return (path.with_suffix("") if is_compressed else path).suffix.lower()


def _chosen(splits: Mapping[str, T], split: str | None, name: str) -> T:
    if split is None and len(splits) == 1:
        return next(iter(splits.values()))
    if (split or "train") not in splits:
        raise NoSuchSplit(
            f"{name} has no split {split or 'train'!r}, only {list(map(str, splits))}. "
            "Name one of those with --split."
        )
    return splits[split or "train"]


def _file_origin(path: Path, split: str | None, encoding: str, scratch: Path) -> Origin:
    suffix = _format(path)
    if suffix not in _FORMATS:
        raise BadInput(
            f"Cannot tell the format of {path}. These are read: {', '.join(_FORMATS)}, also "
            f"compressed as {', '.join(COMPRESSIONS)}. Convert it, or give it its format's suffix. "
            "Export a spreadsheet as CSV UTF-8."
        )
    builder, file = _BUILDERS[suffix], TextFile(path, encoding)
    if builder == "json":
        return Origin(str(path), partial(_json_rows, file, split), builder, file)
    if builder in ("csv", "text"):
        reader = _chosen({"train": table_rows if builder == "csv" else text_rows}, split, str(path))
        return Origin(str(path), partial(reader, file), builder, file)
    # datasets reads a name as a glob pattern, so brackets in it would match nothing.
    pattern = glob.escape(str(path.absolute()))
    with blamed_on(f"Cannot read {path}", f"Save it again as {suffix}."):
        loaded = datasets.load_dataset(builder, data_files=pattern, cache_dir=str(scratch))
    rows = _chosen(loaded, split, str(path))
    return Origin(str(path), partial(dataset_rows, rows), builder, loaded=rows)


def _json_rows(file: TextFile, split: str | None) -> Iterator[Row | RowFault]:
    """A file is one split, unless it is one object such as {"data": [...]} that holds the rows."""
    values = json_values(file)
    first = list(islice(values, 2))
    if len(first) == 1 and (lists := _lists_of_rows(first[0])):
        file.dialect["field"] = _chosen({key: key for key in lists}, split, str(file.path))
        first = [first[0][file.dialect["field"]]]
    elif len(first) == 1 and _is_table(first[0]):
        raise BadInput(
            f"{file.path} holds a whole table as one object. Write a row on each line, as "
            "to_json(orient='records', lines=True) does in pandas."
        )
    else:
        _chosen({"train": None}, split, str(file.path))
    for row in (row for value in chain(first, values) for row in _rows_in(value)):
        if is_conversation(row):
            row = {"messages" if "role" in row[0] else "conversations": row}
        if not isinstance(row, dict | RowFault):
            row = RowFault(f"is {row!r:.40}", 'Make each row an object, as in {"text": ...}')
        yield row


def _is_table(value: Any) -> bool:
    """One row has a cell of text, of turns or of ids. A table by columns or by keys has none."""
    cells = value.values() if isinstance(value, dict) and "input_ids" not in value else ()
    firsts = [cell[0] for cell in cells if isinstance(cell, list) and cell]
    is_nested = len(cells) > 1 and all(isinstance(cell, dict | list) for cell in cells)
    return is_nested and not any(isinstance(first, dict) for first in firsts)


def _rows_in(value: Any) -> list[Any]:
    """A list is so many rows, unless it is the turns of one conversation."""
    is_turns = is_conversation(value) and not _has_content(value[0])
    return value if isinstance(value, list) and not is_turns else [value]


def _has_content(value: Any) -> bool:
    return isinstance(value, dict) and not value.keys().isdisjoint(CONTENT_COLUMNS)


def _lists_of_rows(value: Any) -> list[str]:
    if not isinstance(value, dict) or _has_content(value):
        return []
    return [
        key
        for key, cell in value.items()
        if key not in KNOWN_COLUMNS and isinstance(cell, list) and cell
        if all(isinstance(one, dict) for one in cell) and not is_conversation(cell)
    ]


def dataset_rows(dataset: Any) -> Iterator[Row]:
    # Decoding images and audio is slow, and nothing here looks at them.
    features = dataset.features.items()
    media = [name for name, kind in features if re.search(r"\b(Image|Audio|Video)\(", repr(kind))]
    plain = dataset.with_format(None).remove_columns(media)
    step = _BYTES_A_READ * len(dataset) // max(plain.data.nbytes, 1)
    for columns in plain.iter(min(max(step, 1), _ROWS_A_READ)):
        for cells in zip(*columns.values(), strict=True):
            yield {**dict.fromkeys(media), **dict(zip(columns, cells, strict=True))}
