"""How the spans of rows end."""

from functools import reduce

import numpy as np

from safepad.model.tokens import MAX_BLANKS, Tokens
from safepad.rows.facts import Fact, Marks
from safepad.rows.ragged import Flags, Ints, Rows, rare_positions, row_at
from safepad.rows.supervision import mark_spans

_FAR = 2**62


class Stops:
    """The stop tokens that rows hold. Whitespace between a stop and a range's edge is ignored."""

    def __init__(self, rows: Rows, differing: Flags | None, tokens: Tokens) -> None:
        """Where a label is `differing` from its id, the label counts: the model learns that."""
        ids = rows.ids
        if differing is not None and rows.labels is not None:
            ids = np.where(differing, rows.labels, ids)
        self.ids, self.inputs, self.tokens = ids, rows.ids, tokens
        matches = [ids == stop for stop in tokens.stops] or [np.zeros(len(ids), bool)]
        self.flags: Flags = reduce(np.logical_or, matches)
        self.positions = rare_positions(self.flags)
        self._bounded = np.concatenate([[-1], self.positions, [_FAR]])

    def at(self, positions: Ints) -> Flags:
        return self.flags[positions]

    def last_in(self, begins: Ints, ends: Ints) -> Ints:
        """The last stop of each range, or -1."""
        last = self._bounded[np.searchsorted(self.positions, ends)]
        return np.where(last >= begins, last, -1)

    def closing(self, begins: Ints, ends: Ints) -> Ints:
        """The stop that each range ends on, or -1."""
        last = self.last_in(begins, ends)
        return np.where((last >= 0) & self._blank(last + 1, ends), last, -1)

    def following(self, begins: Ints, ends: Ints) -> Ints:
        """The stop that each range begins with, or -1."""
        first = self._bounded[np.searchsorted(self.positions, begins) + 1]
        first = np.where(first < ends, first, -1)
        return np.where((first >= 0) & self._blank(begins, first), first, -1)

    def opens_reply(self, positions: Ints) -> Flags:
        """Whether the template's passage from a user's words to the reply starts there."""
        header = self.tokens.template.reply_header[:4]
        matching = (positions >= 0) & (positions + len(header) <= len(self.ids)) & bool(header)
        for step, token in enumerate(header):
            matching[matching] = self.inputs[positions[matching] + step] == token
        return matching

    def _blank(self, begins: Ints, ends: Ints) -> Flags:
        blank = ends - begins <= MAX_BLANKS
        for step in range(MAX_BLANKS):
            open_ranges = np.flatnonzero(blank & (begins + step < ends))
            if not len(open_ranges):
                break
            seen, inverse = np.unique(self.ids[begins[open_ranges] + step], return_inverse=True)
            blank[open_ranges] = np.array([self.tokens.is_blank(t) for t in seen.tolist()])[inverse]
        return blank


def mark_stops(marks: Marks, stops: Stops, causal: bool) -> None:
    row, ends = mark_spans(marks, causal)
    if not len(row):
        return
    tokens, count = stops.tokens, len(marks.rows)
    supervised = np.ones(len(stops.ids), bool) if marks.supervised is None else marks.supervised

    closer = stops.closing(marks.start[row], ends)
    if len(unclosed := np.flatnonzero(closer < 0)):
        after = stops.following(ends[unclosed], marks.end[row[unclosed]])
        # The token that closes a user's turn may be masked: the model never has to write it.
        masked = (after >= 0) & ~supervised[after] & ~stops.opens_reply(after)
        marks.add(Fact.STOP_MASKED, row[unclosed[masked]], after[masked])

    last_end, last_closer = marks.end.copy(), np.full(count, -1)
    last_end[row], last_closer[row] = ends, closer
    closed = (last_closer >= 0) & supervised[last_closer]
    marks.add_rows(Fact.CLOSED, closed, last_closer)
    closers, counts = np.unique(stops.ids[last_closer[closed]], return_counts=True)
    marks.sums.update(dict(zip(closers.tolist(), counts.tolist(), strict=True)))
    _mark_doubled(marks, last_closer[closed], supervised, stops)
    all_configured = tokens.stops <= tokens.configured
    if all_configured and closed.all():
        return

    trained = stops.positions[supervised[stops.positions]]
    owner = row_at(trained, marks.rows.offsets)
    inside = (trained >= marks.start[owner] + causal) & (trained < marks.end[owner])
    inside &= ~_opens_first_turn(marks, stops, trained, owner)
    trained, owner = trained[inside], owner[inside]
    is_open = marks.flags(Fact.LABELLED) & ~closed & ~marks.flags(Fact.STOP_MASKED)
    if is_open.any():
        last_trained = np.full(count, -1)
        last_trained[owner] = trained
        _mark_open(marks, is_open, last_trained, last_end, stops)
    if not all_configured:
        configured = np.isin(stops.ids[trained], [*tokens.configured])
        ends_turn = stops.ids[trained] == tokens.template.end_of_turn
        unheeded = ~configured & (ends_turn | ~np.isin(owner, owner[configured]))
        marks.add(Fact.STOP_UNCONFIGURED, owner[unheeded], trained[unheeded])


