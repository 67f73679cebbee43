"""Faults in what the model reads: its attention mask, and how rows start and end."""

import numpy as np

from safepad.checks.registry import Reads, Topic, Verdict, by_rows, check, is_trained_on, worst_of
from safepad.checks.remedies import Cure, Remedy, collator_or
from safepad.model.objective import Objective
from safepad.read.evidence import Evidence
from safepad.read.lengths import continues_documents, holds_blocks
from safepad.read.split import Split
from safepad.rows.facts import Fact

_WASTEFUL = 0.3
_GROUP = (
    'batch rows of like length, with train_sampling_strategy="group_by_length" '
    "(group_by_length=True in older transformers)"
)
_STOP_TWICE = (
    "end a turn on {} twice",
    "strip the whitespace from each text's end, and add it only to text that does not end on it",
)
#: What is said of the rows that show each fact, and its remedy.
_DOUBLED = {
    Fact.BOS_DOUBLED: (
        "hold a second {}",
        "tokenize with add_special_tokens=False each text that starts with it already, and each "
        "part of a row but the first",
    ),
    Fact.DECODER_START_DOUBLED: (
        "have labels that start with {}, which the model puts before them again",
        "drop the first token of each row's labels",
    ),
    Fact.STOP_DOUBLED: _STOP_TWICE,
    Fact.STOP_REPEATED: _STOP_TWICE,
}


@check(
    Reads.ROWS,
    topic=Topic.BATCHES,
    level="error",
    harm="""The model reads padding as text, or cannot see part of the text, so it is trained on
        other inputs than it will get. Right padding needs no mask under a causal model.""",
    bad="""
        def collator(rows):
            batch = SafePadCollator(tokenizer, padding_side="left")(rows)
            return {"input_ids": batch["input_ids"], "labels": batch["labels"]}""",
    good='collator = SafePadCollator(tokenizer, padding_side="left")',
)
def attention_mismatch(evidence: Evidence, split: Split) -> Verdict | None:
    """Real tokens attend to padding, or the attention mask hides real tokens."""
    if count := split.count(Fact.PADDING_ATTENDED):
        masked = "attention_mask" in split.batch_names
        cause = "Their attention_mask is 1 there." if masked else "There is no attention_mask."
        occurrences, tokens = split.occurrences(Fact.PADDING_ATTENDED), evidence.tokens
        is_certain = occurrences[0].token == tokens.pad and not tokens.pad_has_other_uses
        fix = collator_or(split, "give each batch an attention_mask that is 0 on padding")
        if split.is_stored(Fact.PADDING_ATTENDED):
            fix = f"tokenize without padding; {fix}"
        return Verdict(
            "error" if is_certain else by_rows(split, count, "error"),
            f"In {count}, the text attends to padding, so the model reads it as words. {cause}",
            Remedy(fix, cure=Cure.CORRECT_ATTENTION),
            count,
            occurrences,
            explains=("padding-leaks", "special-doubled", "bos-missing"),
        )
    if count := split.count(Fact.REAL_TOKENS_HIDDEN):
        return Verdict(
            by_rows(split, count, "error"),
            f"In {count}, attention_mask is 0 on real tokens, so the rest of the row cannot see "
            "them. Only labels should leave a prompt out, and only padding should be hidden.",
            Remedy(
                "make attention_mask 1 on every real token, and mask the prompt in labels",
                cure=Cure.CORRECT_ATTENTION,
            ),
            count,
            split.occurrences(Fact.REAL_TOKENS_HIDDEN),
            explains=("padding-leaks", "bos-missing", "no-labels", "stop-absent", "stop-truncated"),
        )
    return None


@check(
    Reads.ROWS,
    topic=Topic.BATCHES,
    level="warning from 5% of rows, else info",
    harm="""The model is trained on a start or an end that it will not meet when it generates.
        It happens when a chat template writes BOS and the tokenizer then adds its own, and when a
        prompt and its answer are tokenized apart, each with BOS.""",
    given="ended = [tokenizer.bos_token + text + tokenizer.eos_token for text in texts]",
    bad="rows = [tokenizer(text) for text in ended]",
    good="rows = [tokenizer(text, add_special_tokens=False) for text in ended]",
    known_problems="""A BOS inside a row is not reported where it may keep packed documents apart,
        or where the tokenizer also uses that token as pad, as a stop token or to open a turn.""",
)
def special_doubled(evidence: Evidence, split: Split) -> Verdict | None:
    """A row holds a second BOS, ends a turn on two stop tokens, or repeats the decoder's start."""
    settings, verdicts = evidence.run.settings, []
    for fact, (seen, fix) in _DOUBLED.items():
        if count := split.count(fact):
            occurrences = split.occurrences(fact)
            # TRL adds these second stop tokens itself, to data that is as its docs ask.
            by_trainer = (fact is Fact.STOP_REPEATED and settings.appends_eos) or (
                fact is Fact.STOP_DOUBLED and settings.objective.compares_answers
            )
            message = (
                f"{count} {seen.format(evidence.tokens.name(occurrences[0].token))}. The model "
                "will not meet that when it is used."
            )
            harmless = by_trainer or holds_blocks(split)
            severity = "info" if harmless else by_rows(split, count, "warning")
            explains = ("generation-mismatch",) if fact is Fact.DECODER_START_DOUBLED else ()
            remedy = Remedy(fix, cure=Cure.DROP_DOUBLED)
            verdicts.append(Verdict(severity, message, remedy, count, occurrences, explains))
    return worst_of(verdicts)


