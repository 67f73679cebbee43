"""Answers that end on no stop token."""

from dataclasses import replace

from safepad.chat.round_trip import round_trip
from safepad.checks.registry import Reads, Topic, Verdict, by_rows, check
from safepad.checks.remedies import (
    APPEND_EOS,
    MASK_BY_POSITION,
    Cure,
    Remedy,
    by_repairing_pair,
    collator_or,
    is_known_collator,
)
from safepad.model.tokens import Tokens
from safepad.read.evidence import Evidence
from safepad.read.lengths import holds_blocks, lacks_stops_at_any_length
from safepad.read.split import Split
from safepad.read.text import has_conversations
from safepad.read.whole_rows import stopless_rows, whole_rows_of
from safepad.rows.facts import Fact, Occurrence
from safepad.saved.runtimes import LAST_STOP_NAME

_TAIL = 24


@check(
    Reads.LABELS,
    topic=Topic.STOPS,
    level="warning from 5% of rows, else info; info for pretraining blocks",
    harm="""The model never sees where a text ends, so it does not learn to stop. Llama's and
        GPT-2's tokenizers add no EOS by themselves. The chat template may also end no answer, or
        the stop token may have been tokenized as ordinary text.""",
    bad="rows = [tokenizer(text) for text in texts]",
    good="rows = [tokenizer(text + tokenizer.eos_token) for text in texts]",
    known_problems="Rows that all have one length and no masked prompt are taken to be blocks.",
)
def stop_absent(evidence: Evidence, split: Split) -> Verdict | None:
    """Rows that were not cut short hold no supervised stop token."""
    tokens = evidence.tokens
    if verdict := _template_ends_no_answer(split):
        return verdict
    shorter, longest = split.count(Fact.STOPLESS_SHORTER), split.count(Fact.STOPLESS_LONGEST)
    spelled = spelled_stop(split) if shorter or longest else None
    if holds_blocks(split) and spelled is None:
        if longest.share < 0.9:
            return None
        message = (
            f"{longest} are blocks of {split.longest:,} tokens with no stop token. That suits "
            "pretraining, but it does not teach the model to stop."
        )
        return Verdict("info", message, Remedy(f"if these are documents, {APPEND_EOS}"), longest)
    are_whole = spelled is not None or lacks_stops_at_any_length(split)
    count = shorter + longest if are_whole else shorter
    if not count:
        return None
    cause, remedy = _spelled_out(split, spelled) if spelled else _left_out(split)
    if tokens.pad_is_stop and split.source.collator is not None and not is_known_collator(split):
        by_position = collator_or(split, MASK_BY_POSITION)
        # A target's ids are its labels, so one that is masked leaves no trace in the batch.
        if split.context.task == "seq2seq" and split.stored is None and tokens.adds_eos:
            cause = "This tokenizer adds EOS, but pad is EOS, so masking by id would remove it."
            remedy = replace(remedy, text=by_position)
        else:
            text = f"{remedy.text}; and since pad is a stop token, {by_position}"
            remedy = replace(remedy, text=text)
    return Verdict(
        by_rows(split, count, "warning"),
        f"{count} end on no supervised stop token ({_names(tokens)}). They teach the model to go "
        f"on for ever. {cause}",
        remedy,
        count,
        open_rows(split) if are_whole else split.occurrences(Fact.STOPLESS_SHORTER),
        explains=("stop-truncated",) if are_whole else (),
    )


def _template_ends_no_answer(split: Split) -> Verdict | None:
    if not template_forgets_stop(split):
        return None
    masked = split.occurrences(Fact.STOP_MASKED)
    count = split.count(Fact.OPEN_SHORTER) + split.count(Fact.OPEN_LONGEST)
    if masked and masked[0].token == split.context.tokens.template.end_of_turn:
        count += split.count(Fact.STOP_MASKED)
    if count.share < 0.5:  # The rows were given their stop tokens in another way.
        return None
    return Verdict(
        "warning",
        f"In {count}, an answer ends on no stop token, because the chat template puts nothing "
        "after an answer. The model will learn to go on with the next turn.",
        Remedy("in the chat template, put {{ eos_token }} after each answer"),
        count,
        [*open_rows(split), *masked],
        explains=("stop-truncated", "stop-not-configured"),
    )


