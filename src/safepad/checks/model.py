"""Faults between the data, the tokenizer and the model's structure."""

from __future__ import annotations

from typing import TYPE_CHECKING

from safepad.checks.registry import Reads, Topic, Verdict, check, rule
from safepad.checks.remedies import NEW_CTC_HEAD, OWN_TOKENIZER, fix_command, repair_pair
from safepad.model.saved_model import SavedModel
from safepad.model.structure import text_config
from safepad.read.pad_needs import split_that_needs_pad
from safepad.report.errors import Unavailable
from safepad.report.remedy import Cure, Remedy
from safepad.rows.facts import Fact, Occurrence

if TYPE_CHECKING:
    from safepad.read.evidence import Evidence
    from safepad.read.split import Split


@check(
    Reads.RUN,
    topic=Topic.MODEL,
    level="error; warning for a pad id that no batch uses",
    harm="""The run crashes when it reaches that row, perhaps hours in, and on a GPU with only
        "device-side assert triggered" to go by.""",
    bad='tokenizer.add_special_tokens({"pad_token": "[PAD]"})',
    good="""
        tokenizer.add_special_tokens({"pad_token": "[PAD]"})
        model.resize_token_embeddings(len(tokenizer))""",
)
def id_out_of_range(evidence: Evidence) -> Verdict | None:
    """An id in the data, or the pad id, has no row in the embedding of a model of the run."""
    tokens, rows = evidence.tokens, evidence.limits.input_rows or evidence.limits.output_rows
    if evidence.run.model is None or rows is None:
        raise Unavailable("no model with a token embedding was given")
    for split in evidence.read_splits:
        if count := split.count(Fact.OUT_OF_RANGE):
            occurrences = split.occurrences(Fact.OUT_OF_RANGE)
            token = _offender(occurrences[0], rows)
            return Verdict(
                "error",
                f"{count} hold an id that the model's {rows:,} embedding rows do not have, such as "
                f"{tokens.name(token)}. The run would crash on reaching one.",
                _make_room(evidence, token),
                count,
                occurrences,
                explains=("tokenizer-mismatch", "padding-leaks", "pooling-pad-mismatch"),
                split=split.source.name,
            )
    if evidence.task == "ctc":  # Its labels hold neither pad nor EOS.
        return None
    for role, special in (("pad", tokens.pad), ("EOS", tokens.eos)):
        if special is not None and special >= rows:
            return Verdict(
                "warning" if evidence.labelled_splits or role == "EOS" else "error",
                f"The {role} token {tokens.name(special)} is past the model's {rows:,} embedding "
                "rows. The first batch that holds it will crash.",
                Remedy(
                    _resize(evidence, special),
                    fix_command(evidence.run.saved),
                    Cure.SET_SPECIAL_TOKENS,
                )
                if tokens.tokenizer.vocab_size <= rows
                else Remedy(OWN_TOKENIZER),
                explains=("tokenizer-mismatch", "stop-not-configured"),
            )
    return None


@rule("id-out-of-range", Reads.SAVED)
def pad_is_out_of_range_on_reload(evidence: Evidence, saved: SavedModel) -> Verdict | None:
    pad, rows, command = max(saved.pad_ids, default=0), saved.embedding_rows, fix_command(saved)
    if rows is None or pad < rows or command is None:
        return None
    return Verdict(
        "warning",
        f"The tokenizer or a config of {saved.name} has the pad id {pad}, past the model's "
        f"{rows:,} embedding rows. Loading it, or the first padded batch, will crash.",
        Remedy(command, command),
    )


def _make_room(evidence: Evidence, token: int) -> Remedy:
    if token < 0:
        return Remedy("keep -100 out of input_ids, and use no other negative label")
    if evidence.task == "ctc" and token < evidence.tokens.size:
        return Remedy(NEW_CTC_HEAD)
    if token in evidence.tokens.added:
        return Remedy(_resize(evidence, token), cure=Cure.SET_SPECIAL_TOKENS)
    return Remedy(OWN_TOKENIZER)


def _resize(evidence: Evidence, token: int) -> str:
    """A vocabulary with gaps has ids past its own length."""
    rows = "len(tokenizer)" if token < evidence.tokens.size else token + 1
    return f"model.resize_token_embeddings({rows})"


def _offender(occurrence: Occurrence, rows: int) -> int:
    labels = occurrence.marks.rows.labels
    is_label = labels is not None and 0 <= occurrence.token < rows
    return int(labels[occurrence.position]) if labels is not None and is_label else occurrence.token


