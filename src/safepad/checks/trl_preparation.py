"""What TRL did with a data file that `safepad check` gave it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from safepad.checks.levels import by_share
from safepad.checks.registry import Reads, Topic, Verdict, check, rule
from safepad.checks.remedies import keep_rows_whole
from safepad.model.rendering import is_conversation
from safepad.read.preparation import Dropped, preparation_of
from safepad.read.run import TRAIN, Run
from safepad.report.remedy import Remedy
from safepad.rows.facts import Fact
from safepad.rows.tally import Count

if TYPE_CHECKING:
    from safepad.read.evidence import Evidence

_RENUMBERED = " Other findings count and number only the rows that are left."


@check(
    Reads.RUN,
    topic=Topic.DATA,
    level="error",
    harm="""The run would end with the same exception before its first step. TRL chooses how to
        read a row from the names of its columns, so a column too many is as bad as one too few.""",
    bad="""
        rows = [{"text": text, "prompt": "a note of my own"} for text in texts]""",
    good="""
        rows = [{"text": text} for text in texts]""",
    known_problems="Only `safepad check` reports it. In a script, the exception itself does.",
)
def trainer_fails(evidence: Evidence) -> Verdict | None:
    """TRL's trainer raises an exception when it is given this data with these settings."""
    preparation = preparation_of(evidence.run)
    failure = preparation.failure
    if failure is None:
        return None
    cause, fix = _known_cause(_first_row(evidence.run), evidence)
    where = "" if failure.row is None else f" on row {failure.row} of the {failure.split} set"
    is_train_row = failure.row is not None and failure.split == TRAIN
    if not fix:
        fix = "change what that exception names"
        fix += "" if failure.row is None else "; if the other rows are sound, drop this one"
    return Verdict(
        "error",
        f"{preparation.trainer or 'Tokenizing'} fails{where}, so the run would not start. "
        f"{cause}It raises {failure.error}",
        Remedy(fix),
        Count(1, 1, [failure.row or 0]) if is_train_row else None,
        split=TRAIN,
    )


def _first_row(run: Run) -> dict[str, Any]:
    return dict(run.sources[0].unprepared[0])


def _known_cause(row: dict[str, Any], evidence: Evidence) -> tuple[str, str]:
    """Why TRL misreads such a row, and the remedy. Both are empty if no cause is known."""
    turns = {name: cell[0] for name, cell in row.items() if is_conversation(cell)}
    if "role" in turns.get("conversations", ()):
        cause = "TRL reads a column named conversations only if its turns have from and value. "
        return cause, "rename it to messages; to check it so, pass --column messages=conversations"
    if "from" in turns.get("messages", ()):
        cause = "TRL reads turns with from and value only in a column named conversations. "
        return cause, "rename the keys to role and content, with the roles user and assistant"
    other = next((name for name in ("messages", "conversations", "text") if name in row), None)
    is_sft = preparation_of(evidence.run).trainer == "SFTTrainer"
    if is_sft and "prompt" in row and "completion" not in row and other:
        cause = f"Given a prompt column, TRL looks for a completion and never reads {other}. "
        return cause, f"remove the prompt column; to check it so, pass --text-column {other}"
    if is_sft and other and not isinstance(row.get("labels", []), list):
        cause = "TRL takes a column named labels for the label of each token. "
        return cause, f"remove the labels column; to check it so, pass --text-column {other}"
    if turns and not evidence.tokens.has_template:
        cause = "The rows are conversations, and the tokenizer has no chat template. "
        return cause, "use an instruct model, or pass --chat-template FILE|MODEL"
    if not turns and evidence.tokens.eos is None:
        cause = "TRL appends EOS to text, and the tokenizer has none. "
        return cause, "give the tokenizer an EOS, as the finding eos-missing says"
    return "", ""


@check(
    Reads.RUN,
    topic=Topic.DATA,
    level="warning from 5% of rows, else info; error if no row is left",
    harm="""The model is trained on less than was given, and only on the shorter examples. TRL's
        DPO and KTO trainers drop a row whose prompt fills max_length, and its RewardTrainer any
        pair that is longer.""",
    bad="""
        rows = [{"chosen": text, "rejected": "No."} for text in texts]
        args.update(trainer="reward", max_length=14)""",
    good="""
        rows = [{"chosen": text, "rejected": "No."} for text in texts]
        args.update(trainer="reward", max_length=64)""",
    known_problems="Only `safepad check` reports it, since a callback never sees those rows.",
)
def rows_dropped(evidence: Evidence) -> Verdict | None:
    """A preference or reward trainer filters out rows that are too long, and does not say so."""
    preparation = preparation_of(evidence.run)
    if not preparation.dropped or preparation.trainer == "SFTTrainer":
        return None
    dropped = preparation.dropped[0]
    count, is_all = _count(dropped), dropped.count == dropped.total
    return Verdict(
        "error" if is_all else by_share(count, "warning"),
        f"{count} do not fit max_length={preparation.max_length}, and {preparation.trainer} drops "
        f"them without a word.{_aftermath(preparation.dropped)}",
        Remedy(_longer(dropped)),
        count,
        split=dropped.split,
    )


@rule("no-labels", Reads.RUN)
def unlabelled_rows_are_dropped(evidence: Evidence) -> Verdict | None:
    preparation = preparation_of(evidence.run)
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
        "error" if count.at_least(0.5) else "info",
        f"{count} have no label but -100, and SFTTrainer drops them without a word. {cause}"
        f"{_aftermath(preparation.dropped)}",
        Remedy(fix),
        count,
        split=dropped.split,
    )


def _count(dropped: Dropped) -> Count:
    return Count(dropped.count, dropped.total, list(dropped.examples))


def _longer(dropped: Dropped) -> str:
    return keep_rows_whole(max(dropped.needed_length, dropped.shortest))


def _aftermath(dropped: tuple[Dropped, ...]) -> str:
    others = [f" It drops {_count(one)} of the {one.split} set too." for one in dropped[1:]]
    return "".join(others) + (_RENUMBERED if dropped[0].count < dropped[0].total else "")


@rule("stop-absent", Reads.RUN)
def eos_goes_to_the_wrong_column(evidence: Evidence) -> Verdict | None:
    run = evidence.run
    if preparation_of(run).trainer != "SFTTrainer" or not evidence.labelled_splits:
        return None
    split, text = evidence.labelled_splits[0], run.settings.text_column
    count = split.count(Fact.STOPLESS_SHORTER)
    if not count or not {text, "prompt", "completion"} <= set(_first_row(run)):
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
