"""Rows for a terminal or a notebook."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from rich.text import Text

from safepad.report.as_html import escaped, fragment
from safepad.rows.pieces import Piece, glyph

_STYLES = {
    "trained": "green",
    "ignored": "dim",
    "stop": "bold reverse green",
    "ignored-stop": "dim reverse",
    "padding": "dim",
    "trained-padding": "bold red",
    "fold": "italic",
}


def drawn(pieces: list[Piece]) -> Iterator[tuple[str, str]]:
    """Each word with its look. The brackets and blocks tell the looks apart without colour."""

    def is_ignored(piece: Piece) -> bool:
        return not piece.trained and piece.kind in ("text", "stop")

    for ignored, group in groupby(pieces, is_ignored):
        run = list(group)
        for place, piece in enumerate(run):
            word = glyph(piece)
            if piece.kind == "stop":
                word = f"⟦{word}⟧" if piece.trained else f"⟨{word}⟩"
            if ignored:
                word = f"‹{word}" if place == 0 else word
                word = f"{word}›" if place == len(run) - 1 else word
            if piece.kind == "text":
                yield word, "trained" if piece.trained else "ignored"
            elif piece.kind == "stop":
                yield word, "stop" if piece.trained else "ignored-stop"
            else:
                yield word, "trained-padding" if piece.trained else piece.kind


LEGEND = [
    ("trained", "trained"),
    ("‹ignored›", "ignored"),
    ("⟦trained stop⟧", "stop"),
    ("⟨ignored stop⟩", "ignored-stop"),
    ("░ padding", "padding"),
    ("▓ padding in the loss", "trained-padding"),
]


def rows_text(rows: list[tuple[str, list[Piece]]]) -> Text:
    blocks = [Text("   ").join(Text(word, _STYLES[look]) for word, look in LEGEND)]
    for title, pieces in rows:
        words = (Text(word, _STYLES[look]) for word, look in drawn(pieces))
        blocks.append(Text.assemble((title, "bold"), "\n", Text(" ").join(words)))
    return Text("\n\n").join(blocks)


def rows_html(rows: list[tuple[str, list[Piece]]]) -> str:
    parts = [_words(LEGEND)]
    for title, pieces in rows:
        parts.append(f"<section><h3>{escaped(title)}</h3>{_words(drawn(pieces))}</section>")
    return fragment(parts)


def _words(words: Iterable[tuple[str, str]]) -> str:
    spans = (
        "<br>" * word.startswith("\n") + f'<span class="{look}">{escaped(word.lstrip())}</span>'
        for word, look in words
    )
    return f'<p class="mono">{" ".join(spans)}</p>'
