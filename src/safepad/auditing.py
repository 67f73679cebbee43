"""From a run to its report."""

from collections.abc import Iterable
from typing import Any

from safepad.checks.judge import judge_run
from safepad.checks.registry import known_codes
from safepad.defects import Guard
from safepad.evidence.evidence import Evidence
from safepad.evidence.facts import Fact
from safepad.evidence.gather import prepare, read_splits
from safepad.evidence.run import Run
from safepad.ranks import Ranks
from safepad.report import Report, merge
from safepad.training.reading import read_run

_NO_TOKENIZER = "all checks: no tokenizer was found; pass one as tokenizer="


def audit(
    trainer: Any = None,
    *,
    tokenizer: Any = None,
    model: Any = None,
    dataset: Any = None,
    collator: Any = None,
    ignore: Iterable[str] = (),
) -> Report:
    """Audit a run without training it. Nothing is changed, and no finding is raised.

        print(audit(trainer))
        print(audit(tokenizer=tokenizer, model=model, dataset=dataset, collator=collator))

    Any part may be left out, and one given beside a trainer replaces the trainer's own.
    """
    codes, guard = known_codes(ignore), Guard()
    run = read_run(trainer, tokenizer=tokenizer, model=model, dataset=dataset, collator=collator)
    report = report_on(gather(run, Ranks(), guard), run, codes, guard)
    guard.warn()
    return report


def gather(run: Run, ranks: Ranks, guard: Guard) -> Evidence | None:
    """Every rank must call this."""
    evidence = None
    with guard("all checks"):
        evidence = None if run.tokenizer is None else prepare(run)
    read_splits(evidence, ranks, guard)
    return evidence


def report_on(evidence: Evidence | None, run: Run, ignore: frozenset[str], guard: Guard) -> Report:
    report = Report(summary="nothing was checked.")
    if evidence is not None:
        with guard("all checks"):
            findings, skipped = judge_run(evidence, guard)
            skipped = [entry for entry in skipped if entry.partition(":")[0] not in ignore]
            merge(report, [one for one in findings if one.code not in ignore], skipped)
            report.coverage = [split.coverage() for split in evidence.splits]
            faulty = any(finding.reaches("warning") for finding in findings)
            report.summary = _how_much(evidence) + ("" if faulty else _good_news(evidence)) + "."
    merge(report, [], [*run.skipped, *[_NO_TOKENIZER] * (run.tokenizer is None), *guard.skipped])
    return report


def _how_much(evidence: Evidence) -> str:
    parts = []
    for split in evidence.read_splits:
        name = f"{split.source.name} " * (split is not evidence.splits[0])
        if split.live:
            parts.append(f"the first {split.sample.tried:,} {name}rows")
        elif split.scan is not None or split.sample.tried == split.size:
            parts.append(f"{split.size:,} {name}row{'s' * (split.size != 1)}")
        else:
            parts.append(f"{split.sample.tried:,} of {split.size:,} {name}rows")
    if not parts:
        parts = ["the tokenizer", *["the model"] * (evidence.run.model is not None)]
    return f"{' and '.join(parts)} checked"


def _good_news(evidence: Evidence) -> str:
    if not evidence.labelled_splits or evidence.labelled_splits[0] is not evidence.splits[0]:
        return ""
    split, news = evidence.splits[0], ""
    closed = split.count(Fact.CLOSED)
    if sightings := split.sightings(Fact.CLOSED):
        share = "all" if closed.count == closed.total else f"{int(closed.share * 1000) / 10:g}%"
        share += " of a sample" * (closed.partial and split.scan is not None)
        news = f", {share} end on a supervised {evidence.tokens.text(sightings[0].token)!r}"
    if split.source.collator is not None and not split.count(Fact.PAD_LABELLED_LIKELY):
        news += "; padding is masked" * (split.lens.task is not None)
    return news
