"""Rows that are longer than a model of the run can take."""

from __future__ import annotations

from itertools import pairwise

from safepad.checks.registry import Reads, Topic, Verdict, by_rows, check, rule
from safepad.checks.remedies import Remedy, position_limit
from safepad.model.late import torch
from safepad.model.limits import limits_of
from safepad.read.evidence import Evidence
from safepad.read.split import Split
from safepad.report.errors import Unavailable
from safepad.rows.facts import Fact
from safepad.rows.layouts import AUDIO_LENGTHS


@check(
    Reads.ROWS,
    topic=Topic.MODEL,
    level="error; warning where only a long completion would pass the limit",
    harm="""A learned position table has no entry past its end, so the run crashes on reaching the
        row. RoBERTa and Longformer reserve two entries. Rotary models have no such limit. A CTC
        model needs a frame of audio for each label, or its loss is infinite.""",
    bad="rows = [tokenizer(text * 20 + tokenizer.eos_token) for text in texts]",
    good="""
        rows = [tokenizer(text * 3 + tokenizer.eos_token) for text in texts]
        rows = [row for row in rows if len(row["input_ids"]) <= model.config.n_positions]""",
    known_problems="The audio of a CTC model is measured only in the sampled batches.",
)
def too_long(evidence: Evidence, split: Split) -> Verdict | None:
    """A row is longer than a model's learned position table, or than its audio can spell."""
    if evidence.run.model is None:
        raise Unavailable("no model was given")
    for fact, verb in ((Fact.TOO_LONG, "are longer than"), (Fact.TOO_WIDE, "are padded past")):
        if count := split.count(fact):
            occurrences, limits = split.occurrences(fact), evidence.limits
            is_source = occurrences[0].marks is not split.marks
            limit = limits.source_positions if is_source else limits.positions
            fix = f"max_length={limit}, or drop the longer rows"
            if split.context.task == "seq2seq" and not is_source:
                fix = f"drop the rows that have more than {limit} labels"
            return Verdict(
                "error",
                f"{count} {verb} the {limit:,} positions that the model has. The run would crash "
                "on reaching one.",
                Remedy(fix),
                count,
                occurrences,
            )
    return None


@rule("too-long", Reads.LABELS)
def transcript_is_too_long_for_its_audio(evidence: Evidence, split: Split) -> Verdict | None:
    frames_of = getattr(evidence.model, "_get_feat_extract_output_lengths", None)
    columns = [batch.collated.get(AUDIO_LENGTHS) for batch in split.sample.batches]
    lengths = [length for one in columns if one is not None for length in one.values.tolist()]
    rows = split.occurrences(Fact.ROW)
    if split.context.task != "ctc" or frames_of is None or len(lengths) != len(rows):
        return None
    frames = frames_of(torch.tensor(lengths)).tolist()
    too_long = [row for row in rows if _frames_needed(row.real_ids) > frames[row.row]]
    if not too_long:
        return None
    count = split.count_of([row.index for row in too_long], len(rows))
    is_skipped = getattr(evidence.model.config, "ctc_zero_infinity", False)
    harm = "so they teach nothing" if is_skipped else "and the first one makes the weights NaN"
    return Verdict(
        by_rows(split, count, "warning") if is_skipped else "error",
        f"{count} have more labels than their audio has frames. Their loss is infinite, {harm}.",
        Remedy("drop these rows, and check that their audio was not cut"),
        count,
        too_long,
    )


def _frames_needed(labels: list[int]) -> int:
    """A blank has to stand between two labels that are the same.

    >>> _frames_needed([7, 4, 4])
    4
    """
    return len(labels) + sum(one == other for one, other in pairwise(labels))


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


@rule("too-long", Reads.ROWS)
def longer_than_a_rotary_model_knows(evidence: Evidence, split: Split) -> Verdict | None:
    """Such a model has no position table to run past, so nothing crashes."""
    limit = position_limit(split)
    if limit is None or evidence.limits.positions is not None or split.longest <= limit:
        return None
    rows = [row for row in split.occurrences(Fact.ROW) if len(row.real_ids) > limit]
    count = split.count_of(sorted({row.index for row in rows}))
    if not count:
        return None
    return Verdict(
        "warning",
        f"{count} are longer than the {limit:,} positions that the model was made for. It reads "
        "badly past them, and servers refuse such a length.",
        Remedy(
            f"drop or split the rows of more than {limit} tokens; to train a longer context, "
            "raise config.max_position_embeddings"
        ),
        count,
    )
