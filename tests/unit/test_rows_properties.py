"""The array arithmetic of `rows/` gives what a plain loop over one row at a time gives."""

import random
from itertools import chain, groupby

import numpy as np
import pytest

import kit
from safepad.model.limits import ModelLimits
from safepad.model.tokens import Tokens
from safepad.rows.attention_masks import document_numbers
from safepad.rows.facts import Fact
from safepad.rows.layouts import read_rows, token_columns
from safepad.rows.marking import RowContext, mark
from safepad.rows.ragged import offsets_of, outer_bounds, runs
from safepad.rows.settings import Settings
from safepad.rows.tally import Tally

X, BOS, EOS, PAD = -100, 1, 2, 3
POSITIONS, VOCABULARY, TRIALS = 12, 100, 100
WORDS = range(20, 90)
ABOUT_THE_LONGEST = {fact for fact in Fact if fact.name.endswith(("LONGEST", "SHORTER"))}


@pytest.fixture
def rng():
    return random.Random(0)


@pytest.fixture(params=[PAD, EOS], ids=["own pad", "pad is EOS"])
def context(request):
    tokens = Tokens(kit.make_tokenizer(pad_token_id=request.param), [EOS])
    return RowContext(tokens, ModelLimits(VOCABULARY, VOCABULARY, POSITIONS), "causal")


def rows_of(batch, index=None, settings=None):
    columns = token_columns({name: [row[name] for row in batch] for name in batch[0]})
    index = np.arange(len(batch)) if index is None else np.array(index)
    return read_rows(columns, index, "causal", settings or Settings())


def as_lists(rows, name):
    return [row.tolist() for row in np.split(getattr(rows, name), rows.offsets[1:-1])]


def facts_by_row(marks):
    flags = {fact: marks.flags(fact) for fact in marks.found}
    return [{fact for fact in flags if flags[fact][row]} for row in range(len(marks.rows))]


def some(rng, make, most=6):
    return [make() for _ in range(rng.randint(1, most))]


def spans_in(flags):
    groups = [[at for at, _ in run] for on, run in groupby(enumerate(flags), lambda p: p[1]) if on]
    return [(group[0], group[-1] + 1) for group in groups]


def test_runs_and_bounds(rng):
    for _ in range(TRIALS):
        rows = some(rng, lambda: [rng.random() < 0.6 for _ in range(rng.randrange(20))])
        flags, offsets = np.array([*chain(*rows)], bool), offsets_of([len(row) for row in rows])
        spans = [
            [(offsets[row] + begin, offsets[row] + end) for begin, end in spans_in(rows[row])]
            for row in range(len(rows))
        ]
        expected = [(row, *span) for row in range(len(rows)) for span in spans[row]]
        assert list(zip(*runs(flags, offsets), strict=True)) == expected
        for own, start, end in zip(spans, *outer_bounds(flags, offsets), strict=True):
            assert (start, end) == (own[0][0], own[-1][1]) if own else start == end


def padded_row(rng, context):
    """Some turns, each with its own labels and ending, in padding that the mask shows."""
    ids, labels = [BOS] * rng.choice([0, 1, 1, 1, 2]), []
    labels += [rng.choice([X, BOS])] * len(ids)
    words = rng.sample(WORDS, 12)
    for _ in range(rng.randint(1, 3)):
        turn = [words.pop() for _ in range(rng.randint(2, 4))]
        turn[-1] += VOCABULARY * (rng.random() < 0.05)
        is_trained, ends = rng.random() < 0.7, rng.random() < 0.7
        ids += turn + [EOS] * ends
        labels += turn if is_trained else [X] * len(turn)
        labels += [EOS if is_trained and rng.random() < 0.7 else X] * ends
    left, right = rng.choice([(0, 0), (rng.randint(2, 4), 0), (0, rng.randint(2, 4))])
    pad = context.tokens.pad
    label = rng.choice([X, X, pad]) if ids[-1] == EOS or pad != EOS else X
    return {
        "input_ids": [pad] * left + ids + [pad] * right,
        "labels": [label] * left + labels + [label] * right,
        "attention_mask": [0] * left + [1] * len(ids) + [0] * right,
    }


def plain_facts(row, longest):
    """The facts of one row from `padded_row`."""
    mask = row["attention_mask"]
    ids, labels = ([v for v, m in zip(row[n], mask, strict=True) if m] for n in list(row)[:2])
    spans = spans_in([False, *(label != X for label in labels[1:])])
    closed = bool(spans) and ids[spans[-1][1] - 1] == EOS
    masked = any(ids[end - 1] != EOS and ids[end : end + 1] == [EOS] for _, end in spans)
    is_open, is_longest = bool(spans) and not closed and not masked, len(ids) == longest
    pad_labelled = any(v != X for v, m in zip(row["labels"], mask, strict=True) if not m)
    truths = {
        Fact.ROW: True,
        Fact.LONGEST: is_longest,
        Fact.OUT_OF_RANGE: max(ids) >= VOCABULARY,
        Fact.TOO_LONG: len(ids) > POSITIONS,
        Fact.TOO_WIDE: len(mask) > POSITIONS,
        Fact.BOS_MISSING: ids[0] != BOS,
        Fact.BOS_DOUBLED: ids[:2] == [BOS, BOS],
        Fact.PADDED_LEFT: not mask[0],
        Fact.PADDED_RIGHT: not mask[-1],
        Fact.PAD_LABELLED: pad_labelled,
        Fact.PAD_LABELLED_SURELY: pad_labelled,
        Fact.LABELLED: bool(spans),
        Fact.UNLABELLED: not spans,
        Fact.PROMPT_MASKED: labels[1] == X,
        Fact.CLOSED: closed,
        Fact.STOP_MASKED: masked,
        Fact.ENDS_ON_MARKER: is_open and EOS not in labels and ids[spans[-1][1] - 1] == BOS,
        Fact.OPEN_LONGEST: is_open and is_longest,
        Fact.OPEN_SHORTER: is_open and not is_longest,
        Fact.STOPLESS_LONGEST: is_open and is_longest and EOS not in labels,
        Fact.STOPLESS_SHORTER: is_open and not is_longest and EOS not in labels,
    }
    return {fact for fact, is_true in truths.items() if is_true}


