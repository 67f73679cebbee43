"""From a row's tokens to its conversation, and back to the tokens that a server would send."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import cast

from safepad.chat.breaches import Breach, Cause, ChatRow
from safepad.chat.conversations import Conversation, Renderer, conversations_of
from safepad.chat.frame import Frame, NoFrame, Role
from safepad.chat.parsing import Parse, Parser
from safepad.chat.prompts import AnswerTurn, answers_of, masked_extras, split_otherwise, untrimmed
from safepad.chat.roles import bad_answers, bad_questions, early_completion, stray_labels
from safepad.chat.source_rows import Comparison, compare
from safepad.model.objective import Objective
from safepad.read.split import Split
from safepad.rows.facts import Fact

# Other checks name these faults more exactly, so the round trip leaves them alone.
_BOS_FAULTS = {Fact.BOS_MISSING, Fact.BOS_DOUBLED}
_ENDING_FAULTS = {
    *(Fact.STOPLESS_SHORTER, Fact.STOPLESS_LONGEST, Fact.ENDS_ON_MARKER),
    *(Fact.STOP_DOUBLED, Fact.STOP_REPEATED, Fact.PAD_LABELLED_SURELY),
}
_LABEL_FAULTS = {
    *(Fact.UNLABELLED, Fact.MASK_LOST, Fact.LABELS_SHIFTED, Fact.LABELS_UNRELATED),
    *(Fact.LABELS_LATE, Fact.LABELS_UNEQUAL, Fact.LABELS_BLANKED),
}
_OTHER_FACTS = {Fact.LONGEST, Fact.OPEN_LONGEST, Fact.STOP_MASKED, Fact.HAS_PLACEHOLDER}
#: If none of this many rows uses the template, the dataset is plain text, and no more are read.
_ROWS_TO_LOOK_FOR_CHATS = 64
_ANOTHER_FORMAT = re.compile(
    r"<[|｜][^<>\s]+[|｜]>|\[/INST\]|<start_of_turn>|### ?(Response|Assistant)"
)


@dataclass(frozen=True)
class RoundTrip:
    #: The first breach of each law in each row.
    breaches: tuple[Breach, ...] = ()
    #: How many rows were read, and those of them that use the template.
    rows: int = 0
    chats: tuple[ChatRow, ...] = ()
    #: Why rows that may be conversations could not be read.
    unread: str | None = None

    @property
    def chat_share(self) -> float:
        return len({row.key for row in self.chats}) / max(self.rows, 1)


def round_trip(split: Split) -> RoundTrip:
    """Judge the collated rows of the sample. Empty where they are no conversations of a decoder."""
    if RoundTrip not in split.cache:
        split.cache[RoundTrip] = _round_trip(split)
    return cast(RoundTrip, split.cache[RoundTrip])


def _round_trip(split: Split) -> RoundTrip:
    tokens, marks, objective = split.context.tokens, split.marks, split.run.settings.objective
    is_chat = split.context.task == "causal" or objective in (Objective.REWARD, Objective.ONLINE_RL)
    if marks is None or not is_chat or tokens.template.first_token is None:
        return RoundTrip()
    try:
        frame = Frame(tokens)
    except NoFrame:
        return RoundTrip(unread="the chat template's turns could not be told apart")
    facts: dict[int, set[Fact]] = defaultdict(set)
    for fact in (*_BOS_FAULTS, *_ENDING_FAULTS, *_LABEL_FAULTS, *_OTHER_FACTS):
        if fact is Fact.BOS_MISSING and not split.count(fact).at_least(0.5):
            continue  # `bos-missing` speaks only where that is the rule.
        for number in marks.rows_with(fact).tolist():
            facts[number].add(fact)
    # The preference trainers of TRL 0.x put BOS first, whatever the template does.
    parser = Parser(frame, any_first_bos=objective.compares_answers)
    every_row = marks.occurrences(Fact.ROW)
    rows = [ChatRow(one, frame, facts[one.row]) for one in every_row[:_ROWS_TO_LOOK_FOR_CHATS]]
    if any(parser.is_templated(row.text) for row in rows):
        rows += [ChatRow(one, frame, facts[one.row]) for one in every_row[_ROWS_TO_LOOK_FOR_CHATS:]]
    judge = _Judge(split, parser, rows)
    breaches = tuple(one for row in rows for one in judge.breaches_in(row))
    chats = tuple(row for row in rows if parser.is_templated(row.text))
    return RoundTrip(breaches, len({row.key for row in rows}), chats)


class _Judge:
    def __init__(self, split: Split, parser: Parser, rows: list[ChatRow]) -> None:
        self._split, self._parser, self._renderer = split, parser, Renderer.of(split)
        self._settings = split.run.settings
        self._sources: dict[int, list[Conversation]] = defaultdict(list)
        for conversation in conversations_of(split, [row.index for row in rows]):
            self._sources[conversation.index].append(conversation)
        longest = sum(Fact.LONGEST in row.facts for row in rows)
        #: The rest of a row that was cut may be another row.
        self._has_cut_rows = (
            self._settings.splits_documents
            or any(Fact.OPEN_LONGEST in row.facts for row in rows)
            or 2 * longest > len(rows) > 2
        )
        #: Truncation from the left makes rows of one length. A lone longest row is chance.
        self._keeps_ends = self._settings.keeps_end or longest > 1
        starts = Counter(tuple(row.ids[:2]) for row in rows)
        #: Rows that were cut at random do not all start alike.
        self._usual_start = {one for one, n in starts.items() if 2 * n > len(rows) and n > 2}
        #: In a loop of the user's own, the model may have sampled the answers, in any tokens.
        self._may_be_sampled = split.live and self._settings.own_loss
        self._has_default_opening = any(row.text.startswith(row.frame.opening) for row in rows)

    def breaches_in(self, row: ChatRow) -> list[Breach]:
        if not self._parser.is_templated(row.text):
            return list(self._own_format(row))
        is_cut = self._settings.splits_documents or Fact.LONGEST in row.facts
        has_media = Fact.HAS_PLACEHOLDER in row.facts or "\0" in row.text
        parse = self._parser.parse(
            row.text,
            may_continue=self._may_continue(row),
            any_bos=bool(row.facts & _BOS_FAULTS),
            has_media=has_media,
        )
        source = None
        if self._sources[row.index] and not (has_media or (is_cut and self._settings.keeps_end)):
            source = compare(row, parse, self._sources[row.index], self._renderer)
        if source and source.breach and source.breach.served is None:
            return [source.breach]
        if parse.difference and not (source and source.is_rendered):
            place, role, served = parse.difference
            is_named = role is Role.ANSWER and row.facts & _ENDING_FAULTS
            return [] if is_named else [Breach(Cause.OTHER_FRAME, row, place, served)]
        if self._split.holds_prompts:
            return list(self._unasked(row, parse, source))
        answers = answers_of(row, parse, source.prompt if source else "")
        prompted = list(self._in_prompts(row, parse, answers, source))
        # Where the prompt is another one, so is the place at which the answer starts.
        knows_starts = all(one.cause.value > Cause.UNTRIMMED.value for one in prompted)
        labelled = list(self._in_roles(row, parse, is_cut))
        if self._has_own_labels(row) and knows_starts:
            only = source is None or source.conversation.completes_with_answers_only
            labelled += stray_labels(row, parse, answers, answers_only=only)
        elif self._settings.objective is Objective.PREFERENCE and not (parse.is_partial or is_cut):
            labelled += early_completion(row, answers)
        return [min(some, key=lambda one: one.cause.value) for some in (prompted, labelled) if some]

    def _has_own_labels(self, row: ChatRow) -> bool:
        """Whether its labels say what is trained, and no other check has found fault with them."""
        return self._settings.objective is Objective.LABELS and not row.facts & _LABEL_FAULTS

    def _may_continue(self, row: ChatRow) -> bool:
        """Whether the row may start in the middle of a conversation."""
        may_be_cut = self._has_cut_rows or (Fact.LONGEST in row.facts and self._keeps_ends)
        return may_be_cut and tuple(row.ids[:2]) not in self._usual_start

    def _in_prompts(
        self, row: ChatRow, parse: Parse, answers: list[AnswerTurn], source: Comparison | None
    ) -> Iterator[Breach]:
        # A reward model is given whole conversations, and never a generation prompt.
        if self._settings.objective is not Objective.REWARD:
            yield from (one.breach for one in answers if one.breach)
        if self._has_own_labels(row):
            yield from masked_extras(row, answers)
        if source is not None:
            yield from filter(None, [source.breach])
            return
        given = _before_first_answer(parse) if self._may_be_sampled else parse
        yield from split_otherwise(row, given, answers)
        if not parse.is_partial:
            yield from untrimmed(row, given)
        if parse.lacks_system_prompt and not self._may_continue(row):
            cause = Cause.OTHER_FRAME if self._has_default_opening else Cause.NO_SYSTEM_PROMPT
            yield Breach(cause, row, 0, row.frame.opening)

    def _in_roles(self, row: ChatRow, parse: Parse, is_cut: bool) -> Iterator[Breach]:
        yield from bad_questions(row, parse)
        if Fact.UNLABELLED not in row.facts:
            yield from bad_answers(row, parse, is_cut=is_cut)

    def _unasked(self, row: ChatRow, parse: Parse, source: Comparison | None) -> Iterator[Breach]:
        """A prompt that was rendered ahead of the run must end in an answer's turn."""
        last = parse.turns[-1]
        if source is None and not parse.is_partial and last.role is not Role.ANSWER:
            yield Breach(Cause.NO_HEADER, row, last.end, None, row.frame.headers[0].text)

    def _own_format(self, row: ChatRow) -> Iterator[Breach]:
        """Plain text is no conversation, but a masked prompt or another family's markers are."""
        found = _ANOTHER_FORMAT.search(row.text)
        if found and row.ids[row.token_at(found.start())] in row.tokens.special:
            found = None
        first = row.first_trained(0, len(row.ids)) or 0
        if (found or first > 1) and not self._split.holds_prompts:
            place = found.start() if found else row.places[first]
            yield Breach(Cause.OTHER_FORMAT, row, place, None, row.frame.generation_prompt)


def _before_first_answer(parse: Parse) -> Parse:
    prompt = list(takewhile(lambda turn: turn.role is not Role.ANSWER, parse.turns))
    return replace(parse, turns=prompt or parse.turns[:1])
