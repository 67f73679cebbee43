"""Reports and rows for a terminal. Users' text goes in as `Text`, never as markup."""

from __future__ import annotations

import sys
import textwrap
from collections import Counter
from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

from safepad.render.pieces import LEGEND, Piece, drawn, printable
from safepad.report import SEVERITIES, Finding, Report

_WIDTH = 100
_STYLES = {
    "error": "bold red",
    "warning": "bold yellow",
    "info": "bold blue",
    "trained": "green",
    "ignored": "dim",
    "stop": "bold reverse green",
    "ignored-stop": "dim reverse",
    "padding": "dim",
    "trained-padding": "bold red",
    "fold": "italic",
}


def say(text: Text | str, *, to_errors: bool = False) -> None:
    stream = sys.stderr if to_errors else sys.stdout
    console = Console(file=stream, soft_wrap=True, force_jupyter=False)
    with console.capture() as captured:
        console.print(Text(text) if isinstance(text, str) else text)
    # A log file in a narrow encoding must not end the run.
    encoded = captured.get().encode(console.encoding, "backslashreplace")
    print(encoded.decode(console.encoding), end="", file=stream, flush=True)


def paragraph(text: str, indent: str = "  ") -> str:
    return textwrap.fill(
        printable(text),
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def finding_text(finding: Finding) -> Text:
    text = Text.assemble(
        (finding.severity, _STYLES[finding.severity]), "  ", (finding.code, "bold")
    )
    if place := where(finding):
        text.append(f"  ({printable(place)})", "dim")
    text.append(f"\n{paragraph(finding.message)}\n\n")
    if finding.excerpts:
        text.append("".join(f"  {printable(line)}\n" for line in finding.excerpts) + "\n")
    return text.append("  fix: ", "bold").append(printable(finding.fix))


def report_text(report: Report, *, notes: bool = False) -> Text:
    """One line when all is well, unless `notes` asks for the infos and the skips in full."""
    skipped = [f"{codes} ({reason})" for codes, reason in skips_by_reason(report.skipped)]
    if not notes and not any(finding.reaches("warning") for finding in report.findings):
        line = headline(report)
        if report.findings:
            line += f" Notes in .findings: {', '.join(one.code for one in report.findings)}."
        if skipped:
            line += f" Not checked: {'; '.join(skipped)}."
        return Text(printable(line))
    blocks = [Text(printable(headline(report)), "bold"), *map(finding_text, report.findings)]
    if skipped:
        blocks.append(Text("\n".join(["not checked", *map(paragraph, skipped)]), "dim"))
    return Text("\n\n").join(blocks)


def rows_text(rows: list[tuple[str, list[Piece]]]) -> Text:
    blocks = [Text("   ").join(Text(word, _STYLES[look]) for word, look in LEGEND)]
    for title, pieces in rows:
        words = (Text(word, _STYLES[look]) for word, look in drawn(pieces))
        blocks.append(Text.assemble((title, "bold"), "\n", Text(" ").join(words)))
    return Text("\n\n").join(blocks)


def headline(report: Report) -> str:
    counts = Counter(finding.severity for finding in report.findings)
    faults = [f"{counts[s]} {s}{'s' * (counts[s] > 1)}" for s in SEVERITIES[:2] if counts[s]]
    return f"safepad: {' and '.join(faults)}{'; ' * bool(faults)}{report.summary}"


def where(finding: Finding) -> str:
    rows = f" row{'s' * (len(finding.rows) > 1)} {', '.join(map(str, finding.rows))}"
    return (finding.split or "") + rows * bool(finding.rows)


def skips_by_reason(skipped: Iterable[str]) -> list[tuple[str, str]]:
    codes: dict[str, list[str]] = {}
    for entry in skipped:
        code, _, reason = entry.partition(": ")
        codes.setdefault(reason, []).append(code)
    return [
        (", ".join(names) if len(names) <= 4 else f"{len(names)} checks", reason)
        for reason, names in codes.items()
    ]
