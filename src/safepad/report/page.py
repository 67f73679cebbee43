"""A report as a page of its own, with a histogram of the rows' lengths."""

from collections.abc import Mapping

import numpy as np

from safepad.report.as_html import escaped, report_html
from safepad.report.findings import Report

_PLOT_WIDTH, _PLOT_HEIGHT, _MARGIN, _BINS = 760, 180, 56, 40


def report_page(
    title: str, report: Report, lengths: Mapping[int, int], max_length: int | None
) -> str:
    """A self-contained page. `lengths` counts the rows of each length before truncation."""
    plot = _histogram(lengths, max_length) if lengths else ""
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width"><meta name="color-scheme" '
        f'content="light dark"><title>{escaped(title)}</title><body style="margin: 2em">'
        f'<h1 class="safepad" style="font-size: 1.3em">{escaped(title)}</h1>'
        f"{report_html(report, plot)}</body></html>\n"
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
