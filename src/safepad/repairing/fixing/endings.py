"""What a model sees where the user's answers end and where they go on, from one forward pass."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from safepad.chat.spelling import shared_length
from safepad.model.protocols import Model
from safepad.model.structure import soft_cap
from safepad.model.tokens import Tokens
from safepad.read.whole_rows import StoplessRow, whole_rows_among
from safepad.repairing.fixing.stop_row import Positions
from safepad.report.libraries import progress
from safepad.verifying.questions import Question, questions_in
from safepad.verifying.references import encoded

_TOKENS_A_BATCH = 1024
#: A long answer is stood for by this many of its positions of each of two kinds, so that memory
#: does not grow with its length.
_POSITIONS_OF_A_KIND = 40
#: Answers up to this many tokens, such as dates or sums, may all have one size and yet be whole.
_SHORT_ANSWER = 16


@dataclass(frozen=True)
class Answer:
    #: The prompt and the answer, up to where the model should stop.
    ids: tuple[int, ...]
    prompt_length: int
    #: How many of `ids` come before the first token that the model is trained to write.
    start: int


def answers_in(rows: Sequence[Mapping[str, Any]], tokens: Tokens, longest: int) -> list[Answer]:
    """The distinct rows that show where an answer ends, in an order that is always the same."""
    pick = random.Random(0)
    answers: dict[Answer, Mapping[str, Any]] = {}
    for question in questions_in(rows, len(rows)):
        for exchange in _exchanges(question, pick):
            answer = _answer_in(exchange, tokens)
            if answer and answer not in answers and len(answer.ids) <= longest:
                answers[answer] = question.row
                break
    whole = _not_cut(answers, tokens)
    return pick.sample(whole, len(whole))


def _exchanges(question: Question, pick: random.Random) -> list[Question]:
    """One for each answer of a conversation, shuffled: a model must stop in its first turn too."""
    turns = [] if question.is_whole or isinstance(question.prompt, str) else question.prompt
    exchanges = [
        replace(question, prompt=turns[:place], answer=[turn])
        for place, turn in enumerate(turns)
        if place and turn.get("role") == "assistant" and not turn.get("tool_calls")
    ]
    return pick.sample([*exchanges, question], len(exchanges) + 1)


def _answer_in(question: Question, tokens: Tokens) -> Answer | None:
    one = encoded(tokens, question, False)
    ids = tuple(one.reference or ())
    shared = shared_length(one.prompt, list(ids))
    if not 0 < shared < len(ids) or min(ids) < 0 or max(ids) >= tokens.size:
        return None
    is_document = question.is_whole and not tokens.has_template and "labels" not in question.row
    return Answer(ids, shared, 1 if is_document else shared)


def _not_cut(answers: dict[Answer, Mapping[str, Any]], tokens: Tokens) -> list[Answer]:
    """Rows that were cut at one size would teach the model to stop there, in mid-sentence."""

    def may_be_cut(answer: Answer) -> bool:
        if stored := answers[answer].get("input_ids"):
            return len(stored) == len(answer.ids)  # It had no stop token to take off.
        return len(answer.ids) - answer.start > _SHORT_ANSWER

    rows = {one: StoplessRow(one.ids, one.ids[one.start :]) for one in filter(may_be_cut, answers)}
    whole = whole_rows_among([list(rows.values())], tokens)
    return [one for one in answers if one not in rows or not whole.has_cut_size(rows[one], tokens)]


@torch.no_grad()
def read_positions(model: Model, answers: list[Answer], stop: int, stops: list[int]) -> Positions:
    """`stop` is the token whose row is refitted, and `stops` are all at which generation ends."""
    head, pick = model.get_output_embeddings(), random.Random(0)
    last_tokens = {answer.ids[-1] for answer in answers}
    cap = soft_cap(model)
    others = [token for token in stops if token != stop]
    parts, chosen_so_far, scale = [], [], None
    with progress("Reading where answers end", len(answers)) as bar:
        for batch in _batches(answers):
            chosen = [
                (line, place, number, weight, place == len(answers[number].ids) - 1)
                for line, number in enumerate(batch)
                for place, weight in _places(answers[number], last_tokens, stops, pick)
            ]
            lines, places, *_ = map(list, zip(*chosen, strict=True))
            ids = [answers[number].ids for number in batch]
            hidden, raw, logits = _forward(model, head, ids, lines, places)
            scale = scale or _scale(raw[0], logits[0], cap)
            own, other_stops = raw[:, stop].clone(), logits[:, others].logsumexp(-1)
            logits[:, stop] = -torch.inf
            parts.append((hidden, own, logits.logsumexp(-1), other_stops))
            chosen_so_far += chosen
            bar.update(len(batch))
    hidden, own, rivals, other_stops = map(torch.cat, zip(*parts, strict=True))
    if not (hidden.sum() + rivals.sum()).isfinite():
        raise ValueError("its logits are not finite")
    columns = list(zip(*chosen_so_far, strict=True))[2:]
    answer, weight, is_end = (torch.tensor(one, device=hidden.device) for one in columns)
    return Positions(hidden, own, rivals, other_stops, answer, weight, is_end, scale or 1.0, cap)


def _places(
    answer: Answer, last_tokens: set[int], stops: list[int], pick: random.Random
) -> list[tuple[int, float]]:
    """Positions of an answer, each with the number that it stands for.

    Those that look like an end, such as full stops, are few and matter most, so they are drawn
    apart from the rest.
    """
    ids, end = answer.ids, len(answer.ids) - 1
    inner = [place for place in range(answer.start - 1, end) if ids[place + 1] not in stops]
    places = [(end, 1.0)]
    for looks_like_an_end in (True, False):
        kind = [place for place in inner if (ids[place] in last_tokens) == looks_like_an_end]
        drawn = pick.sample(kind, min(len(kind), _POSITIONS_OF_A_KIND))
        places += [(place, len(kind) / len(drawn)) for place in drawn]
    return places


def _batches(answers: list[Answer]) -> Iterator[list[int]]:
    """The longest come first, so that a want of memory shows at once."""
    numbers = sorted(range(len(answers)), key=lambda number: -len(answers[number].ids))
    while numbers:
        size = max(_TOKENS_A_BATCH // len(answers[numbers[0]].ids), 1)
        yield numbers[:size]
        del numbers[:size]


def _forward(
    model: Model, head: Any, rows: list[tuple[int, ...]], lines: list[int], places: list[int]
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The head's input, its output and the logits. The head is given only the chosen positions."""
    ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(model.device)
    mask = pad_sequence([torch.ones(len(row)).long() for row in rows], batch_first=True)
    seen: list[torch.Tensor] = []
    with (
        head.register_forward_pre_hook(lambda _, given: given[0][lines, places][None]),
        head.register_forward_hook(lambda _, given, raw: seen.extend([given[0], raw.clone()])),
    ):
        logits = model(input_ids=ids, attention_mask=mask.to(ids.device), use_cache=False).logits
    if len(seen) != 2:
        raise ValueError("its logits do not come from one output layer")
    hidden, raw = (one[0].float().to(logits.device) for one in seen)
    return hidden, raw, logits[0].float()


def _scale(raw: torch.Tensor, logits: torch.Tensor, cap: float | None) -> float:
    """Cohere, Granite and others multiply the head's output, each by a setting of its own."""
    uncapped = cap * (logits / cap).atanh() if cap else logits
    return float((uncapped / raw[: len(logits)]).nanmedian())
