"""Prompts that are trained although the rows or the settings say otherwise."""

from safepad.checks.registry import Reads, Topic, Verdict, check, is_trained_on
from safepad.checks.remedies import Cure, Remedy, collator_or, is_known_collator
from safepad.read.evidence import Evidence
from safepad.read.split import Split
from safepad.report.errors import Unavailable
from safepad.rows.facts import Fact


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
    if "labels" in split.stored_names:
        cause = f"{split.source.collator_name} replaces the rows' labels with their ids."
        fix = collator_or(split, "have the collator pad the rows' own labels with -100")
    elif split.source.drops_columns:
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
