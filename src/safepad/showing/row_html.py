"""Rows for a notebook."""

from __future__ import annotations

from safepad.report.as_html import escaped, fragment
from safepad.rows.pieces import LEGEND, Piece, drawn


def rows_html(rows: list[tuple[str, list[Piece]]]) -> str:
    parts = [_words(LEGEND)]
    for title, pieces in rows:
        parts.append(f"<section><h3>{escaped(title)}</h3>{_words(list(drawn(pieces)))}</section>")
    return fragment(parts)


def _words(words: list[tuple[str, str]]) -> str:
    spans = (f'<span class="{look}">{escaped(word.lstrip())}</span>' for word, look in words)
    spans = (
        "<br>" * word.startswith("\n") + span for (word, _), span in zip(words, spans, strict=True)
    )
    return f'<p class="mono">{" ".join(spans)}</p>'
