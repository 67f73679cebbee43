"""Adding a BOS or a stop token to rows, and taking a doubled one out.

This is done before the user's collator runs, so that whatever it works out from the rows is right.
Only where the collator itself makes the tokens are the lines of its batch edited.
"""

from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from safepad.checks.reach import PLAIN_COLUMNS
from safepad.checks.remedies import Cure
from safepad.model.tokens import Tokens, as_ids
from safepad.read.example import Row
from safepad.read.whole_rows import WholeRows, stopless_rows
from safepad.repairing.row_layout import IdColumn, RowLayout, id_columns
from safepad.repairing.splicing import Splice, columns_in, like, padded, pads_left, spliced
from safepad.rows.facts import Fact, Marks
from safepad.rows.layouts import TARGET_TASKS, read_rows, token_columns
from safepad.rows.marking import RowContext, mark
from safepad.rows.ragged import as_array
from safepad.rows.settings import Settings

#: Each pass over three BOS in a row finds one of them.
_MAX_PASSES = 3


@dataclass(frozen=True)
class TokenEdits:
    #: The cures that are made before the collator, and those made after it, each in order.
    of_rows: tuple[Cure, ...] = ()
    of_batches: tuple[Cure, ...] = ()
    layout: RowLayout | None = None
    whole_rows: WholeRows | None = None
    #: No row grows past this length.
    max_length: int | None = None

    def edited_rows(self, rows: Sequence[Row], context: RowContext) -> Sequence[Row]:
        if not self.of_rows or self.layout is None:
            return rows
        for column in self.layout.columns.values():
            if rows[0].get(column.name) is not None:
                rows = self._edited(rows, column, self.of_rows, context)
        return rows

    def edit_batch(self, batch: MutableMapping[str, Any], context: RowContext, unit: int) -> None:
        """The batch keeps its width where its lines fit, and else grows to a multiple of `unit`."""
        if not self.of_batches or not PLAIN_COLUMNS.issuperset(batch):
            return
        for column in id_columns(batch, context.task):
            names = columns_in(batch, column)
            cells = zip(*(as_array(batch[name]) for name in names), strict=True)
            lines = [dict(zip(names, line, strict=True)) for line in cells]
            edited = self._edited(lines, column, self.of_batches, context)
            width = max(len(line[column.name]) for line in (lines[0], *edited))
            width += -width % unit
            left = pads_left(lines, column, context.tokens)
            for name in names:
                values = [padded(line[name], name, width, left, context.tokens) for line in edited]
                batch[name] = like(batch[name], np.stack(values))

    def _edited(
        self, rows: Sequence[Row], column: IdColumn, cures: Sequence[Cure], context: RowContext
    ) -> Sequence[Row]:
        if context.task in TARGET_TASKS and column.name != "labels":
            context = context.of_source
        for cure in cures:
            for _ in range(_MAX_PASSES if cure is Cure.DROP_DOUBLED else 1):
                marks = _marks(rows, column, context)
                splice = Splice() if marks is None else self._splice(cure, column, marks, context)
                if marks is None or not (splice.deleted or splice.inserted):
                    break
                rows = spliced(rows, column, marks, splice, context.tokens)
        return rows

    def _splice(self, cure: Cure, column: IdColumn, marks: Marks, context: RowContext) -> Splice:
        tokens = context.tokens
        if cure is Cure.DROP_DOUBLED:
            return Splice(deleted=_doubled(marks, column))
        limit = min(as_ids([self.max_length, context.limits.positions]), default=np.inf)
        has_room = marks.end - marks.start < limit
        if cure is Cure.ADD_BOS and column.starts_text and tokens.bos is not None:
            starts = marks.start[marks.flags(Fact.BOS_MISSING) & has_room].tolist()
            return Splice(inserted=dict.fromkeys(starts, tokens.bos), goes_before=True)
        if cure is Cure.APPEND_STOP and column.ends_text and self.whole_rows and tokens.stops:
            stops = {
                int(marks.end[number]) - 1: _stop_after(row.ids, tokens)
                for number, row in stopless_rows(marks).items()
                if has_room[number] and self.whole_rows.includes(row, tokens)
            }
            return Splice(inserted=stops)
        return Splice()


def _marks(rows: Sequence[Row], column: IdColumn, context: RowContext) -> Marks | None:
    names = {name: name.removeprefix(column.prefix) for name in columns_in(rows[0], column)}
    if column.name != "labels":
        names |= {column.name: "input_ids", "seq_lengths": "seq_lengths"}
    given = {names[name]: [row.get(name) for row in rows] for name in names if name in rows[0]}
    read = read_rows(token_columns(given), np.arange(len(rows)), context.task, Settings())
    return None if read is None else mark(read, context)


def _doubled(marks: Marks, column: IdColumn) -> list[int]:
    """Where pad is the doubled token, one of the two counts as padding, and that one goes."""
    ids, extra = marks.rows.ids, []
    if column.starts_text:
        bos = marks.positions(Fact.BOS_DOUBLED)
        first, inner = bos[np.isin(bos, marks.start)], bos[~np.isin(bos, marks.start)]
        extra += [inner, np.where(ids[first + 1] == ids[first], first + 1, first - 1)]
        extra += [marks.positions(Fact.DECODER_START_DOUBLED)]
    if column.ends_text:
        stops = marks.positions(Fact.STOP_DOUBLED)
        extra += [np.where(ids[stops - 1] == ids[stops], stops, stops + 1)]
        extra += [marks.positions(Fact.STOP_REPEATED)]
    return [position for positions in extra for position in positions.tolist()]


def _stop_after(ids: Sequence[int], tokens: Tokens) -> int:
    """A conversation ends on the template's end of turn, and any other text on EOS."""
    end_of_turn = tokens.template.end_of_turn
    return as_ids([end_of_turn if end_of_turn in ids else None, tokens.eos, min(tokens.stops)])[0]
