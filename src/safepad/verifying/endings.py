"""How an answer ends, told token by token. A model's answers and a server's are judged alike."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from enum import Enum, auto
from itertools import pairwise
from typing import NamedTuple

from safepad.verifying.generations import End, Generation

#: The names of tokens that no answer should hold.
STRAY_NAME = re.compile(r"(?i:[<\[]\|?(?:pad|padding|unk|(?:reserved|unused)[a-z_]*\d+)\|?[>\]])")
#: How reasoning models open their reasoning.
REASONING = re.compile(r"<think>|\[THINK\]|<\|channel\|>analysis")
#: The labels with which a plain-text prompt opens the user's turn.
USER_LABEL = re.compile(
    r"(?im)^(?:#+ ?)?(?:question|q|user|human|instruction|input|prompt|problem):"
)
#: Headers and stop strings are looked for in this many of the latest tokens.
_TAIL = 24
_FEWEST_WORDS, _FEW_WORDS_SHARE, _NEW_PAIRS_SHARE = 48, 0.35, 0.3
_WINDOW, _SHORTEST_WINDOW, _REPEATED_SHARE = 48, 12, 0.9


class TokenKind(Enum):
    WORD = auto()
    BLANK = auto()
    #: Generation stops here.
    STOP = auto()
    #: It ends a turn, but generation does not stop at it.
    TURN_END = auto()
    #: The special token with which the chat template opens a user's turn.
    HEADER = auto()
    #: Any other special token.
    MARKER = auto()


class Token(NamedTuple):
    kind: TokenKind
    #: Its name in the vocabulary, or what a server shows of it, which may be nothing.
    text: str
    id: int | None = None
    #: It is pad, UNK, BOS or reserved.
    is_stray: bool = False


class Draft:
    r"""One sample as it is written. `end` is None until it is known.

    >>> answer = Draft("Q: 2 + 2?\nA:", ["Q:"], lambda tokens: "".join(t.text for t in tokens))
    >>> for text in (" 4", "\nQ", ":"):
    ...     answer.add(Token(TokenKind.WORD, text))
    >>> answer.end
    <End.NEXT_TURN: 'invented the next turn'>
    """

    def __init__(
        self,
        prompt: str,
        headers: Collection[str],
        decode: Callable[[Sequence[Token]], str],
        stop_strings: Collection[str] = (),
    ) -> None:
        self.prompt, self._headers, self._decode = prompt, headers, decode
        self._stop_strings = stop_strings
        self.end: End | None = None
        self.tokens: list[Token] = []
        self._turn_end: Token | None = None
        self._has_words = False
        self._runs: Counter[tuple[Token, ...]] = Counter()
        self._was_repeated: list[bool] = []

    def add(self, token: Token) -> None:
        self.tokens.append(token)
        run = tuple(self.tokens[-3:])
        self._was_repeated.append(self._runs[run] >= 2)
        self._runs[run] += 1
        self.end = self._end_at(token)

    def _end_at(self, token: Token) -> End | None:
        if token.kind is TokenKind.STOP:
            self._turn_end = token
            return End.STOPPED
        # Phi-3 writes its end-of-turn token, a newline and EOS. That has not run on.
        if self._turn_end is not None and token.kind not in (TokenKind.BLANK, TokenKind.TURN_END):
            return End.PASSED_STOP
        if token.kind is TokenKind.TURN_END:
            self._turn_end = self._turn_end or token
        self._has_words |= token.kind is TokenKind.WORD
        tail = self._decode(self.tokens[-_TAIL:])
        if any(string in tail for string in self._stop_strings):
            return End.STOPPED
        # gpt-oss closes its reasoning with a marker, and then rightly opens another message.
        is_header = token.kind is TokenKind.HEADER and self._has_words
        if is_header and self.tokens[-2].kind in (TokenKind.WORD, TokenKind.BLANK):
            return End.NEXT_TURN
        has_header = any(header in tail.lstrip()[1:] for header in self._headers)
        return End.NEXT_TURN if has_header else None

    def loops(self, window: int = _WINDOW) -> bool:
        """A sampled loop varies a little each time round, so this counts runs of three tokens.

        Text loops when nearly all of its latest runs have come at least twice before.
        """
        repeats = sum(self._was_repeated[-window:])
        return window >= _SHORTEST_WINDOW and repeats >= _REPEATED_SHARE * window

    def cut(self) -> None:
        """No more text will come, so a short text is judged by its last half."""
        if self._turn_end is not None:
            self.end = End.PASSED_STOP
        elif self.loops(min(len(self.tokens) // 2, _WINDOW)):
            self.end = End.LOOP
        else:
            self.end = End.LOOP if _says_nothing_new(self._decode(self.tokens)) else End.LIMIT

    def result(self) -> Generation:
        end, stop = self.end or End.LIMIT, self._turn_end
        # The next turn may rightly open on BOS.
        written = self.tokens[:-1] if end in (End.NEXT_TURN, End.PASSED_STOP) else self.tokens
        strays = tuple(dict.fromkeys(token.text for token in written if token.is_stray))
        return Generation(
            self.prompt,
            self._decode(self.tokens),
            end,
            len(self.tokens),
            is_empty=end is End.STOPPED and not self._has_words and not strays,
            stop_id=stop.id if stop else None,
            stop_text=stop.text or None if stop else None,
            stray_tokens=strays,
        )


def _says_nothing_new(text: str) -> bool:
    """Whether a long text has used few words, and now only shuffles pairs that it has written.

    >>> _says_nothing_new("The hat is red. The door is blue. The hat is blue. " * 8)
    True
    >>> _says_nothing_new(", ".join(map(str, range(200))))
    False
    """
    words = re.findall(r"\w+", text.lower())
    if len(words) < _FEWEST_WORDS or len(set(words)) > _FEW_WORDS_SHARE * len(words):
        return False
    pairs, half = list(pairwise(words)), len(words) // 2
    new_pairs = set(pairs[half:]) - set(pairs[:half])
    return len(new_pairs) <= _NEW_PAIRS_SHARE * half