def test_the_facts_of_padded_rows(rng, context):
    seen, guesses = set(), {Fact.PAD_LABELLED_LIKELY}
    for _ in range(TRIALS):
        batch = some(rng, lambda: padded_row(rng, context))
        marks, lengths = mark(rows_of(batch), context), [sum(r["attention_mask"]) for r in batch]
        assert (marks.end - marks.start).tolist() == lengths
        for row, facts in zip(batch, facts_by_row(marks), strict=True):
            assert facts - guesses == plain_facts(row, max(lengths)), row
            seen |= facts
    assert len(seen - guesses) == 21


def wild_row(rng):
    """Any special tokens in any order, under any labels and any mask. It may be empty."""
    ids = [rng.choice([0, BOS, EOS, EOS, PAD, 30, 31, 32]) for _ in range(rng.randrange(9))]
    trained, attended, is_shifted = rng.choice([0.5, 1]), rng.choice([0.6, 1]), rng.random() < 0.2
    targets = [*ids[1:], EOS][: len(ids)] if is_shifted else ids
    return {
        "input_ids": ids,
        "labels": [token if rng.random() < trained else X for token in targets],
        "attention_mask": [int(rng.random() < attended) for _ in ids],
    }


def test_a_rows_facts_do_not_depend_on_its_neighbours(rng, context):
    for _ in range(TRIALS):
        batch = some(rng, lambda: wild_row(rng))
        for row, facts in zip(batch, facts_by_row(mark(rows_of(batch), context)), strict=True):
            (alone,) = facts_by_row(mark(rows_of([row]), context))
            assert facts - ABOUT_THE_LONGEST == alone - ABOUT_THE_LONGEST, batch


def test_a_tally_does_not_depend_on_how_rows_are_shared_out(rng, context):
    for _ in range(10):
        batch = [padded_row(rng, context) for _ in range(40)]
        index = rng.sample(range(100_000), len(batch))
        facts, ranks = facts_by_row(mark(rows_of(batch, index), context)), [Tally(), Tally()]
        for first in range(0, len(batch), 5):
            part = slice(first, first + 5)
            rng.choice(ranks).add(mark(rows_of(batch[part], index[part]), context))
        ranks[0].absorb(ranks[1])
        for fact in Fact:
            expected = sorted(one for one, own in zip(index, facts, strict=True) if fact in own)
            assert list(ranks[0].rows.get(fact, ())) == expected
            assert ranks[0].counts[fact] == len(expected)


def words(rng):
    return rng.sample(WORDS, rng.randint(1, 5))


@pytest.mark.parametrize("column", ["seq_lengths", "position_ids", "attention_mask"])
def test_packed_rows_come_apart_into_their_documents(rng, column):
    shown = {
        "seq_lengths": lambda number, ids: [len(ids)],
        "position_ids": lambda number, ids: range(len(ids)),
        "attention_mask": lambda number, ids: [number + 1] * len(ids),
    }[column]
    for _ in range(TRIALS):
        packs = some(rng, lambda: some(rng, lambda: words(rng)))
        batch = [
            {"input_ids": [*chain(*pack)], column: [*chain(*map(shown, range(9), pack))]}
            for pack in packs
        ]
        rows = rows_of(batch)
        assert as_lists(rows, "ids") == [*chain(*packs)]
        assert rows.index.tolist() == [row for row, pack in enumerate(packs) for _ in pack]


def test_a_square_mask_gives_the_documents_that_made_it(rng):
    for _ in range(TRIALS):
        real = [number + 1 for number in range(rng.randint(1, 4)) for _ in words(rng)]
        numbers = np.array([0] * rng.randrange(3) + real + [0] * rng.randrange(3))
        sees = np.tril((numbers[:, None] == numbers) & (numbers > 0))[None, None]
        for mask in (sees, np.where(sees, 0.0, -np.inf)):
            assert document_numbers(mask, (1, len(numbers))).tolist() == [numbers.tolist()]


@pytest.mark.parametrize("keeps_end", [False, True])
def test_each_answer_is_joined_to_its_prompt_and_cut(rng, keeps_end):
    parts = ("prompt", "chosen", "rejected")
    for _ in range(TRIALS):
        pairs, length = some(rng, lambda: {part: words(rng) for part in parts}), rng.randint(1, 11)
        batch = [{} for _ in pairs]
        for row, pair in zip(batch, pairs, strict=True):
            for part, ids in pair.items():
                left, right = [0] * rng.randrange(3), [0] * rng.randrange(3)
                row[f"{part}_input_ids"] = left + ids + right
                row[f"{part}_attention_mask"] = left + [1] * len(ids) + right
        settings = Settings(max_length=length, cuts_batches=True, keeps_end=keeps_end)
        rows = rows_of(batch, settings=settings)
        cut = slice(-length, None) if keeps_end else slice(length)
        texts = [(pair["prompt"], pair[part]) for part in parts[1:] for pair in pairs]
        assert as_lists(rows, "ids") == [(prompt + answer)[cut] for prompt, answer in texts]
        assert as_lists(rows, "labels") == [([X] * len(p) + answer)[cut] for p, answer in texts]
        assert rows.index.tolist() == [*range(len(pairs))] * 2
