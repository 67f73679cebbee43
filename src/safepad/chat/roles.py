"""The law that labels start and end where turns do, and that a conversation has an answer."""

from collections.abc import Iterator

import numpy as np

from safepad.chat.breaches import Breach, Cause, ChatRow
from safepad.chat.frame import Role
from safepad.chat.parsing import Parse
from safepad.chat.prompts import AnswerTurn
from safepad.rows.facts import Fact
from safepad.saved.runtimes import LAST_STOP_NAME


def bad_questions(row: ChatRow, parse: Parse) -> Iterator[Breach]:
    """Questions that are empty, and questions or system prompts that stand twice in a row."""
    # A system prompt of the row's own may set the task.
    has_task = parse.turns[0].role is Role.SYSTEM and not row.text.startswith(row.frame.opening)
    seen: set[tuple[Role, str]] = set()
    for turn in () if parse.is_partial else parse.turns:
        content = row.text[turn.begin : turn.end].strip()
        is_whole = None not in (turn.opening, turn.closing)
        if turn.role not in (Role.SYSTEM, Role.USER):
            seen.clear()
        elif content and (turn.role, content) in seen:
            yield Breach(Cause.REPEATED_TURN, row, turn.begin)
        elif turn.role is Role.USER and is_whole and not (content or has_task):
            yield Breach(Cause.EMPTY_QUESTION, row, turn.begin)
        seen.add((turn.role, content))


def bad_answers(row: ChatRow, parse: Parse, *, is_cut: bool) -> Iterator[Breach]:
    """Answers that are missing or empty, or that spell out another model's stop token."""
    # A greeting before the first question answers nothing.
    asked = next((turn.begin for turn in parse.turns if turn.role is Role.USER), 0)
    if not (any(turn.begin >= asked for turn in parse.answers) or is_cut or parse.is_partial):
        yield Breach(Cause.NO_ANSWER, row, parse.turns[-1].end)
    for turn in parse.answers:
        if turn.opening is None or (turn.closing is None and is_cut):
            continue
        if not row.text[turn.begin : turn.end].strip():
            if turn.closing is None:  # The row ends on a generation prompt.
                if not row.facts & {Fact.STOPLESS_SHORTER}:
                    yield Breach(Cause.NO_ANSWER, row, turn.end)
            else:
                yield Breach(Cause.EMPTY_ANSWER, row, turn.end)
        elif turn.closing is None and len(parse.answers) > 1:
            # Where no answer at all has a stop token, `stop-absent` says so.
            is_named = Fact.STOPLESS_SHORTER in row.facts or row.tokens.template.leaves_answer_open
            if row.trained[-1] and not (is_named or parse.is_partial):
                yield Breach(Cause.NO_LAST_STOP, row, turn.end)
        else:
            found = LAST_STOP_NAME.search(row.text, max(turn.begin, turn.end - 40), turn.end)
            if found and row.ids[row.token_at(found.start())] not in row.tokens.added:
                yield Breach(Cause.FOREIGN_STOP, row, found.start(), None, found[1])


def stray_labels(
    row: ChatRow, parse: Parse, answers: list[AnswerTurn], *, answers_only: bool
) -> Iterator[Breach]:
    """Sound labels cover every token, or else whole answers, among them the last.

    Without `answers_only`, turns of other roles may be trained too, since the completion has some.
    """
    tokens, trained = row.tokens, row.trained
    for position in np.flatnonzero(trained & (row.labels != row.ids)).tolist():
        if row.ids[position] not in tokens.stops or row.labels[position] not in tokens.special:
            yield Breach(Cause.OTHER_LABEL, row, row.places[position])
            return
    if _trains_all_text(row, parse):
        return
    may_be_trained = np.zeros(len(trained), bool)
    for answer in answers:
        turn, begin = answer.turn, row.token_at(answer.header)
        stop = _stop_of(row, answer)
        end = row.token_from(turn.closing or len(row.text)) if turn.is_last else stop + 1
        while begin and tokens.is_blank(row.ids[begin - 1]):
            begin -= 1
        while end < len(trained) and tokens.is_blank(row.ids[end]):
            end += 1
        may_be_trained[begin:end] = True
        yield from _gaps(row, answer, stop, whole=not parse.is_partial)
    first, last = parse.turns[0], parse.turns[-1]
    if first.opening is None:
        may_be_trained[: row.token_from(first.end)] = True
    if not last.is_last:  # The row may have been cut in the next answer's header.
        may_be_trained[row.token_at(last.end) + 1 :] = True
    if parse.is_partial:  # An answer may have been missed, but not where another turn starts.
        starts = [one.begin for one in parse.turns if one.role is not Role.ANSWER]
        known = np.isin(np.arange(len(trained)), [row.token_from(place) for place in starts])
        may_be_trained |= ~known
    if answers_only and (strays := np.flatnonzero(trained & ~may_be_trained)).size:
        begin = int(strays[0])
        if trained[1 : begin + 1].all():  # Most of the prompt is meant, so show what is not.
            begin += int(np.argmin(trained[begin:]))
        yield Breach(Cause.PROMPT_TRAINED, row, row.places[begin])


