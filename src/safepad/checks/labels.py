"""Faults in which tokens the loss is computed on."""

from __future__ import annotations

from typing import TYPE_CHECKING

from safepad.checks.registry import Reads, Topic, Verdict, by_share, check
from safepad.checks.remedies import use_safepad_collator
from safepad.core.errors import Unavailable
from safepad.core.objective import GENERATING
from safepad.core.remedy import Cure, Remedy
from safepad.model.structure import is_transformers_model
from safepad.rows.facts import Fact

if TYPE_CHECKING:
    from safepad.evidence.evidence import Evidence
    from safepad.evidence.split import Split

_STOP_CODES = ("stop-masked", "stop-absent", "stop-truncated", "stop-not-configured")


@check(
    Reads.LABELS,
    topic=Topic.LABELS,
    level="error",
    harm="""Padding is trivial to predict, so the loss looks far better than it is, the real tokens
        get a small share of the gradient, and the model learns to write padding.""",
    bad="""
        ended = [text + tokenizer.eos_token for text in texts]
        rows = [tokenizer(text, padding="max_length", max_length=32) for text in ended]
        rows = [{**row, "labels": row["input_ids"]} for row in rows]
        collator = default_data_collator""",
    good="""
        rows = [tokenizer(text + tokenizer.eos_token) for text in texts]
        collator = SafePadCollator(tokenizer)""",
)
def pad_in_loss(evidence: Evidence, split: Split) -> Verdict | None:
    """Padding has labels other than -100, or a target is closed with pad in place of EOS."""
    sure, likely = split.count(Fact.PAD_LABELLED_SURELY), split.count(Fact.PAD_LABELLED_LIKELY)
    if not sure and not likely:
        return None
    count = max(split.count(Fact.PAD_LABELLED), sure, key=lambda one: one.share)
    fact = Fact.PAD_LABELLED_SURELY if sure else Fact.PAD_LABELLED_LIKELY
    explains: tuple[str, ...] = ("attention-mismatch", "special-doubled", "unk-heavy")
    fix = use_safepad_collator(split)
    if not sure and not evidence.tokens.pad_has_other_uses:
        cause = "They end on one pad token where EOS belongs, and generation does not stop at pad."
        fix, explains = "close each target with tokenizer.eos_token_id", (*explains, *_STOP_CODES)
    elif split.is_stored(Fact.PAD_LABELLED):
        cause = "The rows arrive padded, and their labels cover that padding."
    else:
        cause = f"{split.source.collator_name} does not give its padding the label -100."
    return Verdict(
        "error" if sure else by_share(likely, "error"),
        f"Padding is in the labels of {count}. The loss will look better than it is, and the "
        f"model will learn to write padding. {cause}",
        Remedy(fix, cure=Cure.MASK_PADDING),
        count,
        split.occurrences(fact),
        explains,
    )


@check(
    Reads.LABELS,
    topic=Topic.LABELS,
    level="error from half of the rows, warning from 5%, else info",
    harm="""Such a row teaches nothing, and a batch of them logs a loss of 0.0 or NaN. The usual
        causes are a response marker that never matches, and a prompt that fills max_length.""",
    bad='rows = [{**row, "completion_mask": [0] * len(row["input_ids"])} for row in rows]',
    good="""
        for row in rows:
            row["completion_mask"] = [0, 0, 0] + [1] * (len(row["input_ids"]) - 3)""",
)
def no_labels(evidence: Evidence, split: Split) -> Verdict | None:
    """Every label of a row is -100, or the batches have no labels at all."""
    if split.context.task in GENERATING and _lacks_labels(evidence, split):
        return Verdict(
            "error",
            f"The batches of {split.source.collator_name} have no labels, only "
            f"{split.batch_names}. The model returns no loss without them, so the first step "
            "would crash.",
            Remedy(use_safepad_collator(split)),
        )
    count = split.count(Fact.UNLABELLED)
    if not count:
        return None
    occurrences = split.occurrences(Fact.UNLABELLED)
    if all(len(occurrence.real_ids) <= 1 for occurrence in occurrences):
        cause, fix = "They are empty.", "drop the empty rows"
    elif all(len(occurrence.real_ids) == split.longest for occurrence in occurrences):
        cause = f"Their prompts fill all {split.longest:,} tokens, so the answer was cut off."
        fix = f"raise max_length above {split.longest}, or drop these rows"
    else:
        cause = "Whatever marks the answer finds none in them."
        fix = "make the response marker match as it is tokenized in context, or drop these rows"
    if count.at_least(0.5):
        severity = by_share(count, "error")
    else:
        severity = "info" if evidence.run.settings.drops_unlabelled else by_share(count, "warning")
    return Verdict(
        severity,
        f"{count} have no label but -100. They teach nothing, and a batch of them logs a loss of "
        f"0.0 or NaN. {cause}",
        Remedy(fix),
        count,
        occurrences,
    )


