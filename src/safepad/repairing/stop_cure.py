"""Making the model that stock code saves, loads or merges stop at the end of its turn."""

import re
from dataclasses import replace
from itertools import dropwhile

from safepad.checks.stop_ids import replacement_stop, written_stop
from safepad.model.encoding import encode
from safepad.model.objective import Objective
from safepad.model.tokens import WRITTEN_STOP_KEY, Tokens, as_ids
from safepad.read.stop_tokens import knows_generation
from safepad.read.upstream.copies import rollout_stop_copies
from safepad.repairing.attempt import Attempt
from safepad.repairing.edits import Change

_NEW_LABEL = (
    "The model learns to write its base model's own EOS, so it needs no new output row and no "
    "config. The turns' headers leave the loss. The inputs and the chat template do not change."
)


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
