"""The checks' own explanations, for `safepad explain` and for docs/findings.md."""

import textwrap
from itertools import groupby

from safepad.checks.registry import Check, all_checks
from safepad.report.console import paragraph

_INTRODUCTION = """# Findings

<!-- Written by `make docs` from the checks' own explanations. Edit those. -->

An error stops the run, a warning does not, and an info is a note. `safepad explain CODE` prints
the same text, and `SafePadCallback(ignore=[CODE])` leaves a finding out.

The [glossary](glossary.md) has the terms. In the examples, `texts` is a list of
strings, `rows` is the dataset, `collator` is the `data_collator` and `args` holds the training
arguments. `train(model, rows)` trains for a few steps. The tests run each pair, and follow the
remedy that each bad example prints."""


def explanation(check: Check) -> str:
    parts = {"Level": check.level, "Detects": check.detects, "Harm": check.harm}
    if check.known_problems:
        parts["Known problems"] = check.known_problems
    blocks = [f"{title}\n{paragraph(text)}" for title, text in parts.items()]
    return "\n\n".join([check.code, *blocks, f"Example\n{textwrap.indent(_example(check), '  ')}"])


def _example(check: Check) -> str:
    bad, good = (one.removeprefix(check.given) for one in (check.bad, check.good))
    return f"{check.given}\n# Bad\n{bad}\n\n# Good\n{good}".lstrip()


def listing() -> str:
    return "\n".join(
        f"{code:22}{textwrap.shorten(check.detects, 78, placeholder=' …')}"
        for code, check in all_checks().items()
    )


def markdown() -> str:
    blocks = [_INTRODUCTION]
    for topic, checks in groupby(all_checks().values(), lambda check: check.topic):
        blocks.append(f"## {topic.value}")
        for check in checks:
            blocks += [
                f"### `{check.code}`",
                paragraph(f"**Level:** {check.level}.", ""),
                paragraph(check.detects, ""),
                paragraph(check.harm, ""),
                f"```python\n{_example(check)}\n```",
            ]
            if check.known_problems:
                blocks.append(paragraph(f"**Known problems:** {check.known_problems}", ""))
    return "\n\n".join(blocks) + "\n"
