"""Telling from a file's columns what kind of rows it holds, and giving them TRL's column names."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from safepad.files.data import conversions
from safepad.files.data.cells import ID_COLUMNS
from safepad.files.data.text_formats import Row, RowFault
from safepad.model.templates import is_conversation
from safepad.read.example import CONTENT_COLUMNS, OPTION_COLUMNS
from safepad.report.errors import BadInput

#: TRL's columns for a row's text or ids, and the words for them. The first that fits is used.
_TRL_FORMS = {
    ("input_ids",): "token ids",
    ("prompt", "chosen", "rejected"): "preference pairs",
    ("prompt", "completion", "label"): "labelled completions",
    ("prompt", "completion"): "prompts and completions",
    ("chosen", "rejected"): "preference pairs",
    ("messages",): "conversations",
    ("conversations",): "ShareGPT conversations",
    ("text",): "text",
}
#: TRL reads no other column of a row of text.
_READ_BY_TRL = (*CONTENT_COLUMNS, *ID_COLUMNS, *OPTION_COLUMNS, "label", "margin", "seq_lengths")
KNOWN_COLUMNS = {*_READ_BY_TRL, *(name for names in conversions.PARTS.values() for name in names)}
#: Beside a prompt, these are answers to train on, and not references for a reward function.
_ANSWERS = (*conversions.PARTS["answer"], *conversions.PARTS["rejected"], "completions")


@dataclass(frozen=True)
class Form:
    #: The columns of a converted row that hold its text or ids.
    columns: tuple[str, ...]
    read_as: str
    #: Gives the columns that TRL reads, from a row whose columns have been renamed.
    convert: Callable[[Row], Row]
    #: TRL does not read such rows as they are.
    is_foreign: bool = False
    #: Without the conversion, TRL would train all the same, but never read this column.
    missed: str | None = None
    #: Each new name, with the file's column that gets it.
    renamed: Mapping[str, str] = field(default_factory=dict)

    def read(self, row: Row) -> Row:
        """Raises `RowFault` for a row that does not fit."""
        try:
            return self.convert(_renamed(self.renamed, row) if self.renamed else row)
        except (TypeError, ValueError, AttributeError, IndexError) as error:
            raise RowFault(f"does not fit {self.read_as}: {error}", "Correct it") from None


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
    #: No script stands between the data and TRL, so rows that TRL can read are not converted.
    goes_straight_to_trl: bool = False


def form_of(sample: list[Row], name: str, hints: Hints) -> Form:
    names = _names_in(sample)
    if hints.text_column is not None:
        return _one_column(sample, _column(hints.text_column, names, name))
    asked = {new: _column(old, names, name) for new, old in hints.renamed.items()}
    respelt = {_plain(key): key for key in names if key not in asked.values()}
    respelt = {new: old for new, old in respelt.items() if new in KNOWN_COLUMNS - set(names)}
    # TRL ignores a column "Prompt" beside "messages", so other spellings are a second choice.
    for renamed in (asked, {**respelt, **asked}):
        rows = [_renamed(renamed, row) for row in sample]
        form = _fitting(rows, hints)
        if form and not (form.is_foreign and respelt and renamed is asked):
            return replace(form, renamed=renamed)
    found = set(_names_in(rows))
    if "prompt" in found and (hints.trainer == "grpo" or found.isdisjoint(_ANSWERS)):
        convert = partial(_only, ("prompt", *OPTION_COLUMNS))
        return Form(("prompt",), "prompts with no completion", convert, renamed=renamed)
    raise _unknown(sample, names, name)


def _names_in(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))


def _plain(name: str) -> str:
    return "_".join(name.lower().split())


def _column(wanted: str, names: list[str], name: str) -> str:
    for column in (wanted, *(one for one in names if _plain(one) == _plain(wanted))):
        if column in names:
            return column
    raise BadInput(f"{name} has no column {wanted!r}, only {names!r:.300}. Name one of those.")


def _renamed(renamed: Mapping[str, str], row: Row) -> Row:
    kept = {key: cell for key, cell in row.items() if key not in renamed.values()}
    return kept | {new: row.get(old) for new, old in renamed.items()}


def _only(columns: tuple[str, ...], row: Row) -> Row:
    return {key: cell for key, cell in row.items() if key in columns}


def _fitting(rows: list[Row], hints: Hints) -> Form | None:
    """TRL's own reading of the rows, unless that would miss a part that a conversion keeps."""
    names = set(_names_in(rows))
    names -= {name for name in conversions.PARTS["label"] if not _is_kto_label(name, rows, hints)}
    if hints.trainer == "sft":  # It reads no pairs.
        names -= {"chosen", *conversions.PARTS["rejected"]}
    parts = conversions.parts_among(names, rows[0])
    convert = partial(conversions.converted, parts, hints.as_chat)
    columns = conversions.columns_of(parts)
    foreign = Form(columns, conversions.described(parts), convert, True) if columns else None
    for own, words in {**_TRL_FORMS, (hints.text_field,): "text"}.items():
        if not names.issuperset(own):
            continue
        if foreign and not hints.goes_straight_to_trl:
            if _has_foreign_turns(rows[0].get(own[0])):
                return foreign
            if missed := _missed_by_trl(own, parts, rows):
                is_meant = hints.trainer == "kto" or missed in hints.renamed
                return replace(foreign, missed=None if is_meant else missed)
        kept = (*(one for one in _READ_BY_TRL if one != "label"), *own, hints.text_field)
        return Form(own, words, partial(_only, kept))
    return foreign


