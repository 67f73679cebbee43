"""Faults of the tokens that stand in for an image, a video or a sound."""

from safepad.checks.registry import Reads, Topic, Verdict, check
from safepad.checks.remedies import STOP_CODES, Cure, Remedy, collator_or
from safepad.read.evidence import Evidence
from safepad.read.split import Split
from safepad.rows.facts import Fact
from safepad.rows.schema import MEDIA_COLUMNS

_MUCH_OF_THE_LOSS = 0.25
_WITH_AN_IMAGE_TOKEN = """
        tokenizer.add_tokens("<image>", special_tokens=True)
        model.resize_token_embeddings(len(tokenizer))
        model.config.image_token_id = image = tokenizer.convert_tokens_to_ids("<image>")"""


@check(
    Reads.LABELS,
    topic=Topic.LABELS,
    level="warning from a quarter of the labels, else info",
    harm="""An image takes hundreds of copies of one token. Predicting them is most of the loss, so
        the loss says little about the answers, and the model learns to write that token.""",
    given=_WITH_AN_IMAGE_TOKEN,
    bad="""
        rows = [tokenizer("<image>" * 16 + text + tokenizer.eos_token) for text in texts]
        collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)""",
    good="""
        rows = [tokenizer("<image>" * 16 + text + tokenizer.eos_token) for text in texts]
        for row in rows:
            row["labels"] = [-100 if token == image else token for token in row["input_ids"]]""",
    known_problems="""Placeholders are read from the model's config, so a model with code of its
        own that names them otherwise is not checked. A model that is meant to write its
        placeholders is reported too, unless it has an audio codec.""",
)
def placeholder_in_loss(evidence: Evidence, split: Split) -> Verdict | None:
    """The tokens that stand in for an image, a video or a sound have labels."""
    count = split.count(Fact.PLACEHOLDER_LABELLED)
    if not count:
        return None
    occurrences = split.occurrences(Fact.PLACEHOLDER_LABELLED)
    sums, token = split.tally_for(Fact.PLACEHOLDER_LABELLED).sums, occurrences[0].token
    share = sums["placeholders"] / sums["labels"]
    fix = f"labels[labels == {token}] = -100"
    if "labels" not in split.stored_names:
        fix = collator_or(split, f"{fix} in the collator")
    return Verdict(
        "warning" if share >= _MUCH_OF_THE_LOSS else "info",
        f"The placeholder {evidence.tokens.name(token)} is trained in {count}, and placeholders "
        f"are {share:.0%} of the labels. The model never has to write one, so that share of the "
        "loss teaches it nothing useful.",
        Remedy(fix, cure=Cure.MASK_PLACEHOLDERS),
        count,
        occurrences,
    )


@check(
    Reads.ROWS,
    topic=Topic.BATCHES,
    level="error where a row is cut inside an image; warning where a batch has no placeholder",
    harm="""The model puts an image's features where its placeholders are. With too few of them the
        run crashes with "Image features and image tokens do not match", perhaps hours in, or the
        model never sees the image.""",
    given=_WITH_AN_IMAGE_TOKEN,
    bad="""
        ended = [text + "<image>" * 16 + tokenizer.eos_token for text in texts]
        rows = [tokenizer(text, truncation=True, max_length=24) for text in ended]""",
    good="""
        rows = [tokenizer(text + "<image>" * 16 + tokenizer.eos_token) for text in texts]
        for row in rows:
            row["labels"] = [-100 if token == image else token for token in row["input_ids"]]""",
    known_problems="""The features are not counted. So it misses a row that has lost a whole image,
        or has too few placeholders, in a batch whose other rows have theirs.""",
)
def placeholder_missing(evidence: Evidence, split: Split) -> Verdict | None:
    """Truncation cuts through an image's placeholders, or a batch has images and no placeholder."""
    media = evidence.limits.media_tokens
    if not media or split.context.task != "causal":
        return None
    ends = split.occurrences(Fact.ENDS_ON_PLACEHOLDER)
    if ends and not split.holds_prompts and {len(row.real_ids) for row in ends} == {split.longest}:
        count = split.count(Fact.ENDS_ON_PLACEHOLDER)
        return Verdict(
            "error",
            f"{count} are cut at {split.longest:,} tokens, inside a run of "
            f"{evidence.tokens.name(ends[0].token)}. They have fewer placeholders than features, "
            "so the run would crash on reaching one.",
            Remedy(
                "do not truncate (max_length=None); make the images smaller, or drop these rows"
            ),
            count,
            ends,
            explains=(*STOP_CODES, "no-labels"),
        )
    with_placeholder = {row.index for row in split.occurrences(Fact.HAS_PLACEHOLDER)}
    rows = sorted(
        row
        for batch in split.sample.batches
        if MEDIA_COLUMNS.keys() & batch.names and with_placeholder.isdisjoint(batch.index)
        for row in batch.index
    )
    if not rows or -1 in with_placeholder:
        return None
    count = split.count_of(rows)
    name = " or ".join(map(evidence.tokens.name, sorted(media)))
    return Verdict(
        "warning",
        f"{count} are in batches that have images or sound, but no {name}. The model has nowhere "
        "to put the features, so it will crash or ignore them.",
        Remedy("put the placeholder in each text, as processor.apply_chat_template does"),
        count,
    )
