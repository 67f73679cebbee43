"""Writing one file of the copy. It may be a link to the input, which must never change."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safepad.saved.saved_files import read_json


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the place of `path`."""
    new = path.with_name(f".safepad-{path.name}")
    yield new
    copy_mode(path, new)
    new.replace(path)


def copy_mode(source: Path, target: Path) -> None:
    with suppress(OSError):  # Mounted drives often have no modes.
        target.chmod(source.stat().st_mode & 0o777 | 0o200)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as new:
        new.write_bytes(text.encode())


@contextmanager
def edited_json(path: Path) -> Iterator[dict[str, Any]]:
    """The file's content, which is written back only if the block changed it."""
    content = read_json(path)
    yield content
    if content != read_json(path):
        write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")