@check(
    Reads.ROWS,
    topic=Topic.MODEL,
    level="error; warning where only a long completion would pass the limit",
    harm="""A learned position table has no entry past its end, so the run crashes on reaching the
        row. RoBERTa and Longformer reserve two entries. Rotary models have no such limit. A CTC
        model needs a frame of audio for each label, or its loss is infinite.""",
    bad="rows = [tokenizer(text * 20 + tokenizer.eos_token) for text in texts]",
    good="""
        rows = [tokenizer(text * 3 + tokenizer.eos_token) for text in texts]
        rows = [row for row in rows if len(row["input_ids"]) <= model.config.n_positions]""",
    known_problems="The audio of a CTC model is measured only in the sampled batches.",
)
def too_long(evidence: Evidence, split: Split) -> Verdict | None:
    """A row is longer than a model's learned position table, or than its audio can spell."""
    if evidence.run.model is None:
        raise Unavailable("no model was given")
    for fact, verb in ((Fact.TOO_LONG, "are longer than"), (Fact.TOO_WIDE, "are padded past")):
        if count := split.count(fact):
            occurrences, limits = split.occurrences(fact), evidence.limits
            is_source = occurrences[0].marks is not split.marks
            limit = limits.source_positions if is_source else limits.positions
            fix = f"max_length={limit}, or drop the longer rows"
            if split.context.task == "seq2seq" and not is_source:
                fix = f"drop the rows that have more than {limit} labels"
            return Verdict(
                "error",
                f"{count} {verb} the {limit:,} positions that the model has. The run would crash "
                "on reaching one.",
                Remedy(fix),
                count,
                occurrences,
            )
    return None


@check(
    Reads.RUN,
    topic=Topic.MODEL,
    level="error",
    harm="""A decoder's classification or reward head reads the last token that is not
        config.pad_token_id, whatever the attention mask says. With the wrong id it scores
        padding, and with none it refuses a batch.""",
    bad="model.config.pad_token_id = None",
    good="model.config.pad_token_id = tokenizer.pad_token_id",
)
def pooling_pad_mismatch(evidence: Evidence) -> Verdict | None:
    """A decoder classifier's config.pad_token_id is unset, or is not the id that pads."""
    tokens, settings = evidence.tokens, evidence.run.settings
    if not evidence.limits.pools_by_pad:
        return None
    pooled = getattr(text_config(evidence.model), "pad_token_id", None)
    if settings.will_align_ids and tokens.pad is not None:
        pooled = tokens.pad
    is_nested = text_config(evidence.model) is not evidence.model.config
    setting = f"model.config{'.get_text_config()' if is_nested else ''}.pad_token_id"
    fix = f"{setting} = tokenizer.pad_token_id"
    if pooled is None:
        sizes = [split.source.batch_size for split in evidence.splits] or [2]
        if max(sizes) == 1 and not settings.objective.compares_answers:
            return None
        if split_that_needs_pad(evidence) is not None:
            return None  # That is the cause, and its remedy sets the config too.
        return Verdict(
            "error" if sizes[0] > 1 or settings.objective.compares_answers else "warning",
            "The model finds each row's last token by config.pad_token_id, which is unset. The "
            "first batch of more than one row would crash.",
            repair_pair(evidence.run)
            if tokens.pad is None
            else Remedy(fix, cure=Cure.SET_POOLING_PAD),
            explains=("padding-leaks",),
        )
    harm = f"pools by config.pad_token_id, which is {tokens.name(pooled)}. It will score padding."
    for split in evidence.read_splits:
        wrong = [one for one in split.occurrences(Fact.PADDED_RIGHT) if one.token != pooled]
        if wrong:
            count, pad_id = split.count(Fact.PADDED_RIGHT), wrong[0].token
            return Verdict(
                "error",
                f"{count} are padded with {tokens.name(pad_id)}, but the model {harm}",
                Remedy(
                    fix if pad_id == tokens.pad else f"{setting} = {pad_id}",
                    cure=Cure.SET_POOLING_PAD,
                ),
                count,
                wrong,
                explains=("padding-leaks",),
                split=split.source.name,
            )
    right = tokens.tokenizer.padding_side == "right"
    if not evidence.splits and right and tokens.pad is not None and tokens.pad != pooled:
        message = f"The tokenizer pads with {tokens.name(tokens.pad)}, but the model {harm}"
        return Verdict("error", message, Remedy(fix, cure=Cure.SET_POOLING_PAD))
    return None
