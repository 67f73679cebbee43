"""Making the model that stock code saves, loads or merges stop at the end of its turn."""

from collections.abc import Mapping
from typing import Any

from safepad.checks.stop_ids import replacement_stop, written_stop
from safepad.model.objective import Objective
from safepad.model.structure import text_config
from safepad.model.tokens import as_ids
from safepad.read.stop_tokens import knows_generation
from safepad.read.upstream.copies import rollout_stop_copies
from safepad.repairing.change import Change
from safepad.repairing.treatment import Treatment

_NEW_ENDING = (
    "Turns end on the base model's own EOS, in the batches and in the chat template, so the "
    "adapter needs no new output row and no config. Serve it with the tokenizer saved beside it, "
    "and end the turns of any prompt that you write by hand on the same token."
)


def make_stop_work(treatment: Treatment) -> None:
    """A full fine-tune only needs the stop id in its generation config. An adapter is saved with no
    generation config and cannot learn a frozen row, so its turns must end on its base model's EOS.
    """
    evidence, fault = treatment.evidence, treatment.fault
    occurrences, saved = fault.verdict.occurrences, evidence.run.saved
    stop = occurrences[0].token if occurrences else written_stop(evidence)
    if stop is None or not knows_generation(evidence):
        return
    is_lost = saved is not None and stop not in saved.stop_ids
    needs_other_stop = is_lost or fault.finding.code == "token-untrained"
    if needs_other_stop and (eos := replacement_stop(evidence, stop)) is not None:
        _end_turns_on(treatment, stop, eos)
        stop = eos
    _stop_generation_at(treatment, stop)


def _end_turns_on(treatment: Treatment, old: int, eos: int) -> None:
    evidence, edits, trainer = treatment.evidence, treatment.edits, treatment.trainer
    tokens, tokenizer = evidence.tokens, evidence.tokens.tokenizer
    before, after = tokens.text(old) or "", tokens.text(eos) or ""
    edits.changes.append(Change("end of turn", before, after, _NEW_ENDING))
    treatment.replace_id(old, eos)
    # TRL keeps a template of its own for the assistant mask, on the trainer and its collator.
    for holder in (evidence.run.tokenizer, tokenizer, trainer, treatment.user_collator):
        if template := getattr(holder, "chat_template", None):
            edits.set(holder, "chat_template", _rewritten(template, before, after))
    for role, token in (("eos_token", tokens.eos), ("pad_token", tokens.pad)):
        if token == old:
            edits.set(tokenizer, role, after, "tokenizer")
    config = text_config(evidence.model)
    if as_ids(getattr(config, "eos_token_id", None)) == [old]:
        edits.set(config, "eos_token_id", eos, "config")


def _rewritten(template: Any, before: str, after: str) -> Any:
    """A tokenizer may have several templates, by name."""
    if isinstance(template, Mapping):
        return {name: _rewritten(one, before, after) for name, one in template.items()}
    return template.replace(before, after)


def _stop_generation_at(treatment: Treatment, stop: int) -> None:
    edits, trainer = treatment.edits, treatment.trainer
    config = treatment.evidence.model.generation_config
    stops = as_ids(config.eos_token_id)
    if stop not in stops and not treatment.evidence.run.settings.remakes_model:
        edits.set(config, "eos_token_id", [*stops, stop], "generation_config")
    if treatment.evidence.run.settings.objective is Objective.ONLINE_RL:
        before = list(treatment.evidence.run.settings.rollout_stops)
        after = [*(token for token in before if token != stop), stop]
        for copy in rollout_stop_copies(trainer, after):
            edits.set(*copy)
        if stop not in before:
            edits.changes.append(Change("completions end on", before, after))
