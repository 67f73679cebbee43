"""A tokenizer whose ids mean other words to a model of the run, or to the tokenizer itself."""

import unicodedata
from collections.abc import Sequence

from safepad.chat.conversations import conversations_of
from safepad.checks.registry import Reads, Topic, Verdict, check, rule
from safepad.checks.remedies import OWN_TOKENIZER, Remedy
from safepad.model.encoding import encode, encode_all
from safepad.model.limits import limits_of
from safepad.model.protocols import Model
from safepad.model.structure import special_ids, unwrap
from safepad.model.tokens import Tokens
from safepad.read.evidence import Evidence
from safepad.read.split import Split
from safepad.read.text import text_in
from safepad.report.errors import Unavailable
from safepad.rows.facts import Fact

#: A vocabulary up to this size is read whole. Such ones are often written by hand.
_SMALL_VOCABULARY = 5000


@check(
    Reads.RUN,
    topic=Topic.MODEL,
    level="warning",
    harm="""Every id means another word to the model than to the tokenizer, so what it learned in
        pretraining is lost. Trainer hides the sign of it by overwriting the config's ids. A
        tokenizer can also disagree with itself: where two tokens share an id, one of them is
        decoded as the other.""",
    bad="""
        model.resize_token_embeddings(len(tokenizer) + 1000)
        model.config.eos_token_id = len(tokenizer) + 999""",
    good="model.resize_token_embeddings(len(tokenizer) + 1000)",
    known_problems="""Another model's tokenizer is missed if it has the same size and special ids.
        In a vocabulary of over 5,000 tokens, only the special tokens are checked for shared
        ids.""",
)
def tokenizer_mismatch(evidence: Evidence) -> Verdict | None:
    """A model of the run was made for another tokenizer, or the tokenizer disagrees with itself."""
    if evidence.task == "ctc" and evidence.run.model is not None:
        return _other_blank(evidence)
    rows = evidence.limits.input_rows
    if rows is None:
        raise Unavailable("no model with a token embedding was given")
    ids = evidence.run.settings.original_ids or special_ids(evidence.model)
    if seen := _sign_of_another_tokenizer(evidence.tokens, "model", evidence.model, rows, ids):
        return Verdict(
            "warning",
            f"{seen} This looks like another model's tokenizer, whose ids mean other words.",
            Remedy(OWN_TOKENIZER),
            explains=("stop-not-configured", "token-untrained"),
        )
    for role, model in evidence.run.other_models:
        rows, name = limits_of(model).input_rows, f"{role} model"
        if role == "reward" or rows is None:  # A reward model may have a tokenizer of its own.
            continue
        ids = special_ids(model)
        if seen := _sign_of_another_tokenizer(evidence.tokens, name, unwrap(model), rows, ids):
            return Verdict(
                "warning",
                f"{seen} It is given this tokenizer's ids, which mean other words to it.",
                Remedy(f"use a {name} that has the same tokenizer as the model that is trained"),
            )
    return None


def _sign_of_another_tokenizer(
    tokens: Tokens, name: str, model: Model, rows: int, configured: Sequence[int]
) -> str | None:
    ids = [token for token in configured if 0 <= token < rows]
    sizes = f"The tokenizer has {tokens.size:,} tokens, and the {name} {rows:,} embedding rows."
    foreign = [token for token in ids if token >= tokens.size]
    # A config that was made from scratch keeps its class's default ids, which prove nothing.
    if tokens.special.isdisjoint(ids) and model.name_or_path and rows != tokens.size:
        foreign += ids
    if foreign:
        return f"{sizes} Its config names id {foreign[0]}, which is no special token here."
    return sizes if tokens.size - len(tokens.added) > rows else None


def _other_blank(evidence: Evidence) -> Verdict | None:
    tokens, blank = evidence.tokens, evidence.model.config.pad_token_id
    if blank is None or tokens.pad in (None, blank) or evidence.run.settings.will_align_ids:
        return None
    assert tokens.pad is not None
    return Verdict(
        "warning",
        f"The CTC loss takes config.pad_token_id, {tokens.name(blank)}, as its blank, but the "
        f"tokenizer drops {tokens.name(tokens.pad)} when it decodes. Transcripts will be full of "
        "the model's blank.",
        Remedy("model.config.pad_token_id = tokenizer.pad_token_id"),
    )


@rule("tokenizer-mismatch", Reads.RUN)
def tokenizer_disagrees_with_itself(evidence: Evidence) -> Verdict | None:
    tokens, tokenizer = evidence.tokens, evidence.tokens.tokenizer
    if tokens.size <= _SMALL_VOCABULARY:
        vocabulary = tokenizer.get_vocab()
    else:
        special = getattr(tokenizer, "all_special_tokens", ())  # Mistral's own may lack it.
        named = {text: tokenizer.convert_tokens_to_ids(text) for text in special}
        # A text that is no token resolves to UNK, which other findings report.
        vocabulary = {
            text: token for text, token in named.items() if token not in (None, tokens.unk)
        }
    for text, token in vocabulary.items():
        other = tokenizer.convert_ids_to_tokens(token)
        if other != text and tokenizer.convert_tokens_to_ids(other) == token:
            return Verdict(
                "warning",
                f"The tokenizer gives {text!r} and {other!r} the same id, {token}. The model "
                f"cannot tell them apart, and both are decoded as {other!r}.",
                Remedy("build the vocabulary again with one id for each token, and tokenize again"),
            )
    stale = set(encode(tokenizer, "", specials=True)) - tokens.special
    return _stale_post_processor(tokens, min(stale)) if stale else None


def _stale_post_processor(tokens: Tokens, token: int) -> Verdict | None:
    """A post-processor holds ids of its own, which do not follow a change of the vocabulary."""
    if not hasattr(tokens.tokenizer, "backend_tokenizer"):
        return None
    encoding = tokens.tokenizer.backend_tokenizer.encode("")
    meant = dict(zip(encoding.ids, encoding.tokens, strict=True)).get(token)
    if meant is None or meant == tokens.text(token):
        return None
    return Verdict(
        "warning",
        f"The tokenizer adds {meant!r} to each text as id {token}, but in its vocabulary that is "
        f"{tokens.name(token)}. The model is trained on the wrong token.",
        Remedy("build the tokenizer's post_processor again with the ids that its tokens now have"),
        explains=("bos-missing", "stop-absent", "stop-truncated"),
    )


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
