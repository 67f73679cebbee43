"""Stop tokens that are in the rows, but not in the loss."""

from safepad.checks.absent_stops import template_forgets_stop
from safepad.checks.registry import Reads, Topic, Verdict, check
from safepad.checks.remedies import MASK_BY_POSITION, Cure, Remedy, collator_or
from safepad.read.evidence import Evidence
from safepad.read.lengths import is_cut_before_padding
from safepad.read.split import Split
from safepad.read.text import has_conversations
from safepad.rows.facts import Fact


@check(
    Reads.LABELS,
    topic=Topic.STOPS,
    level="error",
    harm="""The loss looks normal, but no gradient ever favours the stop token, so the model talks
        until it is cut off. The usual causes are pad = EOS under a collator that masks by id, and
        an assistant mask that closes before the end-of-turn token.""",
    given="tokenizer.pad_token = tokenizer.eos_token",
    bad="collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)",
    good="collator = SafePadCollator(tokenizer)",
    known_problems="""Where pad is a stop token and no attention mask shows the padding, a cut row
        looks like one whose stop token is masked. If only the longest rows look so, they are taken
        to be cut.""",
)
def stop_masked(evidence: Evidence, split: Split) -> Verdict | None:
    """A run of supervised labels ends just before a real stop token, whose label is -100."""
    count, occurrences = split.count(Fact.STOP_MASKED), split.occurrences(Fact.STOP_MASKED)
    if not count or is_cut_before_padding(split):
        return None
    token, fix = occurrences[0].token, collator_or(split, MASK_BY_POSITION)
    if token == evidence.tokens.template.end_of_turn and template_forgets_stop(split):
        return None  # That token only opens the next turn, and stop-absent names the cause.
    by_id = token == evidence.tokens.pad
    if by_id and not split.is_stored(Fact.STOP_MASKED):
        role = "EOS" if token == evidence.tokens.eos else "that stop token"
        cause = (
            f"{split.source.collator_name} masks every token equal to the pad id, "
            f"and here pad is {role}."
        )
    elif token == evidence.tokens.template.end_of_turn and has_conversations(split.source):
        cause = "The assistant mask closes before the end-of-turn token."
        fix = "in the chat template, move that token inside {% generation %}...{% endgeneration %}"
    elif by_id and "labels" in split.stored_names:
        cause = "The rows' own labels leave it out, as they do when made by masking the pad id."
    else:
        cause = "The labels, or the mask that they are made from, close one token too early."
        fix = "extend each answer's labels or loss mask over its stop token"
    return Verdict(
        "error",
        f"The stop token {evidence.tokens.name(token)} ends a supervised passage in {count}, but "
        f"its label is -100 there. The loss will look normal, and those rows will never teach "
        f"the model to stop. {cause}",
        Remedy(fix, cure=Cure.LABEL_STOPS),
        count,
        occurrences,
        explains=("stop-absent", "stop-truncated", *(["pad-is-unk"] if by_id else [])),
    )