@check(
    Reads.ROWS,
    topic=Topic.BATCHES,
    level="warning from half of the rows",
    harm="""The model was pretrained with BOS and will get it again at inference. Trained without,
        it starts from a much higher loss; Gemma's output turns to noise.""",
    bad="""
        ended = [text + tokenizer.eos_token for text in texts]
        rows = [tokenizer(text, add_special_tokens=False) for text in ended]""",
    good="rows = [tokenizer(text + tokenizer.eos_token) for text in texts]",
)
def bos_missing(evidence: Evidence, split: Split) -> Verdict | None:
    """The tokenizer or the chat template starts a text with BOS, and the rows do not."""
    count, tokens, settings = split.count(Fact.BOS_MISSING), evidence.tokens, evidence.run.settings
    if not count.at_least(0.5) or holds_blocks(split) or continues_documents(split):
        return None
    assert tokens.bos is not None
    fix = "put tokenizer.bos_token before each text"
    if settings.keeps_end and split.count(Fact.LONGEST).share >= count.share:
        fix = f"raise max_length above {split.longest}: keeping a row's end cuts off its start"
    elif tokens.adds_bos and not settings.appends_eos:  # Otherwise the trainer tokenizes.
        fix = f"tokenize with add_special_tokens=True, or {fix}"
    return Verdict(
        "warning",
        f"{count} do not start with {tokens.name(tokens.bos)}, which the "
        f"{'tokenizer' if tokens.adds_bos else 'chat template'} will put first at inference. "
        "The model is trained on inputs unlike those that it will get.",
        Remedy(fix, cure=Cure.ADD_BOS),
        count,
        split.occurrences(Fact.BOS_MISSING),
    )


@check(
    Reads.ROWS,
    topic=Topic.BATCHES,
    level="warning if the run generates when it evaluates, else info",
    harm="""A decoder continues from the last position. If that is padding, the generations and
        the metrics computed from them are noise.""",
    given="""
        from tempfile import mkdtemp
        from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments
        args = Seq2SeqTrainingArguments(
            mkdtemp(), max_steps=1, save_strategy="no", report_to=[], use_cpu=True,
            eval_strategy="epoch", predict_with_generate=True, generation_max_length=32,
        )
        collator = SafePadCollator(tokenizer)
        trainer = Seq2SeqTrainer(model, args, collator, rows, rows, compute_metrics=lambda _: {})
        """,
    bad='collator.padding_side = "right"',
    good='collator.padding_side = "left"',
)
def padding_side(evidence: Evidence, split: Split) -> Verdict | None:
    """A decoder-only model generates from prompts that are padded on the right."""
    count = split.count(Fact.PADDED_RIGHT)
    if not count or not split.source.generates or split.context.task != "causal":
        return None
    if split.is_stored(Fact.PADDED_RIGHT):
        fix = "tokenize these rows without padding, and have the collator pad them on the left"
    elif getattr(split.source.own_collator, "padding_side", None) == "right":
        fix = 'data_collator.padding_side = "left"'
    elif evidence.tokens.tokenizer.padding_side == "left":
        fix = f"have {split.source.collator_name} pad on the left, as the tokenizer does"
    else:
        fix = 'tokenizer.padding_side = "left"'
    in_training = evidence.run.settings.generates_in_training
    when = "The model generates" if in_training else "After training, predict() would generate"
    return Verdict(
        "warning" if in_training else "info",
        f"{when} from these batches, and {count} are padded on the right. The model will "
        "continue from padding instead of from the prompt.",
        Remedy(fix, cure=Cure.PAD_PROMPTS_LEFT),
        count,
        split.occurrences(Fact.PADDED_RIGHT),
    )


@check(
    Reads.LABELS,
    topic=Topic.BATCHES,
    level="info from 30% of the positions",
    harm="""Nothing is wrong with the model, but a padded position costs as much time and memory as
        a real one. At 50% the run takes about twice as long as it needs to.""",
    given="rows = [tokenizer(text + tokenizer.eos_token) for text in texts]",
    bad="collator = SafePadCollator(tokenizer, pad_to_multiple_of=64)",
    good="collator = SafePadCollator(tokenizer)",
    known_problems="""The share is that of the sampled batches, so the run's may differ a little. It
        is not given for a sampler of your own. The padding of audio is not counted.""",
)
def padding_waste(evidence: Evidence, split: Split) -> Verdict | None:
    """Much of each training batch will be padding."""
    source, settings, marks = split.source, evidence.run.settings, split.marks
    batches = [
        (batch.index, ids.lengths)
        for batch in split.sample.batches
        if (ids := batch.collated.get("input_ids")) is not None and len(ids.lengths)
    ]
    if marks is None or not batches or source.collator is None or not is_trained_on(split):
        return None
    if source.may_skip_rows and not split.live:
        return None
    marks = marks.source or marks
    indices, widths = zip(*batches, strict=True)
    lengths = marks.end - marks.start
    # The first batch was given the longest and the shortest row on purpose.
    if split.scan is not None and split.sample.tried != split.size and len(batches) > 1:
        lengths, widths = lengths[~np.isin(marks.rows.index, indices[0])], widths[1:]
    share = 1 - lengths.sum() / max(np.concatenate(widths).sum(), 1)
    is_fixed = len({int(one.max()) for one in widths}) == 1
    # The sample's batches are not grouped, so they say nothing of a run whose widths vary.
    if share < _WASTEFUL or (settings.groups_by_length and not is_fixed and not split.live):
        return None
    fixes = ["pad each batch only to its longest row"] if is_fixed else []
    if not settings.groups_by_length:
        fixes.append(_GROUP)
    can_pack = split.context.task == "causal" and settings.objective is Objective.LABELS
    if can_pack and not evidence.limits.multimodal and "seq_lengths" not in split.stored_names:
        fixes.append("pack the rows, as SFTConfig(packing=True) does")
    message = f"About {share:.0%} of the positions in the batches will be padding."
    return Verdict("info", message, Remedy("; or ".join(fixes) or "use smaller batches"))
