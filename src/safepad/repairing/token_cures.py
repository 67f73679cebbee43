"""Cures that edit a trainer's tokenizer and configs: pad, EOS and the padding side."""

import copy
from functools import partial
from typing import Any

from safepad.checks.reach import can_grow_embedding, known_eos, needs_new_rows
from safepad.model.protocols import Tokenizer
from safepad.model.structure import configured_stops, is_transformers_model, text_config
from safepad.model.tokens import Tokens, as_ids
from safepad.read.stop_tokens import knows_generation
from safepad.read.upstream.copies import pad_id_holders
from safepad.repairing.embedding import grow_embedding
from safepad.repairing.pair import PairPlan
from safepad.repairing.spare_tokens import spare_pad
from safepad.repairing.treatment import Treatment

_PAD_IS_EOS = "No embedding row is added. Pad = EOS is safe while padding is masked by position."


def set_special_tokens(treatment: Treatment) -> None:
    """Use tokens that the model has rows for. Add rows only where no such token will do."""
    evidence, edits = treatment.evidence, treatment.edits
    tokens, tokenizer = evidence.tokens, evidence.tokens.tokenizer
    rows = evidence.limits.input_rows or tokens.size
    fault = treatment.fault.finding.code
    if fault == "eos-missing":
        if (known := known_eos(evidence)) is not None:
            edits.set(tokenizer, "eos_token", tokens.text(known), "tokenizer")
        else:
            _repair_with_new_rows(treatment)
        return
    eos = tokens.eos if tokens.eos is not None and tokens.eos < rows else None
    spare = spare_pad(tokens, set(as_ids([tokens.unk, tokens.pad])), below=rows)
    pad = eos if spare is None else spare
    if pad is None or (fault == "id-out-of-range" and needs_new_rows(evidence)):
        _repair_with_new_rows(treatment)
        return
    _set_pad(treatment, pad, _PAD_IS_EOS if spare is None else "")
    if tokens.pad is not None and tokens.pad >= rows:  # Rows may have been padded with it already.
        treatment.replace_id(tokens.pad, pad)


def set_pooling_pad(treatment: Treatment) -> None:
    occurrences, tokens = treatment.fault.verdict.occurrences, treatment.evidence.tokens
    for pad in as_ids([occurrences[0].token if occurrences else tokens.pad]):
        _set_pad(treatment, pad)


def pad_prompts_left(treatment: Treatment) -> None:
    edits, note = treatment.edits, "Training batches are padded on the left too."
    edits.set(treatment.evidence.tokens.tokenizer, "padding_side", "left", "tokenizer", note)
    if getattr(treatment.user_collator, "padding_side", None) is not None:
        edits.set(treatment.user_collator, "padding_side", "left", "data_collator")


def _set_pad(treatment: Treatment, pad: int, note: str = "") -> None:
    evidence, edits = treatment.evidence, treatment.edits
    tokens, model = evidence.tokens, evidence.model
    edits.set(tokens.tokenizer, "pad_token", tokens.text(pad), "tokenizer", note)
    if is_transformers_model(model):
        edits.set(text_config(model), "pad_token_id", pad, "config")
        if knows_generation(evidence):
            edits.set(model.generation_config, "pad_token_id", pad, "generation_config")
    for holder in pad_id_holders(treatment.trainer, treatment.user_collator, tokens.pad):
        edits.set(holder, "pad_token_id", pad)


def _repair_with_new_rows(treatment: Treatment) -> None:
    """Do what `repair(tokenizer, model)` does, unless another part of the run would miss it."""
    evidence, edits = treatment.evidence, treatment.edits
    plan = PairPlan(
        Tokens(evidence.run.tokenizer, configured_stops(evidence.model)), evidence.run.model
    )
    try:
        plan.make()
    except ValueError:  # The embedding cannot grow. The finding stays, with its other remedy.
        return
    if plan.rows is not None and not can_grow_embedding(evidence):
        return
    if plan.new_tokens:
        tokenizer = evidence.tokens.tokenizer
        edits.on_undo(partial(_put_back, tokenizer, copy.deepcopy(vars(tokenizer))))
    if plan.rows is not None and evidence.limits.input_rows is not None:
        edits.on_undo(partial(grow_embedding, evidence.model, evidence.limits.input_rows))
    plan.apply(edits.set)
    edits.changes += plan.changes


def _put_back(tokenizer: Tokenizer, state: dict[str, Any]) -> None:
    """A tokenizer has no way to remove a token."""
    vars(tokenizer).clear()
    vars(tokenizer).update(state)
