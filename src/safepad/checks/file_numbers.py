"""Checks number the rows that a trainer has kept. Whoever gave a data file needs the file's."""

import re
from collections.abc import Sequence
from dataclasses import replace

from safepad.checks.judge import Fault
from safepad.read.preparation import Preparation


def with_file_numbers(fault: Fault, preparation: Preparation) -> Fault:
    finding, numbering = fault.finding, fault.verdict.numbering
    split = preparation.splits.get(finding.split or "")
    if split is None or numbering == "file":
        return fault
    if split.is_packed and numbering == "prepared":
        # A packed row is no row of the file, and a script must not drop one.
        return replace(fault, finding=replace(finding, all_rows=[]))
    lines = (finding.message, *finding.excerpts)
    message, *excerpts = (renumbered(line, split.numbers) for line in lines)
    rows = [split.numbers[row] for row in finding.all_rows]
    finding = replace(finding, message=message, excerpts=excerpts)
    return replace(fault, finding=finding.in_rows(rows, finding.count, finding.out_of))


def renumbered(line: str, numbers: Sequence[int]) -> str:
    """A finding names a row at the start of an excerpt, or as "in row 3" in its message."""

    def in_file(found: re.Match[str]) -> str:
        row = int(found[2])
        return f"{found[1]}{numbers[row] if row < len(numbers) else row}"

    return re.sub(r"(^row |\b[Ii]n row )(\d+)", in_file, line)
