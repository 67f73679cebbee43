"""The rows of JSON, CSV and text files, one at a time.

datasets and pandas are not used for these. They turn text that looks like a date into one, fail on
a key that comes late, end a CSV cell at a NUL, and name no line when they fail.
"""

import bz2
import csv
import gzip
import json
import lzma
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from safepad.report.errors import BadInput

Row = dict[str, Any]

MAX_ROW_SIZE = 16_000_000
COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_SEPARATORS = ",;\t|"
_NUL_AFTER_EACH_LETTER = re.compile("(?:[^\0]\0){3}")
#: Python's "surrogateescape" puts one of these for each byte that it cannot decode.
_UNDECODED = re.compile("[\udc80-\udcff]")
_SPACE = re.compile(r"\s*")


def refuse_large(size: int, where: str) -> None:
    if size > MAX_ROW_SIZE:
        raise BadInput(
            f"{where} is past the limit of {MAX_ROW_SIZE // 10**6} MB a row. Split it into several."
        )


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    def lines(self) -> Iterator[str]:
        opener = COMPRESSIONS.get(self.path.suffix.lower(), open)
        options = {"encoding": self.encoding, "errors": "surrogateescape"}
        with opener(self.path, "rt", **options) as file:
            for number, line in enumerate(file, 1):
                if "\0" in line and _NUL_AFTER_EACH_LETTER.search(line):
                    raise self._misread(number, "every other byte is NUL", "utf-16 or utf-16-le")
                if not line.isascii() and (found := _UNDECODED.search(line)):
                    byte = f"it holds the byte {ord(found[0]) - 0xDC00:#x}"
                    raise self._misread(number, byte, "cp1252, gb18030 or utf-16")
                if not line.startswith(("[", "{")):  # A line of JSON may hold every row.
                    refuse_large(len(line), f"{self.path}: line {number}")
                yield line.removeprefix("\ufeff") if number == 1 else line

    def _misread(self, number: int, sign: str, examples: str) -> BadInput:
        return BadInput(
            f"{self.path}: line {number} is not {self.encoding.upper()}: {sign}. Save the file as "
            f"UTF-8, or name its encoding with --encoding, such as {examples}."
        )


def text_rows(file: TextFile) -> Iterator[Row]:
    """One row for each line that is not blank."""
    return ({"text": line.removesuffix("\n")} for line in file.lines() if line.strip())


def json_rows(file: TextFile) -> Iterator[Row]:
    """The objects of a file, whether they stand one on a line, over several, or in an array."""
    for line, value in _json_values(file):
        for number, row in enumerate(value if isinstance(value, list) else [value]):
            if not isinstance(row, dict):
                place = f"row {number}" if isinstance(value, list) else f"line {line}"
                raise BadInput(
                    f"{file.path}: {place} is {row!r:.40}. Make each row an object, as in "
                    '{"text": ...}.'
                )
            yield row


def _json_values(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Each value at the top of the file, with the line on which it starts."""
    decode, text, first_line, retry_at = json.JSONDecoder().raw_decode, "", 1, 0
    for line in chain(file.lines(), [""]):
        text += line
        if line and len(text) < retry_at:
            continue
        while text:
            start = _SPACE.match(text).end()  # type: ignore[union-attr]
            first_line += text.count("\n", 0, start)
            text = text[start:]
            if not text:
                break
            try:
                value, end = decode(text)
            except json.JSONDecodeError as error:
                if line and error.pos >= len(text.rstrip()):
                    break  # The value goes on in the next line.
                raise _invalid_json(file, first_line, text, error) from None
            yield first_line, value
            first_line += text.count("\n", 0, end)
            text = text[end:]
        # Trying again after every line would take quadratic time for a long array.
        retry_at = 4 * len(text)


def _invalid_json(file: TextFile, line: int, text: str, error: json.JSONDecodeError) -> BadInput:
    found = text[error.pos :].partition("\n")[0]
    before = text[: error.pos].rstrip()
    if found.startswith(("```", "//", "#")):
        remedy = "JSON has no comments or code fences: delete that line."
    elif found.startswith(",") or (before.endswith(",") and found.startswith(("]", "}"))):
        remedy = "Delete the comma there, which has no item after it."
    else:
        remedy = "Correct it, or drop that row."
    return BadInput(
        f"{file.path}: what starts on line {line} is not valid JSON: "
        f"{error.msg.removesuffix(' at')} at line {line + error.lineno - 1}, column {error.colno}"
        f"{f' ({found[:30]!r})' if found else ''}. {remedy}"
    )


def table_rows(file: TextFile) -> Iterator[Row]:
    """The rows of a CSV or TSV file. Every cell is text: "007" is no number, "None" is no null."""
    csv.field_size_limit(MAX_ROW_SIZE + 1)
    records = _records(file, **_dialect(file))
    _, header = next(records, (0, []))
    names = [name for name in header if name.strip()]
    if len(set(names)) < len(names):
        raise BadInput(f"{file.path} names a column twice in {names}. Give each its own name.")
    for line, cells in records:
        if any(cells[len(header) :]):
            raise BadInput(
                f"{file.path}: line {line} has {len(cells)} fields, but the first line names the "
                f"columns {names!r:.100}. If that line is a title, delete it. Otherwise put "
                "double quotes around each cell that holds the separator."
            )
        yield {name: cell or None for name, cell in zip_longest(header, cells) if name in names}


def _records(file: TextFile, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """Each record that is not blank, with its first line. Excel writes a blank row as ",,"."""
    reader, line = csv.reader(file.lines(), strict=True, **dialect), 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise _BadQuote(
            f"{file.path}: the row on line {line} cannot be read: {error}. A cell that starts with "
            "a double quote must end with one, and have each quote inside it doubled."
        ) from None


class _BadQuote(BadInput):
    pass


def _dialect(file: TextFile) -> dict[str, Any]:
    """Only the header decides the separator, since cells of prose hold every kind."""
    header = next((line for line in file.lines() if line.strip(f"{_SEPARATORS} \n")), "")
    unquoted = re.sub('"[^"]*"', "", header)
    by_name = "\t" if ".tsv" in file.path.name.lower() else ","
    separator = next((one for one in by_name + _SEPARATORS if one in unquoted), by_name)
    is_spaced = 0 < unquoted.count(separator) == unquoted.count(f"{separator} ")
    dialect = {"delimiter": separator, "skipinitialspace": is_spaced}
    if separator == "\t" and _quotes_are_text(file, header.count("\t")):
        dialect["quoting"] = csv.QUOTE_NONE
    return dialect


def _quotes_are_text(file: TextFile, tabs: int) -> bool:
    """Spreadsheets quote the cells of a TSV file. Scripts that join cells with tabs do not."""
    try:
        records = sum(1 for _ in _records(file, delimiter="\t"))
    except _BadQuote:
        return True
    tabs_by_line = [line.count("\t") for line in file.lines() if line.strip()]
    # If every line is a whole row, then a quote that joins two lines is part of the text.
    return tabs > 0 and records < len(tabs_by_line) and set(tabs_by_line) == {tabs}
