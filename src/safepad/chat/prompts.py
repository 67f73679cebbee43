"""The law that each answer is trained after the tokens that a server sends before it."""

from collections.abc import Iterator
from dataclasses import dataclass

from safepad.chat.breaches import Breach, Cause, ChatRow
from safepad.chat.frame import Header, Role
from safepad.chat.parsing import Parse, Turn
from safepad.chat.spelling import TAG, encoded_again

_LONGEST_HEADER = 120


@dataclass(frozen=True)
class AnswerTurn:
    """An answer's turn, with the places that its labels are judged by."""

    turn: Turn
    #: Where its header starts.
    header: int
    #: Where the model starts to write. None if that is not known.
    start: int | None
    breach: Breach | None = None


def answers_of(row: ChatRow, parse: Parse, prompt: str) -> list[AnswerTurn]:
    """`prompt` is what a server sends for the source row's last answer, if that is at hand."""
    answers = []
    for turn in parse.answers:
        if turn.opening is None:
            answers.append(AnswerTurn(turn, 0, None))
            continue
        header = row.text.find(row.frame.opener, turn.opening, turn.begin)
        headers = row.frame.headers
        is_followed = row.text.startswith(prompt[: header + 1]) and len(prompt) > header
        # Gemma 4 puts a call and its result inside the turn, so its last prompt ends far into it.
        is_asked = (
            is_followed and turn is parse.answers[-1] and not row.frame.extra.search(prompt, header)
        )
        if header >= 0 and is_asked and len(prompt) < header + _LONGEST_HEADER:
            # The row's options, its system prompt or a tool's result may each change the header.
            headers = [Header(prompt[header:]), *headers[1:]]
        elif header < 0 or row.text[turn.opening : header] != row.frame.closer:
            answers.append(AnswerTurn(turn, turn.opening, None))  # It follows no question.
            continue
        answers.append(_opened(row, turn, header, headers))
    return answers


def _opened(row: ChatRow, turn: Turn, place: int, headers: list[Header]) -> AnswerTurn:
    text, default = row.text, headers[0].text

    def found(cause: Cause | None, header: str, detail: str = "") -> AnswerTurn:
        breach = cause and Breach(cause, row, place, default, detail)
        return AnswerTurn(turn, place, place + len(header), breach)

    first = row.first_trained(row.token_at(place), row.token_from(turn.end) + 1)
    if first is None or default.startswith(text[place:]):  # It is not trained, or it was cut.
        return found(None, default)
    if not default.strip() and row.frame.last_header.strip():
        return found(Cause.NO_GENERATION_PROMPT, row.frame.last_header, row.frame.last_header)
    matching = [one for one in headers if text.startswith(one.text, place)]
    whole = [one for one in matching if row.splits_at(place + len(one.text))]
    if whole:
        given = [one for one in whole if place + len(one.text) == row.places[first]]
        header = (given or whole)[0]
        tag = header.text.rstrip().endswith(">") and TAG.findall(header.text)[-1:]
        if tag and text[place + len(header.text) : turn.end].lstrip().startswith(tag[0]):
            return AnswerTurn(
                turn, place, None, Breach(Cause.HEADER_REPEATED, row, place, None, tag[0])
            )
        if header.option is None:
            return found(None, header.text)
        if turn.is_last or not text.startswith(row.frame.earlier_header, place):
            has_rest = all(tag in text for tag in header.earlier_tags)
            cause = Cause.NEEDS_OPTION if has_rest else Cause.HALF_OF_OPTION
            return found(cause, header.text, header.option)
    if headers[0] in matching:
        return found(Cause.MERGED_NEWLINE if default[-1] == "\n" else Cause.MERGED_SPACE, default)
    if not turn.is_last and text.startswith(row.frame.earlier_header, place):
        return AnswerTurn(turn, place, None, Breach(Cause.OTHER_HISTORY, row, place, default))
    if text.startswith(row.frame.last_header, place):
        return found(Cause.TEMPLATE_DISAGREES, row.frame.last_header, row.frame.last_header)
    return found(Cause.OTHER_FRAME, row.frame.opener)


def masked_extras(row: ChatRow, answers: list[AnswerTurn]) -> Iterator[Breach]:
    """Masked prompts that go on past a server's, with nothing but tags or whitespace."""
    for answer in answers:
        if answer.start is not None:
            first = row.first_trained(row.token_at(answer.start), row.token_from(answer.turn.end))
            extra = row.text[answer.start : row.places[first or 0]]
            if extra and not TAG.sub("", extra).strip():
                served = row.text[answer.header : answer.start]
                served += row.text[row.places[first or 0] : answer.turn.end]
                yield Breach(Cause.OTHER_FRAME, row, answer.header, served)


def untrimmed(row: ChatRow, parse: Parse) -> Iterator[Breach]:
    """Whitespace around a content, which the template strips when it serves."""
    for turn in parse.turns:
        content = row.text[turn.begin : turn.end]
        if turn.role not in row.frame.trimmed or None in (turn.opening, turn.closing):
            continue
        # No later prompt holds the last answer, and reasoning may start on a newline.
        may_lead = turn.role is Role.ANSWER and (turn.is_last or "</" in content)
        kept = content.rstrip() if may_lead else content.strip()
        if kept and kept != content:
            yield Breach(Cause.UNTRIMMED, row, turn.begin, kept + row.text[turn.end : turn.closing])


def split_otherwise(row: ChatRow, parse: Parse, answers: list[AnswerTurn]) -> Iterator[Breach]:
    """Text whose tokens are not those that it encodes to, as when its pieces were encoded apart."""
    turns = parse.turns
    # A row that was cut in a word has the tokens of the whole word.
    begin = row.token_from(0 if turns[0].opening is not None else turns[0].end)
    end = row.token_from(turns[-1].closing or turns[-1].opening or 0)
    ids, offset = row.ids[begin:end], row.places[begin]
    again = encoded_again(ids, row.tokens, row.frame.pieces)
    if again == ids:
        return
    places = {offset + place for place in row.frame.spell(again).places} ^ set(
        row.places[begin : end + 1]
    )
    # A server's prompt ends on a whole token too, and so does each packed conversation.
    meant = {answer.start for answer in answers} | {turn.closing for turn in turns if turn.is_last}
    if min(places, default=None) not in (None, *meant):
        place = row.places[row.token_at(min(places) - 1)]
        yield Breach(Cause.OTHER_TOKENS, row, place, row.text[place:])
