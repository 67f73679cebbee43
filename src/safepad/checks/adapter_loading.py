"""Releases of transformers that load an adapter only in part."""

from __future__ import annotations

import shlex
from importlib.metadata import version
from typing import TYPE_CHECKING

from packaging.version import Version

from safepad.checks.registry import Reads, Verdict, rule
from safepad.model.saved_model import SavedModel
from safepad.report.remedy import Remedy
from safepad.saved.saved_files import saved_json

if TYPE_CHECKING:
    from safepad.read.evidence import Evidence


@rule("weights-mismatch", Reads.SAVED)
def transformers_drops_modules_to_save(evidence: Evidence, saved: SavedModel) -> Verdict | None:
    installed = version("transformers")
    if saved.name is None or not (5, 5) <= Version(installed).release[:2] <= (5, 12):
        return None
    modules = saved_json(saved.name, "adapter_config.json").get("modules_to_save")
    if not modules:
        return None
    return Verdict(
        "warning" if evidence.run.on_command_line else "info",
        f"transformers {installed}, like every release from 5.5 to 5.12, can load {saved.name} "
        f"without its modules_to_save ({', '.join(modules)}), and then serves those layers as they "
        "were before training. PEFT's own classes load them, and so does safepad.",
        Remedy(
            "upgrade transformers, or load it with peft.AutoPeftModel, or run: "
            f"safepad fix {shlex.quote(saved.name)} --merge --out fixed"
        ),
    )
