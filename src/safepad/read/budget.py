"""Which rows a sample takes, and when it has enough of them."""

import math
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from safepad.rows.layouts import Columns

MAX_ROWS = 512
MAX_TOKENS = 50_000
#: Counted from the first row, which may have had to import a decoder or open an archive.
SECONDS = 5.0

_MIN_ROWS = 32
#: Some faults of conversations show only in the sample, and one row in a hundred is still a fault.
_MIN_CHATS, _MAX_CHAT_TOKENS = MAX_ROWS, 400_000
#: Audio, images and very long texts reach this many numbers, and fewer such rows are read.
_MANY_VALUES, _MIN_LARGE_ROWS = 2_000_000, 16
_MAX_VALUES = 32_000_000


def choose_rows(size: int, nominated: list[int]) -> list[int]:
    """`nominated`, the first and the last row, then others in an order that stays well spread.

    >>> choose_rows(1000, [7])[:3]
    [7, 0, 999]
    """
    generator = np.random.default_rng(0)
    spread = generator.choice(size, min(size, MAX_ROWS), replace=False).tolist()
    return list(dict.fromkeys([*nominated, 0, size - 1, *spread]))[: max(MAX_ROWS, len(nominated))]


class Budget:
    """Sizes end most samples, so that a report does not depend on how fast the machine is."""

    def __init__(self, at_least: int, reply_header: tuple[int, ...]) -> None:
        """Rows count as conversations once a batch holds the tokens of `reply_header`."""
        self._at_least, self._reply_header, self._chats = at_least, reply_header, False
        self._rows = self._tokens = self._row_values = self._batch_values = 0
        self._deadline = math.inf

    def count_row(self, row: Any) -> None:
        self._deadline = min(self._deadline, time.monotonic() + SECONDS)
        self._rows += 1
        self._row_values += _values_in(row)

    def count_batch(self, batch: Any, columns: Columns) -> None:
        self._batch_values += _values_in(batch)
        if self._reply_header and not self._chats:
            ids = [columns[name].values for name in columns if name.endswith("input_ids")]
            self._chats = bool(ids and np.isin(self._reply_header, np.concatenate(ids)).all())
        # More batches with no token column would show nothing more.
        self._tokens += max((len(one.values) for one in columns.values()), default=MAX_TOKENS)

    @property
    def is_out_of_time(self) -> bool:
        return time.monotonic() > self._deadline

    @property
    def has_run_out(self) -> bool:
        """Whether to stop even in the middle of a batch."""
        values = max(self._row_values, self._batch_values)
        if values > _MANY_VALUES and self._rows >= max(self._at_least, _MIN_LARGE_ROWS):
            return True
        return values > _MAX_VALUES or self.is_out_of_time

    @property
    def has_enough(self) -> bool:
        """Whether to stop after this batch."""
        wants_chats = self._chats and self._tokens < _MAX_CHAT_TOKENS
        has_rows = self._rows >= max(self._at_least, _MIN_CHATS if wants_chats else _MIN_ROWS)
        return self.has_run_out or (has_rows and self._tokens >= MAX_TOKENS)


def _values_in(value: Any) -> int:
    """About how many numbers `value` holds. A list's first item stands for the others.

    >>> _values_in({"features": [[0.0] * 30] * 8, "labels": np.zeros(5)})
    245
    """
    if isinstance(value, Mapping):
        return sum(map(_values_in, value.values()))
    if isinstance(value, list | tuple):
        return len(value) * _values_in(value[0]) if value else 0
    shape = getattr(value, "shape", None)
    return math.prod(shape) if isinstance(shape, tuple) else 1
