"""Inserting tokens into a block's rows and deleting them, with every column kept in line."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from safepad.model.tokens import as_ids
from safepad.repairing.block import Block
from safepad.rows.facts import Fact
from safepad.rows.ragged import Ints
from safepad.rows.schema import IGNORE

#: In the map from new positions to old ones, a position that is padding.
_PADDING = -1


@dataclass(frozen=True)
class Insertion:
    token: int
    #: The flat position of the token that it goes beside, whose other columns it copies.
    beside: int
    goes_before: bool = False


def resize(
    block: Block, multiple: int, deleted: Collection[int] = (), inserted: Sequence[Insertion] = ()
) -> None:
    """Edit the rows and pad them again, on the same side and to a multiple of `multiple`."""
    if not deleted and not inserted:
        return
    count, width = block.shape
    cores, on_the_left = _without_outer_padding(block)
    copies = np.ones(count * width, np.int64)
    copies[[*deleted]] = 0
    copies[[one.beside for one in inserted]] = 2
    lines = [np.repeat(np.arange(begin, end), copies[begin:end]) for begin, end in cores]
    longest = max(map(len, lines))
    # A batch that was padded to a fixed width keeps it, as far as its rows fit.
    was_tight = max(end - begin for begin, end in cores) == width
    new_width = longest if was_tight else max(longest, width)
    new_width += -new_width % multiple
    source = np.full((count, new_width), _PADDING)
    for line, kept in zip(source, lines, strict=True):
        line[slice(new_width - len(kept), None) if on_the_left else slice(len(kept))] = kept
    columns = {name: _gathered(block, name, source) for name in block.columns}
    for one in inserted:
        row = one.beside // width
        place = int(np.flatnonzero(source[row] == one.beside)[0 if one.goes_before else 1])
        if "input_ids" in columns:
            columns["input_ids"][row, place] = one.token
        if "labels" in columns and columns["labels"][row, place] != IGNORE:
            columns["labels"][row, place] = one.token
    if "position_ids" in columns:
        columns["position_ids"] = _positions(block, source).to(columns["position_ids"])
    if "decoder_input_ids" in columns:
        columns["decoder_input_ids"] = _decoder_inputs(block, columns["labels"])
    block.replace_columns(columns)


def packing_columns(position_ids: torch.Tensor) -> dict[str, torch.Tensor | int]:
    """What attention kernels are told about the documents of a packed batch."""
    is_start = position_ids.flatten() == position_ids.min()
    bounds = torch.cat([is_start.nonzero().flatten(), torch.tensor([len(is_start)])]).int()
    return {
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), bounds),
        **dict.fromkeys(("max_length_q", "max_length_k"), int(bounds.diff().max())),
        "seq_idx": (is_start.cumsum(0) - 1).int().view_as(position_ids),
    }


def _without_outer_padding(block: Block) -> tuple[list[tuple[int, int]], bool]:
    """For each line of the batch its flat range, and whether the batch is padded on the left."""
    marks, (count, width) = block.marks, block.shape
    first = np.arange(count) * width
    line = marks.rows.offsets[:-1] // width
    begins, ends = first + width, first.copy()
    np.minimum.at(begins, line, marks.start)
    np.maximum.at(ends, line, marks.end)
    # Tokens that the attention mask hides are no padding, and must be kept.
    whole = line[block.found(Fact.REAL_TOKENS_HIDDEN)[0]]
    begins[whole], ends[whole] = first[whole], first[whole] + width
    attended, last = marks.rows.attended, first + width - 1
    pads_right = (ends <= last).any() if attended is None else not attended[last].all()
    on_the_left = not pads_right and bool((begins > first).any() or block.prefix == "prompt_")
    if not on_the_left:
        begins = first
    return list(zip(begins.tolist(), ends.tolist(), strict=True)), on_the_left


def _gathered(block: Block, name: str, source: Ints) -> torch.Tensor:
    column = block.columns[name].flatten(0, 1)[torch.from_numpy(source)]
    padding = {"input_ids": _pad_id(block), "labels": IGNORE}.get(name, 0)
    column[torch.from_numpy(source == _PADDING)] = padding
    return column


def _pad_id(block: Block) -> int:
    """The id that the collator padded with, where the batch shows it."""
    tokens, ids = block.context.tokens, block.marks.rows.ids
    shown = [] if block.holds_targets else ids[block.found(Fact.PADDED_RIGHT)[1]].tolist()
    return as_ids([*shown, tokens.pad, tokens.eos, 0])[0]


def _positions(block: Block, source: Ints) -> torch.Tensor:
    """Count on from the start of each document."""
    old = block.columns["position_ids"].flatten().numpy()
    lowest, steps = old.min(), np.arange(source.shape[1])
    is_copy = np.diff(source, axis=1, prepend=-2) == 0
    restarts = (source != _PADDING) & (old[source] == lowest) & ~is_copy
    restarts |= np.cumsum(source != _PADDING, axis=1) == 0  # Padding on the left.
    return torch.from_numpy(lowest + steps - np.maximum.accumulate(restarts * steps, axis=1))


def _decoder_inputs(block: Block, labels: torch.Tensor) -> torch.Tensor:
    start = block.columns["decoder_input_ids"][:, :1]
    shifted = torch.cat([start, labels[:, :-1]], 1)
    return shifted.masked_fill(shifted == IGNORE, _pad_id(block))