def early_completion(row: ChatRow, answers: list[AnswerTurn]) -> Iterator[Breach]:
    """A pair's completion starts in an answer. It may leave out words that both answers start
    with, and it may go on for several turns.
    """
    first = row.first_trained(0, len(row.ids)) or 0
    while first + 1 < len(row.ids) and row.tokens.is_blank(row.ids[first]):
        first += 1
    place = row.places[first]
    if row.trained[1:2].any() or not answers:  # The prompt is trained too, as in ORPO.
        return
    if not any((one.turn.opening or 0) <= place <= one.turn.end for one in answers):
        yield Breach(Cause.EARLY_COMPLETION, row, place)


def _trains_all_text(row: ChatRow, parse: Parse) -> bool:
    """Markers and placeholders may be masked by their ids. Other checks judge that."""
    tokens, end = row.tokens, min(row.token_from(parse.turns[-1].end), len(row.ids) - 1)
    masked = np.flatnonzero(~row.trained[1:end]) + 1
    # `repair` masks what the template puts between turns, which the model never writes.
    contents = [range(one.begin, one.end) for one in parse.turns]
    if row.places[row.first_trained(0, end) or end] < parse.turns[0].begin:
        contents.append(range(parse.turns[0].begin))  # A header is masked whole or not at all.
    text = (at for at in masked if any(row.places[at] in one for one in contents))
    return all(row.ids[at] in tokens.special or not 0 <= row.ids[at] < tokens.size for at in text)


def _stop_of(row: ChatRow, answer: AnswerTurn) -> int:
    """The position of the token that ends an answer: its stop token, or else a marker."""
    turn, tokens = answer.turn, row.tokens
    seam = range(row.token_at(turn.end), row.token_from(turn.closing or turn.end))
    stops = [at for at in seam if row.ids[at] in tokens.stops]
    markers = [at for at in seam if row.ids[at] in tokens.added]
    return (stops or markers or [seam.stop - 1])[0]


def _gaps(row: ChatRow, answer: AnswerTurn, stop: int, whole: bool) -> Iterator[Breach]:
    turn, tokens = answer.turn, row.tokens
    if turn.opening is None:
        return
    begin = row.token_from(turn.begin if answer.start is None else answer.start)
    has_stop = row.ids[stop] in tokens.stops and Fact.STOP_MASKED not in row.facts
    # The last position's label is unknown where labels are read from a gradient.
    end = min(stop + 1 if has_stop else row.token_at(turn.end), len(row.ids) - 1)
    first = row.first_trained(begin, stop + 1)
    if first is None:
        if turn.is_last and begin < end:
            yield _masked(Cause.ANSWER_MASKED, row, begin, end)
        return
    if row.text.endswith(row.frame.generation_prompt, 0, row.places[first]):
        begin = first  # Where markers are ordinary text, a question may quote one.
    if row.frame.extra.search(row.text, turn.begin, row.places[first]):
        return  # A call and its result may stand inside the answer's turn, as in Gemma 4.
    masked = begin + np.flatnonzero(~row.trained[begin : end if whole else first])
    masked = masked[[0 <= row.ids[at] < tokens.size for at in masked]]
    if masked.size:
        is_shifted = masked.tolist() == [begin] and row.ids[begin] not in tokens.added
        cause = Cause.FIRST_TOKEN_MASKED if is_shifted else Cause.ANSWER_MASKED
        yield _masked(cause, row, masked[0], end)


def _masked(cause: Cause, row: ChatRow, begin: int, end: int) -> Breach:
    passage = row.ids[begin : row.first_trained(begin, end) or end]
    return Breach(cause, row, row.places[begin], None, row.tokens.decode(passage[:12]))