def _spelled_out(split: Split, text: str) -> tuple[str, Remedy]:
    tokens = split.context.tokens
    if text == tokens.template.split_marker:
        cause = f"The template ends a turn on {text!r}, which is no token."
        return cause, by_repairing_pair(split.run, "before tokenizing", cure=None)
    if text in map(tokens.text, tokens.stops):
        cause = f"They end on the text {text!r}, but it was split into pieces of ordinary text."
        fix = "tokenize with split_special_tokens=False, or append the stop token's id to the ids"
    else:
        cause = f"They end on the text {text!r}, which this tokenizer splits into ordinary pieces."
        fix = f"write tokenizer.eos_token in place of {text!r}"
    return cause, Remedy(fix)


def _left_out(split: Split) -> tuple[str, Remedy]:
    """A cure is given only where some rows show that they are whole."""
    tokens = split.context.tokens
    if template_leaves_answers_open(split):
        cause = "The chat template ends an answer only by opening the next turn."
        return cause, Remedy(_append_stop(split))
    text = split.run.settings.text_column
    if {text, "prompt", "completion"} <= set(getattr(split.source.unprepared, "column_names", ())):
        cause = f"SFTTrainer appends EOS to the {text} column, but trains on prompt and completion."
        return cause, Remedy(f"remove the {text} column, or the prompt and completion columns")
    if split.count(Fact.CLOSED):
        cause = "Other rows have one, so these were cut or put together differently."
        return cause, Remedy("truncate first and add the stop token afterwards, or drop these rows")
    if tokens.adds_eos:
        cause = "This tokenizer adds EOS, so it was turned off or cut away."
        fix = "tokenize with add_special_tokens=True, and keep the last token"
    else:
        cause, fix = "This tokenizer adds no EOS by itself.", APPEND_EOS
    assert split.marks is not None
    whole, rows = whole_rows_of([split.marks], tokens), stopless_rows(split.marks).values()
    are_whole = [whole.includes(row, tokens) for row in rows]
    if are_whole.count(False) > len(are_whole) / 5:
        cause += " Many rows end in mid-text, and a stop token there would teach it to break off."
        fix += ", and do so before any text is cut"
    return cause, Remedy(fix, cure=Cure.APPEND_STOP if any(are_whole) else None)


def _append_stop(split: Split) -> str:
    tokens, marker = split.context.tokens, split.context.tokens.template.end_of_turn
    if marker is None or not round_trip(split).chats:
        return APPEND_EOS
    return f"end each conversation on {tokens.text(marker)!r}, and train that token"


def _names(tokens: Tokens) -> str:
    return " or ".join(tokens.name(stop) for stop in sorted(tokens.stops) if stop < tokens.size)


def open_rows(split: Split) -> list[Occurrence]:
    """The sampled rows whose last answer ends on no stop token."""
    rows = [*split.occurrences(Fact.OPEN_SHORTER), *split.occurrences(Fact.OPEN_LONGEST)]
    return sorted(rows, key=lambda row: row.index)


def spelled_stop(split: Split) -> str | None:
    """The stop token's text, if most open rows end on that text in ordinary tokens."""
    rows = open_rows(split)[:32]
    found = [text for row in rows if (text := _stop_text_before(row, split.context.tokens))]
    return found[0] if 2 * len(found) > len(rows) else None


def _stop_text_before(row: Occurrence, tokens: Tokens) -> str | None:
    begin = max(row.position + 1 - _TAIL, int(row.marks.start[row.row]))
    tail = row.marks.rows.ids[begin : row.position + 1].tolist()
    ordinary = [token for token in tail if token not in tokens.added]
    # Some tokenizers decode with spaces between the pieces.
    text = "".join(tokens.decode(ordinary).split())
    for name in (*map(tokens.text, sorted(tokens.stops)), tokens.template.split_marker):
        if name and text.endswith(name):
            return name
    well_known = LAST_STOP_NAME.search(text)
    return well_known[0] if well_known else None


def template_leaves_answers_open(split: Split) -> bool:
    """Whether the rows were made with a chat template that puts nothing after an answer."""
    if not split.context.tokens.template.leaves_answer_open:
        return False
    return round_trip(split).chat_share > 0.5 or has_conversations(split.source)


def template_forgets_stop(split: Split) -> bool:
    """Whether the template ends no answer, and the model does not stop at the next role's marker.

    GLM does stop there. SFTTrainer adds that marker to any model's stop ids, so the ids that were
    saved with the model count, where they are known.
    """
    tokens, saved = split.context.tokens, split.run.saved
    stop_ids = tokens.configured if saved is None else saved.stop_ids
    return tokens.template.end_of_turn not in stop_ids and template_leaves_answers_open(split)