def _opens_first_turn(marks: Marks, stops: Stops, position: Ints, row: Ints) -> Flags:
    """Where the user's marker is the stop token, as in GLM, the first one ends no answer."""
    template = stops.tokens.template
    if not template.leaves_answer_open or not template.reply_header:
        return np.zeros(len(position), bool)
    replies = rare_positions(stops.ids == template.reply_header[0])
    replies = np.append(replies[stops.opens_reply(replies)], _FAR)
    first_reply = replies[np.searchsorted(replies, marks.start[row])]
    is_early: Flags = (position < first_reply) & (first_reply < marks.end[row])
    is_early &= stops.ids[position] == template.end_of_turn
    return is_early


def _mark_open(
    marks: Marks, is_open: Flags, last_trained: Ints, last_end: Ints, stops: Stops
) -> None:
    header = len(stops.tokens.template.reply_header)
    reply_left_open = stops.opens_reply(last_trained) & (last_trained + header < last_end)
    stopless = is_open & ((last_trained < 0) | reply_left_open)
    longest = marks.flags(Fact.LONGEST)
    marks.add_rows(Fact.OPEN_LONGEST, is_open & longest, last_end - 1)
    marks.add_rows(Fact.OPEN_SHORTER, is_open & ~longest, last_end - 1)
    marks.add_rows(Fact.STOPLESS_LONGEST, stopless & longest, last_end - 1)
    marks.add_rows(Fact.STOPLESS_SHORTER, stopless & ~longest, last_end - 1)
    _mark_unlisted_markers(marks, np.flatnonzero(stopless), last_end, stops.tokens)


def _mark_unlisted_markers(marks: Marks, row: Ints, last_end: Ints, tokens: Tokens) -> None:
    """Rows that end on a special token which nothing names as a stop, or on that and a newline."""
    if not len(row):
        return
    unlisted = tokens.added - tokens.stops - {tokens.pad, tokens.unk}
    markers = [token for token in unlisted if not tokens.is_blank(token)]
    ids, last = marks.rows.ids, last_end[row] - 1
    earlier = np.isin(ids[last - 1], markers) & (last > marks.start[row])
    earlier[earlier] = [tokens.is_blank(token) for token in ids[last[earlier]].tolist()]
    found = earlier | np.isin(ids[last], markers)
    marks.add(Fact.ENDS_ON_MARKER, row[found], (last - earlier)[found])


def _mark_doubled(marks: Marks, closers: Ints, supervised: Flags, stops: Stops) -> None:
    """`closers` are the supervised stop tokens that rows end on."""
    if len(stops.positions) == len(closers):  # Each stop closes a row, so none is a second one.
        return
    tokens, ids = stops.tokens, stops.ids
    second = stops.positions[supervised[stops.positions]]
    row = row_at(second, marks.rows.offsets)
    # Inside a row, a stop token that is also BOS or pad has a good reason to follow itself.
    has_other_uses = (ids[second] == tokens.bos) | (ids[second] == tokens.pad)
    judged = (second < marks.end[row]) & (~has_other_uses | np.isin(second, closers))
    second, row = second[judged], row[judged]
    earlier = stops.closing(marks.start[row] + 1, second)
    same = (earlier >= 0) & (ids[earlier] == ids[second])
    adjacent = same & (earlier == second - 1)
    # Where pad is the stop token, the second one was taken for padding.
    stripped = (marks.given_end[row] == second + 2) & (marks.end[row] == second + 1)
    after = second[stripped] + 1
    stripped[stripped] = supervised[after] & (ids[after] == ids[after - 1])
    marks.add(Fact.STOP_DOUBLED, row[adjacent | stripped], second[adjacent | stripped])
    marks.add(Fact.STOP_REPEATED, row[same & ~adjacent], second[same & ~adjacent])
