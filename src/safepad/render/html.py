"""Reports and rows for a notebook or a browser. Tints suit any theme's own colours."""

from __future__ import annotations

import html
from collections.abc import Mapping

import numpy as np

from safepad.render.pieces import LEGEND, Piece, drawn, printable
from safepad.render.terminal import headline, skips_by_reason, where
from safepad.report import Finding, Report

_STYLE = """<style>
.safepad { font: 14px/1.5 system-ui, sans-serif; max-width: 62em; text-align: left }
.safepad section { border-left: 4px solid #888; background: #8881 }
.safepad section { margin: .8em 0; padding: .4em 1em }
.safepad section.error { border-color: #e5484d } .safepad section.warning { border-color: #e2a000 }
.safepad section.info { border-color: #3e8ed0 }
.safepad p, .safepad h3 { margin: .4em 0; overflow-wrap: anywhere } .safepad h3 { font-size: 1em }
.safepad small, .safepad .fold { opacity: .75; font-weight: normal }
.safepad .mono { font: 13px/1.9 ui-monospace, monospace; white-space: pre-wrap }
.safepad .mono span { border-radius: 3px; padding: 1px 2px }
.safepad .trained { background: #30a46c38 } .safepad .ignored, .safepad .padding { opacity: .7 }
.safepad .stop { background: #30a46c70; font-weight: bold; outline: 1px solid #30a46c }
.safepad .ignored-stop { outline: 1px dashed #888 } .safepad .trained-padding { color: #e5484d }
.safepad svg { width: 100% } .safepad svg text { fill: currentColor; font-size: 12px }
</style>"""
_PLOT_WIDTH, _PLOT_HEIGHT, _MARGIN, _BINS = 760, 180, 56, 40


def report_html(report: Report, extra: str = "") -> str:
    parts = [f"<p><b>{_text(headline(report))}</b></p>", *map(_finding, report.findings), extra]
    if report.skipped:
        skips = skips_by_reason(report.skipped)
        items = "".join(f"<li>{_text(codes)}: {_text(reason)}</li>" for codes, reason in skips)
        parts.append(f"<h3>Not checked</h3><ul>{items}</ul>")
    return _fragment(parts)


def rows_html(rows: list[tuple[str, list[Piece]]]) -> str:
    parts = [_words(LEGEND)]
    for title, pieces in rows:
        parts.append(f"<section><h3>{_text(title)}</h3>{_words(list(drawn(pieces)))}</section>")
    return _fragment(parts)


def page(title: str, report: Report, lengths: Mapping[int, int], max_length: int | None) -> str:
    """A self-contained page. `lengths` counts the rows of each length before truncation."""
    plot = _histogram(lengths, max_length) if lengths else ""
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width"><meta name="color-scheme" '
        f'content="light dark"><title>{_text(title)}</title><body style="margin: 2em">'
        f'<h1 class="safepad" style="font-size: 1.3em">{_text(title)}</h1>'
        f"{report_html(report, plot)}</body></html>\n"
    )


def _text(text: str) -> str:
    return html.escape(printable(text))


def _fragment(parts: list[str]) -> str:
    # The two classes keep MathJax from reading dollar signs in the data as formulas.
    return f'{_STYLE}<div class="safepad tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _words(words: list[tuple[str, str]]) -> str:
    spans = (f'<span class="{look}">{_text(word)}</span>' for word, look in words)
    return f'<p class="mono">{" ".join(spans)}</p>'


def _finding(finding: Finding) -> str:
    excerpts = "".join(f'<p class="mono">{_text(line)}</p>' for line in finding.excerpts)
    return (
        f'<section class="{finding.severity}"><h3>{finding.severity} · {_text(finding.code)} '
        f"<small>{_text(where(finding))}</small></h3><p>{_text(finding.message)}</p>{excerpts}"
        f'<p><b>fix:</b> <span class="mono">{_text(finding.fix)}</span></p></section>'
    )


def _histogram(lengths: Mapping[int, int], max_length: int | None) -> str:
    limit, longest = max_length or 0, max(lengths)
    step = max(limit, longest) // _BINS + 1
    # A bin ends on max_length, so that no bar holds both whole rows and cut ones.
    edges = np.arange(
        limit % step - step * bool(limit % step), max(limit, longest) + step + 1, step
    )
    counts, _ = np.histogram(list(lengths), edges + 0.5, weights=list(lengths.values()))
    floor, tallest = _PLOT_HEIGHT + 20, max(int(counts.max()), 1)

    def x(length: float) -> float:
        return round(_MARGIN + _PLOT_WIDTH * max(length, 0) / int(edges[-1]), 1)

    shapes = [f'<path d="M{_MARGIN} 20V{floor}h{_PLOT_WIDTH}" fill="none" stroke="#888"/>']
    for low, count in zip(edges.tolist(), counts.tolist(), strict=False):
        if count:
            height = max(round(_PLOT_HEIGHT * count / tallest), 2)
            shapes.append(
                f'<rect x="{x(low)}" y="{floor - height}" width="{x(low + step) - x(low) - 1:.1f}" '
                f'height="{height}" fill="{"#e5484d" if 0 < limit <= low else "#3e8ed0"}">'
                f"<title>{count:,} rows of {max(low + 1, 0):,} to {low + step:,} tokens</title>"
                "</rect>"
            )
    for tick in np.linspace(0, edges[-1], 6).astype(int).tolist():
        shapes.append(f'<text x="{x(tick)}" y="{floor + 16}" text-anchor="middle">{tick:,}</text>')
    shapes.append(f'<text x="{_MARGIN - 6}" y="30" text-anchor="end">{tallest:,}</text>')
    cut = sum(count for length, count in lengths.items() if 0 < limit < length)
    if limit:
        shapes.append(
            f'<path d="M{x(limit)} 16V{floor}" stroke="currentColor" stroke-dasharray="4 3"/>'
            f'<text x="{x(limit)}" y="11" text-anchor="middle">max_length {limit:,}</text>'
        )
    return (
        f"<h3>Row lengths <small>in tokens, before truncation: {cut:,} of "
        f"{sum(lengths.values()):,} rows are cut</small></h3>"
        f'<svg role="img" aria-label="Histogram of row lengths" viewBox="0 0 '
        f'{_PLOT_WIDTH + 2 * _MARGIN} {floor + 24}">{"".join(shapes)}</svg>'
    )
