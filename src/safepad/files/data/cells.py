"""What makes a row unfit to be trained on."""

import json
from array import array
from typing import Any

from safepad.files.data.text_formats import MAX_ROW_SIZE, Row, RowFault

ID_COLUMNS = ("input_ids", "labels", "attention_mask", "assistant_masks", "completion_mask")


def filled(row: Row, name: str) -> Any:
    if row.get(name) is None:
        raise RowFault(f"has a null or empty {name!r}", f"Fill in {name!r}")
    return row[name]


def holds_conversations(row: Row, columns: tuple[str, ...]) -> bool:
    """Whether these columns of a file's first row hold turns, and not text."""
    cells = {name: filled(row, name) for name in columns}
    name = [one for one in columns if one != "label"][-1]
    is_listed = name != "input_ids" and isinstance(cells[name], list)
    return is_listed or name in ("messages", "conversations")


def checked_size(row: Row, columns: tuple[str, ...], are_turns: bool) -> int:
    """How many bytes `row` holds. Raises `RowFault` if one of `columns` has the wrong kind."""
    size = (
        _size_of_ids(row) if columns == ("input_ids",) else _size_of_text(row, columns, are_turns)
    )
    if size > MAX_ROW_SIZE:
        raise RowFault(f"is past the limit of {MAX_ROW_SIZE // 10**6} MB a row", "Split it")
    return size


def _size_of_text(row: Row, columns: tuple[str, ...], are_turns: bool) -> int:
    for name in columns:
        cell = filled(row, name)
        # TRL's trainers differ on a text prompt beside pairs of turns, so they are left to judge.
        if not (name == "prompt" and "chosen" in columns and isinstance(cell, str)):
            _require_kind(cell, name, are_turns)
    try:
        return len(json.dumps(row, ensure_ascii=False, default=str).encode())
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise RowFault(f"holds half of a character, {half}", "Delete that half") from None


def _require_kind(cell: Any, name: str, are_turns: bool) -> None:
    if name == "label":
        wrong, kind = [] if isinstance(cell, bool) else [cell], "true or false, and not as text"
    elif not are_turns:
        wrong, kind = [] if isinstance(cell, str) else [cell], "text"
    else:
        turns = cell if isinstance(cell, list) and cell else [cell]
        wrong = [turn for turn in turns if turn is cell or not _is_turn(turn)]
        kind = "a list of turns, each with a role and content, in JSON Lines or Parquet"
    if wrong:
        raise RowFault(f"has {wrong[0]!r:.60} for {name!r}", f"Write {name!r} as {kind}")


def _is_turn(turn: Any) -> bool:
    given = {name for name in turn if turn[name] is not None} if isinstance(turn, dict) else set()
    has_content = given & {"content", "value", "tool_calls", "function_call"}
    return bool(given & {"role", "from"} and has_content)


def _size_of_ids(row: Row) -> int:
    """About as many bytes as JSON takes to write them."""
    filled(row, "input_ids")
    names = [name for name in ID_COLUMNS if name in row]
    for name in names:
        values = row[name]
        try:
            array("q", values)
        except (TypeError, OverflowError):
            raise RowFault(
                f"has {values!r:.40} for {name!r}",
                "Make it a list of integers, which JSON Lines and Parquet can hold",
            ) from None
        if "mask" in name and len(values) != len(row["input_ids"]):
            raise RowFault(
                f"has {len(row['input_ids'])} 'input_ids' but {len(values)} {name!r}",
                "Give it one value for each id",
            )
    return 1 + 4 * sum(len(row[name]) for name in names)
