"""What TRL's trainer does with a data file that `safepad check` gives it."""

from collections.abc import Iterator

from safepad.checks.registry import Reads, Topic, Verdict, by_share, check, rule, worst_of
from safepad.checks.remedies import Remedy, keep_rows_whole
from safepad.model.templates import is_conversation
from safepad.read.evidence import Evidence
from safepad.read.example import Row
from safepad.read.preparation import Dropped, Preparation, TrainerFailure
from safepad.report.findings import SEVERITIES
from safepad.rows.tally import Count

#: A cause, and its remedy.
Explanation = tuple[str, str]
_KINDS = {str: "text", list: "a list", dict: "a dict", type(None): "null"}
_PAIR = ("chosen", "rejected")
#: The columns that each trainer needs: one of these sets.
_NEEDED: dict[str, list[tuple[str, ...]]] = {
    "DPOTrainer": [_PAIR],
    "RewardTrainer": [_PAIR],
    "KTOTrainer": [("prompt", "completion", "label"), _PAIR],
    "GRPOTrainer": [("prompt",)],
}


@check(
    Reads.RUN,
    topic=Topic.DATA,
    level="error; warning where load_dataset would misread the file; info where the run would "
    "fail at once, so that your script must allow for it already",
    harm="""The run would end with the same exception before its first step. TRL chooses how to
        read a row from the names of its columns, so a column too many is as bad as one too few.
        load_dataset makes a null of "None" and a number of "007" in a CSV file, and a row of a
        blank line in a text file.""",
    bad="""
        rows = [{"text": text, "prompt": "a note of my own"} for text in texts]""",
    good="""
        rows = [{"text": text} for text in texts]""",
    known_problems="""Only `safepad check` reports it, and it does not see your script. If that
        reads the file as the remedy says, pass `--ignore trainer-fails`: a real exception still
        gives exit status 3.""",
)
def trainer_fails(evidence: Evidence) -> Verdict | None:
    """TRL's trainer raises an exception when it is given this data with these settings, or the
    plain `load_dataset` call does not give it what the file holds.
    """
    preparation = evidence.run.preparation
    failure = preparation.failure
    if failure is None:
        return None
    count = Count(len(failure.rows), failure.total, list(failure.rows))
    cause, fix = (
        _cause_in_columns(failure.failing[0], preparation.trainer, evidence)
        or _cause_in_rows(failure)
        or ("", "change what that exception names")
    )
    if count and count.share < 0.5:
        fix += "; or drop these rows, which --json lists"
    return Verdict(
        "error",
        f"{preparation.trainer or 'Tokenizing'} fails{f' on {count}' if count else ''}, so the run "
        f"would not start. {cause}{' ' if cause else ''}It raises {failure.error}",
        Remedy(fix),
        count or None,
        split=failure.split,
        excerpts=tuple(f"row {row}   {failure.failing[0]!r:.200}" for row in failure.rows[:1]),
        numbering="file",
    )


