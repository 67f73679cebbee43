"""What makes a row unfit to be trained on."""

import json
from typing import Any

from safepad.files.data.text_formats import MAX_ROW_SIZE, TOO_LARGE, Row

ID_COLUMNS = ("input_ids", "labels", "attention_mask", "assistant_masks", "completion_mask")
_LARGEST_ID = 2**63 - 1


class RowFault(Exception):
    """Its arguments are what is wrong, as in "has no text", and the remedy.

    Rows with the same remedy are counted together.
    """


def filled(row: Row, name: str) -> Any:
    if row.get(name) is None:
        raise RowFault(f"has a null or empty {name!r}", f"Fill in {name!r}")
    return row[name]


def holds_conversations(row: Row, columns: tuple[str, ...]) -> bool:
    """Whether these columns of a file's first row hold turns, and not text."""
    name = [one for one in columns if one != "label"][-1]
    is_listed = name != "input_ids" and isinstance(row.get(name), list)
    return is_listed or name in ("messages", "conversations")


def checked_size(row: Row, columns: tuple[str, ...], are_turns: bool) -> int:
    """How many bytes `row` holds. Raises `RowFault` if one of `columns` has the wrong kind."""
    for name in columns:
        cell = filled(row, name)
        if name == "input_ids":
            _require_ids(row)
        # TRL's trainers differ on a text prompt beside pairs of turns, so they are left to judge.
        elif not (name == "prompt" and "chosen" in columns and isinstance(cell, str)):
            _require_kind(cell, name, are_turns)
    try:
        size = len(json.dumps(row, ensure_ascii=False, default=str).encode())
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise RowFault(f"holds half of a character, {half}", "Delete that half") from None
    if size > MAX_ROW_SIZE:
        raise RowFault(TOO_LARGE, "Split it into several")
    return size


def _require_kind(cell: Any, name: str, are_turns: bool) -> None:
    if name == "label":
        wrong, kind = [] if isinstance(cell, bool) else [cell], "true or false"
    elif not are_turns:
        wrong, kind = [] if isinstance(cell, str) else [cell], "text"
    else:
        turns = cell if isinstance(cell, list) and cell else [cell]
        wrong = [turn for turn in turns if turn is cell or not _is_turn(turn)]
        kind = "a list of turns, each with a role and content"
    if wrong:
        raise RowFault(f"has {wrong[0]!r:.60} for {name!r}", f"Write {name!r} as {kind}")


def _is_turn(turn: Any) -> bool:
    given = {name for name in turn if turn[name] is not None} if isinstance(turn, dict) else set()
    has_content = given & {"content", "value", "tool_calls", "function_call"}
    return bool(given & {"role", "from"} and has_content)


def _require_ids(row: Row) -> None:
    for name in (one for one in ID_COLUMNS if one in row):
        values = row[name]
        is_list = isinstance(values, list) and set(map(type, values)) <= {int, bool}
        if not is_list or max(map(abs, values), default=0) >= _LARGEST_ID:
            raise RowFault(
                f"has {values!r:.40} for {name!r}",
                "Make it a list of integers, which JSON Lines and Parquet can hold",
            )
        if "mask" in name and len(values) != len(row["input_ids"]):
            raise RowFault(
                f"has {len(row['input_ids'])} 'input_ids' but {len(values)} {name!r}",
                "Give it one value for each id",
            )
