"""The collator that `repair(trainer)` puts around the user's own."""

import copy
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from safepad.model.objective import GENERATING
from safepad.model.protocols import Collator
from safepad.repairing import relabel, special_edits
from safepad.repairing.block import Block, blocks_of, write_back
from safepad.repairing.resize import packing_columns
from safepad.repairing.whole_rows import WholeRows
from safepad.report.remedy import Cure
from safepad.rows.layouts import TOKEN_COLUMNS, Columns, token_columns
from safepad.rows.marking import RowContext
from safepad.rows.ragged import Ragged

#: For each cure of batches: what they were like, what they are like now, and what that alters.
BATCH_CURES = {
    Cure.RESTORE_PROMPT_MASK: ("prompts are trained", "the rows' own masks hold", ""),
    Cure.MASK_PLACEHOLDERS: ("placeholders are trained", "placeholders have label -100", ""),
    Cure.CORRECT_ATTENTION: ("attention_mask is wrong", "it is 1 on real tokens alone", ""),
    Cure.MASK_PADDING: (
        "padding is trained",
        "padding has label -100",
        "The loss will be higher, since padding no longer lowers it.",
    ),
    Cure.LABEL_STOPS: ("stop tokens are masked", "real stop tokens are trained", ""),
    Cure.DROP_DOUBLED: ("special tokens are doubled", "each stands once", ""),
    Cure.ADD_BOS: ("rows lack BOS", "rows start with BOS", "Rows grow by one token."),
    Cure.APPEND_STOP: (
        "rows lack a stop token",
        "whole rows end on one",
        "They grow by one token.",
    ),
}


@dataclass(frozen=True)
class Corrections:
    cures: frozenset[Cure] = frozenset()
    #: Ids that are replaced wherever they stand in a batch.
    new_ids: Mapping[int, int] = field(default_factory=dict)
    whole_rows: WholeRows | None = None
    #: Loss masks that the trainer would have dropped. The user's collator does not get them.
    extra_columns: tuple[str, ...] = ()
    ignores_completion_mask: bool = False


class CorrectingCollator:
    """Calls the user's collator, then corrects its batch. Other attributes are the user's."""

    def __init__(
        self, data_collator: Collator, corrections: Corrections, context: RowContext
    ) -> None:
        self.data_collator, self.corrections, self.context = data_collator, corrections, context
        self.__name__ = getattr(data_collator, "__name__", type(data_collator).__name__)

    def __getattr__(self, name: str) -> Any:
        # pickle and copy ask for special names before `data_collator` is there.
        if name.startswith("__") or name == "data_collator":
            raise AttributeError(name)
        return getattr(self.data_collator, name)

    def __call__(self, rows: list[Any]) -> Any:
        stored = self._stored(rows)  # First, since a collator may edit its rows.
        if extra := self.corrections.extra_columns:
            rows = [{name: row[name] for name in row if name not in extra} for row in rows]
        batch = self.data_collator(rows)
        if not isinstance(batch, MutableMapping):
            return batch
        batch = copy.copy(batch)
        for name, value in list(batch.items()):
            if name.endswith(("input_ids", "labels")) and self.corrections.new_ids:
                is_ids = not name.endswith("labels") or self.context.task in GENERATING
                batch[name] = self._with_new_ids(value) if is_ids else value
        for block in blocks_of(batch, stored, self.context) if self.corrections.cures else ():
            positions = block.columns.get("position_ids")
            self._correct(block)
            write_back(batch, block)
            if positions is not None and block.columns["position_ids"] is not positions:
                packing = packing_columns(block.columns["position_ids"])
                batch.update({name: packing[name] for name in packing if name in batch})
        return batch

    def _correct(self, block: Block) -> None:
        """Labels come first, while the batch's rows can still be matched with the stored ones."""
        cures, whole = self.corrections.cures, self.corrections.whole_rows
        for cure, correction in (
            (Cure.CORRECT_ATTENTION, relabel.correct_attention),
            (Cure.RESTORE_PROMPT_MASK, relabel.restore_prompt_mask),
            (Cure.MASK_PLACEHOLDERS, relabel.mask_placeholders),
            (Cure.MASK_PADDING, relabel.mask_padding),
            (Cure.LABEL_STOPS, relabel.label_stops),
        ):
            if cure in cures:
                correction(block)
        if not block.can_resize:
            return
        multiple = getattr(self.data_collator, "pad_to_multiple_of", None) or 1
        # Before the other two, since a row is known to be whole by the length that it came with.
        if whole is not None:
            special_edits.append_stop(block, multiple, whole)
        if Cure.DROP_DOUBLED in cures:
            special_edits.drop_doubled(block, multiple)
        if Cure.ADD_BOS in cures:
            special_edits.add_bos(block, multiple)

    def _stored(self, rows: list[Any]) -> Columns:
        if not self.corrections.cures or not all(isinstance(row, Mapping) for row in rows):
            return {}
        names = TOKEN_COLUMNS.intersection(rows[0])
        if self.corrections.ignores_completion_mask:
            names -= {"completion_mask"}
        columns = token_columns({name: [row.get(name) for row in rows] for name in names})
        for name in {"input_ids", "labels"} & set(columns):
            columns[name] = Ragged(self._with_new_ids(columns[name].values), columns[name].offsets)
        return columns

    def _with_new_ids(self, ids: Any) -> Any:
        if isinstance(ids, list):
            return [self._with_new_ids(one) for one in ids]
        if not isinstance(ids, torch.Tensor | np.ndarray):
            return self.corrections.new_ids.get(ids, ids)
        changed = ids.clone() if isinstance(ids, torch.Tensor) else ids.copy()
        for old, new in self.corrections.new_ids.items():
            changed[ids == old] = new
        return changed
