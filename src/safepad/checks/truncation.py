"""Rows that were cut before their end."""

from safepad.checks.registry import Reads, Topic, Verdict, by_rows, by_share, check, is_trained_on
from safepad.checks.remedies import (
    APPEND_EOS,
    Remedy,
    keep_rows_whole,
    position_limit,
    raise_max_length,
)
from safepad.read.evidence import Evidence
from safepad.read.lengths import (
    continues_documents,
    holds_blocks,
    is_cut_before_padding,
    lacks_stops_at_any_length,
    length_that_keeps,
    pairs_cut_alike,
)
from safepad.read.split import Split
from safepad.rows.facts import Fact
from safepad.rows.tally import Count


@check(
    Reads.LABELS,
    topic=Topic.STOPS,
    level="warning from 5% of rows, else info; info in an evaluation set, and for documents that "
    "go on in another row",
    harm="""SFTTrainer appends EOS and then truncates, so a long row loses it. The model learns
        that long answers do not end. In a preference pair, the cut can also leave chosen and
        rejected the same, and then the pair teaches nothing.""",
    bad="""
        ended = [text + tokenizer.eos_token for text in texts]
        rows = [tokenizer(text, truncation=True, max_length=12) for text in ended]""",
    good="""
        rows = [tokenizer(text + tokenizer.eos_token) for text in texts]
        rows = [row for row in rows if len(row["input_ids"]) <= 12]""",
    known_problems="""Documents that go on in another row are told by rows that start in mid-text:
        with no BOS, or with a space, a small letter or punctuation. In a script that has no
        capitals, such as Chinese or Arabic, few rows show that, so it may be wrong either way.
        Pairs are compared in the sample only, and not in a stream.""",
)
def stop_truncated(evidence: Evidence, split: Split) -> Verdict | None:
    """The longest rows end on no stop token: truncation cut it off."""
    return _cut_rows(split) or _pairs_cut_alike(split)


def _cut_rows(split: Split) -> Verdict | None:
    settings, before_padding = split.run.settings, is_cut_before_padding(split)
    fact = Fact.STOP_MASKED if before_padding else Fact.OPEN_LONGEST
    count, length = split.count(fact), split.longest - before_padding
    if not count or settings.splits_documents or holds_blocks(split):
        return None
    at_limit = length == settings.max_length
    is_chance = count.count == 1 and not (before_padding or split.count(Fact.STOPLESS_LONGEST))
    if (is_chance and not at_limit) or lacks_stops_at_any_length(split):
        return None
    fix = _longer(split, length)
    # One row is the longest by chance, and shows no limit that all are cut at.
    is_lone_row = count.count == 1 and not at_limit
    if is_lone_row or (not at_limit and not split.count(Fact.CLOSED)):
        fix += f"; if they are whole, {APPEND_EOS}"
    limit = f"{length:,} tokens (max_length)" if at_limit else f"{length:,} tokens"
    severity, harm = (
        by_share(count, "warning"),
        "They teach the model that long answers do not end.",
    )
    if not is_trained_on(split):
        severity, harm = "info", "The evaluation loss leaves out how they end."
    elif not at_limit and continues_documents(split):
        severity = "info"
        harm = "About as many start in mid-text, so these documents seem to go on in another row."
        fix = f"nothing is needed if they do; otherwise {fix}"
    verb = "may have been" if is_lone_row else "are"
    if pairs := _count_of_pairs_cut_alike(split):
        harm += f" In {pairs}, the cut leaves chosen and rejected the same, so they teach nothing."
    return Verdict(
        severity,
        f"{count} {verb} cut at {limit}, before their stop token. {harm}",
        Remedy(fix),
        count,
        split.occurrences(fact),
    )


def _pairs_cut_alike(split: Split) -> Verdict | None:
    """A reward model has no stop token to lose, and some trainers add one after the cut."""
    count = _count_of_pairs_cut_alike(split)
    # One longest row that is its own rejected answer shows no limit on the length.
    if not count or (count.count == 1 and split.longest != split.run.settings.max_length):
        return None
    return Verdict(
        by_rows(split, count, "warning"),
        f"In {count}, chosen and rejected are the same once they are cut at {split.longest:,} "
        "tokens. Such a pair gives no gradient, and its loss stays at 0.693.",
        Remedy(_longer(split, split.longest)),
        count,
        pairs_cut_alike(split),
    )


def _count_of_pairs_cut_alike(split: Split) -> Count:
    return split.count_of([pair.index for pair in pairs_cut_alike(split)])


def _longer(split: Split, length: int) -> str:
    needed, positions = length_that_keeps(split, 0.99), position_limit(split)
    if needed is None or needed <= length:
        return f"{raise_max_length(split, length)}drop the rows that are longer"
    if positions is not None and needed > positions:
        return f"drop or split the long rows: keeping 99% whole would take {needed} positions"
    return keep_rows_whole(needed)
