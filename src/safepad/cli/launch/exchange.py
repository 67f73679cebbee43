"""The files through which `safepad run` and the trainers of its command tell each other things."""

import json
import os
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from safepad.report.findings import Report, merge


@dataclass(frozen=True)
class Orders:
    """The options of `safepad run`, as each trainer gets them."""

    repair: bool
    #: "error", "warning" or "none". None leaves a callback of the script's own as it is.
    fail_on: str | None
    ignore: list[str]

    def write(self, folder: Path) -> None:
        (folder / "orders.json").write_text(json.dumps(asdict(self)), encoding="utf-8")

    @staticmethod
    def read(folder: Path) -> "Orders":
        return Orders(**json.loads((folder / "orders.json").read_bytes()))


def new_report_path(folder: Path) -> Path:
    """The names sort in the order in which the trainers started."""
    return folder / f"report-{time.time_ns():020}-{os.getpid()}.json"


def write_report(path: Path, report: Report) -> None:
    """The file is whole at every moment, since the process may be killed."""
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(report.to_dict()), encoding="utf-8")
    draft.replace(path)


def read_reports(folder: Path) -> Report | None:
    """The reports of all trainers as one. None if no trainer started."""
    paths = sorted(folder.glob("report-*.json"))
    reports = [Report.from_dict(json.loads(path.read_bytes())) for path in paths]
    if not reports:
        return None
    whole, *others = reports
    for other in others:
        merge(whole, other.findings, other.skipped)
        whole.summary += f" Then: {other.summary}"
        whole.coverage += other.coverage
        whole.complete &= other.complete
        whole.measures |= other.measures
    return whole
