"""Faults in which tokens the loss is computed on."""

from safepad.checks.registry import Reads, Topic, Verdict, by_rows, check, is_trained_on
from safepad.checks.remedies import (
    STOP_CODES,
    Cure,
    Remedy,
    collator_or,
    is_known_collator,
    raise_max_length,
)
from safepad.model.objective import GENERATING
from safepad.model.structure import is_transformers_model
from safepad.read.evidence import Evidence
from safepad.read.split import Split
from safepad.report.errors import Unavailable
from safepad.rows.facts import Fact
from safepad.rows.schema import LOSS_MASKS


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
    known_problems="""With no attention mask, padding by another id than the pad id is told by four
        copies of it at a row's edge. An ordinary token counts only after a stop token, or if its
        id is 0. Rows that all start on the same number of copies are not taken to be padded.""",
)
def pad_in_loss(evidence: Evidence, split: Split) -> Verdict | None:
    """Padding has labels other than -100, or a target is closed with pad in place of EOS."""
    sure, likely = split.count(Fact.PAD_LABELLED_SURELY), split.count(Fact.PAD_LABELLED_LIKELY)
    if not sure and not likely:
        return None
    count = max(split.count(Fact.PAD_LABELLED), sure, key=lambda one: one.share)
    fact = Fact.PAD_LABELLED_SURELY if sure else Fact.PAD_LABELLED_LIKELY
    tokens, token = evidence.tokens, split.occurrences(fact)[0].token
    explains: tuple[str, ...] = ("attention-mismatch", "special-doubled", "unk-heavy")
    fix = collator_or(split, "give padding the label -100")
    if token != tokens.pad and split.is_stored(Fact.PAD_LABELLED):
        cause = f"The rows arrive filled up with {tokens.name(token)}, and their labels cover it."
        fix = "give those positions the label -100, or leave the padding to the collator"
    elif token == tokens.pad and not (sure or tokens.pad_has_other_uses) and evidence.generates:
        cause = "They end on one pad token where EOS belongs, and generation does not stop at pad."
        fix, explains = "close each target with tokenizer.eos_token_id", (*explains, *STOP_CODES)
    elif split.is_stored(Fact.PAD_LABELLED):
        cause = "The rows arrive padded, and their labels cover that padding."
    else:
        cause = f"{split.source.collator_name} does not give its padding the label -100."
    return Verdict(
        "error" if sure else by_rows(split, likely, "error"),
        f"Padding is in the labels of {count}. The loss will look better than it is, and the "
        f"model will learn to write padding. {cause}",
        Remedy(fix, cure=Cure.MASK_PADDING),
        count,
        # The plainest cases come first, since those are shown.
        [*split.occurrences(fact), *split.occurrences(Fact.PAD_LABELLED)],
        (*explains, "padding-waste"),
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
            Remedy(collator_or(split, "have the collator return labels, with -100 on padding")),
        )
    count = split.count(Fact.UNLABELLED)
    if not count:
        return None
    occurrences = split.occurrences(Fact.UNLABELLED)
    if all(len(occurrence.real_ids) <= 1 for occurrence in occurrences):
        cause, fix = "They are empty.", "drop the empty rows"
    elif all(len(occurrence.real_ids) == split.longest for occurrence in occurrences):
        cause = f"Their prompts fill all {split.longest:,} tokens, so the answer was cut off."
        fix = f"{raise_max_length(split, split.longest)}drop these rows"
    else:
        cause = "Whatever marks the answer finds none in them."
        fix = "make the response marker match as it is tokenized in context, or drop these rows"
    return Verdict(
        by_rows(split, count, "error" if count.at_least(0.5) else "warning"),
        f"{count} have no label but -100. They teach nothing, and a batch of them logs a loss of "
        f"0.0 or NaN. {cause}",
        Remedy(fix),
        count,
        occurrences,
    )


def _lacks_labels(evidence: Evidence, split: Split) -> bool:
    """Whether the model is to compute the loss, and gets nothing to compute it from."""
    settings = evidence.run.settings
    is_own = settings.own_loss or split.source.in_own_loop
    if split.source.collator is None or is_own or settings.objective.compares_answers:
        return False
    named = {"labels", "shift_labels"}.intersection(split.batch_names)
    return is_transformers_model(evidence.model) and not named


@check(
    Reads.LABELS,
    topic=Topic.LABELS,
    level="error",
    harm="""The model is trained to write the prompts too, although the data says otherwise.
        DataCollatorForLanguageModeling rebuilds labels from the ids, and Trainer drops a
        completion_mask column before any collator sees it.""",
    given="""
        rows = [{**row, "labels": [-100] * 3 + row["input_ids"][3:]} for row in rows]
        rows = [row for row in rows if len(row["labels"]) == len(rows[0]["labels"])]""",
    bad="collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)",
    good="collator = SafePadCollator(tokenizer)",
)
def mask_lost(evidence: Evidence, split: Split) -> Verdict | None:
    """The rows or the settings leave the prompt out of the loss, and the batches train on it."""
    if split.context.task != "causal":
        return None
    count = split.count(Fact.MASK_LOST)
    if not count:
        verdict = _mask_was_never_made(split)
        if verdict is None and split.live:
            raise Unavailable("a stream's rows are seen only once they are collated")
        return verdict
    # Trainer drops columns either from the dataset, or in a wrapper around the collator.
    kept = getattr(split.source.collator, "signature_columns", split.sample.batches[0].row_names)
    if "labels" in split.stored_names:
        cause = f"{split.source.collator_name} replaces the rows' labels with their ids."
        fix = collator_or(split, "have the collator pad the rows' own labels with -100")
    elif any(name in split.stored_names and name not in kept for name in LOSS_MASKS):
        cause = "Trainer drops the mask column before the collator sees it."
        fix = "TrainingArguments(remove_unused_columns=False)"
        if not is_known_collator(split):
            fix += f", with {collator_or(split, 'a collator that applies the mask')}"
    else:
        cause = f"{split.source.collator_name} does not apply the mask column."
        fix = collator_or(split, "have the collator set the labels to -100 where the mask is 0")
    return Verdict(
        "error",
        f"{count} mask their prompt, but the batches train on it. The model will learn to write "
        f"prompts as well as answers. {cause}",
        Remedy(fix, cure=Cure.RESTORE_PROMPT_MASK),
        count,
        split.occurrences(Fact.MASK_LOST),
    )


def _mask_was_never_made(split: Split) -> Verdict | None:
    """There is no cure, since nothing in the rows says where their answers are."""
    setting, count = split.run.settings.asks_for_mask, split.count(Fact.LABELLED)
    if setting is None or not count or split.count(Fact.PROMPT_MASKED):
        return None
    if not is_trained_on(split):  # It may be plain text, on which to measure perplexity.
        return None
    if setting == "assistant_only_loss":
        fix = "give the trainer conversations to prepare, or rows with an assistant_masks column"
    else:
        fix = "give the trainer prompt and completion columns, or rows with a completion_mask"
    if split.stored is None and not split.live:
        cause = f"{split.source.collator_name} makes the labels, and does not apply that setting."
        fix = "have the collator give the prompt the label -100"
    else:
        cause = "The rows hold no mask that says where their answers are."
    return Verdict(
        "error",
        f"{setting} is set, but every token is trained in {count}. The model will learn to write "
        f"prompts as well as answers. {cause}",
        Remedy(fix),
        count,
        split.occurrences(Fact.LABELLED),
    )
