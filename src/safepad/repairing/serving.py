"""Editing a model that is about to be written, so that it stops in every runtime."""

import json
from typing import Any

from safepad.model.protocols import Model, Tokenizer
from safepad.model.runtimes import LLAMA_CPP_NAMES, stops_once_converted
from safepad.model.structure import configured_stops, text_config
from safepad.model.tokens import Tokens, as_ids
from safepad.repairing.change import Change
from safepad.repairing.edits import Edits
from safepad.repairing.open_prompts import stop_appending_eos


def stop_everywhere(
    tokenizer: Tokenizer, model: Model, named: int | None, inherited: list[int]
) -> list[Change]:
    """`named` is the token that the user says ends a turn. `inherited` are more ids to stop at."""
    tokens, edits = Tokens(tokenizer), Edits()
    before = configured_stops(model)
    stops = as_ids([*before, tokens.eos, tokens.template.end_of_turn, *inherited, named])
    if set(stops) != set(before):
        stops = list(dict.fromkeys(stops))
        edits.set(model.generation_config, "eos_token_id", stops, "generation_config")
    if not model.config.is_encoder_decoder:
        edits.changes += stop_appending_eos(tokens)
    turn_ends = as_ids([named, tokens.template.end_of_turn])
    # With no template, the generation config is the only sign of how turns end. The EOS then
    # gives up its place only if llama.cpp also knows it by its name.
    if not turn_ends and tokenizer.eos_token in LLAMA_CPP_NAMES:
        turn_ends = [token for token in stops if token in tokens.added]
    converted = stops_once_converted(tokens, model.config.model_type)
    missed = [token for token in turn_ends if token not in converted]
    if missed and hasattr(tokenizer, "backend_tokenizer"):
        _make_eos(tokens, missed[0], edits)
        if missed[0] not in as_ids(getattr(text_config(model), "eos_token_id", None)):
            edits.set(text_config(model), "eos_token_id", missed[0], "config")
    return edits.changes


def _make_eos(tokens: Tokens, token: int, edits: Edits) -> None:
    """llama.cpp's converter takes its stop token from the tokenizer's EOS alone."""
    tokenizer, old = tokens.tokenizer, tokens.tokenizer.eos_token
    note = "llama.cpp stops at the tokenizer's EOS, and would have run past the end of a turn."
    edits.set(tokenizer, "eos_token", tokens.text(token), "tokenizer", note)
    tokenizer.add_special_tokens({"eos_token": tokenizer.eos_token})
    template: Any = tokenizer.chat_template
    if "eos_token" not in str(template):
        return
    line = f"{{%- set eos_token = {json.dumps(old, ensure_ascii=False)} %}}\n"
    is_named = isinstance(template, dict)
    pinned = {name: line + one for name, one in template.items()} if is_named else line + template
    edits.set(tokenizer, "chat_template", pinned)
    note = "So it renders every conversation as it did before."
    edits.changes.append(Change("eos_token in the chat template", "tokenizer.eos_token", old, note))
