"""One call of the run's model, and the variations of it that experiments make."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from safepad.model.late import torch
from safepad.report.errors import Unavailable
from safepad.rows.attention_masks import document_numbers

_IDS = "input_ids"


@dataclass(frozen=True)
class Call:
    """A batch with all its columns. One of sentence pairs has a column of ids for each side."""

    columns: dict[str, Any]
    #: The names of the columns that hold the ids which the model reads.
    sides: tuple[str, ...]
    #: The batch is for multiple choice, and each choice is a row here.
    of_choices: bool = False
    #: The model may want the columns as one argument, as those of sentence-transformers do.
    is_one_side: bool = False

    @staticmethod
    def of(batch: Mapping[str, Any]) -> Call:
        # sentence-transformers gives its model the batch as one argument.
        nested = [one for one in batch.values() if isinstance(one, Mapping) and _IDS in one]
        given = nested[0] if nested else batch
        columns = {name: value for name, value in given.items() if value is not None}
        integers = [name for name, value in columns.items() if _holds_integers(value)]
        sides = [name for name in integers if name.endswith(_IDS) and "decoder" not in name]
        if _IDS in sides:
            sides = [_IDS]
        elif not sides and "labels" not in integers:
            raise Unavailable("the batches hold no tensor of ids")
        shape = columns[sides[0]].shape if sides else ()
        if 0 in shape:
            raise Unavailable("the batch is empty")
        if len(shape) == 3:
            flat = [name for name in integers if columns[name].shape == shape]
            columns = {name: columns[name].flatten(0, 1) for name in flat}
        return Call(columns, tuple(sides), of_choices=len(shape) == 3, is_one_side=bool(nested))

    def __len__(self) -> int:
        return len(self.columns[self.sides[0] if self.sides else "labels"])

    def side(self, side: str) -> Call:
        """One side as a batch of its own, with the prefix taken off its columns' names."""
        prefix = _prefix(side)
        own = {n.removeprefix(prefix): v for n, v in self.columns.items() if n.startswith(prefix)}
        return Call(own, (_IDS,), is_one_side=True)

    def documents(self, side: str) -> torch.Tensor:
        """For each token, the number of its document within its row. Padding gets 0."""
        ids, prefix = self.columns[side], _prefix(side)
        mask = self.columns.get(f"{prefix}attention_mask")
        numbers = torch.ones_like(ids, device="cpu")
        if isinstance(mask, torch.Tensor) and mask.shape == ids.shape:
            numbers = mask.long().cpu()
        elif (found := document_numbers(mask, tuple(ids.shape))) is not None:
            numbers = torch.from_numpy(np.asarray(found)).long()
        positions = self.columns.get(f"{prefix}position_ids")
        if isinstance(positions, torch.Tensor) and positions.shape == ids.shape:
            real, positions = numbers > 0, positions.cpu()
            restarts = real & (positions == positions[real].min())
            if restarts.sum(1).max() > 1:
                return restarts.cumsum(1) * real
        return numbers

    def real(self, side: str) -> torch.Tensor:
        return self.documents(side) > 0

    @property
    def is_packed(self) -> bool:
        return any(self.documents(side).max() > 1 for side in self.sides)

    @property
    def media(self) -> list[str]:
        """The columns that hold sounds, images or other inputs that are no tokens."""
        return [
            name
            for name, value in self.columns.items()
            if name.endswith(("_values", "_features", "_patches")) or "pixel_values" in name
            if isinstance(value, torch.Tensor | list)
        ]

    def padding(self, row: int | slice = slice(None)) -> Literal["left", "right"] | None:
        real = [self.real(side)[row] for side in self.sides]
        if not all(one[..., 0].all() for one in real):
            return "left"
        return None if all(one.all() for one in real) else "right"

    def rows(self, rows: list[int]) -> Call:
        """A column, such as the patches of all images, may have no entry for each row."""
        size, columns = len(self), dict(self.columns)
        for name, value in self.columns.items():
            if isinstance(value, torch.Tensor) and value.ndim and size > 1:
                if len(value) != size:
                    raise Unavailable(f"{name} cannot be split into rows")
                columns[name] = value[rows]
            elif isinstance(value, list) and len(value) == size:
                columns[name] = [value[row] for row in rows]
        return replace(self, columns=columns)

    def alone(self, row: int, apart: tuple[str, ...]) -> Call:
        """One row with no padding. The columns in `apart` do not line up with the ids."""
        one = self.rows([row])
        columns = dict(one.columns)
        for side in self.sides:
            real = one.real(side)[0]
            for name, value in one.columns.items():
                if not name.startswith(_prefix(side)) or name in apart:
                    continue
                if not isinstance(value, torch.Tensor):
                    continue
                if name.endswith("attention_mask") and value.shape[-2:] == (len(real),) * 2:
                    columns[name] = value[..., real, :][..., real]
                elif value.shape[1:2] == real.shape and (value.ndim == 2 or "mask" in name):
                    columns[name] = value[:, real]
                    if name.endswith("position_ids") and not real[0]:
                        columns[name] = columns[name] - columns[name][:, :1]
        return replace(self, columns=columns)

    def altered(self, name: str, where: torch.Tensor, token: int) -> Call:
        """The same call, with `token` at those places of the column `name`."""
        ids = self.columns[name]
        altered = ids.masked_fill(where.to(ids.device), token)
        return replace(self, columns={**self.columns, name: altered})


def _prefix(side: str) -> str:
    return side.removesuffix(_IDS)


def _holds_integers(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.ndim in (2, 3)
        and (value.dtype in (torch.int64, torch.int32))
    )
