"""The columns of a batch that line up token for token, so that their labels can be edited."""

from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from safepad.read.marked_sample import locate
from safepad.repairing.splicing import like
from safepad.rows.attention_masks import keeps_documents_apart
from safepad.rows.facts import Marks
from safepad.rows.layouts import TARGET_TASKS, Columns, read_rows, token_columns
from safepad.rows.marking import RowContext, mark
from safepad.rows.ragged import Ints, Rows
from safepad.rows.schema import IGNORE, LOSS_MASKS, TARGET_COLUMNS
from safepad.rows.settings import Settings


@dataclass
class Block:
    """Most batches are one block. An encoder-decoder's are two: the inputs and the targets. Some
    preference batches have one for each of `prompt_`, `chosen_` and `rejected_`.
    """

    batch: MutableMapping[str, Any]
    #: By their names in the batch, less `prefix`.
    columns: dict[str, Any]
    context: RowContext
    #: The same rows before they were collated, where those were token ids already.
    stored: Rows | None
    prefix: str = ""
    _marks: Marks | None = None

    @property
    def holds_targets(self) -> bool:
        return "input_ids" not in self.columns

    @property
    def ids(self) -> Any:
        return self.columns["labels" if self.holds_targets else "input_ids"]

    @property
    def has_packing_mask(self) -> bool:
        """Such an attention mask is read, and must never be written."""
        return keeps_documents_apart(self.columns.get("attention_mask"))

    @property
    def marks(self) -> Marks:
        """The facts about these rows as they are now, by the rules that the checks use."""
        if self._marks is None:
            rows = _rows(token_columns(self.columns), self.context)
            assert rows is not None
            if self.stored is not None:
                rows = locate(rows, self.stored, self.context.tokens, targets=self.holds_targets)
            self._marks = mark(rows, self.context)
        return self._marks

    def write(self, name: str, values: Ints) -> None:
        """Replace a column by these flat values. The collator's own tensor is left as it is."""
        column = like(
            self.columns.get(name, self.ids), values.reshape(self.ids.shape).astype(np.int64)
        )
        self.batch[self.prefix + name] = self.columns[name] = column
        self._marks = None

    def write_labels(self, labels: Ints) -> None:
        """Preference batches say which tokens are trained by a loss mask, not by labels."""
        if "labels" in self.columns:
            self.write("labels", labels)
            return
        for name in LOSS_MASKS:
            if name in self.columns:
                self.write(name, labels != IGNORE)


def blocks_of(
    batch: MutableMapping[str, Any], stored: Columns, context: RowContext
) -> Iterator[Block]:
    """The blocks of `batch` that can be read. `stored` holds the rows that it was made from."""
    tensors = {name: value for name, value in batch.items() if getattr(value, "ndim", 0) >= 2}
    if context.task in TARGET_TASKS:
        targets = {name: tensors.pop(name) for name in TARGET_COLUMNS if name in tensors}
        if "labels" in targets:
            own = {name: stored[name] for name in ("labels",) if name in stored}
            yield Block(batch, targets, context, _rows(own, context))
        context = context.of_source
    for ids_name, ids in tensors.items():
        if ids_name.endswith("input_ids") and ids.ndim == 2:
            prefix = ids_name.removesuffix("input_ids")
            columns = {
                name.removeprefix(prefix): tensor
                for name, tensor in tensors.items()
                if name.startswith(prefix) and _lines_up(name, tensor, ids)
            }
            yield Block(batch, columns, context, None if prefix else _rows(stored, context), prefix)


def _lines_up(name: str, tensor: Any, ids: Any) -> bool:
    is_mask = name.endswith("attention_mask")
    return tensor.shape == ids.shape or (is_mask and keeps_documents_apart(tensor))


def _rows(columns: Columns, context: RowContext) -> Rows | None:
    first = columns.get("input_ids") or columns.get("labels")
    if first is None:
        return None
    return read_rows(columns, np.arange(len(first.lengths)), context.task, Settings())
