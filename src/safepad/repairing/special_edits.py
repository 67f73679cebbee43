"""Corrections that add a BOS or a stop token to rows, or take a doubled one out."""

import numpy as np

from safepad.model.tokens import as_ids
from safepad.repairing.block import Block
from safepad.repairing.resize import Insertion, resize
from safepad.repairing.whole_rows import WholeRows
from safepad.rows.facts import Fact
from safepad.rows.ragged import Flags, Ints

_DOUBLED_AT_START = (Fact.BOS_DOUBLED, Fact.DECODER_START_DOUBLED)
_DOUBLED_AT_END = (Fact.STOP_DOUBLED, Fact.STOP_REPEATED)


def drop_doubled(block: Block, multiple: int) -> None:
    """Each round takes one token of each kind out of a row, which may have three."""
    facts = [*_DOUBLED_AT_START] if block.has_row_starts else []
    facts += _DOUBLED_AT_END if block.has_row_ends else []
    while True:
        doubled = {int(place) for fact in facts for place in _extra_tokens(block, fact)}
        if not doubled:
            return
        resize(block, multiple, deleted=doubled)


def add_bos(block: Block, multiple: int) -> None:
    bos, (rows, starts) = block.context.tokens.bos, block.found(Fact.BOS_MISSING)
    if bos is not None and block.has_row_starts:
        starts = starts[_has_room(block)[rows]].tolist()
        resize(block, multiple, inserted=[Insertion(bos, one, goes_before=True) for one in starts])


def append_stop(block: Block, multiple: int, whole: WholeRows) -> None:
    marks, tokens = block.marks, block.context.tokens
    if marks.rows.labels is None or not block.has_row_ends:  # These rows are prompts.
        return
    stopless = marks.flags(Fact.STOPLESS_SHORTER) | marks.flags(Fact.STOPLESS_LONGEST)
    insertions = []
    for row in np.flatnonzero(stopless & whole.among(marks) & _has_room(block)):
        start, end = marks.start[row], marks.end[row]
        if marks.rows.labels[end - 1] != marks.rows.ids[end - 1]:
            continue  # The row ends on a prompt, after which the model must go on.
        end_of_turn = tokens.template.end_of_turn
        is_chat = end_of_turn is not None and end_of_turn in marks.rows.ids[start:end]
        stops = as_ids([end_of_turn if is_chat else None, tokens.eos, *sorted(tokens.stops)])
        insertions += [Insertion(stop, int(end) - 1) for stop in stops[:1]]
    resize(block, multiple, inserted=insertions)


def _extra_tokens(block: Block, fact: Fact) -> Ints:
    """Of two equal neighbours the second goes. A packed document is known by its first position,
    and where pad is a stop token, the second stop already counts as padding.
    """
    (row, places), rows = block.found(fact), block.marks.rows
    following = np.minimum(places + 1, rows.offsets[row + 1] - 1)
    is_twin = (rows.ids[following] == rows.ids[places]) & (fact is not Fact.STOP_REPEATED)
    extra: Ints = np.where(is_twin, following, places)
    return extra


def _has_room(block: Block) -> Flags:
    """One more token must not take a row past the model's position table."""
    lengths, positions = block.marks.end - block.marks.start, block.context.limits.positions
    has_room: Flags = lengths < (np.inf if positions is None else positions)
    return has_room
