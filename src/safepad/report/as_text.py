"""Reports for a terminal. Users' text goes in as `Text`, never as markup."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from rich.text import Text

from safepad.report.console import counted, paragraph, printable
from safepad.report.findings import SEVERITIES, Finding, Report, skips_of
from safepad.report.skip import Skip

_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "bold blue"}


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
    skipped = skip_lines(skips_of(report))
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


def headline(report: Report) -> str:
    counts = Counter(finding.severity for finding in report.findings)
    faults = [counted(counts[level], level) for level in SEVERITIES[:2] if counts[level]]
    opening = f"{' and '.join(faults)}; " if faults else ""
    return f"safepad: {opening}{report.summary}"


def where(finding: Finding) -> str:
    """The split and the first rows that show a finding."""
    noun = "rows" if len(finding.rows) > 1 else "row"
    rows = f" {noun} {', '.join(map(str, finding.rows))}" if finding.rows else ""
    return (finding.split or "") + rows


def skip_lines(skipped: Iterable[str]) -> list[str]:
    """One line for each reason. A report that was rebuilt from JSON holds plain strings."""
    by_reason: dict[str, list[str]] = {}
    plain = []
    for entry in skipped:
        if isinstance(entry, Skip):
            by_reason.setdefault(entry.reason, []).append(entry.what)
        else:
            plain.append(entry)
    grouped = [
        f"{', '.join(names) if len(names) <= 4 else f'{len(names)} checks'} ({reason})"
        for reason, names in by_reason.items()
    ]
    return grouped + plain
