"""Rows for a terminal."""

from __future__ import annotations

from rich.text import Text

from safepad.rows.pieces import LEGEND, Piece, drawn

_STYLES = {
    "trained": "green",
    "ignored": "dim",
    "stop": "bold reverse green",
    "ignored-stop": "dim reverse",
    "padding": "dim",
    "trained-padding": "bold red",
    "fold": "italic",
}


def rows_text(rows: list[tuple[str, list[Piece]]]) -> Text:
    blocks = [Text("   ").join(Text(word, _STYLES[look]) for word, look in LEGEND)]
    for title, pieces in rows:
        words = (Text(word, _STYLES[look]) for word, look in drawn(pieces))
        blocks.append(Text.assemble((title, "bold"), "\n", Text(" ").join(words)))
    return Text("\n\n").join(blocks)
