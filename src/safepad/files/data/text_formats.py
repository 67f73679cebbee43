"""The rows of JSON, CSV and text files, exactly as they are written.

datasets is not used for this, since it turns "None" into a null and "007" into a number. What it
makes of the same files is compared afterwards, in `plain_loading`.
"""

import bz2
import csv
import gzip
import json
import lzma
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, pairwise, zip_longest
from pathlib import Path
from typing import Any

from safepad.report.errors import BadInput

Row = dict[str, Any]

MAX_ROW_SIZE = 16_000_000
COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_SEPARATORS = ",;\t|"
#: "surrogateescape" puts one of the first for each byte that it cannot decode. UTF-16 that is read
#: as UTF-8 has a NUL after each letter.
_MISDECODED = re.compile("[\udc80-\udcff]|^\0?(?:[^\0]\0){3}")
_NOT_SPACE = re.compile(r"\S")
#: A line break inside a value of JSON, and not after a row that was cut short.
_GOES_ON = re.compile(r"[\[{,:]\s*\n|\n\s*[],}]")
_DECODER = json.JSONDecoder()


@dataclass
class RowFault(Exception):
    """Why a row cannot be trained on. A reader yields one in place of a row that it cannot read."""

    #: As in "has no text".
    what: str
    #: Rows with the same remedy are counted together.
    remedy: str
    line: int | None = None


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str
    #: What `load_dataset` must be told about how this file is written. Reading it fills this in.
    dialect: dict[str, Any] = field(default_factory=dict)

    def lines(self, newline: str | None = None) -> Iterator[str]:
        opener = COMPRESSIONS.get(self.path.suffix.lower(), open)
        if self.encoding != "utf-8":
            self.dialect["encoding"] = self.encoding
        options = {"encoding": self.encoding, "errors": "surrogateescape", "newline": newline}
        with opener(self.path, "rt", **options) as file:
            for number, line in enumerate(file, 1):
                if ("\0" in line or not line.isascii()) and _MISDECODED.search(line):
                    raise BadInput(
                        f"{self.path}: line {number} is not {self.encoding.upper()}. Save the file "
                        "as UTF-8, or name its encoding with --encoding, such as cp1252, gb18030, "
                        "utf-16 or utf-16-le."
                    )
                if number == 1 and line.startswith("\ufeff"):
                    self.dialect.setdefault("encoding", "utf-8-sig")
                    line = line[1:]
                yield line


def text_rows(file: TextFile) -> Iterator[Row]:
    """One row for each line. That of a blank line has no cells."""
    return ({"text": line.removesuffix("\n")} if line.strip() else {} for line in file.lines())


def json_values(file: TextFile) -> Iterator[Any]:
    """The values at the top of a file, whether each stands on one line or on several."""
    lines = chain(file.lines(), [""])
    for before, (line, following) in enumerate(pairwise(lines)):
        try:
            yield from _values_in(line.rstrip())
        except json.JSONDecodeError as error:
            if error.pos == len(error.doc) and _GOES_ON.search(line + following):
                yield from _values_to_the_end(file, before, "".join([line, following, *lines]))
                return
            yield _invalid_json(error, before)


def _values_to_the_end(file: TextFile, lines_before: int, text: str) -> list[Any]:
    try:
        return _values_in(text)
    except json.JSONDecodeError as error:
        fault = _invalid_json(error, lines_before)
        raise BadInput(f"{file.path}: line {fault.line} {fault.what}. {fault.remedy}.") from None


def _values_in(text: str) -> list[Any]:
    values, end = [], 0
    while start := _NOT_SPACE.search(text, end):
        value, end = _DECODER.raw_decode(text, start.start())
        values.append(value)
    return values


def _invalid_json(error: json.JSONDecodeError, lines_before: int) -> RowFault:
    found = error.doc[error.pos : error.pos + 30].partition("\n")[0]
    remedy = "Write each row with json.dumps: JSON has no comments, code fences or trailing commas"
    what = f"is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    return RowFault(f"{what} ({found!r})" if found else what, remedy, lines_before + error.lineno)


def table_rows(file: TextFile) -> Iterator[Row | RowFault]:
    """The rows of a CSV or TSV file. Every cell is text. A blank row, such as ",,", has none."""
    csv.field_size_limit(MAX_ROW_SIZE + 1)
    dialect = _dialect(file)
    file.dialect.update({key: value for key, value in dialect.items() if value not in (",", 0)})
    records = _records(file, **dialect)
    header = next((cells for _, cells in records if any(map(str.strip, cells))), [])
    names = [name if name.strip() else f"Unnamed: {at}" for at, name in enumerate(header)]
    if len(set(names)) < len(names):
        raise BadInput(f"{file.path} names a column twice in {names}. Give each its own name.")
    too_wide = (
        f"has more fields than the first line, which names the columns {names!r:.100}",
        "If that line is a title, delete it. Otherwise put double quotes around each cell that "
        "holds the separator",
    )
    for line, cells in records:
        if any(cells[len(names) :]):
            yield RowFault(*too_wide, line)
        else:
            pairs = zip_longest(names, cells[: len(names)]) if any(map(str.strip, cells)) else ()
            yield {name: cell or None for name, cell in pairs}


def _records(file: TextFile, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """Each record with its first line. As in pandas, a blank line is no record."""
    reader, line = csv.reader(file.lines(newline=""), strict=True, **dialect), 1
    try:
        for cells in reader:
            if cells[1:] or "".join(cells).strip():
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadInput(
            f"{file.path}: the row on line {line} cannot be read: {error}. A cell may hold up to "
            f"{MAX_ROW_SIZE // 10**6} MB. One that starts with a double quote must end with one, "
            "and have each quote inside it doubled."
        ) from None


def _dialect(file: TextFile) -> dict[str, Any]:
    """Only the header decides the separator, since cells of prose hold every kind."""
    header = next((line for line in file.lines() if line.strip(f"{_SEPARATORS} \n")), "")
    unquoted = re.sub('"[^"]*"', "", header)
    by_name = "\t" if ".tsv" in file.path.name.lower() else ","
    separator = next((one for one in by_name + _SEPARATORS if one in unquoted), by_name)
    is_unquoted = separator == "\t" and _quotes_are_text(file, header.count("\t"))
    return {
        "delimiter": separator,
        "skipinitialspace": 0 < unquoted.count(separator) == unquoted.count(f"{separator} "),
        "quoting": csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
    }


def _quotes_are_text(file: TextFile, tabs: int) -> bool:
    """Spreadsheets quote the cells of a TSV file. Scripts that join cells with tabs do not."""
    try:
        records = sum(1 for _ in _records(file, delimiter="\t"))
    except BadInput:
        return True
    tabs_by_line = [line.count("\t") for line in file.lines() if line.strip(" \n")]
    # If every line is a whole row, then a quote that joins two lines is part of the text.
    return tabs > 0 and records < len(tabs_by_line) and set(tabs_by_line) == {tabs}
