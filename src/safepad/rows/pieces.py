"""A row as people read it: one piece for each token, or for each character that takes several."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Literal

from safepad.model.tokens import Tokens
from safepad.report.console import printable
from safepad.rows.schema import IGNORE

if TYPE_CHECKING:
    from safepad.rows.facts import Occurrence

PieceKind = Literal["text", "stop", "padding", "fold"]
_TOKENS_KEPT, _PADS_KEPT = 48, 6
_BEFORE, _AFTER = 8, 3
_TOKENS_A_CHARACTER = 8


@dataclass(frozen=True)
class Piece:
    text: str
    kind: PieceKind
    trained: bool = False
    #: The flat positions of its tokens.
    span: range = range(0)


def folded_row(row: Occurrence, tokens: Tokens, full: bool = False) -> list[Piece]:
    """The row. Unless `full`, the middle of each long run of ignored tokens is left out."""
    marks = row.marks
    first, last = marks.rows.offsets[row.row : row.row + 2].tolist()
    real = range(int(marks.start[row.row]), int(marks.end[row.row]))
    shown = []
    for (is_real, is_trained), run in groupby(
        range(first, last), lambda position: (position in real, _is_trained(row, position))
    ):
        span, kept = list(run), _TOKENS_KEPT if is_real else _PADS_KEPT
        begin, end = span[0], span[-1] + 1
        if full or is_trained or len(span) <= 3 * kept:
            shown += _pieces(row, tokens, begin, end)
            continue
        note = f"… {len(span) - 2 * kept:,} more {'ignored tokens' if is_real else 'padding'} …"
        shown += _pieces(row, tokens, begin, begin + kept)
        shown += [Piece(note, "fold"), *_pieces(row, tokens, end - kept, end)]
    # A character whose tokens lie in two runs comes with both.
    return [next(same) for _, same in groupby(shown, lambda piece: (piece.span, piece.text))]


def excerpt(occurrence: Occurrence, tokens: Tokens) -> str:
    """The few tokens around a fault, with the one at fault marked »like this«."""
    first, last = occurrence.marks.rows.offsets[occurrence.row : occurrence.row + 2].tolist()
    begin = max(occurrence.position - _BEFORE, first)
    end = min(max(occurrence.position + _AFTER + 1, begin + _BEFORE), last)
    words = [
        f"»{piece.text}«" if occurrence.position in piece.span else glyph(piece)
        for piece in _pieces(occurrence, tokens, begin, end)
    ]
    place = f"row {occurrence.index}" if occurrence.index >= 0 else "a live row"
    before, after = "… " if begin > first else "", " …" if end < last else ""
    return f"{place}   {before}{' '.join(words)}{after}"


def glyph(piece: Piece) -> str:
    return piece.text if piece.kind != "padding" else "▓" if piece.trained else "░"


def _is_trained(row: Occurrence, position: int) -> bool:
    marks = row.marks
    if marks.rows.labels is None:
        return bool(marks.start[row.row] <= position < marks.end[row.row])
    return bool(marks.rows.labels[position] != IGNORE)


def _pieces(row: Occurrence, tokens: Tokens, begin: int, end: int) -> list[Piece]:
    marks = row.marks
    ids, real = marks.rows.ids, range(marks.start[row.row], marks.end[row.row])

    def is_text(position: int) -> bool:
        token = int(ids[position]) if position in real else -1
        return 0 <= token < tokens.size and token not in tokens.markers

    # Start early, so that a character that began before `begin` is whole.
    position = max(begin - _TOKENS_A_CHARACTER, real.start) if begin in real else begin
    pieces = []
    while position < end:
        token, stop = int(ids[position]), position + 1
        text = tokens.text(token) or f"<id {token}>"
        if is_text(position):
            text = tokens.tokenizer.decode([token])
            while (
                text.endswith("\ufffd") and is_text(stop) and stop - position < _TOKENS_A_CHARACTER
            ):
                stop += 1
                text = tokens.tokenizer.decode(ids[position:stop].tolist())
            text = (
                text.removeprefix(" ").replace(" ", "␣")
                if text.strip(" ")
                else "␣" * (len(text) or 1)
            )
        span = range(position, stop)
        kind: PieceKind = (
            "padding" if position not in real else "stop" if token in tokens.stops else "text"
        )
        trained = any(_is_trained(row, one) for one in span)
        if stop > begin and begin < end:
            pieces.append(Piece(printable(text), kind, trained, span))
        position = stop
    return pieces
