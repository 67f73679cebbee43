"""What `safepad check` and `safepad show` do, apart from their arguments and exit statuses."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from safepad.checks.judge import judge_subject
from safepad.checks.registry import Reads, rules_that_read
from safepad.checks.summary import renumbered, report_on
from safepad.files.jobs.job import Job
from safepad.files.jobs.job_run import opened
from safepad.model.objective import GENERATING
from safepad.model.structure import task_of
from safepad.model.tokens import Tokens
from safepad.read.gather import gather
from safepad.read.preparation import Preparation
from safepad.read.ranks import Ranks
from safepad.read.run import TRAIN, Run
from safepad.report.errors import BadInput
from safepad.report.exceptions import Guard, brief
from safepad.report.findings import Report, Skip, merge, skips_of
from safepad.rows.pieces import Piece
from safepad.saved.gguf_file import is_gguf, read_export
from safepad.saved.runtimes import LLAMA_CPP, runtime_stops
from safepad.showing.collated import collated_rows


def checked(job: Job, ignore: frozenset[str]) -> tuple[Report, Preparation]:
    is_as_saved = not job.has_data and job.chat_template is None
    if is_gguf(job.model):
        if not is_as_saved:
            raise BadInput(
                "A GGUF file is checked by its metadata alone. To check data or a chat template, "
                "give the model that it was converted from."
            )
        return gguf_report(job.model, ignore), Preparation()
    with opened(job) as run:
        report = _report(run, ignore)
        # A run may change the stop tokens, so where the saved model stops says little about it.
        return with_runtimes(report, run) if is_as_saved else report, run.preparation


def shown(job: Job, full: bool) -> tuple[list[tuple[str, list[Piece]]], str]:
    """The job's first rows, and a sentence on how they were read."""
    assert job.first_rows is not None
    with opened(job) as run:
        preparation = run.preparation
        if _has_no_rows(run):
            errors = [one for one in _report(run, frozenset()).findings if one.reaches("error")]
            raise BadInput(" ".join(["There are no rows to show.", *map(brief, errors)]))
        try:
            rows = collated_rows(run, job.first_rows, full)
        except ValueError as error:
            raise BadInput(f"{error} Run safepad check on it to see why.") from None
    note = f"Read as {_read_as(preparation)}."
    for dropped in preparation.dropped:
        note += f" It drops {len(dropped.rows)} of the first {dropped.total}."
    if not (split := preparation.splits[TRAIN]).is_packed:
        rows = [(renumbered(title, split.numbers), pieces) for title, pieces in rows]
    return rows, note


def _report(run: Run, ignore: frozenset[str]) -> Report:
    guard, preparation = Guard(), run.preparation
    report = report_on(gather(run, Ranks(), guard), run, ignore, guard)
    dropped = {one.split: len(one.rows) for one in preparation.dropped}
    for entry in report.coverage:
        entry |= {"read_as": _read_as(preparation), "dropped": dropped.get(entry["split"], 0)}
    if _has_no_rows(run):  # Each of these checks would say that the dataset is empty.
        codes = {rule.code for rule in rules_that_read(Reads.ROWS, Reads.LABELS)}
        others = [one for one in skips_of(report) if one.what not in codes]
        report.skipped = []
        merge(report, [], [Skip("every check of the rows", "the trainer prepared none"), *others])
    return report


def _has_no_rows(run: Run) -> bool:
    return bool(run.sources) and not len(run.sources[0].dataset)


def _read_as(preparation: Preparation) -> str:
    if preparation.trainer is None:
        return f"{preparation.read_as}, tokenized with the tokenizer's defaults"
    return f"{preparation.read_as}, for TRL's {preparation.trainer}"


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
