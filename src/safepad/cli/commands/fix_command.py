"""`safepad fix`."""

from pathlib import Path
from typing import Annotated

import typer

from safepad.cli.options import ModelName, Trust, working
from safepad.report.console import printable, say
from safepad.report.errors import BadInput

Merge = Annotated[
    bool, typer.Option("--merge", help="Merge an adapter into one self-contained model.")
]
Stop = Annotated[
    str | None,
    typer.Option(metavar="TOKEN", help="The token that ends a turn, if no chat template shows it."),
]


def fix(
    model: ModelName,
    out: Annotated[Path, typer.Option(help="A new or empty folder.")],
    merge: Merge = False,
    stop: Stop = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Write nothing.")] = False,
    trust_remote_code: Trust = False,
) -> None:
    """Write a repaired copy of a model or an adapter."""
    with working():
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise BadInput(f"{out} exists and is not an empty folder. Give --out a new one.")
        if Path(model).is_dir() and out.resolve().is_relative_to(Path(model).resolve()):
            raise BadInput(f"{out} is inside {model}, which is never edited. Give another --out.")
        from safepad.repairing.folder import write_repaired

        changes = write_repaired(model, out, dry_run, trust_remote_code, merge=merge, stop=stop)
    lines = [*map(str, changes)] or ["Nothing needs repair."]
    lines.append("Nothing was written (--dry-run)." if dry_run else f"Wrote {out}.")
    say("\n".join(map(printable, lines)))
