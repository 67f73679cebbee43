"""Finding a token that can become pad, so that none has to be added."""

import re

from safepad.model.tokens import Tokens, as_ids

_PADDING = re.compile(r"^[<\[].*(?<![a-z])pad(ding)?(?![a-z]).*[>\]]$", re.IGNORECASE)
_RESERVED = re.compile(r"^[<\[].*(reserved|unused).*[>\]]$", re.IGNORECASE)
#: The names of tokens that stand for media or for a gap to fill in.
IN_USE = re.compile(r"image|img|video|vision|audio|fim", re.IGNORECASE)


def existing_pad(tokens: Tokens, rows: int) -> int | None:
    """A pad that needs no new row in an embedding of `rows`: a spare token, else EOS."""
    spare = spare_pad(tokens, set(as_ids([tokens.unk, tokens.pad])), below=rows)
    return next((token for token in as_ids([spare, tokens.eos]) if token < rows), None)


def spare_pad(tokens: Tokens, taken: set[int], below: int) -> int | None:
    """A padding or reserved token that neither the text nor the chat template uses."""
    taken = taken | tokens.stops | tokens.template.markers | set(as_ids(tokens.bos))
    template = str(tokens.template_source or "")
    spare = {
        text: token
        for text, token in sorted(tokens.tokenizer.get_vocab().items(), key=lambda one: one[1])
        if text[:1] in "<[" and token < below and token not in taken and not IN_USE.search(text)
    }
    for pattern in (_PADDING, _RESERVED):
        for text, token in spare.items():
            if pattern.match(text) and text not in template:
                return int(token)
    return None