@check(
    Reads.LABELS,
    topic=Topic.LABELS,
    level="error",
    harm="""The model is trained to write the prompts too, although the data says otherwise.
        DataCollatorForLanguageModeling rebuilds labels from the ids, and Trainer drops a
        completion_mask column before any collator sees it.""",
    bad="""
        rows = [{**row, "labels": [-100] * 3 + row["input_ids"][3:]} for row in rows]
        rows = [row for row in rows if len(row["labels"]) == len(rows[0]["labels"])]
        collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)""",
    good="""
        rows = [{**row, "labels": [-100] * 3 + row["input_ids"][3:]} for row in rows]
        collator = SafePadCollator(tokenizer)""",
)
def mask_lost(evidence: Evidence, split: Split) -> Verdict | None:
    """The rows leave their prompt out of the loss, and the batches put it back in."""
    if split.live and split.context.task == "causal":
        raise Unavailable("a stream's rows are seen only once they are collated")
    count = split.count(Fact.MASK_LOST)
    if not count or split.context.task != "causal":
        return None
    fix = use_safepad_collator(split)
    if "labels" in split.stored_names:
        cause = f"{split.source.collator_name} replaces the rows' labels with their ids."
    elif split.source.drops_columns:
        cause = "Trainer drops the mask column before the collator sees it."
        fix = f"TrainingArguments(remove_unused_columns=False), with {fix}"
    else:
        cause = f"{split.source.collator_name} does not apply the mask column."
    return Verdict(
        "error",
        f"{count} mask their prompt, but the batches train on it. The model will learn to write "
        f"prompts as well as answers. {cause}",
        Remedy(fix, cure=Cure.RESTORE_PROMPT_MASK),
        count,
        split.occurrences(Fact.MASK_LOST),
    )


@check(
    Reads.LABELS,
    topic=Topic.LABELS,
    level="error; warning where the labels merely differ from the ids",
    harm="""A causal model shifts its labels itself. Shifted twice, it learns to predict the token
        after next, and generates text with every other word missing.""",
    bad="""
        rows = [{**row, "labels": row["input_ids"][1:] + [-100]} for row in rows]
        collator = DataCollatorForSeq2Seq(tokenizer)""",
    good="""
        rows = [{**row, "labels": row["input_ids"]} for row in rows]
        collator = DataCollatorForSeq2Seq(tokenizer)""",
)
def labels_shifted(evidence: Evidence, split: Split) -> Verdict | None:
    """A causal model's labels do not line up with its ids: shifted by hand, or another text."""
    explains = (*_STOP_CODES, "pad-in-loss", "mask-lost", "no-labels", "attention-mismatch")
    joined = "put prompt and answer together in input_ids, and copy them to labels"
    if split.context.task == "causal" and getattr(split.source.own_collator, "mlm", None) is True:
        return Verdict(
            "error",
            f"{split.source.collator_name} hides tokens at random, since its mlm is True, but "
            "this is a causal model. It will learn only a few tokens of a corrupted text.",
            Remedy(use_safepad_collator(split)),
            explains=(*explains, "unk-heavy"),
        )
    for fact, seen, fix in (
        (
            Fact.LABELS_SHIFTED,
            "are their ids shifted by one. The model shifts them again, so it will learn to "
            "predict the token after next.",
            "set labels to input_ids, unshifted",
        ),
        (
            Fact.LABELS_UNEQUAL,
            "are not as many as their ids. A causal model needs one label for each id.",
            joined,
        ),
        (
            Fact.LABELS_UNRELATED,
            "are another text than their ids. A causal model learns each next token of its own "
            "input, so it will learn noise.",
            joined,
        ),
    ):
        if count := split.count(fact):
            severity = by_share(count, "warning" if fact is Fact.LABELS_UNRELATED else "error")
            return Verdict(
                "error" if fact is Fact.LABELS_UNEQUAL else severity,
                f"The labels of {count} {seen}",
                Remedy(fix),
                count,
                split.occurrences(fact),
                explains,
            )
    return None


def _lacks_labels(evidence: Evidence, split: Split) -> bool:
    """Whether the model is to compute the loss, and gets nothing to compute it from."""
    settings = evidence.run.settings
    if split.source.collator is None or settings.own_loss or settings.objective.compares_answers:
        return False
    named = {"labels", "shift_labels"}.intersection(split.batch_names)
    return is_transformers_model(evidence.model) and not named
