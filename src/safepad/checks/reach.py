"""Whether `repair(trainer)` can apply a cure to this run."""

from safepad.checks.remedies import MOVING_CURES, SETTING_CURES, Cure
from safepad.model.objective import Objective
from safepad.read.evidence import Evidence
from safepad.read.run import Run
from safepad.read.split import Split
from safepad.rows.facts import Fact
from safepad.rows.schema import LOSS_MASKS, MEDIA_COLUMNS

#: The columns of a batch that stay right when a token is put into its lines or taken out.
PLAIN_COLUMNS = frozenset(
    ["input_ids", "attention_mask", "labels", "token_type_ids", "mm_token_type_ids"]
).union(LOSS_MASKS, MEDIA_COLUMNS)
_CURED_FACTS = {
    Cure.ADD_BOS: [Fact.BOS_MISSING],
    Cure.APPEND_STOP: [Fact.STOPLESS_SHORTER, Fact.STOPLESS_LONGEST],
    Cure.DROP_DOUBLED: [
        Fact.BOS_DOUBLED,
        Fact.DECODER_START_DOUBLED,
        Fact.STOP_DOUBLED,
        Fact.STOP_REPEATED,
    ],
}


def is_within_reach(cure: Cure, code: str, split: str | None, evidence: Evidence) -> bool:
    """If not, the finding with this `code` and `split` does not offer it, nor is it tried."""
    run, tokens = evidence.run, evidence.tokens
    if needs_new_tokens(code, evidence):
        has_spare_row = code == "eos-missing" and (evidence.limits.input_rows or 0) > tokens.size
        return has_spare_row or can_grow_embedding(evidence)
    if cure is Cure.MAKE_STOP_WORK:
        if run.saved is None and code == "stop-not-configured":  # The generation config is edited.
            return not run.settings.remakes_model
        return run.settings.objective is Objective.ONLINE_RL or _trains_on_batches(run)
    if cure in SETTING_CURES:
        return True
    return _trains_on_batches(run) and _batches_allow(cure, evidence, split)


def may_miss_batches(cure: Cure | None, split: str | None, run: Run) -> bool:
    """Whether the split's dataloader seems not to use the collator that `repair` would correct.

    That is a guess. So the finding does not offer the cure, but `repair` still tries it.
    """
    bypassing = [source.name for source in run.sources if source.bypasses_data_collator]
    return cure not in SETTING_CURES and split in bypassing


def known_eos(evidence: Evidence) -> int | None:
    """A token that can become EOS, since generation stops at it already."""
    tokens, rows = evidence.tokens, evidence.limits.input_rows or evidence.tokens.size
    return min((token for token in tokens.configured & tokens.added if token < rows), default=None)


def needs_new_tokens(code: str, evidence: Evidence) -> bool:
    """Whether no token that has an embedding row can cure the finding with this `code`."""
    tokens, rows = evidence.tokens, evidence.limits.input_rows or evidence.tokens.size
    if code == "id-out-of-range":  # A token that only pads can simply be replaced.
        return tokens.pad_is_stop or any(token >= rows for token in tokens.added - {tokens.pad})
    return code == "eos-missing" and known_eos(evidence) is None


def can_grow_embedding(evidence: Evidence) -> bool:
    """An adapter would not save the new rows, and other models or an optimizer would lack them."""
    run, settings = evidence.run, evidence.run.settings
    is_adapter = hasattr(run.model, "peft_config")
    return not (is_adapter or run.other_models or settings.remakes_model or settings.has_optimizer)


def is_in_stored_rows(cure: Cure, split: Split) -> bool:
    """Whether the tokens that `cure` adds or removes can be edited before the collator runs."""
    return any(map(split.is_stored, _CURED_FACTS[cure]))


def has_plain_batches(split: Split) -> bool:
    """Whether they can be edited after it."""
    is_packed = any(batch.has_packing_mask for batch in split.sample.batches)
    return PLAIN_COLUMNS.issuperset(split.batch_names) and not is_packed


def _trains_on_batches(run: Run) -> bool:
    # Under online RL the trainer encodes its prompts itself. Scores that the reference model gave
    # in advance are those of the batches as they were.
    return not (run.settings.objective is Objective.ONLINE_RL or run.settings.has_reference_scores)


def _batches_allow(cure: Cure, evidence: Evidence, split: str | None) -> bool:
    if cure is Cure.APPEND_STOP and any(one.holds_prompts for one in evidence.splits):
        return False  # The same collator makes the prompts for generation, which must stay open.
    splits = [one for one in evidence.splits if one.source.name == split]
    if cure is Cure.CORRECT_ATTENTION:
        return not any(batch.has_packing_mask for one in splits for batch in one.sample.batches)
    if cure in MOVING_CURES:
        return all(
            one.live or is_in_stored_rows(cure, one) or has_plain_batches(one) for one in splits
        )
    return True
