"""Whether a saved model's chat template is the one that it was trained with."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from safepad.chat.conversations import Renderer
from safepad.chat.differences import marked
from safepad.checks.judge import judge_run, once_each
from safepad.checks.registry import Reads, Verdict, rule
from safepad.model.encoding import encode
from safepad.model.saved_model import SavedModel
from safepad.model.tokens import Tokens
from safepad.read.run import TRAIN, Run, Source
from safepad.report.findings import Finding
from safepad.report.guard import Guard
from safepad.report.remedy import Remedy

if TYPE_CHECKING:
    from safepad.read.evidence import Evidence
    from safepad.verifying.questions import Question


@rule("prompt-mismatch", Reads.SAVED)
def saved_with_another_template(evidence: Evidence, saved: SavedModel) -> Verdict | None:
    tokens = evidence.tokens
    if saved.name is None or not saved.has_tokenizer:
        return None
    if evidence.run.on_command_line:
        checkpoints = Path(saved.name).glob("checkpoint-*/chat_template.jinja")
        path = max(checkpoints, key=lambda one: one.stat().st_mtime, default=None)
        if path is None:
            return None
        trained, fix = path.read_text(encoding="utf-8"), f"copy {path} into {saved.name}"
    else:
        trained = tokens.template_source or ""
        fix = (
            f"save the {tokens.template_holder} that made the rows beside the weights, with its "
            "chat template as it was then"
        )
    before, after = (
        Renderer(tokens, source).second_prompt() if source else ""
        for source in (trained, saved.chat_template)
    )
    if not before or before == after or (saved.chat_template and not after):
        return None
    if tokens.template_holder == "processor" and not after:  # It has a file of its own.
        return None
    has = "a chat template that writes other prompts than" if after else "no chat template, unlike"
    lines = marked("", before, after)
    return Verdict(
        "warning",
        f"{saved.name} has {has} the tokenizer that it was trained with. The model will be asked "
        "to answer after tokens that it was not trained on.",
        Remedy(fix),
        excerpts=(f"trained  {lines[0]}", f"served   {lines[1]}") if after else (),
    )


def against_rendered_rows(tokenizer: object, rows: list[Question]) -> list[Finding]:
    """For `verify`: how those of `rows` that are text or ids differ from the chat template."""
    # These import torch, which `safepad explain` must not wait for.
    from safepad.read.gather import gather
    from safepad.read.ranks import Ranks

    tokens, rendered = Tokens(tokenizer), []
    for row in rows if tokens.has_template else ():
        if isinstance(row.prompt, str) and not isinstance(row.answer, list):
            ids = encode(tokens.tokenizer, row.prompt + (row.answer or ""))
            rendered.append({"input_ids": ids})
        elif row.is_whole and isinstance(row.prompt, list):
            rendered.append({"input_ids": list(row.prompt)})
    run, guard = Run(tokenizer, sources=(Source(TRAIN, rendered),), on_command_line=True), Guard()
    evidence = gather(run, Ranks(), guard) if rendered else None
    faults = judge_run(evidence, guard, (Reads.ROWS,), {"prompt-mismatch"})[0] if evidence else []
    guard.warn()
    # The rows are a sample, so their numbers are not those of the user's data.
    return [one.in_rows([], one.count, one.out_of) for one in once_each(faults)]
