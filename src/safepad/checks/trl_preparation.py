"""What TRL did with a data file that `safepad check` gave it."""

from safepad.checks.registry import Reads, Topic, Verdict, by_share, check, rule, worst_of
from safepad.checks.remedies import Remedy, keep_rows_whole
from safepad.read.evidence import Evidence
from safepad.read.preparation import Dropped
from safepad.report.findings import SEVERITIES
from safepad.rows.facts import Fact
from safepad.rows.tally import Count


@rule("trainer-fails", Reads.RUN)
def the_run_reads_the_file_otherwise(evidence: Evidence) -> Verdict | None:
    return _misread(evidence, "trainer-fails")


@rule("template-drops", Reads.RUN)
def a_column_is_not_read(evidence: Evidence) -> Verdict | None:
    return _misread(evidence, "template-drops")


def _misread(evidence: Evidence, code: str) -> Verdict | None:
    verdicts = []
    for name, split in evidence.run.preparation.splits.items():
        if found := [one for one in split.misreadings if one.code == code]:
            rows = [row for one in found for row in one.rows]
            verdicts.append(
                Verdict(
                    min((one.severity for one in found), key=SEVERITIES.index),
                    " ".join(one.sentence for one in found),
                    Remedy("; then ".join(dict.fromkeys(one.fix for one in found))),
                    Count(len(rows), split.total, rows) or None,
                    split=name,
                    numbering="file",
                )
            )
    return worst_of(verdicts)


@check(
    Reads.RUN,
    topic=Topic.DATA,
    level="warning from 5% of rows, else info; error if no row is left",
    harm="""The model is trained on less than was given, and only on the shorter examples. TRL's
        DPO and KTO trainers drop a row whose prompt fills max_length, and its RewardTrainer any
        pair that is longer.""",
    given='rows = [{"chosen": text, "rejected": "No."} for text in texts]',
    bad='args.update(trainer="reward", max_length=14)',
    good='args.update(trainer="reward", max_length=64)',
    known_problems="Only `safepad check` reports it, since a callback never sees those rows.",
)
def rows_dropped(evidence: Evidence) -> Verdict | None:
    """A preference or reward trainer filters out rows that are too long, and does not say so."""
    preparation = evidence.run.preparation
    if not preparation.dropped or preparation.trainer == "SFTTrainer":
        return None
    dropped = preparation.dropped[0]
    count, is_all = _count(dropped), len(dropped.rows) == dropped.total
    return Verdict(
        "error" if is_all else by_share(count, "warning"),
        f"{count} do not fit max_length={preparation.max_length}, and {preparation.trainer} drops "
        f"them without a word.{_aftermath(preparation.dropped)}",
        Remedy(_longer(dropped)),
        count,
        split=dropped.split,
        numbering="file",
    )


@rule("no-labels", Reads.RUN)
def unlabelled_rows_are_dropped(evidence: Evidence) -> Verdict | None:
    preparation = evidence.run.preparation
    if not preparation.dropped or preparation.trainer != "SFTTrainer":
        return None
    dropped, limit = preparation.dropped[0], preparation.max_length
    count = _count(dropped)
    if limit is not None and dropped.shortest > limit:
        cause = f"Their prompts fill all {limit:,} tokens, so the answer was cut off."
        fix = _longer(dropped)
    else:
        cause, fix = "Some are short, so nothing in them is marked as an answer.", "drop these rows"
    return Verdict(
        "error" if count.at_least(0.5) else by_share(count, "warning"),
        f"{count} have no label but -100, and SFTTrainer drops them without a word. {cause}"
        f"{_aftermath(preparation.dropped)}",
        Remedy(fix),
        count,
        split=dropped.split,
        numbering="file",
    )


def _count(dropped: Dropped) -> Count:
    return Count(len(dropped.rows), dropped.total, list(dropped.rows))


def _longer(dropped: Dropped) -> str:
    return keep_rows_whole(max(dropped.needed_length, dropped.shortest))


def _aftermath(dropped: tuple[Dropped, ...]) -> str:
    return "".join(f" It drops {_count(one)} of the {one.split} set too." for one in dropped[1:])


@rule("stop-absent", Reads.RUN)
def eos_goes_to_the_wrong_column(evidence: Evidence) -> Verdict | None:
    run = evidence.run
    if run.preparation.trainer != "SFTTrainer" or not evidence.labelled_splits:
        return None
    split, text = evidence.labelled_splits[0], run.settings.text_column
    count = split.count(Fact.STOPLESS_SHORTER)
    if not count or not {text, "prompt", "completion"} <= set(split.source.unprepared.column_names):
        return None
    count += split.count(Fact.STOPLESS_LONGEST)
    return Verdict(
        by_share(count, "warning"),
        f"{count} end on no stop token, so they teach the model to go on for ever. SFTTrainer "
        f"appends EOS to the {text} column, but then trains on prompt and completion.",
        Remedy(f"remove the {text} column, or the prompt and completion columns"),
        count,
        split.occurrences(Fact.STOPLESS_SHORTER),
        split=split.source.name,
    )
