"""The collator's care for stop tokens: adding one when asked, and noticing when there is none."""

from typing import Any

import numpy as np

from safepad.collate.arrays import Matrix
from safepad.collate.columns import Columns
from safepad.core.schema import IGNORE, LOSS_MASKS
from safepad.model.tokens import Tokens


def append_stop(
    columns: Columns,
    name: str,
    alongside: list[str],
    tokens: Tokens,
    cut_at: int,
    ignore: int,
    trains_it: bool,
) -> None:
    """Replace each row of column `name` that is whole and has no stop by one that has."""
    if not tokens.stops:
        raise ValueError(
            "append_eos=True, but the tokenizer has no EOS. Add one with "
            "safepad.repair(tokenizer, model)."
        )
    stop = min(tokens.stops) if tokens.eos is None else tokens.eos
    for index, ids in enumerate(columns[name]):
        if not 0 < len(ids) < cut_at or tokens.ends_on_stop(ids):
            continue
        for other in alongside:
            values = columns[other][index]
            last = values[-1]
            if other == "labels":
                last = stop if trains_it and last not in (ignore, IGNORE) else ignore
            elif other == "position_ids":
                last = last + 1
            elif other == "decoder_input_ids":
                last = ids[-1]
            elif other == "special_tokens_mask":
                last = 1
            columns[other][index] = _extended(values, last)
        columns[name][index] = _extended(ids, stop)


def _extended(values: Any, last: Any) -> Any:
    return (
        [*values, last]
        if isinstance(values, list)
        else np.insert(values, len(values), last, axis=0)
    )


def labels_from_ids(batch: dict[str, Any], real: Any, ignore: int) -> Matrix:
    """The ids, less padding and what the loss masks leave out. Takes those masks from `batch`."""
    for name in LOSS_MASKS:
        if name in batch:
            real = real & (batch.pop(name) != 0)
    return np.where(real, batch["input_ids"], ignore)


class StopWatch:
    """Looks at the first batches until it has seen a supervised stop, or enough without one."""

    def __init__(self) -> None:
        self.done = False
        self.rows = 0
        self._batches = 0
        self._lengths: set[int] = set()

    def none_supervised(self, labels: Matrix, lengths: list[int], tokens: Tokens) -> bool:
        self.rows += len(labels)
        self._batches += 1
        self._lengths.update(lengths)
        if np.isin(labels, list(tokens.stops)).any():
            self.done = True
            return False
        self.done = self.rows >= 64 or (self._batches >= 4 and self.rows >= 8)
        # Rows of one length are pretraining blocks, which need no stop.
        return self.done and len(self._lengths) > 1
