"""Cures that edit a trainer's tokenizer and configs: pad, EOS, padding side and stop ids."""

import re
from dataclasses import replace
from functools import partial
from itertools import dropwhile

from safepad.checks.reach import can_grow_embedding, known_eos, needs_new_tokens
from safepad.checks.stop_ids import replacement_stop, written_stop
from safepad.model.encoding import encode
from safepad.model.objective import Objective
from safepad.model.structure import is_transformers_model
from safepad.model.tokens import WRITTEN_STOP_KEY, Tokens, as_ids
from safepad.read.stop_tokens import knows_generation
from safepad.read.upstream.copies import pad_id_holders, rollout_stop_copies
from safepad.repairing.attempt import Attempt
from safepad.repairing.edits import Change, Edits
from safepad.repairing.embedding import grow_embedding
from safepad.repairing.pair import repair_pair, set_pad_ids
from safepad.repairing.spare_tokens import existing_pad

_PAD_IS_EOS = "No embedding row is added. Pad = EOS is safe while padding is masked by position."
_NEW_LABEL = (
    "The model learns to write its base model's own EOS, so it needs no new output row and no "
    "config. The turns' headers leave the loss. The inputs and the chat template do not change."
)


def set_special_tokens(attempt: Attempt) -> None:
    """Use tokens that the model has rows for. Add rows only where no such token will do."""
    evidence, edits = attempt.evidence, attempt.edits
    tokens, tokenizer = evidence.tokens, evidence.tokens.tokenizer
    rows = evidence.limits.input_rows or tokens.size
    code, pad = attempt.fault.finding.code, existing_pad(tokens, rows)
    if code == "eos-missing" and (eos := known_eos(evidence)) is not None:
        edits.set(tokenizer, "eos_token", tokens.text(eos), "tokenizer")
    elif pad is None or needs_new_tokens(code, evidence):
        _repair_with_new_rows(attempt)
    else:
        _set_pad(attempt, pad, _PAD_IS_EOS if pad == tokens.eos else "")
        if tokens.pad is not None and tokens.pad >= rows:  # Rows may be padded with it already.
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
        set_pad_ids(model, pad, edits)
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


def make_stop_work(attempt: Attempt) -> None:
    """A full fine-tune only needs the stop id in its generation config. An adapter is saved with no
    generation config and cannot learn a frozen row, so it must learn to write its base model's EOS.
    """
    evidence, fault = attempt.evidence, attempt.fault
    occurrences, saved = fault.verdict.occurrences, evidence.run.saved
    stop = occurrences[0].token if occurrences else written_stop(evidence)
    if stop is None or not knows_generation(evidence):
        return
    is_lost = saved is not None and stop not in saved.stop_ids
    needs_other_stop = is_lost or fault.finding.code == "token-untrained"
    if needs_other_stop and (eos := replacement_stop(evidence, stop)) is not None:
        _train_instead(attempt, stop, eos)
        stop = eos
    _stop_generation_at(attempt, stop)


def _train_instead(attempt: Attempt, old: int, eos: int) -> None:
    """Other programs know a chat template by its text, so only the labels may change."""
    tokens, edits = attempt.evidence.tokens, attempt.edits
    tokenizer, name = tokens.tokenizer, tokens.text(eos)
    edits.changes.append(Change("label of the end of turn", tokens.text(old), name, _NEW_LABEL))
    labels = {**attempt.corrections.new_labels, old: eos}
    attempt.corrections = replace(
        attempt.corrections, new_labels=labels, masked_headers=_headers(tokens)
    )
    # This is saved with the tokenizer. Nothing else in the folder would show where answers end.
    options = getattr(tokenizer, "init_kwargs", {})
    edits.set(tokenizer, "init_kwargs", {**options, WRITTEN_STOP_KEY: name})
    # llama.cpp stops at the tokenizer's EOS. A template that writes it would change with it.
    if tokens.eos == old and "eos_token" not in (tokens.template_source or ""):
        edits.set(tokenizer, "eos_token", name, "tokenizer")


def _headers(tokens: Tokens) -> tuple[tuple[int, ...], ...]:
    """How the template opens each role's turn, where it does so with a marker.

    A base model cannot guess what follows a marker that it never read, so these labels have the
    largest loss in a row, and slow the learning of the stop. Inference supplies them anyway.
    """
    markers = tokens.special - tokens.stops
    ids = list(dropwhile(lambda token: token not in markers, tokens.template.reply_header))
    if not ids:
        return ()
    text = tokens.decode(ids)
    others = (re.sub("assistant|model", role, text) for role in ("system", "user"))
    return (tuple(ids), *(tuple(encode(tokens.tokenizer, other)) for other in others))


def _stop_generation_at(attempt: Attempt, stop: int) -> None:
    edits, trainer = attempt.edits, attempt.trainer
    config = attempt.evidence.model.generation_config
    stops = as_ids(config.eos_token_id)
    if stop not in stops and not attempt.evidence.run.settings.remakes_model:
        edits.set(config, "eos_token_id", [*stops, stop], "generation_config")
    if attempt.evidence.run.settings.objective is Objective.ONLINE_RL:
        before = list(attempt.evidence.run.settings.rollout_stops)
        after = [*(token for token in before if token != stop), stop]
        for copy in rollout_stop_copies(trainer, after):
            edits.set(*copy)
        if stop not in before:
            edits.changes.append(Change("completions end on", before, after))
