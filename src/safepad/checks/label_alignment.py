"""Labels that do not line up with the tokens that the model is given."""

from functools import reduce
from operator import add

from safepad.chat.breaches import Cause
from safepad.checks.registry import Reads, Topic, Verdict, by_rows, check, worst_of
from safepad.checks.remedies import STOP_CODES, Remedy, collator_or
from safepad.checks.round_trips import Wording, verdict_on
from safepad.read.evidence import Evidence
from safepad.read.split import Split
from safepad.report.findings import Severity
from safepad.rows.facts import Fact

_EXPLAINS = (*STOP_CODES, "pad-in-loss", "mask-lost", "no-labels", "attention-mismatch")
_JOIN = "put prompt and answer together in input_ids, and copy them to labels"
#: Each fact with its level, what is said of the rows' labels, and its remedy.
_CAUSES: dict[Fact, tuple[Severity, str, str]] = {
    Fact.LABELS_SHIFTED: (
        "error",
        "are their ids shifted by one. The model shifts them again, so it will learn to predict "
        "the token after next.",
        "set labels to input_ids, unshifted",
    ),
    Fact.LABELS_LATE: (
        "error",
        "train each position to predict its own token, and not the next one. The loss will fall "
        "to 0 while the model learns only to copy.",
        "shift by one in the loss: compare logits[:, :-1] with input_ids[:, 1:]",
    ),
    Fact.LABELS_UNEQUAL: (
        "error",
        "are not as many as their ids. A causal model needs one label for each id.",
        _JOIN,
    ),
    Fact.LABELS_GIVEN_TO_DECODER: (
        "error",
        "are also their decoder_input_ids. The decoder is shown each token that it is to predict, "
        "so the loss will fall to 0 while it learns only to copy.",
        "leave decoder_input_ids out, so that the model makes them from the labels",
    ),
    Fact.LABELS_BLANKED: (
        "warning",
        "repeat one id over a whole passage. Only -100 leaves a token out of the loss, so the "
        "model will learn to write that id.",
        "give the tokens that are not to be trained the label -100",
    ),
    Fact.LABELS_UNRELATED: (
        "warning",
        "are another text than their ids. A causal model learns each next token of its own input, "
        "so it will learn noise.",
        _JOIN,
    ),
}
_LATE = {
    Cause.FIRST_TOKEN_MASKED: Wording(
        "In {count}, the labels start at an answer's second token. The model will not learn how "
        "to begin an answer. The loss mask is probably shifted by one.",
        "mask only the prompt: the model shifts the labels itself",
    )
}


@check(
    Reads.LABELS,
    topic=Topic.LABELS,
    level="error; warning where the labels merely differ from the ids, or start one token late",
    harm="""A model shifts its labels itself. Shifted twice, a causal model learns to predict the
        token after next, and generates text with every other word missing. Given its labels as
        decoder_input_ids, an encoder-decoder learns to copy them. Under a loss mask that is off by
        one, the first token of an answer is never trained.""",
    bad="""
        rows = [{**row, "labels": row["input_ids"][1:] + [-100]} for row in rows]
        collator = DataCollatorForSeq2Seq(tokenizer)""",
    good="""
        rows = [{**row, "labels": row["input_ids"]} for row in rows]
        collator = DataCollatorForSeq2Seq(tokenizer)""",
    known_problems="""A loss mask that starts late is seen only after a chat template's prompt. A
        prompt that is meant to give the answer's first token looks the same.""",
)
def labels_shifted(evidence: Evidence, split: Split) -> Verdict | None:
    """The labels do not line up with the ids: they are shifted by hand, or are another text."""
    if split.context.task == "causal" and getattr(split.source.own_collator, "mlm", None) is True:
        return Verdict(
            "error",
            f"{split.source.collator_name} hides tokens at random, since its mlm is True, but "
            "this is a causal model. It will learn only a few tokens of a corrupted text.",
            Remedy(collator_or(split, "give the collator mlm=False")),
            explains=(*_EXPLAINS, "unk-heavy"),
        )
    counts = {fact: count for fact in _CAUSES if (count := split.count(fact))}
    verdicts = []
    for fact, count in counts.items():
        severity, seen, fix = _CAUSES[fact]
        if fact is not Fact.LABELS_UNEQUAL:  # One row of that kind is enough to crash the run.
            severity = by_rows(split, count, severity)
        # One mistake shows as several of these facts, so the finding covers the rows of them all.
        facts = [fact, *(other for other in counts if other is not fact)]
        covered = reduce(add, [counts[one] for one in facts])
        rows = [row for one in facts for row in split.occurrences(one)]
        message = f"The labels of {count} {seen}"
        verdicts.append(Verdict(severity, message, Remedy(fix), covered, rows, _EXPLAINS))
    if late := verdict_on(_LATE, split):
        verdicts.append(late)
    return worst_of(verdicts)
