"""What `check` says of a GGUF file, and of a saved model's other runtimes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from safepad.checks.judge import judge_subject
from safepad.checks.registry import Reads
from safepad.model.objective import GENERATING
from safepad.model.runtimes import LLAMA_CPP, runtime_stops
from safepad.model.structure import task_of
from safepad.model.tokens import Tokens
from safepad.read.run import Run
from safepad.report.findings import Report, merge
from safepad.report.guard import Guard
from safepad.report.skip import Skip
from safepad.saved.gguf_file import read_export


def gguf_report(name: str, ignore: frozenset[str]) -> Report:
    """Judge a GGUF file by its metadata."""
    export, guard = read_export(name), Guard()
    tokens = export.tokens
    findings = judge_subject(Reads.EXPORT, export, guard, on_command_line=True)
    report = Report(summary="the GGUF's metadata checked.", complete=not guard.skipped)
    skipped = [*guard.skipped]
    if not export.generates:
        skipped.append(Skip("stop-not-configured", "this model makes embeddings, not text"))
    else:
        report.runtimes = _described({LLAMA_CPP: tokens.configured}, tokens, None)
        if tokens.template.end_of_turn is None and not tokens.template.split_marker:
            reason = tokens.template.unresolved or "there is no chat template to show how turns end"
            skipped.append(Skip("stop-not-configured", reason))
    merge(
        report,
        [finding for finding in findings if finding.code not in ignore],
        [skip for skip in skipped if skip.what not in ignore],
    )
    return report


def with_runtimes(report: Report, run: Run) -> Report:
    """`report`, and where each runtime will stop if the run has a saved model that writes text."""
    if run.saved is None or task_of(run.model) not in GENERATING:
        return report
    tokens = Tokens(run.tokenizer)
    stops = runtime_stops(tokens, run.saved)
    return replace(report, runtimes=_described(stops, tokens, tokens.eos))


def _described(
    stops: Mapping[str, frozenset[int]], tokens: Tokens, without_template: int | None
) -> dict[str, dict[str, Any]]:
    end_of_turn = without_template
    if tokens.has_template:
        end_of_turn = None if tokens.template.end_of_turn is None else tokens.reply_end
    return {
        name: {
            "stop_ids": sorted(ids),
            "stop_tokens": [tokens.text(token) for token in sorted(ids)],
            "ends_turns": None if end_of_turn is None else end_of_turn in ids,
        }
        for name, ids in stops.items()
    }
