"""Adding a stop token when asked to, and noticing when the first batches have none."""

from typing import Any

import numpy as np

from safepad.collate.arrays import Matrix
from safepad.collate.columns import ColumnValues
from safepad.collate.padder import Padder
from safepad.model.tokens import Tokens
from safepad.rows.schema import IGNORE


def append_stop(
    columns: ColumnValues, name: str, alongside: list[str], padder: Padder, is_trained: bool
) -> None:
    """Add a stop token to each row of column `name` that has none and was not truncated.

    The per-token columns `alongside` grow with it. `is_trained` says whether it gets a label.
    """
    tokens, ignore = padder.tokens, padder.ignored_label
    if not tokens.stops:
        raise ValueError(
            "append_eos=True, but the tokenizer has no EOS. Add one with "
            "safepad.repair(tokenizer, model)."
        )
    stop = min(tokens.stops) if tokens.eos is None else tokens.eos
    for index, ids in enumerate(columns[name]):
        if not 0 < len(ids) < (padder.max_length or 0) or tokens.ends_on_stop(ids):
            continue
        for other in alongside:
            values = columns[other][index]
            last = values[-1]
            if other == "labels":
                last = stop if is_trained and last not in (ignore, IGNORE) else ignore
            elif other == "position_ids":
                last = last + 1
            elif other == "decoder_input_ids":
                last = ids[-1]
            elif other == "special_tokens_mask":
                last = 1
            elif other == "mm_token_type_ids":
                last = 0
            columns[other][index] = _extended(values, last)
        columns[name][index] = _extended(ids, stop)


def _extended(values: Any, last: Any) -> Any:
    return (
        [*values, last]
        if isinstance(values, list)
        else np.insert(values, len(values), last, axis=0)
    )


class StopWatch:
    """Reads the first batches until it has seen a trained stop, or enough rows without one."""

    def __init__(self) -> None:
        self.done = False
        self.rows = 0
        self._batches = 0
        self._lengths: set[int] = set()

    def none_supervised(self, labels: Matrix, lengths: list[int], tokens: Tokens) -> bool:
        """Count one more batch, and return True if it is now time to warn."""
        self.rows += len(labels)
        self._batches += 1
        self._lengths.update(lengths)
        if np.isin(labels, list(tokens.stops)).any():
            self.done = True
            return False
        self.done = self.rows >= 64 or (self._batches >= 4 and self.rows >= 8)
        # Rows that all have one length are pretraining blocks, which need no stop.
        return self.done and len(self._lengths) > 1
