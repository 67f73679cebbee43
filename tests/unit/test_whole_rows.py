"""Which rows may get a stop token: none that were cut, and all of data that never was."""

import random
import string
import textwrap

import numpy as np
import pytest

import kit
from safepad.model.limits import ModelLimits
from safepad.model.tokens import Tokens
from safepad.read.whole_rows import stopless_rows, whole_rows_of
from safepad.rows.layouts import read_rows, token_columns
from safepad.rows.marking import RowContext, mark
from safepad.rows.settings import Settings

TOKENIZER = kit.make_tokenizer("gpt2")
TOKENS = Tokens(TOKENIZER)
COUNT = 128


def story(rng):
    sentences = range(rng.randint(2, 14))
    return " ".join(
        f"The {rng.choice(kit.THINGS)} is {rng.choice(kit.COLOURS)}." for _ in sentences
    )


def even_story(rng):
    """Its sentences have one length, so cuts at several lengths can all fall on one word."""
    return "".join(f" The {rng.choice(['sky', 'hat'])} is red." for _ in range(rng.randint(2, 30)))


def word(rng):
    return "".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 7)))


def digits(rng):
    return "".join(rng.choices(string.digits, k=rng.randint(5, 80)))


def ids(text):
    return TOKENIZER(text)["input_ids"]


def marks_of(rows):
    rows = [row if isinstance(row, dict) else {"input_ids": row} for row in rows]
    columns = token_columns({name: [row[name] for row in rows] for name in rows[0]})
    read = read_rows(columns, np.arange(len(rows)), "causal", Settings())
    return mark(read, RowContext(TOKENS, ModelLimits(), "causal"))


def judged_whole(rows, head=None):
    """`head` stands for the first rows of a stream."""
    whole = whole_rows_of([marks_of(head or rows)], TOKENS, is_stream=head is not None)
    return [whole.includes(row, TOKENS) for row in stopless_rows(marks_of(rows)).values()]


def answered(rng, answer):
    prompt = ids(f"{word(rng)} {word(rng)}?")
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


NEVER_CUT = {
    "sentences": lambda rng: ids(story(rng)),
    "a newline last": lambda rng: ids(story(rng) + "\n"),
    "no last full stop": lambda rng: ids(story(rng)[:-1]),
    "a class name": lambda rng: answered(rng, ids(rng.choice([" red", " black"]))),
    "a short free answer": lambda rng: answered(rng, ids(" " + word(rng)[:5])),
    "a number": lambda rng: ids(f"{story(rng)}\n#### {rng.randint(1, 999)}"),
    "JSON": lambda rng: ids(f'{{"a": {{"text": "{story(rng)}"}}}}'),
    "some lists": lambda rng: ids(story(rng) + rng.choice(["", f"\n1. {word(rng)}"])),
    "a template": lambda rng: ids(
        f"Is {word(rng)} a red {word(rng)}, yes or no? Answer: {rng.choice(['yes', 'no'])}"
    ),
    "ten tags": lambda rng: answered(rng, ids(", ".join(word(rng) for _ in range(10)))),
    "digits": lambda rng: ids(digits(rng)),
}
CUTS = {
    "tokens": (story, lambda text, rng: ids(text)[:32]),
    "two lengths": (story, lambda text, rng: ids(text)[: rng.choice([20, 45])]),
    "on one word": (even_story, lambda text, rng: ids(text)[: rng.choice([18, 33, 63])]),
    "characters": (story, lambda text, rng: ids(text[:150])),
    "words": (story, lambda text, rng: ids(" ".join(text.split()[:22]))),
    "an ellipsis": (story, lambda text, rng: ids(text[:150] + "..." * (len(text) > 150))),
    "shorten": (story, lambda text, rng: ids(textwrap.shorten(text, rng.randint(60, 300)))),
    "any token": (story, lambda text, rng: ids(text)[: rng.randint(10, 90)]),
    "any character": (story, lambda text, rng: ids(text[: rng.randint(40, 400)])),
    "a few rows": (story, lambda text, rng: ids(text)[: 9 if rng.random() < 0.03 else None]),
    "digits, twice": (digits, lambda text, rng: ids(text)[: rng.choice([24, 60])]),
}


@pytest.mark.parametrize("kind", NEVER_CUT)
def test_data_that_was_never_cut_is_whole(kind):
    rng = random.Random(0)
    assert np.mean(judged_whole([NEVER_CUT[kind](rng) for _ in range(COUNT)])) >= 0.95


@pytest.mark.parametrize("kind", CUTS)
@pytest.mark.parametrize("has_prompt", [False, True])
def test_no_row_that_was_cut_in_mid_text_is_whole(kind, has_prompt):
    rng, (write, cut) = random.Random(1), CUTS[kind]
    texts = [write(rng) for _ in range(COUNT)]
    answers = [cut(text, rng) for text in texts]
    whole = np.array(
        judged_whole([answered(rng, one) for one in answers] if has_prompt else answers)
    )
    kept = [TOKENIZER.decode(one) for one in answers]
    is_cut = np.array([one != text for one, text in zip(kept, texts, strict=True)])
    in_mid_text = is_cut & [one.endswith("...") or one.rstrip()[-1:] != "." for one in kept]
    assert in_mid_text.any() and not whole[in_mid_text].any()
    assert whole[~is_cut].mean() >= 0.8


def test_a_streams_later_rows_are_judged_by_how_they_end():
    rng = random.Random(2)
    rows = sorted((ids(story(rng)) for _ in range(COUNT)), key=len)
    head, later = rows[:32], rows[32:]
    assert all(judged_whole(later, head))
    cut = [row[:11] for row in later if not TOKENIZER.decode(row[:11]).endswith(".")]
    assert cut and not any(judged_whole(cut, head))
