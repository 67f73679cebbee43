"""Reports for a terminal. Users' text goes in as `Text`, never as markup."""

from collections import Counter

from rich.text import Text

from safepad.report.console import counted, paragraph, printable
from safepad.report.findings import SEVERITIES, Finding, Report, skips_of

_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "bold blue"}
_SHOWN, _PROMPT_WIDTH, _ANSWER_WIDTH = 3, 86, 172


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
    skipped = skip_lines(report)
    if not notes and not any(finding.reaches("warning") for finding in report.findings):
        line = headline(report)
        if report.findings:
            line += f" Notes in .findings: {', '.join(one.code for one in report.findings)}."
        if skipped:
            line += f" Not checked: {'; '.join(skipped)}."
        return Text(printable(line))
    blocks = [_sample_text(*sample) for sample in shown_samples(report)]
    blocks += [Text(printable(headline(report)), "bold"), *map(finding_text, report.findings)]
    if skipped:
        blocks.append(Text("\n".join(["not checked", *map(paragraph, skipped)]), "dim"))
    if lines := "".join(f"\n  {name:<14}{printable(stops)}" for name, stops in stop_lines(report)):
        blocks.append(Text.assemble(("where it stops", "bold"), lines))
    if note := reading_note(report):
        blocks.append(Text(printable(note)))
    return Text("\n\n").join(blocks)


def _sample_text(prompt: str, answer: str, end: str) -> Text:
    text = Text().append("  prompt  ", "dim").append(f"{printable(prompt)}\n")
    text.append("  answer  ", "dim").append(f"{printable(answer)}\n")
    return text.append(f"          {end}", "dim")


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


def skip_lines(report: Report) -> list[str]:
    """One line for each reason."""
    by_reason: dict[str, list[str]] = {}
    for skip in skips_of(report):
        by_reason.setdefault(skip.reason, []).append(skip.what)
    return [
        f"{', '.join(names) if len(names) <= 4 else f'{len(names)} checks'} ({reason})"
        for reason, names in by_reason.items()
    ]


def stop_lines(report: Report) -> list[tuple[str, str]]:
    """Each runtime's name, and the tokens at which it stops."""
    lines = []
    for name, runtime in report.runtimes.items():
        pairs = zip(runtime["stop_tokens"], runtime["stop_ids"], strict=True)
        stops = ", ".join(f"{text!r} ({token})" for text, token in pairs) or "at no token"
        runs_on = "; NOT at the end of a turn" if runtime["ends_turns"] is False else ""
        lines.append((name, stops + runs_on))
    return lines


def reading_note(report: Report) -> str:
    """A sentence on how `safepad check` read its data. Empty for any other report."""
    read_as = report.coverage[0].get("read_as") if report.coverage else None
    return f"The data was read as {read_as}." if read_as else ""


def shown_samples(report: Report) -> list[tuple[str, str, str]]:
    """The prompt, answer and end of a sample for each way of ending, and then of others."""
    first_of_each = {one["end"]: one for one in reversed(report.samples)}
    chosen = list(reversed(first_of_each.values()))
    chosen += [one for one in report.samples if one not in chosen][: max(_SHOWN - len(chosen), 0)]
    return [
        (_last(one["prompt"]), _both_ends(one["text"]), f"{one['end']} ({one['tokens']:,} tokens)")
        for one in chosen
    ]


def _last(text: str) -> str:
    return text if len(text) <= _PROMPT_WIDTH else f"… {text[-_PROMPT_WIDTH:]}"


def _both_ends(text: str) -> str:
    half = _ANSWER_WIDTH // 2
    return text if len(text) <= _ANSWER_WIDTH else f"{text[:half]} … {text[-half:]}"
