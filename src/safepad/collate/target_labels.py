"""Labels with a length of their own: the target of an encoder-decoder, or a CTC transcript."""

from typing import Any

import torch

from safepad.collate import stops, trim
from safepad.collate.columns import Arrays, ColumnValues, lengths_of
from safepad.collate.padder import Padder
from safepad.model.protocols import Model
from safepad.rows.schema import IGNORE, TARGET_COLUMNS


def pad_targets(
    columns: ColumnValues, padder: Padder, *, ends_on_stop: bool, decoder_start: int | None = None
) -> tuple[Arrays, list[int]]:
    """Return the padded target columns, and each target's length. It edits `columns`.

    The model puts `decoder_start` in front of the labels itself, so it is dropped from them.
    """
    lengths_of(columns, "labels")  # Raises for a row whose labels are no sequence.
    trim.strip_target_padding(columns, padder.tokens, padder.ignored_label, ends_on_stop)
    names = [name for name in TARGET_COLUMNS if name in columns]
    # Rows that bring their own decoder inputs have aligned the labels with them already.
    if decoder_start is not None and "decoder_input_ids" not in columns:
        _drop_decoder_start(columns, names, decoder_start)
    if padder.append_eos and ends_on_stop:
        stops.append_stop(columns, "labels", names[1:], padder, is_trained=True)
    lengths = lengths_of(columns, "labels")
    others = [len(row) for name in names[1:] for row in columns[name]]
    width = padder.width(lengths + others, "labels")
    # Always on the right: a decoder that starts on padding learns the wrong start.
    batch = {name: padder.pad(name, columns[name], width, left=False) for name in names}
    return batch, lengths


def _drop_decoder_start(columns: ColumnValues, names: list[str], start: int) -> None:
    for index in range(len(columns["labels"])):
        # The last label always stays, because some models use EOS as their start token.
        while len(columns["labels"][index]) > 1 and columns["labels"][index][0] == start:
            for name in names:
                columns[name][index] = columns[name][index][1:]


def add_decoder_inputs(batch: dict[str, Any], model: Model, ignored_label: int) -> None:
    """Add `decoder_input_ids` where the model can make them, as DataCollatorForSeq2Seq does."""
    if "labels" not in batch or "decoder_input_ids" in batch:
        return
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        labels = torch.from_numpy(batch["labels"])
        labels = labels.masked_fill(labels == ignored_label, IGNORE)
        inputs = model.prepare_decoder_input_ids_from_labels(labels=labels)
        batch["decoder_input_ids"] = inputs.numpy()
