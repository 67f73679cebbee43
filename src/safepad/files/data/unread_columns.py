"""The columns of a file that hold something which no row that is trained on has."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from safepad.files.data import conversions
from safepad.files.data.forms import Form, is_within
from safepad.files.data.text_formats import Row, RowFault
from safepad.read.example import OPTION_COLUMNS
from safepad.read.preparation import Misreading
from safepad.report.console import counted

_MEDIA = {"image", "images", "audio", "audios", "video", "videos"}
_ANSWERS = {*conversions.PARTS["answer"], "answer", "ground_truth", "target", "reply"}
#: These are meant for the model even where most rows leave them empty.
_IN_SOME_ROWS = {*conversions.PARTS["system"], *conversions.PARTS["context"], "history"}
#: The keys by which OpenAI, Together, axolotl and ms-swift keep one answer out of the loss.
_SWITCHES = ("weight", "train", "loss")
_ANSWERING = ("assistant", "gpt")


def unread_columns(form: Form, rows: list[Row]) -> list[str]:
    """Those of media, and those with text or a label in most of `rows`.

    A copy of text that is read does not count.
    """
    lost: dict[str, int] = {}
    for row in rows:
        try:
            converted = form.read(row)
        except RowFault:
            continue
        read = [
            converted.get(name) for name in (*form.columns, *OPTION_COLUMNS) if name != "input_ids"
        ]
        for name, cell in row.items():
            lost[name] = lost.get(name, 0) + _is_lost(name, cell, read, "label" in form.columns)
    return [
        name
        for name, count in lost.items()
        if name in _MEDIA or count > (0 if name.lower() in _IN_SOME_ROWS else len(rows) / 2)
    ]


def _is_lost(name: str, cell: Any, read: list[Any], reads_label: bool) -> bool:
    if name.strip().lower() in conversions.PARTS["label"] or isinstance(cell, bool):
        return cell is not None and not reads_label
    is_number = isinstance(cell, str) and cell.strip("-+.0123456789 ") == ""  # As in a CSV file.
    return not is_number and not is_within(cell, read)


def has_unweighted_answer(row: Row, columns: tuple[str, ...]) -> bool:
    """A prompt's turns are left out, since TRL does not train on those."""
    cells = [row[name] for name in columns if name != "prompt" and isinstance(row[name], list)]
    return any(
        turn.get(key) == 0 and turn.get("role", turn.get("from")) in _ANSWERING
        for turns in cells
        for turn in turns
        for key in _SWITCHES
    )


def losses(form: Form, unread: list[str], unweighted: Sequence[int]) -> Iterator[Misreading]:
    """Where TRL would not read something that is surely meant for the training."""
    lost = partial(Misreading, "warning", code="template-drops")
    for name in unread:
        if name.lower() in _ANSWERS and form.columns == ("text",):
            text = form.renamed.get("text", "text")
            yield lost(
                f"The column {name!r} seems to hold the answers, and TRL trains on {text!r} alone. "
                "The model would learn to stop where an answer should start.",
                f"rename {text!r} to prompt and {name!r} to completion; to check it so, pass "
                f"--column prompt={text} --column completion={name}",
            )
        if name.lower() in conversions.PARTS["system"]:
            yield lost(
                f"TRL does not read the column {name!r}, so the rows lose their system prompt.",
                "put it at the start of each row, as a turn with the role system if rows are turns",
            )
    if unweighted:
        yield lost(
            f"In {counted(len(unweighted), 'row')} an answer is marked to be kept out of the loss, "
            "as by a weight of 0. TRL does not read that, and trains on it.",
            "make a row of each answer that is to be trained, with that answer as its completion "
            "and the turns before it as its prompt",
            unweighted,
        )
