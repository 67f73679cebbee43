"""Cures that edit a trainer's tokenizer and configs: pad, EOS and the padding side."""

from dataclasses import replace
from functools import partial

from safepad.checks.reach import can_grow_embedding, known_eos, needs_new_rows
from safepad.model.structure import is_transformers_model, text_config
from safepad.model.tokens import as_ids
from safepad.read.stop_tokens import knows_generation
from safepad.read.upstream.copies import pad_id_holders
from safepad.repairing.attempt import Attempt
from safepad.repairing.edits import Edits
from safepad.repairing.embedding import grow_embedding
from safepad.repairing.pair import repair_pair
from safepad.repairing.spare_tokens import existing_pad

_PAD_IS_EOS = "No embedding row is added. Pad = EOS is safe while padding is masked by position."


def set_special_tokens(attempt: Attempt) -> None:
    """Use tokens that the model has rows for. Add rows only where no such token will do."""
    evidence, edits = attempt.evidence, attempt.edits
    tokens, tokenizer = evidence.tokens, evidence.tokens.tokenizer
    rows = evidence.limits.input_rows or tokens.size
    fault = attempt.fault.finding.code
    if fault == "eos-missing":
        if (known := known_eos(evidence)) is not None:
            edits.set(tokenizer, "eos_token", tokens.text(known), "tokenizer")
        else:
            _repair_with_new_rows(attempt)
        return
    pad = existing_pad(tokens, rows)
    if pad is None or (fault == "id-out-of-range" and needs_new_rows(evidence)):
        _repair_with_new_rows(attempt)
        return
    _set_pad(attempt, pad, _PAD_IS_EOS if pad == tokens.eos else "")
    if tokens.pad is not None and tokens.pad >= rows:  # Rows may have been padded with it already.
        attempt.corrections = replace(attempt.corrections, replaced_pad=(tokens.pad, pad))


def set_pooling_pad(attempt: Attempt) -> None:
    occurrences, tokens = attempt.fault.verdict.occurrences, attempt.evidence.tokens
    for pad in as_ids([occurrences[0].token if occurrences else tokens.pad]):
        _set_pad(attempt, pad)


def pad_prompts_left(attempt: Attempt) -> None:
    edits, note = attempt.edits, "Training batches are padded on the left too."
    edits.set(attempt.evidence.tokens.tokenizer, "padding_side", "left", "tokenizer", note)
    if getattr(attempt.user_collator, "padding_side", None) is not None:
        edits.set(attempt.user_collator, "padding_side", "left", "data_collator")


def _set_pad(attempt: Attempt, pad: int, note: str = "") -> None:
    evidence, edits = attempt.evidence, attempt.edits
    tokens, model = evidence.tokens, evidence.model
    edits.set(tokens.tokenizer, "pad_token", tokens.text(pad), "tokenizer", note)
    if is_transformers_model(model):
        edits.set(text_config(model), "pad_token_id", pad, "config")
        if knows_generation(evidence):
            edits.set(model.generation_config, "pad_token_id", pad, "generation_config")
    for holder in pad_id_holders(attempt.trainer, attempt.user_collator, tokens.pad):
        edits.set(holder, "pad_token_id", pad)


def _repair_with_new_rows(attempt: Attempt) -> None:
    """Do what `repair(tokenizer, model)` does, unless another part of the run would miss it."""
    evidence, edits = attempt.evidence, Edits()
    try:
        rows = repair_pair(evidence.run.tokenizer, evidence.run.model, edits)
    except ValueError:  # The embedding cannot grow. The finding stays, with its other remedy.
        return edits.undo()
    if rows is not None and not can_grow_embedding(evidence):
        return edits.undo()
    attempt.edits.on_undo(edits.undo)
    attempt.edits.changes += edits.changes
    if rows is not None and evidence.limits.input_rows is not None:
        edits.on_undo(partial(grow_embedding, evidence.model, evidence.limits.input_rows))
        grow_embedding(evidence.model, rows)
