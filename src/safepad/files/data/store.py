"""Writing rows to an Arrow file, a few at a time, so that they come back as they were."""

import json
import pickle
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import datasets
import pyarrow as pa
from datasets.arrow_writer import ArrowWriter

from safepad.files.data.text_formats import Row

_BYTES_A_BATCH = 1_000_000
#: Where datasets has this feature, its loader stores cells of mixed shapes in it. Earlier releases
#: fill the missing keys with None, and so the user's run would too.
_JSON = getattr(datasets, "Json", None)


def stored(sized_rows: Iterable[tuple[Row, int]], path: Path) -> datasets.Dataset:
    """Rows, each given with its size in bytes, as a dataset on disk."""
    types: dict[str, list[pa.DataType | None]] = {}
    # A column's type is known only after the last row, so the rows wait in a file.
    with TemporaryFile(dir=path.parent) as waiting:
        count = 0
        for batch in _batches(sized_rows):
            count += 1
            pickle.dump(batch, waiting)
            for name in dict.fromkeys(name for row in batch for name in row):
                cells = [row[name] for row in batch if row.get(name) is not None]
                types.setdefault(name, []).append(_type_of(cells))
        features = {name: _feature(seen) for name, seen in types.items()}
        waiting.seek(0)
        with ArrowWriter(features=datasets.Features(features), path=str(path)) as writer:
            for batch in (pickle.load(waiting) for _ in range(count)):
                writer.write_batch({name: _cells(batch, name, features[name]) for name in features})
            writer.finalize()
    return datasets.Dataset.from_file(str(path))


def _batches(sized_rows: Iterable[tuple[Row, int]]) -> Iterator[list[Row]]:
    batch, total = [], 0
    for row, size in sized_rows:
        batch.append(row)
        total += size
        if total >= _BYTES_A_BATCH:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def _type_of(cells: list[Any]) -> pa.DataType | None:
    """None if Arrow would change a cell, as by giving every turn the keys that only some have."""
    try:
        array = pa.array(cells)
    except (pa.ArrowException, OverflowError):
        return None
    is_changed = "struct" in str(array.type) and array.to_pylist() != cells
    return None if is_changed and _JSON else array.type


def _feature(types: list[pa.DataType | None]) -> Any:
    structs = {kind for kind in types if "struct" in str(kind)}
    if _JSON and (None in types or len(structs) > 1):
        return _JSON()
    schemas = [pa.schema({"cell": kind}) for kind in types]
    try:
        schema = pa.unify_schemas(schemas, promote_options="permissive")
    except pa.ArrowException:
        if _JSON:
            return _JSON()
        raise
    return datasets.Features.from_arrow_schema(schema)["cell"]


def _cells(batch: list[Row], name: str, feature: Any) -> list[Any]:
    cells = [row.get(name) for row in batch]
    if _JSON and isinstance(feature, _JSON):
        return [None if cell is None else json.dumps(cell, default=str) for cell in cells]
    return cells
