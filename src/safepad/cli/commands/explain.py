"""`safepad explain`."""

from typing import Annotated

import typer

from safepad.checks import reference
from safepad.checks.registry import all_checks
from safepad.cli.options import checked_codes, working
from safepad.report.console import say


def explain(code: Annotated[str | None, typer.Argument(help="A finding's code.")] = None) -> None:
    """Explain a finding, or list them all."""
    with working():
        checked_codes([] if code is None else [code])
    say(reference.listing() if code is None else reference.explanation(all_checks()[code]))
