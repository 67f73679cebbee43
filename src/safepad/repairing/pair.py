"""Making a tokenizer and its model safe under any collator."""

import copy
from functools import partial
from typing import Any

from safepad.model.encoding import added_tokens, id_of, in_vocabulary
from safepad.model.limits import limits_of
from safepad.model.objective import GENERATING
from safepad.model.protocols import Model, Tokenizer
from safepad.model.structure import (
    configured_stops,
    embedding_layers,
    plain_layer,
    task_of,
    text_config,
    unwrap,
)
from safepad.model.tokens import Tokens, as_ids
from safepad.repairing.edits import Change, Edits, editing
from safepad.repairing.embedding import grow_embedding, require_growable, rows_to_grow_to
from safepad.repairing.spare_tokens import spare_pad
from safepad.rows.schema import AUDIO_INPUTS

NEW_PAD, _NEW_EOS = "<|pad|>", "<|endoftext|>"


def repair_tokenizer_and_model(
    tokenizer: Any, model: Model, *, dry_run: bool = False
) -> list[Change]:
    """Raises ValueError, and leaves the pair as it was, where that cannot be done safely."""
    with editing(dry_run) as edits:
        rows = repair_pair(tokenizer, model, edits)
        if rows is not None and not dry_run:
            grow_embedding(unwrap(model), rows)
    return edits.changes


def repair_pair(processing_class: Any, model: Model | None, edits: Edits) -> int | None:
    """Edit the tokens and the configs. Returns the rows that the caller must grow the embedding to.

    After a ValueError, the caller undoes `edits`.
    """
    tokens = Tokens(processing_class, configured_stops(model))
    tokenizer, stops = tokens.tokenizer, []
    generates = not tokens.is_encoder if model is None else task_of(model) in GENERATING
    end_of_turn, eos = tokens.template.end_of_turn, tokens.eos
    if generates:
        if tokens.template.split_marker:
            end_of_turn = special_token(tokenizer, tokens.template.split_marker, edits)
        eos = ensure_eos(tokens, edits)
        stops = as_ids([eos, end_of_turn])
    own_pad = _own_pad(tokens, model, taken=set(as_ids([tokens.unk, eos, end_of_turn])))
    pad = set_role(tokenizer, "pad_token", own_pad, edits)
    if model is None:
        if len(tokenizer) > tokens.size:
            raise ValueError(
                f"The tokenizer needs the new token {tokenizer.decode([tokens.size])!r}, and the "
                "model then needs an embedding row for it. Call repair(tokenizer, model)."
            )
        return None
    rows, needed = limits_of(model).input_rows, None
    # A CTC model has no token embedding, and its head has a row for the blank.
    if task_of(model) != "ctc" or len(tokenizer) > tokens.size:
        needed = rows_to_grow_to(tokenizer, rows, [pad, *stops])
    if needed is not None:
        require_growable(model, needed)
        edits.changes.append(Change("embedding rows", rows, needed))
    set_pad_ids(unwrap(model), pad, edits)
    embedding = plain_layer(embedding_layers(unwrap(model))[0])
    if getattr(embedding, "padding_idx", None) is not None:  # Its row gets no gradient.
        edits.set(embedding, "padding_idx", pad, "embedding")
    if stops:
        set_stop_ids(unwrap(model), stops, tokens.size, edits)
    return needed


def ensure_eos(tokens: Tokens, edits: Edits) -> int:
    if tokens.eos is not None:
        return tokens.eos
    known = [tokens.text(token) for token in sorted(tokens.configured & tokens.added)]
    text = tokens.tokenizer.eos_token or next(iter(known), None) or _NEW_EOS
    return set_role(tokens.tokenizer, "eos_token", text, edits)


def set_stop_ids(model: Model, stops: list[int], vocabulary: int, edits: Edits) -> None:
    """`stops` starts with the tokenizer's EOS."""
    config, generation = text_config(model), getattr(model, "generation_config", None)
    if stops[0] not in as_ids(getattr(config, "eos_token_id", None)):
        edits.set(config, "eos_token_id", stops[0], "config")
    if generation is not None:
        before = as_ids(generation.eos_token_id)
        # An id past the tokenizer is a default of the config's class, and may now be pad.
        after = list(dict.fromkeys([*(token for token in before if token < vocabulary), *stops]))
        if set(after) != set(before):
            value = after if len(after) > 1 else after[0]
            edits.set(generation, "eos_token_id", value, "generation_config")


def set_role(tokenizer: Tokenizer, role: str, text: str, edits: Edits, note: str = "") -> int:
    """Make `text` the tokenizer's "pad_token" or "eos_token". Returns its id."""
    token = id_of(tokenizer, text)
    if token is None or getattr(tokenizer, role) != text:
        token = special_token(tokenizer, text, edits)
        edits.set(tokenizer, role, text, "tokenizer", note)
    return token


def special_token(tokenizer: Tokenizer, text: str, edits: Edits) -> int:
    """The id of `text`, which is made a special token, and is added if it is no token yet."""
    token, size = id_of(tokenizer, text), len(tokenizer)
    if token is not None and added_tokens(tokenizer).get(token):
        return token
    if token is None:
        if max(tokenizer.get_vocab().values()) >= size:
            raise ValueError(
                "The tokenizer's ids have gaps, so a new token could take an id that is in use. "
                "Set tokenizer.pad_token to a token that the text never has."
            )
        edits.changes.append(Change(f"token {size}", None, text))
    edits.on_undo(partial(_put_back, tokenizer, copy.deepcopy(vars(tokenizer))))
    tokenizer.add_tokens([text], special_tokens=True)
    return size if token is None else token


def _put_back(tokenizer: Tokenizer, state: dict[str, Any]) -> None:
    """A tokenizer has no way to remove a token."""
    vars(tokenizer).clear()
    vars(tokenizer).update(state)


def _own_pad(tokens: Tokens, model: Model | None, taken: set[int]) -> str:
    """A token that stands for nothing but padding. It may have to be added."""
    tokenizer, named = tokens.tokenizer, tokens.tokenizer.pad_token
    if not limits_of(model).padding_takes_positions:  # RoBERTa counts positions from its pad id.
        return str(tokens.text(text_config(unwrap(model)).pad_token_id))
    is_token = in_vocabulary(tokenizer, named)
    # A speech model's pad has a job: it is CTC's blank, and Whisper reads every id past its
    # vocabulary as a timestamp.
    is_speech_model = getattr(unwrap(model), "main_input_name", None) in AUDIO_INPUTS
    if is_token and (id_of(tokenizer, named) not in taken or is_speech_model):
        return str(named)
    if (spare := spare_pad(tokens, taken, below=tokens.size)) is not None:
        return str(tokens.text(spare))
    if tokens.is_fixed and tokens.unk is not None:  # No text becomes its UNK.
        return str(named if is_token else tokens.text(tokens.unk))
    return named if named and not is_token else NEW_PAD


def set_pad_ids(model: Model, pad: int, edits: Edits) -> None:
    config, name = text_config(model), "config"
    if config is not model.config and getattr(model.config, "pad_token_id", None) is not None:
        edits.set(model.config, "pad_token_id", pad, "config")
        name = "config.text_config"
    edits.set(config, "pad_token_id", pad, name)
    if (generation := getattr(model, "generation_config", None)) is not None:
        edits.set(generation, "pad_token_id", pad, "generation_config")
