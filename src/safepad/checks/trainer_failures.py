"""Why TRL's trainer raises an exception on a data file that `safepad check` gave it."""

from collections.abc import Iterator
from itertools import pairwise

from safepad.checks.registry import Reads, Topic, Verdict, check
from safepad.checks.remedies import Remedy
from safepad.model.templates import is_conversation
from safepad.read.evidence import Evidence
from safepad.read.example import CONTENT_COLUMNS, Row, as_messages
from safepad.read.preparation import TrainerFailure
from safepad.rows.tally import Count

#: A cause, and its remedy.
Cause = tuple[str, str]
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
        numbering="file",
    )


def _cause_in_columns(row: Row, trainer: str | None, evidence: Evidence) -> Cause | None:
    turns = {name: cell[0] for name, cell in row.items() if is_conversation(cell)}
    other = next((name for name in ("messages", "conversations", "text") if name in row), None)
    needed = _NEEDED.get(trainer or "", [()])
    if not any(set(columns) <= set(row) for columns in needed):
        cause = f"It needs the columns {list(needed[0])}, and the rows have {list(row)}."
        return (
            cause,
            "rename the columns, as --column NEW=OLD does, or use another trainer",
        )
    if "role" in turns.get("conversations", ()):
        cause = "TRL reads a column named conversations only if its turns have from and value."
        return cause, "rename it to messages; to check it so, pass --column messages=conversations"
    if any("from" in turn for name, turn in turns.items() if name != "conversations"):
        cause = "TRL reads turns with from and value only in a column named conversations."
        return cause, "rename the keys to role and content, with the roles user and assistant"
    if trainer == "SFTTrainer" and "prompt" in row and "completion" not in row:
        if other is None:
            cause = f"Given a prompt column, TRL looks for a completion, and there is {list(row)}."
            return cause, "rename the answers to completion, as --column completion=NAME does"
        cause = f"Given a prompt column, TRL looks for a completion and never reads {other}."
        fix = f"remove the prompt column; to check it so, pass --text-column {other}"
        if other == "text" and str(row["prompt"]) not in row["text"]:
            fix = f"if text holds the answers, rename it as --column completion=text does; or {fix}"
        return cause, fix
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


def _cause_in_rows(failure: TrainerFailure) -> Cause | None:
    """Something unusual that all failing rows have, and no other row."""
    if "extension<arrow.json>" in failure.error:
        cause = "This TRL cannot truncate rows whose turns or tools datasets has stored as JSON."
        return cause, "upgrade TRL, or set max_length=None"
    if not failure.rows:
        return None
    harmless = {trait for row in failure.passing for trait in _traits(row)}
    shared = set.intersection(*(set(_traits(row)) for row in failure.failing)) - harmless
    for trait, fix in _traits(failure.failing[0]):
        if (trait, fix) in shared:
            return f"The rows that raise this have {trait}.", fix
    return None


def _traits(row: Row) -> Iterator[Cause]:
    """What is unusual in a row, with what templates most often fail on first."""
    cells = [row[name] for name in CONTENT_COLUMNS if is_conversation(row.get(name))]
    turns = [turn for cell in cells for turn in as_messages(cell)]
    roles = [turn.get("role") for turn in turns]
    if row.get("chat_template_kwargs", {}) is None:
        yield "no chat_template_kwargs, which others have", "give every row one, such as {}"
    if any(turn.get("content") is None for turn in turns):
        fix = 'use a chat template that writes tool calls, and give those turns "content": ""'
        yield "a tool call with no content", fix
    if any(isinstance(turn.get("content"), list) for turn in turns):
        yield "content that is a list of parts", "join the parts of each turn into one text"
    calls = [call for turn in turns for call in turn.get("tool_calls") or ()]
    if any(isinstance(call.get("function", call).get("arguments"), str) for call in calls):
        yield "a tool call whose arguments are text", "parse the arguments with json.loads"
    for role in dict.fromkeys(roles):
        if role not in ("user", "assistant", "system"):
            yield f"the role {role!r}", "rename it to a role that the chat template knows"
    if len(cells) < 3 and any(first == second for first, second in pairwise(roles)):
        yield "two turns in a row with one role", "join those turns"
    if "system" in roles:
        yield "a system turn", "move its text to the start of the first user's turn"
    if turns and "assistant" not in roles:
        yield "no assistant's turn", "give each an answer"
    if row.get("tools"):
        yield "tools", "give them as a list of JSON schemas, to a chat template that takes tools"
