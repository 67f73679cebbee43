"""The collator that `repair(trainer)` puts around the user's own."""

import copy
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from safepad.checks.remedies import Cure
from safepad.model.objective import GENERATING
from safepad.model.protocols import Collator
from safepad.repairing import relabel
from safepad.repairing.block import blocks_of
from safepad.repairing.splicing import like
from safepad.repairing.token_edits import TokenEdits
from safepad.rows.layouts import TOKEN_COLUMNS, Columns, token_columns
from safepad.rows.marking import RowContext
from safepad.rows.ragged import as_array
from safepad.rows.schema import IGNORE

#: In the order in which they are made.
_LABEL_CURES = {
    Cure.CORRECT_ATTENTION: relabel.correct_attention,
    Cure.RESTORE_PROMPT_MASK: relabel.restore_prompt_mask,
    Cure.MASK_PLACEHOLDERS: relabel.mask_placeholders,
    Cure.MASK_PADDING: relabel.mask_padding,
    Cure.LABEL_STOPS: relabel.label_stops,
}


@dataclass(frozen=True)
class Corrections:
    cures: frozenset[Cure] = frozenset()
    token_edits: TokenEdits = field(default_factory=TokenEdits)
    #: A pad id that lies past the embedding, and the id that takes its place.
    replaced_pad: tuple[int, int] | None = None
    #: Stop tokens that are replaced only as labels.
    new_labels: Mapping[int, int] = field(default_factory=dict)
    #: The chat template's turn headers, as ids, where they are left out of the loss.
    masked_headers: tuple[tuple[int, ...], ...] = ()
    #: Loss masks that the trainer would have dropped. The user's collator does not get them.
    extra_columns: tuple[str, ...] = ()
    ignores_completion_mask: bool = False


class CorrectingCollator:
    """Corrects the rows, calls the user's collator, and corrects its labels.

    Any other attribute is read from the user's collator, and set on it.
    """

    data_collator: Collator
    corrections: Corrections
    context: RowContext

    def __init__(
        self, data_collator: Collator, corrections: Corrections, context: RowContext
    ) -> None:
        name = getattr(data_collator, "__name__", type(data_collator).__name__)
        vars(self).update(
            data_collator=data_collator, corrections=corrections, context=context, __name__=name
        )

    def __getattr__(self, name: str) -> Any:
        # pickle and copy ask for special names before `data_collator` is there.
        if name.startswith("__") or name == "data_collator":
            raise AttributeError(name)
        return getattr(self.data_collator, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self.data_collator, name, value)

    def __call__(self, rows: list[Any], *args: Any, **options: Any) -> Any:
        corrections, stored = self.corrections, {}
        if len(rows) and all(isinstance(row, Mapping) for row in rows):
            rows = [self._with_new_pad(row) for row in rows]
            rows = list(corrections.token_edits.edited_rows(rows, self.context))
            stored = self._stored(rows)  # First, since a collator may edit its rows.
            if extra := corrections.extra_columns:
                rows = [{name: row[name] for name in row if name not in extra} for row in rows]
        batch = self.data_collator(rows, *args, **options)
        if not isinstance(batch, MutableMapping):
            return batch
        batch = self._with_new_pad(copy.copy(batch))  # The collator may have kept the old pad id.
        if cures := [cure for name, cure in _LABEL_CURES.items() if name in corrections.cures]:
            for block in blocks_of(batch, stored, self.context):
                for cure in cures:
                    cure(block)
        multiple = getattr(self.data_collator, "pad_to_multiple_of", None) or 1
        corrections.token_edits.edit_batch(batch, self.context, multiple)
        if corrections.new_labels:
            self._teach_other_stops(batch)
        return batch

    def _teach_other_stops(self, batch: MutableMapping[str, Any]) -> None:
        for name in {"labels", "shift_labels"}.intersection(batch):
            labels = as_array(batch[name])
            for old, new in self.corrections.new_labels.items():
                labels = relabel.with_other_stop(labels, old, new, self.context.tokens)
            if self.context.task == "causal" and "input_ids" in batch:
                ids, headers = as_array(batch["input_ids"]), self.corrections.masked_headers
                in_header = relabel.header_positions(ids, headers)
                labels[in_header if name == "labels" else np.roll(in_header, -1)] = IGNORE
            batch[name] = like(batch[name], labels)

    def _stored(self, rows: list[Any]) -> Columns:
        if self.corrections.cures.isdisjoint(_LABEL_CURES):
            return {}
        names = TOKEN_COLUMNS.intersection(rows[0])
        if self.corrections.ignores_completion_mask:
            names -= {"completion_mask"}
        return token_columns({name: [row.get(name) for row in rows] for name in names})

    def _with_new_pad(self, columns: Any) -> Any:
        """A copy of a row or a batch, or the thing itself where no id is replaced."""
        if (pads := self.corrections.replaced_pad) is None:
            return columns
        endings = ("input_ids", "labels") if self.context.task in GENERATING else ("input_ids",)
        changed = copy.copy(columns) if isinstance(columns, MutableMapping) else dict(columns)
        for name in [name for name in columns if name.endswith(endings)]:
            changed[name] = _replaced(columns[name], *pads)
        return changed


def _replaced(ids: Any, old: int, new: int) -> Any:
    if isinstance(ids, list | tuple):
        return [_replaced(one, old, new) for one in ids]
    if isinstance(ids, torch.Tensor | np.ndarray):
        return like(ids, np.where(as_array(ids) == old, new, as_array(ids)))
    return new if ids == old else ids
