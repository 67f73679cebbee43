"""Rows in the formats of other tools, as rows that TRL reads.

Each format is some of the same parts under other names: a system prompt, earlier turns, a question
with its context, and one answer or two. So there is a table of names, and no list of formats.
"""

from collections.abc import Collection, Mapping
from itertools import cycle
from typing import Any

from safepad.files.data.cells import filled
from safepad.files.data.text_formats import Row, RowFault
from safepad.model.templates import Message, is_conversation

#: Each part, with the columns that may hold it. The first that is there, and still free, is read.
PARTS = {
    "system": ("system", "system_prompt", "systemInstruction", "system_instruction"),
    "history": ("history",),
    "turns": ("messages", "conversations", "conversation", "contents"),
    "question": ("instruction", "question", "query", "input", "input_text"),
    "context": ("input", "context"),
    "answer": (
        "chosen",
        "preferred_output",
        "chosen_response",
        "output",
        "response",
        "output_text",
        "completion",
    ),
    "rejected": ("rejected", "non_preferred_output", "rejected_response"),
    "label": ("label", "kto_tag"),
}
_USERS = ("user", "human", "input")
#: In the order in which they speak.
_ROLES = {
    "system": "system",
    **dict.fromkeys(_USERS, "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "output", "function_call"), "assistant"),
    "observation": "tool",
}


def parts_among(names: Collection[str], first_row: Row) -> dict[str, str]:
    """The column of each part that is among `names`.

    >>> parts_among(["id", "input", "output"], {})
    {'question': 'input', 'answer': 'output'}
    """
    parts: dict[str, str] = {}
    for part, columns in PARTS.items():
        if free := [one for one in columns if one in names and one not in parts.values()]:
            parts[part] = free[0]
    if "turns" not in parts:
        return parts
    # The turns hold the question, and mostly the answer too.
    turns: Any = first_row.get(parts["turns"])
    is_open = is_conversation(turns) and turns[-1].get("role", turns[-1].get("from")) in _USERS
    repeated = {"history", "question", "context"}
    repeated |= set() if is_open or "rejected" in parts else {"answer"}
    return {part: column for part, column in parts.items() if part not in repeated}


def columns_of(parts: Mapping[str, str]) -> tuple[str, ...]:
    """TRL's columns for rows with these parts. Empty if they lack a question or an answer."""
    if "turns" not in parts and not {"question", "answer"} <= set(parts):
        return ()
    if "rejected" in parts:
        return ("prompt", "chosen", "rejected")
    if "label" in parts:
        return ("prompt", "completion", "label")
    return ("prompt", "completion") if "answer" in parts else ("messages",)


def described(parts: Mapping[str, str]) -> str:
    """
    >>> described({"question": "instruction", "answer": "output"})
    "another tool's rows ('instruction' as the question, 'output' as the answer)"
    """
    roles = (f"{column!r} as the {part}" for part, column in parts.items())
    return f"another tool's rows ({', '.join(roles)})"


def converted(parts: Mapping[str, str], as_chat: bool, row: Row) -> Row:
    """Without `as_chat`, a question and answers that are text stay text."""
    cells: dict[str, Any] = {part: row.get(column) for part, column in parts.items()}
    needed = ("turns", "question", "answer", "rejected")
    for part in (one for one in needed if one in parts):
        filled(row, parts[part])
    turns = _turns(cells["system"], "system") if cells.get("system") else []
    turns += _turns(cells.get("history") or [], None)
    asked: Any = cells.get("turns", cells.get("question"))
    tools = row.get("tools")
    if isinstance(asked, dict) and "messages" in asked:
        asked, tools = asked["messages"], asked.get("tools")
    if cells.get("context"):
        asked = "\n\n".join(filter(None, [asked, cells["context"]]))
    turns += _turns(asked, None if "turns" in parts else "user")
    options = {"tools": tools} if tools else {}
    columns = columns_of(parts)
    if columns == ("messages",):
        return {"messages": turns, **options}
    last = _turns(cells["answer"], "assistant") if "answer" in parts else [turns.pop()]
    contents: list[Any] = [turns, last]
    if "rejected" in parts:
        contents.append(_turns(cells["rejected"], "assistant"))
    if not as_chat and isinstance(asked, str) and isinstance(cells.get("answer"), str):
        contents = [answer[0]["content"] for answer in contents[1:]]
        contents.insert(0, "".join(f"{turn['content']}\n\n" for turn in turns))
    return {**dict(zip(columns, [*contents, cells.get("label")], strict=False)), **options}


def _turns(cell: Any, role: str | None) -> list[Message]:
    """`cell` is a text, a turn, one of xtuner's exchanges, or a list of these.

    With no `role`, it is a conversation, in which bare texts are a question and an answer by turns.
    """
    if isinstance(cell, list) and cell[1:] and all(isinstance(one, str) for one in cell):
        if role is not None:
            raise RowFault(f"has several texts in {cell!r:.60}", "Join them, or make a row of each")
        speakers = cycle(("user", "assistant"))
        return [{"role": next(speakers), "content": text} for text in cell]
    if isinstance(cell, list):
        return [turn for one in cell for turn in _turns(one, role)]
    if not isinstance(cell, dict):
        if role is None:
            remedy = "Write them as a list, in JSON Lines or Parquet"
            raise RowFault(f"has {cell!r:.60} where turns belong", remedy)
        return [{"role": role, "content": _text(cell)}]
    given = {key: value for key, value in cell.items() if value is not None}
    if given and set(given) <= set(_ROLES):
        keys = [key for key in _ROLES if given.get(key)]
        return [turn for key in keys for turn in _turns(given[key], _ROLES[key])]
    speaker = _popped(given, "role", "from", "author")
    content = _popped(given, "content", "value", "parts", "text")
    if role != "system":  # Vertex AI lets a system prompt have any role.
        role = _ROLES.get(speaker, speaker or role or "user")
    if content is None and "tool_calls" in given:
        return [{"role": role, **given}]
    return [{"role": role, "content": _text(cell if content is None else content), **given}]


def _popped(turn: Row, *keys: str) -> Any:
    return next((turn.pop(key) for key in keys if key in turn), None)


def _text(content: Any) -> str:
    """Bedrock and Vertex AI write a text as a list of parts."""
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    for part, text in zip(parts, texts, strict=True):
        if not isinstance(text, str):
            raise RowFault(
                f"has {part!r:.60} where text belongs",
                "Write it as text, or give the rows as messages with role, content and tool_calls",
            )
    return "".join(map(str, texts))
