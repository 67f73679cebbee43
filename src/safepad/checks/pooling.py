"""Classifiers and reward models that score another token than the last."""

from safepad.checks.registry import Reads, Topic, Verdict, check, rule
from safepad.checks.remedies import Cure, Remedy, by_repairing_pair
from safepad.model.limits import limits_of
from safepad.model.structure import text_config, unwrap
from safepad.read.evidence import Evidence
from safepad.rows.facts import Fact


@check(
    Reads.RUN,
    topic=Topic.MODEL,
    level="error",
    harm="""A decoder's classification or reward head reads the last token that is not
        config.pad_token_id, whatever the attention mask says. With the wrong id it scores
        padding, and with none it refuses a batch.""",
    bad="model.config.pad_token_id = None",
    good="model.config.pad_token_id = tokenizer.pad_token_id",
)
def pooling_pad_mismatch(evidence: Evidence) -> Verdict | None:
    """A decoder classifier's config.pad_token_id is unset, or is not the id that pads."""
    tokens, settings = evidence.tokens, evidence.run.settings
    if not evidence.limits.pools_by_pad:
        return None
    pooled = getattr(text_config(evidence.model), "pad_token_id", None)
    if settings.will_align_ids and tokens.pad is not None:
        pooled = tokens.pad
    is_nested = text_config(evidence.model) is not evidence.model.config
    setting = f"model.config{'.get_text_config()' if is_nested else ''}.pad_token_id"
    fix = f"{setting} = tokenizer.pad_token_id"
    if pooled is None:
        sizes = [split.source.batch_size for split in evidence.splits] or [2]
        if max(sizes) == 1 and not settings.objective.compares_answers:
            return None
        if evidence.split_that_needs_pad is not None:
            return None  # That is the cause, and its remedy sets the config too.
        return Verdict(
            "error" if sizes[0] > 1 or settings.objective.compares_answers else "warning",
            "The model finds each row's last token by config.pad_token_id, which is unset. The "
            "first batch of more than one row would crash.",
            by_repairing_pair(evidence.run)
            if tokens.pad is None
            else Remedy(fix, cure=Cure.SET_POOLING_PAD),
            explains=("padding-leaks",),
        )
    harm = f"pools by config.pad_token_id, which is {tokens.name(pooled)}. It will score padding."
    for split in evidence.read_splits:
        wrong = [one for one in split.occurrences(Fact.PADDED_RIGHT) if one.token != pooled]
        if wrong:
            count, pad_id = split.count(Fact.PADDED_RIGHT), wrong[0].token
            return Verdict(
                "error",
                f"{count} are padded with {tokens.name(pad_id)}, but the model {harm}",
                Remedy(
                    fix if pad_id == tokens.pad else f"{setting} = {pad_id}",
                    cure=Cure.SET_POOLING_PAD,
                ),
                count,
                wrong,
                explains=("padding-leaks",),
                split=split.source.name,
            )
    right = tokens.tokenizer.padding_side == "right"
    if not evidence.splits and right and tokens.pad is not None and tokens.pad != pooled:
        message = f"The tokenizer pads with {tokens.name(tokens.pad)}, but the model {harm}"
        return Verdict("error", message, Remedy(fix, cure=Cure.SET_POOLING_PAD))
    return None


@rule("pooling-pad-mismatch", Reads.RUN)
def reward_model_has_no_pad_id(evidence: Evidence) -> Verdict | None:
    for role, model in evidence.run.other_models:
        pools = role == "reward" and limits_of(model).pools_by_pad
        if pools and getattr(text_config(unwrap(model)), "pad_token_id", None) is None:
            return Verdict(
                "warning",
                "The reward model finds each row's last token by config.pad_token_id, which is "
                "unset. It will refuse a batch of more than one row.",
                Remedy("set the reward model's config.pad_token_id to its tokenizer's pad id"),
            )
    return None