def _cause_in_columns(row: Row, trainer: str | None, evidence: Evidence) -> Explanation | None:
    turns = {name: cell[0] for name, cell in row.items() if is_conversation(cell)}
    other = next((name for name in ("messages", "conversations", "text") if name in row), None)
    needed = _NEEDED.get(trainer or "", [()])
    if not any(set(columns) <= set(row) for columns in needed):
        cause = f"It needs the columns {list(needed[0])}, and the rows have {list(row)}."
        return cause, "rename the columns, as --column NEW=OLD does, or use another trainer"
    if "role" in turns.get("conversations", ()):
        cause = "TRL reads a column named conversations only if its turns have from and value."
        return cause, "rename it to messages; to check it so, pass --column messages=conversations"
    if any("from" in turn for name, turn in turns.items() if name != "conversations"):
        cause = "TRL reads turns with from and value only in a column named conversations."
        return cause, "rename the keys to role and content, with the roles user and assistant"
    if trainer == "SFTTrainer" and "prompt" in row and "completion" not in row:
        return (
            "Given a prompt column, TRL looks for a completion and reads no other column.",
            "if a column holds the answers alone, rename it as --column completion=NAME does; else "
            f"remove the prompt column; to check it so, pass --text-column {other or 'NAME'}",
        )
    if trainer == "SFTTrainer" and other and not isinstance(row.get("labels", []), list):
        cause = "TRL takes a column named labels for the label of each token."
        return cause, f"remove the labels column; to check it so, pass --text-column {other}"
    if isinstance(row.get("prompt"), str) and "chosen" in turns:
        cause = "The prompt is text and the answers are turns, and TRL cannot join the two."
        if turns["chosen"]["role"] == "assistant":
            return cause, "make the prompt a user's turn; --column instruction=prompt checks it so"
        fix = "remove the prompt column, which the answers repeat, as --column note=prompt does"
        return cause, fix
    if turns and not evidence.tokens.has_template:
        cause = "The rows are conversations, and the tokenizer has no chat template."
        return cause, "use an instruct model, or pass --chat-template FILE|MODEL"
    if not turns and evidence.tokens.eos is None:
        cause = "TRL appends EOS to text, and the tokenizer has none."
        return cause, "give the tokenizer an EOS, as the finding eos-missing says"
    return None


def _cause_in_rows(failure: TrainerFailure) -> Explanation | None:
    """Something that all failing rows have, and no other row."""
    if "extension<arrow.json>" in failure.error:
        cause = "This TRL cannot truncate rows whose turns or tools datasets has stored as JSON."
        return cause, "upgrade TRL, or set max_length=None"
    if not failure.passing:
        return None
    shared = set.intersection(*(set(_traits(row)) for row in failure.failing))
    shared.difference_update(*map(_traits, failure.passing))
    if trait := next((one for one in _traits(failure.failing[0]) if one in shared), None):
        fix = "write those rows like the others, or use a chat template that takes them"
        return f"Only the rows that raise this have {trait}.", fix
    return None


def _traits(cell: object) -> Iterator[str]:
    """The roles in `cell`, and the kind of value that each key has, at any depth.

    >>> list(_traits({"messages": [{"role": "tool", "content": None}]}))
    ["'messages' as a list", "the role 'tool'", "'content' as null"]
    """
    for one in cell if isinstance(cell, list) else ():
        yield from _traits(one)
    for key, value in cell.items() if isinstance(cell, dict) else ():
        kind = _KINDS.get(type(value), "a number")
        yield f"the role {value!r}" if key in ("role", "from") else f"{key!r} as {kind}"
        yield from _traits(value)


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
    says = f"do not fit max_length={preparation.max_length}"
    return _dropping(preparation, says, _longer(preparation.dropped[0]), error_from=1)


@rule("no-labels", Reads.RUN)
def unlabelled_rows_are_dropped(evidence: Evidence) -> Verdict | None:
    preparation = evidence.run.preparation
    if not preparation.dropped or preparation.trainer != "SFTTrainer":
        return None
    dropped, limit = preparation.dropped[0], preparation.max_length
    if limit is not None and dropped.shortest > limit:
        cause, fix = f"their prompts fill all {limit:,} tokens", _longer(dropped)
    else:
        cause, fix = "nothing in them is marked as an answer", "drop these rows"
    return _dropping(preparation, f"have no label but -100, since {cause}", fix, error_from=0.5)


def _dropping(preparation: Preparation, says: str, fix: str, error_from: float) -> Verdict:
    """It is an error where the share `error_from` of the rows is dropped."""
    first, *others = preparation.dropped
    count = _count(first)
    more = "".join(f" It drops {_count(one)} of the {one.split} set too." for one in others)
    return Verdict(
        "error" if count.at_least(error_from) else by_share(count, "warning"),
        f"{count} {says}, and {preparation.trainer} drops them without a word.{more}",
        Remedy(fix),
        count,
        split=first.split,
        numbering="file",
    )


def _count(dropped: Dropped) -> Count:
    return Count(len(dropped.rows), dropped.total, list(dropped.rows))


def _longer(dropped: Dropped) -> str:
    return keep_rows_whole(max(dropped.needed_length, dropped.shortest))
