"""Deciding which settings of a saved model must change, so that it stops in every runtime.

The edits are made to the loaded tokenizer and to a model with no weights, and only their list
reaches the files. The model is trained already, so a setting that does no harm stays as it is.
"""

from pathlib import Path

from tokenizers.processors import TemplateProcessing

from safepad.checks.ties import says_tied
from safepad.model.encoding import id_of
from safepad.model.limits import limits_of
from safepad.model.objective import GENERATING
from safepad.model.protocols import Model, Tokenizer
from safepad.model.structure import configured_stops, stop_in_place_of_eos, task_of, text_config
from safepad.model.tokens import Tokens, as_ids
from safepad.repairing.edits import Change, Edits
from safepad.repairing.embedding import rows_to_grow_to
from safepad.repairing.fixing.adapters import UNTIED, head_settings, resized
from safepad.repairing.fixing.patching import (
    EOS_IN_TEMPLATE,
    backend_faults,
    list_added_tokens,
    patch_configs,
    patch_tokenizer,
)
from safepad.repairing.fixing.weights import resize_tensors
from safepad.repairing.pair import NEW_PAD, ensure_eos, set_role, set_stop_ids
from safepad.repairing.spare_tokens import existing_pad
from safepad.saved.checkpoint import OWN_BASE, Checkpoint
from safepad.saved.runtimes import LLAMA_CPP_NAMES, stops_once_converted
from safepad.saved.saved_files import INPUT_LAYERS, OUTPUT_LAYERS, embeddings_differ, has_weights
from safepad.saved.weightless import skeleton


def repair_settings(
    saved: Checkpoint, tokenizer: Tokenizer, named: int | None, inherited: list[int]
) -> list[Change]:
    """Patch the folder `saved`. An adapter stops and pools as its base model's configs say.

    `named` is the token that the user says ends a turn. `inherited` are more ids to stop at.
    """
    model, edits = skeleton(saved), Edits()
    folders = [Path(saved.name), *([Path(saved.name, OWN_BASE)] if saved.adapter else [])]
    # The skeleton was built without this id if it lies past the embedding.
    text_config(model).pad_token_id = getattr(saved.config.get_text_config(), "pad_token_id", None)
    edits.changes += backend_faults(folders[0], tokenizer)
    if task_of(model) in GENERATING:
        _stop_everywhere(tokenizer, model, named, inherited, edits)
    _settle_pad(tokenizer, model, edits)
    changes = edits.changes + head_settings(saved)
    if says_tied(model) and embeddings_differ(saved.base):
        changes.append(UNTIED)
    changes += _fit_embedding(saved, tokenizer, model, list(filter(has_weights, folders)))
    for folder in folders:
        patch_configs(folder, changes, saved.generation_config)
        patch_tokenizer(folder, changes, tokenizer)
        listed = list_added_tokens(folder, tokenizer)
    return changes + listed


def _fit_embedding(
    saved: Checkpoint, tokenizer: Tokenizer, model: Model, folders: list[Path]
) -> list[Change]:
    """Give the saved embedding as many rows as the adapter has, and one for each token."""
    rows = limits_of(model).input_rows
    if rows is None:
        return []
    stored_rows = saved.config.get_text_config().vocab_size if saved.adapter_rows() else rows
    # More rows would not fit an adapter that holds the embedding, or a part of it.
    if not saved.adapter_keys((*INPUT_LAYERS, *OUTPUT_LAYERS)):
        rows = rows_to_grow_to(tokenizer, rows, as_ids(tokenizer.pad_token_id)) or rows
    if rows == stored_rows:
        return []
    text_config(model).pad_token_id = None
    model.resize_token_embeddings(rows, mean_resizing=False)
    for folder in folders:
        resize_tensors(folder, model, stored_rows, rows)
    return resized(stored_rows, rows)


