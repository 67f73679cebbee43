"""Faults in what an answer holds."""

from collections import Counter

from safepad.checks.registry import Reads, Topic, Verdict, check
from safepad.checks.remedies import Remedy
from safepad.checks.sampled_stops import TRAIN_AGAIN, ended_prompts, of_all, severity_of
from safepad.verifying.generations import End, Generations

#: Why a model writes the token that has each role, and the remedy.
_CAUSES = {
    "pad_token": ("Padding was probably in its loss (pad-in-loss).", TRAIN_AGAIN),
    "unk_token": (
        "Its training answers probably had characters that the tokenizer lacks (unk-heavy).",
        "add those characters to the tokenizer, and train again",
    ),
    "bos_token": (
        "Its answers were probably tokenized apart from their prompts, each with a BOS.",
        "tokenize each answer with add_special_tokens=False, and train again",
    ),
}


@check(
    Reads.GENERATIONS,
    topic=Topic.GENERATIONS,
    level="error from a quarter of the samples, else info",
    harm="""The model answers with nothing. Either each prompt ends in a stop token, so that the
        text seems to be over, or the model learned to stop where its answers start.""",
    bad="""
        rows = [tokenizer(text.partition("?")[0] + "?" + tokenizer.eos_token) for text in texts]
        train(model, rows)
        report = safepad.verify(model, tokenizer, prompts=["What colour is the sky?"])""",
    good="""
        rows = [tokenizer(text + tokenizer.eos_token) for text in texts]
        train(model, rows)
        report = safepad.verify(model, tokenizer, prompts=["What colour is the sky?"])""",
    known_problems="A prompt that holds its answer already is rightly answered with nothing.",
)
def stops_at_once(seen: Generations) -> Verdict | None:
    """The model stops before it has written a word."""
    empty = [one for one in seen.samples if one.is_empty]
    if not empty:
        return None
    if seen.tokens is not None and seen.prompt_stop is not None:
        cause, remedy = ended_prompts(seen.prompt_stop, seen.tokens, seen)
    else:
        cause = (
            "Either the prompts are not in the format that it was trained on, or its training rows "
            "had a stop token where the answer should start."
        )
        remedy = Remedy(f"give prompts in the format of the training rows; else {TRAIN_AGAIN}")
    return Verdict(severity_of(seen, empty), f"{of_all(seen, empty)} are empty. {cause}", remedy)


@check(
    Reads.GENERATIONS,
    topic=Topic.GENERATIONS,
    level="error from a quarter of the samples, else info",
    harm="""A model writes what it was trained on. Padding in the loss teaches it to pad its
        answers, characters that the tokenizer lacks teach it UNK, and an answer that was tokenized
        apart from its prompt teaches it BOS.""",
    bad="""
        rows = [tokenizer(text.replace("?", "?<s>") + tokenizer.eos_token) for text in texts]
        train(model, rows)
        report = safepad.verify(model, tokenizer, prompts=["What colour is the sky?"])""",
    good="""
        rows = [tokenizer(text + tokenizer.eos_token) for text in texts]
        train(model, rows)
        report = safepad.verify(model, tokenizer, prompts=["What colour is the sky?"])""",
    known_problems="Most servers leave special tokens out of their replies, so it is missed there.",
)
def special_in_output(seen: Generations) -> Verdict | None:
    """Answers hold pad, UNK, BOS or reserved tokens."""
    holding, tokens = [one for one in seen.samples if one.stray_tokens], seen.tokens
    if not holding:
        return None
    counts = Counter(text for one in holding for text in one.stray_tokens)
    commonest = counts.most_common(1)[0][0]
    roles = (one for one in _CAUSES if tokens and getattr(tokens.tokenizer, one) == commonest)
    role = next(roles, "")
    cause, remedy = _CAUSES.get(role, ("It was probably trained on such tokens.", TRAIN_AGAIN))
    message = f"{of_all(seen, holding)} hold {', '.join(map(repr, list(counts)[:4]))}."
    # A pad token here and there does not explain why a sample goes on.
    never_stop = [
        one for one in holding if one.end is not End.STOPPED and one.text.endswith(commonest)
    ]
    pads_for_ever = role == "pad_token" and severity_of(seen, never_stop) == "error"
    if pads_for_ever:
        message += f" {len(never_stop)} of them do not stop."
    explained = ("not-stopping",) if pads_for_ever else ()
    return Verdict(
        severity_of(seen, holding), f"{message} {cause}", Remedy(remedy), explains=explained
    )
