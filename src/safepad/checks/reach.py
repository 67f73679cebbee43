"""Whether `repair(trainer)` can apply a cure to this run.

The answer decides both whether a finding offers `repair`, and whether `repair` tries the cure.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from safepad.core.objective import Objective
from safepad.core.remedy import MOVING_CURES, SETTING_CURES, Cure

if TYPE_CHECKING:
    from safepad.evidence.evidence import Evidence


def is_within_reach(cure: Cure, code: str, split: str | None, evidence: Evidence) -> bool:
    """`code` and `split` are those of the finding."""
    run = evidence.run
    if cure is Cure.SET_SPECIAL_TOKENS and code == "id-out-of-range" and needs_new_rows(evidence):
        return can_grow_embedding(evidence)
    if cure is Cure.MAKE_STOP_WORK:
        if run.saved is None and code == "stop-not-configured":  # The generation config is edited.
            return not run.settings.remakes_model
        return run.settings.objective is Objective.ONLINE_RL or _reaches_batches(evidence, None)
    if cure in SETTING_CURES:
        return True
    return _reaches_batches(evidence, split) and _batches_allow(cure, evidence, split)


def needs_new_rows(evidence: Evidence) -> bool:
    """Whether a token past the embedding has a meaning. A pad token can simply be replaced."""
    tokens, rows = evidence.tokens, evidence.limits.input_rows or evidence.tokens.size
    return tokens.pad_is_stop or any(token >= rows for token in tokens.added - {tokens.pad})


def can_grow_embedding(evidence: Evidence) -> bool:
    """An adapter would not save the new rows, and the run's other models would lack them."""
    run = evidence.run
    is_adapter = hasattr(run.model, "peft_config")
    return not (is_adapter or run.other_models or run.settings.remakes_model)


def _reaches_batches(evidence: Evidence, split: str | None) -> bool:
    """Whether what `trainer.data_collator` returns is what the loss is computed on."""
    run = evidence.run
    # Under online RL the trainer encodes its prompts itself. Scores that the reference model gave
    # in advance are those of the batches as they were.
    if run.settings.objective is Objective.ONLINE_RL or run.settings.has_reference_scores:
        return False
    sources = [source for source in run.sources if split in (None, source.name)]
    return not (run.changes_batches or any(one.bypasses_data_collator for one in sources[:1]))


def _batches_allow(cure: Cure, evidence: Evidence, split: str | None) -> bool:
    if cure is Cure.APPEND_STOP and any(one.holds_prompts for one in evidence.splits):
        return False  # The same collator makes the prompts for generation, which must stay open.
    splits = [one for one in evidence.splits if one.source.name == split]
    batches = [batch for one in splits for batch in one.sample.batches]
    if cure is Cure.CORRECT_ATTENTION:
        return not any(batch.has_packing_mask for batch in batches)
    return cure not in MOVING_CURES or all(batch.can_move_tokens for batch in batches)
