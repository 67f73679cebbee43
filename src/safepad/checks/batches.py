"""Faults in what the model reads: its attention mask, and how rows start and end."""

from __future__ import annotations

from typing import TYPE_CHECKING

from safepad.checks.registry import Reads, Topic, Verdict, by_share, check
from safepad.checks.remedies import use_safepad_collator
from safepad.core.remedy import Cure, Remedy
from safepad.evidence.lengths import holds_blocks
from safepad.rows.facts import Fact

if TYPE_CHECKING:
    from safepad.evidence.evidence import Evidence
    from safepad.evidence.split import Split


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
        return Verdict(
            by_share(count, "error") if evidence.tokens.pad_has_other_uses else "error",
            f"In {count}, the text attends to padding, so the model reads it as words. {cause}",
            Remedy(
                use_safepad_collator(split)
                if not masked
                else f"tokenize without padding; {use_safepad_collator(split)}",
                cure=Cure.CORRECT_ATTENTION,
            ),
            count,
            split.occurrences(Fact.PADDING_ATTENDED),
            explains=("padding-leaks", "special-doubled", "bos-missing"),
        )
    if count := split.count(Fact.REAL_TOKENS_HIDDEN):
        return Verdict(
            by_share(count, "error"),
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
        It happens when a chat template writes BOS and the tokenizer then adds its own.""",
    bad="""
        ended = [tokenizer.bos_token + text + tokenizer.eos_token for text in texts]
        rows = [tokenizer(text) for text in ended]""",
    good="""
        ended = [tokenizer.bos_token + text + tokenizer.eos_token for text in texts]
        rows = [tokenizer(text, add_special_tokens=False) for text in ended]""",
)
def special_doubled(evidence: Evidence, split: Split) -> Verdict | None:
    """Rows start with two BOS tokens, end with two stop tokens, or repeat the decoder's start."""
    once = "leave it out of the text, or tokenize with add_special_tokens=False"
    verdicts = []
    for fact, seen, fix in (
        (Fact.BOS_DOUBLED, "start with {} twice", once),
        (
            Fact.DECODER_START_DOUBLED,
            "have labels that start with {}, which the model puts before them again",
            "drop the first token of each row's labels",
        ),
        (Fact.STOP_DOUBLED, "end on {} twice", "add it only to text that does not end on it"),
        (Fact.STOP_REPEATED, "end on {} twice, whitespace aside", "strip the text's last newline"),
    ):
        if count := split.count(fact):
            occurrences = split.occurrences(fact)
            # TRL itself adds these second stops, after which nothing is ever generated.
            harmless = fact is Fact.STOP_REPEATED or (
                fact is Fact.STOP_DOUBLED and evidence.run.settings.objective.compares_answers
            )
            message = (
                f"{count} {seen.format(evidence.tokens.name(occurrences[0].token))}. The model "
                "will not meet that when it is used."
            )
            severity = "info" if harmless or holds_blocks(split) else by_share(count, "warning")
            verdicts.append(
                Verdict(severity, message, Remedy(fix, cure=Cure.DROP_DOUBLED), count, occurrences)
            )
    return min(verdicts, key=lambda verdict: verdict.severity == "info", default=None)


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
    if not count.at_least(0.5) or holds_blocks(split) or settings.splits_documents:
        return None
    assert tokens.bos is not None
    fix = "tokenize with add_special_tokens=True, or put tokenizer.bos_token before each text"
    if settings.keeps_end and split.count(Fact.LONGEST).share >= count.share:
        fix = f"raise max_length above {split.longest}: keeping a row's end cuts off its start"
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
    level="warning",
    harm="""A decoder continues from the last position. If that is padding, the generations and
        the metrics computed from them are noise.""",
    bad="""
        args["predict_with_generate"] = True
        collator = SafePadCollator(tokenizer, padding_side="right")""",
    good="""
        args["predict_with_generate"] = True
        collator = SafePadCollator(tokenizer, padding_side="left")""",
)
def padding_side(evidence: Evidence, split: Split) -> Verdict | None:
    """A decoder-only model generates from prompts that are padded on the right."""
    count = split.count(Fact.PADDED_RIGHT)
    if not count or not split.source.generates or split.context.task != "causal":
        return None
    return Verdict(
        "warning",
        f"The model generates from these batches, and {count} are padded on the right. It will "
        "continue from padding instead of from the prompt.",
        Remedy('tokenizer.padding_side = "left"', cure=Cure.PAD_PROMPTS_LEFT),
        count,
        split.occurrences(Fact.PADDED_RIGHT),
    )
