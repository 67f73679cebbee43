"""The signs that a model has finished its answer and is running on."""

import re
from collections import Counter
from collections.abc import Hashable
from itertools import pairwise

#: The names that model families give to tokens that end a turn or a document.
STOP_NAME = re.compile(
    r"[<\[][^<>\[\]\s]*?(end.?of.?(turn|text|sentence|utterance)|(?<![a-z])eo[st](?![a-z])|im_end)"
    r"[^<>\[\]\s]*[>\]]|</s>",
    re.IGNORECASE,
)
#: The names of tokens that no answer should hold.
STRAY_NAME = re.compile(
    r"[<\[]\|?(pad|padding|unk|(reserved|unused)[a-z_]*\d+)\|?[>\]]", re.IGNORECASE
)
#: How reasoning models open their reasoning.
REASONING = re.compile(r"<think>|\[THINK\]|<\|channel\|>analysis")

_USER_LABEL = re.compile(
    r"^(?:#+ ?)?(?:question|q|user|human|instruction|input|prompt|problem):",
    re.IGNORECASE | re.MULTILINE,
)
_FEWEST_WORDS, _FEW_WORDS_SHARE, _NEW_PAIRS_SHARE = 48, 0.35, 0.3
_WINDOW, _SHORTEST_WINDOW, _REPEATED_SHARE = 48, 12, 0.9


def user_labels(prompt: str) -> list[str]:
    r"""The labels with which a plain-text prompt opens the user's turn.

    >>> user_labels("Question: What is 2 + 2?\nAnswer:")
    ['Question:']
    """
    return _USER_LABEL.findall(prompt)


def opens_turn(text: str, headers: list[str]) -> bool:
    r"""Whether one of `headers` comes after the answer has begun.

    >>> opens_turn(" 4\nQuestion:", ["Question:"]), opens_turn("Question: 2 + 2", ["Question:"])
    (True, False)
    """
    return any(header in text.lstrip()[1:] for header in headers)


def says_nothing_new(text: str) -> bool:
    """Whether a long text has used few words, and now only shuffles pairs that it has written.

    >>> says_nothing_new("The hat is red. The door is blue. The hat is blue. " * 8)
    True
    >>> says_nothing_new(", ".join(map(str, range(200))))
    False
    """
    words = re.findall(r"\w+", text.lower())
    if len(words) < _FEWEST_WORDS or len(set(words)) > _FEW_WORDS_SHARE * len(words):
        return False
    pairs, half = list(pairwise(words)), len(words) // 2
    new_pairs = set(pairs[half:]) - set(pairs[:half])
    return len(new_pairs) <= _NEW_PAIRS_SHARE * half


class Repeats:
    """Tells a loop from text that goes on saying new things.

    A sampled loop varies a little each time round, so this counts runs of three tokens. Text
    loops when nearly all of its latest runs have come at least twice before.

    >>> repeats = Repeats()
    >>> for word in "and so on and on".split() * 20:
    ...     repeats.add(word)
    >>> repeats.is_loop()
    True
    """

    def __init__(self) -> None:
        self._run: tuple[Hashable, ...] = ()
        self._counts: Counter[tuple[Hashable, ...]] = Counter()
        self._was_repeated: list[bool] = []

    def add(self, token: Hashable) -> None:
        self._run = (*self._run[-2:], token)
        self._was_repeated.append(self._counts[self._run] >= 2)
        self._counts[self._run] += 1

    def is_loop(self, *, at_limit: bool = False) -> bool:
        """At the token limit no more text will come, so a short text is judged by its last half."""
        window = min(len(self._was_repeated) // 2, _WINDOW) if at_limit else _WINDOW
        latest = self._was_repeated[-window:]
        return window >= _SHORTEST_WINDOW and sum(latest) >= _REPEATED_SHARE * window
