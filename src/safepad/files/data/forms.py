"""Telling from a file's columns what kind of rows it holds, and giving them TRL's column names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from safepad.files.data.text_formats import Row
from safepad.report.errors import BadInput

#: The columns that hold a row's text or ids, and the words for them. The first that fits is used.
_FORMS = {
    ("input_ids",): "token ids",
    ("prompt", "chosen", "rejected"): "preference pairs",
    ("prompt", "completion", "label"): "labelled completions",
    ("prompt", "completion"): "prompts and completions",
    ("chosen", "rejected"): "preference pairs",
    ("messages",): "conversations",
    ("conversations",): "ShareGPT conversations",
    ("text",): "text",
}
_ALPACA = ("instruction", "output")
_OPENAI_PAIRS = ("input", "preferred_output", "non_preferred_output")
TEXT_COLUMNS = ("text", "prompt", "completion", "chosen", "rejected", "messages", "conversations")
ID_COLUMNS = ("input_ids", "labels", "attention_mask", "assistant_masks", "completion_mask")
_OPTIONS = ("tools", "chat_template_kwargs")
#: TRL reads no other column of a row of text.
_READ_BY_TRL = (*TEXT_COLUMNS, *ID_COLUMNS, *_OPTIONS, "label", "margin", "seq_lengths")
_KNOWN = {*_READ_BY_TRL, *_ALPACA, *_OPENAI_PAIRS, "system", "history"}
_BOOLEANS = {"true": True, "false": False}


@dataclass(frozen=True)
class Form:
    #: The columns of a converted row that hold its text or ids.
    columns: tuple[str, ...]
    read_as: str
    #: Gives the columns that TRL reads. It raises `KeyError` for a needed cell that is empty.
    convert: Callable[[Row], Row]


@dataclass(frozen=True)
class Hints:
    """What the user has said about the columns, and what the rows are wanted for."""

    #: Each new name, with the column that gets it.
    renamed: Mapping[str, str]
    #: The only column to read.
    text_column: str | None = None
    #: Instructions are turned into conversations, since there is a chat template.
    as_chat: bool = True
    #: Those of TRL's trainers that the user has chosen, such as "kto".
    trainer: str | None = None
    #: The trainer's `dataset_text_field`.
    text_field: str = "text"


def form_of(first_rows: list[Row], name: str, hints: Hints) -> Form:
    names = list(dict.fromkeys(key for row in first_rows for key in row))
    if hints.text_column is not None:
        return _one_column(first_rows, _column(hints.text_column, names, name), names)
    asked = {new: _column(old, names, name) for new, old in hints.renamed.items()}
    exact = {key: key for key in names if key not in asked.values()}
    loose = {_plain(key): key for key in exact if _plain(key) in _KNOWN}
    # TRL ignores a column "Prompt" beside "messages", so other spellings are a second choice.
    for found in ({**exact, **asked}, {**loose, **exact, **asked}):
        moved = {new: old for new, old in found.items() if new != old}
        if form := _fitting([_renamed(moved, row) for row in first_rows], set(found), hints):
            return Form(form.columns, form.read_as, partial(_convert, form, moved))
    is_answered = {"response", "output"} & set(map(_plain, names)) and hints.trainer != "grpo"
    if "prompt" in found and not is_answered:
        form = Form(("prompt",), "prompts with no completion", _prompt_only)
        return Form(form.columns, form.read_as, partial(_convert, form, moved))
    raise _unknown(first_rows, names, name)


def _plain(name: str) -> str:
    return "_".join(name.lower().split())


def _column(wanted: str, names: list[str], name: str) -> str:
    for column in (wanted, *(one for one in names if _plain(one) == _plain(wanted))):
        if column in names:
            return column
    raise BadInput(f"{name} has no column {wanted!r}, only {names!r:.300}. Name one of those.")


def _renamed(moved: Mapping[str, str], row: Row) -> Row:
    kept = {key: cell for key, cell in row.items() if key not in moved.values()}
    return kept | {new: row.get(old) for new, old in moved.items()}


def _convert(form: Form, moved: Mapping[str, str], row: Row) -> Row:
    return form.convert(_renamed(moved, row) if moved else row)


def _fitting(rows: list[Row], names: set[str], hints: Hints) -> Form | None:
    kept = (*_READ_BY_TRL, hints.text_field)
    forms = {**_FORMS, (hints.text_field,): "text"}
    for columns, words in forms.items():
        if not names.issuperset(columns) or ("label" in columns and not _is_kto(rows, hints)):
            continue
        if hints.trainer == "sft" and "chosen" in columns:
            continue
        if "messages" in columns and any(map(_is_openai_chat, rows)):
            words = "OpenAI chat rows, as they are (TRL ignores weight and functions)"
        return Form(columns, words, partial(_as_it_is, kept, "label" in columns))
    if names.issuperset(_ALPACA):
        shape = "the user's turn and output as the assistant's"
        shape = shape if hints.as_chat else "the prompt and output as the completion"
        words = f"Alpaca rows (instruction and input as {shape})"
        return Form(("prompt", "completion"), words, partial(_from_alpaca, hints.as_chat))
    if names.issuperset(_OPENAI_PAIRS):
        words = "OpenAI preference rows (input as the prompt, preferred_output as chosen)"
        return Form(("prompt", "chosen", "rejected"), words, _from_openai_pair)
    return None


def _is_kto(rows: list[Row], hints: Hints) -> bool:
    """A label such as "maths" or 3 beside a prompt and a completion is only a note."""
    if hints.trainer is not None:
        return hints.trainer == "kto"
    return all(str(row.get("label")).lower() in _BOOLEANS for row in rows)


def _is_openai_chat(row: Row) -> bool:
    turns = row["messages"] if isinstance(row.get("messages"), list) else []
    has_weight = any(isinstance(turn, dict) and "weight" in turn for turn in turns)
    return has_weight or "parallel_tool_calls" in row or "functions" in row


def _as_it_is(kept: tuple[str, ...], has_label: bool, row: Row) -> Row:
    converted = {key: cell for key, cell in row.items() if key in kept}
    label = converted.pop("label", None)
    if has_label:
        converted["label"] = {**_BOOLEANS, "1": True, "0": False}.get(str(label).lower(), label)
    return converted


def _prompt_only(row: Row) -> Row:
    return {key: row[key] for key in ("prompt", *_OPTIONS) if key in row}


def _one_column(rows: list[Row], column: str, names: list[str]) -> Form:
    cell = rows[0].get(column)
    turn = cell[0] if isinstance(cell, list) and cell else None
    name = "text" if turn is None else "messages"
    if isinstance(turn, dict) and "from" in turn:
        name = "conversations"
    if column == "input_ids":
        name = column
    extras = (*_OPTIONS, *ID_COLUMNS[1:]) if name == "input_ids" else _OPTIONS
    moved = {name: column, **{key: key for key in extras if key in names}}
    return Form(
        (name,), _FORMS[name,], lambda row: {new: row.get(old) for new, old in moved.items()}
    )


def _filled(row: Row, name: str) -> Any:
    if row.get(name) is None:
        raise KeyError(name)
    return row[name]


def _from_alpaca(as_chat: bool, row: Row) -> Row:
    """`system` and `history` are LLaMA-Factory's additions to the format."""
    question = "\n\n".join(filter(None, [_filled(row, "instruction"), row.get("input")]))
    turns = [("system", row["system"])] if row.get("system") else []
    for asked, answered in row.get("history") or ():
        turns += [("user", asked), ("assistant", answered)]
    turns.append(("user", question))
    answer = _filled(row, "output")
    if not as_chat:
        return {"prompt": "".join(f"{text}\n\n" for _, text in turns), "completion": answer}
    prompt = [{"role": role, "content": text} for role, text in turns]
    return {"prompt": prompt, "completion": [{"role": "assistant", "content": answer}]}


def _from_openai_pair(row: Row) -> Row:
    given, chosen, rejected = (_filled(row, name) for name in _OPENAI_PAIRS)
    tools = {"tools": given["tools"]} if given.get("tools") else {}
    return {"prompt": _filled(given, "messages"), "chosen": chosen, "rejected": rejected, **tools}


def _unknown(rows: list[Row], names: list[str], name: str) -> BadInput:
    known = {*TEXT_COLUMNS, *_ALPACA}
    for row in rows[:10]:
        cells = [cell for cell in row.values() if isinstance(cell, str)]
        if cells and sum(_plain(cell) in known for cell in cells) >= min(len(cells), 2):
            return BadInput(
                f"{name} starts with {names!r:.100}, and its column names seem to come later. "
                "Delete the lines above them."
            )
    return BadInput(
        f"{name} has the columns {names!r:.300}, and none is known, or only one of a pair. Say "
        "what they hold with --text-column NAME, or with --column prompt=NAME --column "
        "completion=NAME. For prompts with no completion, pass --trainer grpo."
    )
