"""Which columns of a run's rows must change when a token is added to them or taken out."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from safepad.model.objective import Task
from safepad.read.example import Row
from safepad.rows.layouts import TARGET_TASKS
from safepad.rows.schema import MEDIA_COLUMNS, PER_TOKEN_COLUMNS, TARGET_COLUMNS

_IDS = re.compile(r"(?!decoder_)(.*)input_ids|(.*(?:prompt|chosen|rejected|completion)_)ids")
#: Integers that count no tokens.
_CLASS_OR_KEY = re.compile(r"labels?|label_ids|(.*_)?(id|idx|index)")
#: These hold the ids one place further on, so copying a neighbour's value would be wrong.
_SHIFTED = ("shift_labels", "decoder_input_ids")


@dataclass
class IdColumn:
    """A column of token ids. A row has several under a preference trainer or an encoder-decoder."""

    name: str
    #: What the names of its own masks and labels start with.
    prefix: str
    #: The columns that have a value for each of its ids.
    per_token: set[str]
    #: An answer that the collator puts after a prompt starts no text, and that prompt ends none.
    starts_text: bool = True
    ends_text: bool = True
    #: The columns that hold the number of its ids.
    lengths: set[str] = field(default_factory=set)
    #: Where all rows of a split have one width they keep it, since the collator may not pad.
    fixed_widths: set[int] = field(default_factory=set)


@dataclass
class RowLayout:
    """One row cannot show this, since a column may have that row's length by chance."""

    columns: dict[str, IdColumn] = field(default_factory=dict)
    #: False if some column may hold positions, such as the length of the prompt.
    tokens_may_shift: bool = True
    #: False if some column depends on the tokens in a way that is not known.
    rows_may_grow: bool = True

    def learn(self, rows: Sequence[Row], task: Task | None) -> None:
        """`rows` are some rows of one split, as the collator gets them."""
        found = id_columns(rows[0], task)
        columns = [self.columns.setdefault(one.name, one) for one in found]
        sizes = {one.name: [len(row[one.name]) for row in rows] for one in columns}
        for one in columns:
            if len(rows) > 1 and len(set(sizes[one.name])) == 1:
                one.fixed_widths.add(sizes[one.name][0])
        known = {*sizes, *MEDIA_COLUMNS, "seq_lengths"}.union(*(one.per_token for one in columns))
        for name in rows[0].keys() - known:
            values = [row.get(name) for row in rows]
            if not (numbers := _first_numbers(values[0])):
                continue
            shapes = [_shape(value) for value in values]
            counts = [shape[0] if shape else one for shape, one in zip(shapes, values, strict=True)]
            owners = [one for one in columns if counts == sizes[one.name]]
            if owners and name not in _SHIFTED:
                owner = max(owners, key=lambda one: name.startswith(one.prefix))
                (owner.per_token if shapes[0] else owner.lengths).add(name)
            elif owners or len(set(shapes)) > 1 or _counts_from_end(counts, sizes.values()):
                self.tokens_may_shift = self.rows_may_grow = False
            elif any(map(_is_integer, numbers)) and not _CLASS_OR_KEY.fullmatch(name):
                self.tokens_may_shift = False


def id_columns(row: Row, task: Task | None) -> list[IdColumn]:
    """The columns of ids, as far as names tell.

    >>> row = {"prompt_ids": [1], "chosen_ids": [5, 2]}
    >>> [(one.name, one.starts_text, one.ends_text) for one in id_columns(row, "causal")]
    [('prompt_ids', True, False), ('chosen_ids', False, True)]
    """
    matches = [match for name in row if row[name] is not None and (match := _IDS.fullmatch(name))]
    prefixes = {match[0]: match[1] or match[2] or "" for match in matches}
    names = PER_TOKEN_COLUMNS.keys() - {"input_ids", *TARGET_COLUMNS, *_SHIFTED}
    if task not in (*TARGET_TASKS, "classification"):
        names.add("labels")
    columns = []
    for name, prefix in prefixes.items():
        is_prompt = "prompt_" in prefix
        is_whole_text = not prefix or f"{prefix}labels" in row or "prompt_" not in prefixes.values()
        per_token = {prefix + one for one in names}
        columns.append(IdColumn(name, prefix, per_token, is_prompt or is_whole_text, not is_prompt))
    if task in TARGET_TASKS and row.get("labels") is not None:
        columns.append(IdColumn("labels", "decoder_", {"decoder_attention_mask"}))
    return columns


def _shape(value: Any) -> tuple[int, ...]:
    """As `np.shape`, without reading a whole list."""
    if isinstance(value, list | tuple):
        return (len(value), *(_shape(value[0]) if value else ()))
    return tuple(getattr(value, "shape", ()))


def _first_numbers(value: Any) -> list[Any]:
    """Those in a dict, such as a span's start and end, may be positions too."""
    if isinstance(value, Mapping):
        return [number for one in value.values() for number in _first_numbers(one)]
    if isinstance(value, list | tuple):
        return _first_numbers(value[0]) if value else [0]
    return [value] if isinstance(value, int | float | np.number | np.ndarray | torch.Tensor) else []


def _is_integer(number: Any) -> bool:
    return np.asarray(number).dtype.kind in "iu"


def _counts_from_end(counts: list[Any], sizes: Iterable[list[int]]) -> bool:
    """Whether a column keeps one distance from the row's length, as its last position does."""
    return all(map(_is_integer, counts)) and any(
        len(set(size)) > 1 and np.ptp(np.subtract(size, counts)) == 0 for size in sizes
    )
