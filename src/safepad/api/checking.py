"""What `safepad check` and `safepad show` do, apart from their arguments and exit statuses."""

from safepad.api.exporting import gguf_report, with_runtimes
from safepad.checks.file_numbers import renumbered
from safepad.checks.registry import Reads, rules_that_read
from safepad.checks.summary import report_on
from safepad.files.jobs.job import Job
from safepad.files.jobs.job_run import opened
from safepad.read.gather import gather
from safepad.read.preparation import Preparation, preparation_of
from safepad.read.ranks import Ranks
from safepad.read.run import TRAIN, Run
from safepad.report.errors import BadInput
from safepad.report.exceptions import brief
from safepad.report.findings import Report, merge, skips_of
from safepad.report.guard import Guard
from safepad.report.skip import Skip
from safepad.rows.pieces import Piece
from safepad.saved.gguf_file import is_gguf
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
        return with_runtimes(report, run) if is_as_saved else report, preparation_of(run)


def shown(job: Job, full: bool) -> tuple[list[tuple[str, list[Piece]]], str]:
    """The job's first rows, and a sentence on how they were read."""
    assert job.first_rows is not None
    with opened(job) as run:
        preparation = preparation_of(run)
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
    guard, preparation = Guard(), preparation_of(run)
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
