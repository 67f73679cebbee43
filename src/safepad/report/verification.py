"""The report of `verify`, which also shows what the model wrote."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from rich.text import Text

from safepad.report.as_html import escaped, fragment, report_html
from safepad.report.as_text import report_text
from safepad.report.console import printable
from safepad.report.findings import Report

_SHOWN, _PROMPT_WIDTH, _ANSWER_WIDTH = 3, 86, 172


@dataclass
class Verification(Report):
    #: Each sample's `prompt`, `text`, `end` and `tokens`. Special tokens are in the text.
    samples: list[dict[str, Any]] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{samples_text(self).plain}\n{report_text(self, notes=True).plain}"

    def _repr_html_(self) -> str:
        return samples_html(self) + report_html(self)


def samples_text(report: Verification) -> Text:
    text = Text()
    for prompt, answer, end in _shown(report):
        text.append("  prompt  ", "dim").append(f"{printable(prompt)}\n")
        text.append("  answer  ", "dim").append(f"{printable(answer)}\n")
        text.append(f"          {end}\n\n", "dim")
    return text[:-1]


def samples_html(report: Verification) -> str:
    return fragment(
        [
            f'<section><p class="mono"><span class="ignored">{escaped(prompt)}</span>'
            f'<span class="trained">{escaped(answer)}</span></p><small>{end}</small></section>'
            for prompt, answer, end in _shown(report)
        ]
    )


def _shown(report: Verification) -> list[tuple[str, str, str]]:
    """A sample for each way of ending, and then the first of the others."""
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
