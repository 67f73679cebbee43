"""The samples that a report of `verify` shows, cut to fit."""

from safepad.report.findings import Report

_SHOWN, _PROMPT_WIDTH, _ANSWER_WIDTH = 3, 86, 172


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