def _stop_everywhere(
    tokenizer: Tokenizer, model: Model, named: int | None, inherited: list[int], edits: Edits
) -> None:
    if stop_in_place_of_eos(text_config(model), tokenizer):
        return
    ensure_eos(Tokens(tokenizer, configured_stops(model)), edits)
    tokens = Tokens(tokenizer, configured_stops(model))
    if not model.config.is_encoder_decoder:
        _stop_appending_eos(tokens, edits)
    has_turns = tokens.template.end_of_turn is not None
    turn_ends = as_ids([named, tokens.reply_end if has_turns else None])
    stops = as_ids([tokens.eos, *turn_ends, *inherited])
    # With no template, the generation config is the only sign of how turns end. The EOS then
    # gives up its place only if llama.cpp also knows it by its name.
    if not turn_ends and tokenizer.eos_token in LLAMA_CPP_NAMES:
        turn_ends = [one for one in [*configured_stops(model), *stops] if one in tokens.added]
    converted = stops_once_converted(tokens, model.config.model_type)
    missed = [token for token in turn_ends if token not in converted]
    if missed and hasattr(tokenizer, "backend_tokenizer"):
        _make_eos(tokens, missed[0], edits)
        stops.insert(0, missed[0])
    set_stop_ids(model, stops, tokens.size, edits)


def _settle_pad(tokenizer: Tokenizer, model: Model, edits: Edits) -> None:
    """Give the tokenizer a pad token if it has none, and mend the ids that name a wrong one."""
    tokens, limits, config = Tokens(tokenizer), limits_of(model), text_config(model)
    rows, stated = limits.input_rows or tokens.size, getattr(config, "pad_token_id", None)
    generates = task_of(model) in GENERATING
    pad = id_of(tokenizer, tokenizer.pad_token)
    if not limits.padding_takes_positions or (pad is None and limits.pools_by_pad):
        pad = stated  # The model was trained to count positions from it, or to pool by it.
    if pad is None:
        pad = existing_pad(tokens, rows)
        # A classifier pools the last token that is not pad, so that must not be one that ends rows.
        if pad == tokens.eos and not generates and (tokens.adds_eos or tokens.has_template):
            pad = None
    if not tokens.is_fixed:
        text = None if pad is None else tokens.text(pad)
        pad = set_role(tokenizer, "pad_token", text or NEW_PAD, edits)
    if limits.pools_by_pad:
        edits.set(config, "pad_token_id", pad, "config")
    for name in ("config", "generation_config"):
        holder = config if name == "config" else getattr(model, name, None)
        if not all(one < rows for one in as_ids(getattr(holder, "pad_token_id", None))):
            edits.set(holder, "pad_token_id", pad, name, "It lay past the embedding.")


def _make_eos(tokens: Tokens, token: int, edits: Edits) -> None:
    """llama.cpp's converter takes its stop token from the tokenizer's EOS alone."""
    tokenizer, old = tokens.tokenizer, tokens.tokenizer.eos_token
    note = "llama.cpp stops at the tokenizer's EOS, and would have run past the end of a turn."
    set_role(tokenizer, "eos_token", str(tokens.text(token)), edits, note)
    if "eos_token" in str(tokenizer.chat_template):
        note = "So it renders every conversation as it did before."
        edits.changes.append(Change(EOS_IN_TEMPLATE, "tokenizer.eos_token", old, note))


def _stop_appending_eos(tokens: Tokens, edits: Edits) -> None:
    if not tokens.adds_eos:
        return
    bos = [(tokens.text(one), one) for one in as_ids(tokens.bos) if tokens.adds_bos]
    if backend := getattr(tokens.tokenizer, "backend_tokenizer", None):
        start = [text for text, _ in bos]
        backend.post_processor = TemplateProcessing(
            single=[*start, "$A"], pair=[*start, "$A", *start, "$B:1"], special_tokens=bos
        )
    edits.changes.append(Change("tokenizer.add_eos_token", True, False))