def _missed_by_trl(own: tuple[str, ...], parts: Mapping[str, str], rows: list[Row]) -> str | None:
    if own == ("chosen", "rejected"):  # Each may hold the question too, or only an answer.
        asked = parts.get("turns") or parts["question"]
        return None if all(is_within(row.get(asked), row.get("chosen")) for row in rows) else asked
    if own in (("messages",), ("conversations",)):
        return parts.get("rejected") or parts.get("label") or parts.get("answer")
    return None


def _has_foreign_turns(cell: Any) -> bool:
    """Lone turns, bare texts, Bedrock's parts that have no type, and PaLM's authors."""
    turn = cell[0] if isinstance(cell, list) and cell else {}
    if isinstance(cell, dict) or not isinstance(turn, dict):
        return True
    parts = turn["content"] if isinstance(turn.get("content"), list) else []
    return "author" in turn or any(isinstance(one, dict) and "type" not in one for one in parts)


def is_within(cell: Any, other: Any) -> bool:
    """Whether all the text of `cell` is somewhere in `other`.

    >>> is_within("Hi", [{"role": "user", "content": "Hi there"}]), is_within("Hi", None)
    (True, False)
    """
    whole = "\n".join(_texts(other))
    return all(text.strip() in whole for text in _texts(cell))


def _texts(cell: Any) -> Iterator[str]:
    if isinstance(cell, dict):
        cell = [value for key, value in cell.items() if key not in ("role", "from", "author")]
    if isinstance(cell, list):
        for one in cell:
            yield from _texts(one)
    elif isinstance(cell, str):
        yield cell


def _is_kto_label(name: str, rows: list[Row], hints: Hints) -> bool:
    """A label such as "maths" or 3 is only a note."""
    if hints.trainer is not None:
        return hints.trainer == "kto"
    labels = [row[name] for row in rows if row.get(name) is not None]
    return bool(labels) and all(str(label).lower() in ("true", "false") for label in labels)


def _one_column(rows: list[Row], column: str) -> Form:
    cell, name = rows[0].get(column), "text"
    if column == "input_ids":
        name = column
    elif isinstance(cell, list) and cell:
        name = "conversations" if is_conversation(cell, ("from",)) else "messages"
    kept = (name, *OPTION_COLUMNS, *(ID_COLUMNS if name == "input_ids" else ()))
    return Form((name,), _TRL_FORMS[name,], partial(_only, kept), renamed={name: column})


def _unknown(rows: list[Row], names: list[str], name: str) -> BadInput:
    for row in rows[:10]:
        known = [cell for cell in _texts(row) if _plain(cell) in KNOWN_COLUMNS - {"system"}]
        if known and len(set(known)) >= min(len(list(_texts(row))), 2):
            return BadInput(
                f"{name} starts with {names!r:.100}, and its column names seem to come later. "
                "Delete the lines above them."
            )
    if "role" in names or "from" in names:
        return BadInput(
            f"{name} has one turn in each row. Gather the turns of each conversation into one "
            'row, as in {"messages": [...]}.'
        )
    return BadInput(
        f"{name} has the columns {names!r:.300}, and none is known, or only one of a pair. If "
        "these are the cells of a row, add a first line that names the columns. Otherwise say "
        "what each holds. For whole texts or conversations: --text-column NAME. For two texts to "
        "be joined as they are: --column prompt=NAME --column completion=NAME. For a question and "
        "its answer: --column instruction=NAME --column output=NAME, with --column input=NAME for "
        "a context and --column system=NAME. For pairs: --column chosen=NAME --column "
        "rejected=NAME in place of the answer. For prompts alone: --column prompt=NAME --trainer "
        "grpo. If the texts lie deeper in a cell, first write each row as messages."
    )
