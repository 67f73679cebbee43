"""A report that also says at which tokens each runtime will stop."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from rich.text import Text

from safepad.report.as_html import escaped, fragment
from safepad.report.console import printable
from safepad.report.findings import Report

_TITLE = "where it stops"


@dataclass
class RuntimeReport(Report):
    #: For each runtime, its `stop_ids`, their `stop_tokens`, and whether it `ends_turns`: whether
    #: the token that ends the model's turns is among them. That is None where no token is known.
    runtimes: dict[str, dict[str, Any]] = field(default_factory=dict)


def runtimes_text(report: Report) -> Text:
    """What follows the report in a terminal. It is empty for a report of another kind."""
    lines = "".join(f"\n  {name:<14}{printable(stops)}" for name, stops in _lines(report))
    return Text.assemble((f"\n{_TITLE}", "bold"), lines) if lines else Text()


def runtimes_html(report: Report) -> str:
    items = "".join(f"<li>{name}: {escaped(stops)}</li>" for name, stops in _lines(report))
    return fragment([f"<h3>{_TITLE.capitalize()}</h3><ul>{items}</ul>"]) if items else ""


def _lines(report: Report) -> list[tuple[str, str]]:
    lines = []
    for name, runtime in report.runtimes.items() if isinstance(report, RuntimeReport) else ():
        pairs = zip(runtime["stop_tokens"], runtime["stop_ids"], strict=True)
        stops = ", ".join(f"{text!r} ({token})" for text, token in pairs) or "at no token"
        runs_on = "; NOT at the end of a turn" if runtime["ends_turns"] is False else ""
        lines.append((name, stops + runs_on))
    return lines
