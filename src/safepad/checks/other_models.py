"""Faults of the reference, teacher and reward models of a run."""

from __future__ import annotations

from typing import TYPE_CHECKING

from safepad.checks.registry import Reads, Verdict, rule
from safepad.model.limits import limits_of
from safepad.model.objective import Objective
from safepad.model.structure import text_config, unwrap
from safepad.report.remedy import Remedy
from safepad.rows.facts import Fact

if TYPE_CHECKING:
    from safepad.read.evidence import Evidence
    from safepad.read.split import Split


@rule("id-out-of-range", Reads.RUN)
def id_is_past_another_models_embedding(evidence: Evidence) -> Verdict | None:
    tokens, own_rows = evidence.tokens, evidence.limits.input_rows
    highest = max(map(_highest_id, evidence.read_splits), default=-1)
    # Under online RL the rows are only prompts, and the model may write any token after them.
    writes = evidence.run.settings.objective is Objective.ONLINE_RL
    for role, model in evidence.run.other_models:
        rows = limits_of(model).input_rows
        if rows is None:
            continue
        resize = Remedy(f"call resize_token_embeddings(len(tokenizer)) on the {role} model too")
        past = f"is past the {role} model's {rows:,} embedding rows."
        if role == "reward":  # It has a tokenizer of its own, whose pad id is in its config.
            pad = getattr(text_config(unwrap(model)), "pad_token_id", None)
            if pad is not None and pad >= rows:
                message = f"Its pad id, {pad}, {past} The first padded batch would crash."
                fix = f"call resize_token_embeddings({pad + 1}) on the reward model"
                return Verdict("error", message, Remedy(fix))
        elif own_rows is not None and rows <= highest < own_rows:
            message = f"The rows hold {tokens.name(highest)}, which {past} The run would crash."
            return Verdict("error", message, resize)
        elif own_rows is not None and writes and rows < min(own_rows, tokens.size):
            message = f"The model can write {tokens.name(rows)}, which {past} The run would crash."
            return Verdict("warning", message, resize)
    return None


def _highest_id(split: Split) -> int:
    assert split.marks is not None
    tallies = (split.marks, split.marks.source, split.tally_for(Fact.OUT_OF_RANGE))
    return max(one.highest_id for one in tallies if one is not None)


@rule("too-long", Reads.ROWS)
def row_is_too_long_for_another_model(evidence: Evidence, split: Split) -> Verdict | None:
    for role, model in evidence.run.other_models:
        positions = limits_of(model).positions
        if positions is not None and split.longest > positions:
            return Verdict(
                # A reward model tokenizes the text again, and may get fewer tokens.
                "warning" if role == "reward" else "error",
                f"The longest row has {split.longest:,} tokens, and the {role} model only "
                f"{positions:,} positions. The run would crash on reaching it.",
                Remedy(f"drop or cut the rows that are longer than {positions} tokens"),
                occurrences=split.occurrences(Fact.LONGEST),
            )
    return None


@rule("too-long", Reads.ROWS)
def completion_may_outgrow_a_model(evidence: Evidence, split: Split) -> Verdict | None:
    run = evidence.run
    if run.settings.completion_limit is None:
        return None
    setting, limit = run.settings.completion_limit
    for role, model in (("trained", run.model), *run.other_models):
        positions = limits_of(model).positions
        if positions is not None and split.longest < positions < split.longest + limit:
            return Verdict(
                "warning",
                f"The longest prompt has {split.longest:,} tokens and its completion may add "
                f"{limit:,}, but the {role} model has only {positions:,} positions. The run will "
                "crash if a completion gets that long.",
                Remedy(f"set {setting}={positions - split.longest}, or drop the longest prompts"),
            )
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
