"""Refusing a row whose cells cannot be trained on, with a message that names it."""

import json
from typing import Any

from safepad.files.data.forms import ID_COLUMNS
from safepad.files.data.text_formats import Row, refuse_large
from safepad.report.errors import BadInput

_LARGEST_ID = 2**63 - 1


def holds_conversations(row: Row, columns: tuple[str, ...]) -> bool:
    """Whether these columns of a file's first row hold turns, and not text."""
    name = [one for one in columns if one != "label"][-1]
    is_listed = name != "input_ids" and isinstance(row.get(name), list)
    return is_listed or name in ("messages", "conversations")


def checked_size(row: Row, columns: tuple[str, ...], are_turns: bool, where: str) -> int:
    """How many bytes `row` holds. Raises `BadInput` if one of `columns` has the wrong kind."""
    for name in columns:
        if row.get(name) is None:
            raise empty_cell(name, where)
    if columns == ("input_ids",):
        _require_ids(row, where)
    else:
        for name in columns:
            _require_kind(row[name], name, columns, are_turns, where)
    try:
        size = len(json.dumps(row, ensure_ascii=False, default=str).encode())
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise BadInput(f"{where} holds half of a character, {half}. Fix or drop it.") from None
    refuse_large(size, where)
    return size


def empty_cell(name: str, where: str) -> BadInput:
    return BadInput(f"{where} has a null or empty {name!r}. Fill or drop it.")


def _require_kind(
    cell: Any, name: str, columns: tuple[str, ...], are_turns: bool, where: str
) -> None:
    if name == "label":
        wrong, kind = [] if isinstance(cell, bool) else [cell], "true or false"
    elif not are_turns:
        wrong, kind = [] if isinstance(cell, str) else [cell], "text"
    elif name == "prompt" and "chosen" in columns and isinstance(cell, str):
        return  # Such pairs are common, and some of TRL's trainers take the prompt from the turns.
    else:
        turns = cell if isinstance(cell, list) and cell else [cell]
        wrong = [turn for turn in turns if turn is cell or not _is_turn(turn)]
        kind = "a list of turns, each with a role and content"
    if wrong:
        raise BadInput(f"{where} has {wrong[0]!r:.60} for {name!r}. Give every row {kind}.")


def _is_turn(turn: Any) -> bool:
    given = {name for name in turn if turn[name] is not None} if isinstance(turn, dict) else set()
    has_content = given & {"content", "value", "tool_calls", "function_call"}
    return bool(given & {"role", "from"} and has_content)


def _require_ids(row: Row, where: str) -> None:
    for name in (one for one in ID_COLUMNS if one in row):
        values = row[name]
        is_list = isinstance(values, list) and set(map(type, values)) <= {int, bool}
        if not is_list or max(map(abs, values), default=0) >= _LARGEST_ID:
            raise BadInput(
                f"{where} has {values!r:.40} for {name!r}. "
                "It must be a list of integers, which JSON Lines and Parquet can hold."
            )
        if "mask" in name and len(values) != len(row["input_ids"]):
            raise BadInput(
                f"{where} has {len(row['input_ids'])} 'input_ids' but {len(values)} {name!r}. "
                "Give it one value for each id."
            )
