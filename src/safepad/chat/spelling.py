"""Token ids written out piece by piece, so that text can be searched for and its tokens found."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

from safepad.model.encoding import encode
from safepad.model.tokens import Tokens

#: How byte-level and SentencePiece vocabularies write whitespace.
_WHITESPACE = str.maketrans("ĠĊĉč▁", " \n\t\r ")
TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{3,30}\]")


class Pieces(dict[int, str]):
    """The vocabulary's piece for each id. Decoding would not do: it adds and drops spaces."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens

    def __missing__(self, token: int) -> str:
        piece = self._tokens.text(token) or "\0"
        self[token] = piece.replace("<0x0A>", "\n").translate(_WHITESPACE)
        return self[token]


class Spelling:
    """Ids with their pieces joined. A place counts characters, and a position counts tokens."""

    def __init__(self, ids: list[int], pieces: Pieces) -> None:
        spelt = list(map(pieces.__getitem__, ids))
        self.ids = ids
        self.text = "".join(spelt)
        #: The place at which each token starts, and then the end of the text.
        self.places = list(accumulate(map(len, spelt), initial=0))

    def token_at(self, place: int) -> int:
        """The position of the token that holds this place."""
        return bisect_right(self.places, place) - 1

    def token_from(self, place: int) -> int:
        """The position of the first token that starts at this place or later."""
        return bisect_left(self.places, place)

    def splits_at(self, place: int) -> bool:
        return self.token_at(place) == self.token_from(place)


def encoded_again(ids: list[int], tokens: Tokens, pieces: Pieces) -> list[int]:
    """The ids that the text of `ids` encodes to. `ids` themselves where that cannot be told."""
    text, markers = tokens.decode(ids), [token for token in ids if token in tokens.added]
    for attempt in range(2):
        if attempt:  # Older SentencePiece tokenizers put a space after each marker themselves.
            for name in filter(None, map(tokens.text, set(markers))):
                text = text.replace(f"{name} ", name)
        again = encode(tokens.tokenizer, text)
        if again == ids:
            break
        # Mistral's own tokenizer reads a marker in a text as letters.
        keeps_markers = sum(token in tokens.added for token in again) >= len(markers)
        if keeps_markers and Spelling(again, pieces).text == Spelling(ids, pieces).text:
            return again
    return ids


def shared_length(*sequences: Sequence[object]) -> int:
    """How many items all of them start with.

    >>> shared_length([1, 2, 3], [1, 2, 4, 5]), shared_length("ab", "abc")
    (2, 2)
    """
    length = min(map(len, sequences))
    if all(one[:length] == sequences[0][:length] for one in sequences[1:]):
        return length
    return next(at for at, items in enumerate(zip(*sequences, strict=False)) if len(set(items)) > 1)
