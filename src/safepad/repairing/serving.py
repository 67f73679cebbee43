"""Editing a model that is about to be written, so that it stops in every runtime."""

import json
from typing import Any

from tokenizers import Tokenizer as Backend

from safepad.core.protocols import Model, Tokenizer
from safepad.model.runtimes import LLAMA_CPP_NAMES, stops_once_converted
from safepad.model.structure import configured_stops
from safepad.model.tokens import Tokens, as_ids
from safepad.repairing.change import Change
from safepad.repairing.edits import Edits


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
    if not model.config.is_encoder_decoder and tokens.adds_eos:
        edits.changes += _leave_prompts_open(tokenizer)
    turn_ends = as_ids([named, tokens.template.end_of_turn])
    # With no template, the generation config is the only sign of how turns end. The EOS then
    # gives up its place only if llama.cpp also knows it by its name.
    if not turn_ends and tokenizer.eos_token in LLAMA_CPP_NAMES:
        turn_ends = [token for token in stops if token in tokens.added]
    converted = stops_once_converted(tokens, model.config.model_type)
    missed = [token for token in turn_ends if token not in converted]
    if missed and hasattr(tokenizer, "backend_tokenizer"):
        _make_eos(tokens, missed[0], edits)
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


def _leave_prompts_open(tokenizer: Tokenizer) -> list[Change]:
    """Stop the tokenizer from appending EOS to every text, and keep the BOS that it adds."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    state = json.loads(backend.to_str()) if backend is not None else {}
    if getattr(tokenizer, "add_eos_token", False):
        tokenizer.add_eos_token = False
    if "add_eos_token" in tokenizer.init_kwargs:
        tokenizer.init_kwargs["add_eos_token"] = False
    if backend is not None and (whole := state["post_processor"]):
        eos = tokenizer.eos_token
        for processor in whole.get("processors", [whole]):
            for pieces in (processor.get("single"), processor.get("pair")):
                if pieces and pieces[-1].get("SpecialToken", {}).get("id") == eos:
                    pieces.pop()
        backend.post_processor = Backend.from_str(json.dumps(state)).post_processor
    if Tokens(tokenizer).adds_eos:
        raise ValueError(
            "its tokenizer appends EOS to every prompt, in a way that cannot be undone"
        )
    note = "Prompts then stay open. To train further, append EOS to the rows yourself."
    return [Change("the tokenizer appends EOS", True, False, note)]
