"""Reports for a notebook or a browser. The colours are translucent, to suit any theme."""

import html

from safepad.report.as_text import (
    headline,
    reading_note,
    shown_samples,
    skip_lines,
    stop_lines,
    where,
)
from safepad.report.console import printable
from safepad.report.findings import Finding, Report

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


def report_html(report: Report, extra: str = "") -> str:
    parts = [_sample(*sample) for sample in shown_samples(report)]
    parts += [f"<p><b>{escaped(headline(report))}</b></p>", *map(_finding, report.findings)]
    parts.append(_listed("Not checked", skip_lines(report)))
    parts.append(_listed("Where it stops", [": ".join(line) for line in stop_lines(report)]))
    parts += [f"<p>{escaped(reading_note(report))}</p>", extra]
    return fragment(parts)


def escaped(text: str) -> str:
    return html.escape(printable(text))


def fragment(parts: list[str]) -> str:
    # The two classes keep MathJax from reading dollar signs in the data as formulas.
    return f'{_STYLE}<div class="safepad tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _listed(title: str, lines: list[str]) -> str:
    items = "".join(f"<li>{escaped(line)}</li>" for line in lines)
    return f"<h3>{title}</h3><ul>{items}</ul>" if items else ""


def _sample(prompt: str, answer: str, end: str) -> str:
    return (
        f'<section><p class="mono"><span class="ignored">{escaped(prompt)}</span>'
        f'<span class="trained">{escaped(answer)}</span></p><small>{end}</small></section>'
    )


def _finding(finding: Finding) -> str:
    excerpts = "".join(f'<p class="mono">{escaped(line)}</p>' for line in finding.excerpts)
    return (
        f'<section class="{finding.severity}"><h3>{finding.severity} · {escaped(finding.code)} '
        f"<small>{escaped(where(finding))}</small></h3><p>{escaped(finding.message)}</p>{excerpts}"
        f'<p><b>fix:</b> <span class="mono">{escaped(finding.fix)}</span></p></section>'
    )
