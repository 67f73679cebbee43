"""What the lengths of a split's rows say about how the rows were made."""

from collections import defaultdict

import numpy as np

from safepad.model.tokens import Tokens
from safepad.read.split import Split
from safepad.read.text import original_rows, uncut_lengths
from safepad.rows.facts import Fact, Occurrence

_NEVER_FIRST = tuple(" .,;:!?)，。、،।")
#: In a script with no capitals, a continued row shows only if it starts on a space or on
#: punctuation, so far fewer of those rows are expected to show.
_SHOWN_WITH_CAPITALS, _SHOWN_WITHOUT = 1 / 2, 1 / 20


def holds_blocks(split: Split) -> bool:
    """Whether the rows are equal pieces of a long text, rather than answers that were cut."""
    longest, cut = split.count(Fact.LONGEST), split.count(Fact.OPEN_LONGEST)
    if longest.share < 0.9 or cut.share < 0.1 or split.context.task == "seq2seq":
        return False
    has_inner_stops = split.count(Fact.STOPLESS_LONGEST).share < cut.share
    prompted = split.occurrences(Fact.PROMPT_MASKED)
    starts_anywhere = has_inner_stops and len({row.token for row in prompted}) > 1
    if split.count(Fact.PROMPT_MASKED).share >= 0.95 and not starts_anywhere:
        return False
    settings = split.run.settings
    if split.longest == settings.max_length and not settings.splits_documents:
        return has_inner_stops and length_that_keeps(split, 0.99) is None
    closed = split.count(Fact.CLOSED)
    closed_shorter = closed.count - round(closed.total * (longest.share - cut.share))
    return has_inner_stops or (cut.share >= 0.5 and closed_shorter <= 1)


def continues_documents(split: Split) -> bool:
    """Whether a document that fills a row goes on in another row, so that nothing is lost.

    Each such full row has one row that continues it, and that row starts in mid-text. Truncation
    makes no rows of that kind. Shares are compared, since the rows may have been shuffled.
    """
    if split.run.settings.splits_documents:
        return True
    full = split.count(Fact.OPEN_LONGEST).share
    if not full or split.context.task != "causal" or split.count(Fact.PROMPT_MASKED).share >= 0.95:
        return False
    tokens, first_ids = split.context.tokens, split.tally_for(Fact.OPEN_LONGEST).first_ids
    has_bos, shown = first_ids[:, 0] == tokens.bos, _SHOWN_WITH_CAPITALS
    # Where BOS is EOS, as in GPT-2, a few rows start on it because it is all that was left over.
    if has_bos.mean() > (1 - full) / 2 and not has_bos.all():
        continued = 1 - has_bos.mean()
    else:
        words, counts = np.unique(first_ids[:, int(has_bos.all())], return_counts=True)
        in_mid_text = [_is_mid_text(tokens, word) for word in words.tolist()]
        continued = counts[in_mid_text].sum() / counts.sum()
        caseless = [_has_no_case(tokens, word) for word in words.tolist()]
        if counts[caseless].sum() >= counts.sum() / 2 and counts[in_mid_text].sum() > 2:
            shown = _SHOWN_WITHOUT
    return bool(shown * full <= continued <= 2 * full and 1 - continued >= (1 - full) / 2)


def _has_no_case(tokens: Tokens, token: int) -> bool:
    """Whether it starts on a letter that has no capital, or on some bytes of a character."""
    first = tokens.decode([token]).lstrip()[:1]
    return first == "\ufffd" or (first.isalpha() and first.lower() == first.upper())


def _is_mid_text(tokens: Tokens, token: int) -> bool:
    if token in tokens.markers:
        return token in tokens.stops
    text = tokens.decode([token])
    return bool(text.startswith(_NEVER_FIRST) or text[:1].islower())


def is_cut_before_padding(split: Split) -> bool:
    """Whether what looks like a masked stop token is only the padding after a row that was cut.

    With no attention mask the two look the same where pad is a stop token. A collator that masks
    by id would hit rows of every length, and would leave none that end on a supervised stop.
    """
    masked, pad = split.occurrences(Fact.STOP_MASKED), split.context.tokens.pad
    longest = {row.row for row in split.occurrences(Fact.LONGEST)}
    may_be_padding = all(
        one.token == pad and one.row in longest and one.position == one.marks.end[one.row] - 1
        for one in masked
    )
    return bool(masked) and may_be_padding and bool(split.count(Fact.CLOSED))


def lacks_stops_at_any_length(split: Split) -> bool:
    """Whether rows end on no stop token for another reason than truncation."""
    if split.count(Fact.OPEN_SHORTER).share > split.count(Fact.CLOSED).share:
        return True
    rows = original_rows(split.source, split.count(Fact.OPEN_LONGEST).examples)
    lengths = uncut_lengths(split.context.tokens, rows, split.run.settings.text_column)
    return set(lengths or ()) == {split.longest}


def pairs_cut_alike(split: Split) -> list[Occurrence]:
    """The sampled preference pairs of which truncation leaves the same tokens twice."""
    if not split.run.settings.objective.compares_answers:
        return []
    answers = defaultdict(list)
    for row in split.occurrences(Fact.LONGEST):
        answers[row.index].append(row)
    pairs = [pair for index, pair in answers.items() if index >= 0 and len(pair) == 2]
    return [chosen for chosen, rejected in pairs if chosen.real_ids == rejected.real_ids]


def length_that_keeps(split: Split, share: float) -> int | None:
    """The max_length at which this share of rows is whole, if their text is at hand."""
    lengths = split.uncut_lengths
    return int(np.quantile(lengths, share, method="higher")) if lengths else None
