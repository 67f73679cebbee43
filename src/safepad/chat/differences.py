"""A breach as two lines: what is trained, above what is served."""

import re

from safepad.chat.breaches import Breach
from safepad.chat.frame import ATOM, shared_start
from safepad.chat.spelling import TAG, shared_length
from safepad.model.encoding import encode
from safepad.model.tokens import Tokens

_BEFORE, _MARKED, _AFTER = 36, 60, 20


def sides(breach: Breach) -> tuple[str, str]:
    """The trained and the served text, each with what differs marked »like this«."""
    row, place = breach.row, breach.place
    trained, served = row.text[place : place + 2000], (breach.served or "")[:2000]
    if trained.startswith(served) or served.startswith(trained):
        return _as_tokens(breach)
    one, other = marked(row.text[:place], trained, served)
    return _readable(one, row.tokens), _readable(other, row.tokens)


def marked(before: str, trained: str, served: str) -> tuple[str, str]:
    """Two ways in which `before` goes on, each with its first difference marked.

    >>> marked("Hi", "<a>bot:<b>", "<a>model:<b>")
    ('Hi<a>»bot«:<b>', 'Hi<a>»model«:<b>')
    """
    shared = shared_start([trained, served])
    before += shared
    before = before if len(before) <= _BEFORE else "… " + before[-_BEFORE:]
    trained, served = trained[len(shared) :], served[len(shared) :]
    # The two agree again from the first tag that both have, and in what leads up to that tag.
    tag = next((one for one in TAG.findall(served) if one in trained[: 4 * _MARKED]), None)
    if tag is None:
        theirs = ATOM.findall(served)
        mine = ATOM.findall(trained)[: max(len(theirs), 1)]
    else:
        mine, theirs = (ATOM.findall(side.partition(tag)[0]) for side in (trained, served))
    same = shared_length(mine[::-1], theirs[::-1])

    def line(side: str, atoms: list[str]) -> str:
        differing = "".join(atoms[: len(atoms) - same])
        return f"{before}»{_short(differing, _MARKED)}«{_short(side[len(differing) :], _AFTER)}"

    return line(trained, mine), line(served, theirs)


def _as_tokens(breach: Breach) -> tuple[str, str]:
    """The same text in other tokens."""
    row, tokens, pieces = breach.row, breach.row.tokens, breach.row.frame.pieces
    begin = row.token_at(breach.place)
    ids = row.ids[begin : begin + 24]
    again = encode(tokens.tokenizer, tokens.decode(ids))
    if again == ids:  # A server's prompt ends inside one of the row's tokens.
        again = encode(tokens.tokenizer, _readable(breach.served or "", tokens))
    one, other = (
        _readable("|".join(pieces[t] for t in side[:12]), tokens) for side in (ids, again)
    )
    return f"… {one} …", f"… {other} …"


def _short(text: str, length: int) -> str:
    return text if len(text) <= length else text[:length] + " …"


def _readable(spelt: str, tokens: Tokens) -> str:
    """Byte-level vocabularies write each byte beyond ASCII as a letter of its own."""

    def decoded(found: re.Match[str]) -> str:
        text: str = tokens.tokenizer.convert_tokens_to_string([found[0]])
        return found[0] if "\ufffd" in text else text

    return re.sub(r"[\xc2-\xf4][\xa1-\u0143]*[\xa1-\xaa\xac-\xba\xbc-\u0143]", decoded, spelt)
