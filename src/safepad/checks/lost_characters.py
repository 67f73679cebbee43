"""Whether the text of conversations survives encoding and decoding."""

from __future__ import annotations

import unicodedata
from typing import TYPE_CHECKING

from safepad.chat.conversations import conversations_of
from safepad.checks.registry import Reads, Verdict, rule
from safepad.model.encoding import encode_all
from safepad.read.text import text_in
from safepad.report.remedy import Remedy
from safepad.rows.facts import Fact

if TYPE_CHECKING:
    from safepad.read.evidence import Evidence
    from safepad.read.split import Split


@rule("tokenizer-mismatch", Reads.ROWS)
def characters_vanish(evidence: Evidence, split: Split) -> Verdict | None:
    """`unk-heavy` speaks of those that become the unknown token. These leave no trace at all."""
    tokens, index = evidence.tokens, [row.index for row in split.occurrences(Fact.ROW)]
    conversations = conversations_of(split, index) if tokens.has_template else []
    texts = [(one.index, set(text_in(one.messages))) for one in conversations]
    seen = sorted(
        one
        for one in set().union(*(characters for _, characters in texts))
        if one == "\n" or unicodedata.category(one)[0] in "LNPS"
    )
    if not seen or not evidence.generates:
        return None
    encoded = encode_all(tokens.tokenizer, [f"a{one}a" for one in seen], specials=False)
    lost = [
        one
        for one, ids in zip(seen, encoded, strict=True)
        if tokens.unk not in ids and tokens.decode(ids).strip(" ") in ("aa", "a a")
    ]
    if not lost:
        return None
    rows = {number for number, characters in texts if not characters.isdisjoint(lost)}
    count = split.count_of(sorted(rows), len({number for number, _ in texts}))
    return Verdict(
        "warning",
        f"{count} hold characters that the tokenizer leaves out, such as "
        f"{', '.join(map(repr, lost[:8]))}. The model cannot read or write them.",
        Remedy("choose a model whose tokenizer keeps them, or replace them in the data"),
        count,
    )
