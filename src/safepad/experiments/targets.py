"""What a run teaches the model to write, and after which tokens."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from safepad.model.late import torch
from safepad.model.tokens import Tokens
from safepad.read.split import Split
from safepad.rows.facts import Marks
from safepad.rows.schema import IGNORE

_ROWS = 8


@dataclass(frozen=True)
class Target:
    #: The row's index in the dataset.
    index: int
    #: What the decoder reads first. For an encoder-decoder, that is its start token.
    prompt: list[int]
    ids: list[int]
    #: What an encoder reads, if that is text.
    source: list[int]
    #: False where the prompt is trained too, so that the start of the answer is not known.
    is_answer: bool = True


def targets_of(split: Split, model: Any) -> list[Target]:
    """Some of the sampled rows' last answers, each up to the stop token that ends it."""
    assert split.marks is not None
    marks, found = split.marks, list[Target]()
    # The sample starts with the rows that stand out, and ends with ordinary ones.
    for row in range(len(marks.rows))[::-1][:_ROWS]:
        if split.context.task == "seq2seq":
            target = _of_an_encoder_decoder(split, marks, row, model)
        else:
            target = _of_a_decoder(marks, row, split.context.tokens)
        if target is not None:
            found.append(target)
    return found


def _of_a_decoder(marks: Marks, row: int, tokens: Tokens) -> Target | None:
    ids = _real(marks, row, marks.rows.ids)
    labels = ids if marks.rows.labels is None else _real(marks, row, marks.rows.labels)
    words = [
        at for at in range(1, len(ids)) if labels[at] != IGNORE and ids[at] not in tokens.special
    ]
    if not words:
        return None
    stops = tokens.stops & tokens.special
    last = next((at for at in reversed(words) if not tokens.is_blank(ids[at])), words[0])
    start = end = last
    while start > 1 and labels[start - 1] != IGNORE and ids[start - 1] not in stops:
        start -= 1
    is_answer = start > 1 and labels[start - 1] == IGNORE
    if not is_answer:  # The turn's header was given, and not written.
        start = max(
            (at + 1 for at in range(start, last) if ids[at] in tokens.markers), default=start
        )
    while end + 1 < len(ids) and labels[end + 1] != IGNORE and labels[end] not in stops:
        end += 1
    index = int(marks.rows.index[row])
    return Target(index, ids[:start], labels[start : end + 1], [], is_answer)


def _of_an_encoder_decoder(split: Split, marks: Marks, row: int, model: Any) -> Target | None:
    ids = [token for token in _real(marks, row, marks.rows.ids) if token != IGNORE]
    if not ids:
        return None
    source = [] if marks.source is None else _real(marks.source, row, marks.source.rows.ids)
    return Target(int(marks.rows.index[row]), [_start(split, ids, model)], ids, source)


def _start(split: Split, labels: list[int], model: Any) -> int:
    """The token that the decoder reads first in training. mBART takes it from the labels' end."""
    given = split.sample.batches[0].collated.get("decoder_input_ids")
    starts = set() if given is None else set(given.values[given.offsets[:-1]].tolist())
    if len(starts) == 1 and starts != {labels[0]}:  # Unshifted labels are another finding.
        return int(starts.pop())
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return int(model.prepare_decoder_input_ids_from_labels(torch.tensor([labels]))[0, 0])
    return int(model.config.decoder_start_token_id)


def _real(marks: Marks, row: int, column: Any) -> list[int]:
    return list(column[marks.start[row] : marks.end[row]].tolist())
