"""The columns of a batch that line up token for token, so that their labels can be edited."""

from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from safepad.read.marked_sample import locate
from safepad.rows.attention_masks import keeps_documents_apart
from safepad.rows.facts import Fact, Marks
from safepad.rows.layouts import TARGET_TASKS, Columns, read_rows, token_columns
from safepad.rows.marking import RowContext, mark
from safepad.rows.ragged import Ints, Rows
from safepad.rows.schema import IGNORE, LOSS_MASKS, MEDIA_COLUMNS, TARGET_COLUMNS
from safepad.rows.settings import Settings


@dataclass
class Block:
    """Most batches are one block. An encoder-decoder's are two: the inputs and the targets. Some
    preference batches have one for each of `prompt_`, `chosen_` and `rejected_`.
    """

    #: By their names in the batch, less `prefix`.
    columns: dict[str, torch.Tensor]
    context: RowContext
    #: The same rows before they were collated, where those were token ids already.
    stored: Rows | None = None
    prefix: str = ""
    #: An attention mask that keeps packed documents apart, as a 4D tensor or by numbering them.
    #: It is read and never written.
    packing_mask: torch.Tensor | None = None
    _marks: Marks | None = None

    @property
    def holds_targets(self) -> bool:
        return "input_ids" not in self.columns

    @property
    def shape(self) -> torch.Size:
        return self.columns["labels" if self.holds_targets else "input_ids"].shape

    @property
    def marks(self) -> Marks:
        """The facts about these rows as they are now, by the rules that the checks use."""
        if self._marks is None:
            self._marks = mark(self._rows(), self.context)
        return self._marks

    def found(self, fact: Fact) -> tuple[Ints, Ints]:
        """The rows that show `fact`, and for each the first flat position that does."""
        nothing = np.zeros(0, np.int64)
        return self.marks.found.get(fact, (nothing, nothing))

    def write(self, name: str, values: Ints) -> None:
        """Replace a column by these flat values. The collator's own tensor is left as it is."""
        like = self.columns.get(name, self.columns.get("input_ids"))
        assert like is not None
        self.columns[name] = torch.tensor(values).to(like).view(self.shape)
        self._marks = None

    def write_labels(self, labels: Ints) -> None:
        """Preference batches say which tokens are trained by a loss mask, not by labels."""
        if "labels" in self.columns:
            self.write("labels", labels)
            return
        for name in LOSS_MASKS:
            if name in self.columns:
                self.write(name, labels != IGNORE)

    def _rows(self) -> Rows:
        index, task = np.arange(self.shape[0]), self.context.task
        columns = token_columns({"attention_mask": self.packing_mask, **self.columns})
        rows = read_rows(columns, index, task, Settings())
        assert rows is not None
        if self.stored is None:
            return rows
        return locate(rows, self.stored, self.context.tokens, targets=self.holds_targets)


def blocks_of(batch: Mapping[str, Any], stored: Columns, context: RowContext) -> list[Block]:
    """The blocks of `batch` that can be read. `stored` holds the rows that it was made from."""
    tensors = {
        name: torch.as_tensor(value)
        for name, value in batch.items()
        if isinstance(value, torch.Tensor | np.ndarray) and value.ndim >= 2
    }
    blocks = []
    if context.task in TARGET_TASKS:
        targets = {name: tensors.pop(name) for name in TARGET_COLUMNS if name in tensors}
        if "labels" in targets:
            own = {name: stored[name] for name in ("labels",) if name in stored}
            blocks.append(Block(targets, context, _stored_rows(own, context)))
        context = context.of_source
    prefixes = [name.removesuffix("input_ids") for name in tensors if name.endswith("input_ids")]
    for prefix in prefixes:
        ids = tensors[f"{prefix}input_ids"]
        columns = {
            name.removeprefix(prefix): tensor
            for name, tensor in tensors.items()
            if name.startswith(prefix)
            and name not in MEDIA_COLUMNS
            and tensor.shape[:2] == ids.shape
        }
        if ids.ndim != 2:
            continue
        mask = tensors.get(f"{prefix}attention_mask")
        if keeps_documents_apart(mask):
            columns.pop("attention_mask", None)
        else:
            mask = None
        own_rows = None if prefix else _stored_rows(stored, context)
        blocks.append(Block(columns, context, own_rows, prefix, packing_mask=mask))
    return blocks


def write_back(batch: MutableMapping[str, Any], block: Block) -> None:
    as_numpy = any(isinstance(value, np.ndarray) for value in batch.values())
    for name, tensor in block.columns.items():
        batch[block.prefix + name] = tensor.numpy() if as_numpy else tensor


def _stored_rows(stored: Columns, context: RowContext) -> Rows | None:
    first = stored.get("input_ids") or stored.get("labels")
    if first is None:
        return None
    return read_rows(stored, np.arange(len(first.lengths)), context.task, Settings())
