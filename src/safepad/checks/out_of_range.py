"""Ids for which a model of the run has no embedding row."""

from safepad.checks.registry import Reads, Topic, Verdict, check, rule
from safepad.checks.remedies import NEW_CTC_HEAD, OWN_TOKENIZER, Cure, Remedy, fix_command
from safepad.model.limits import limits_of
from safepad.model.objective import Objective
from safepad.model.structure import text_config, unwrap
from safepad.read.evidence import Evidence
from safepad.read.split import Split
from safepad.report.errors import Unavailable
from safepad.rows.facts import Fact, Occurrence
from safepad.saved.runtimes import SavedModel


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


@rule("id-out-of-range", Reads.RUN)
def id_is_past_another_models_embedding(evidence: Evidence) -> Verdict | None:
    tokens, own_rows = evidence.tokens, evidence.limits.input_rows
    highest = max(map(_highest_id, evidence.read_splits), default=-1)
    # Under online RL the rows are only prompts, and the model may write any token after them.
    writes = evidence.run.settings.objective is Objective.ONLINE_RL
    for role, model in evidence.run.other_models:
        rows = limits_of(model).input_rows
        if rows is None:
            continue
        resize = Remedy(f"call resize_token_embeddings(len(tokenizer)) on the {role} model too")
        past = f"is past the {role} model's {rows:,} embedding rows."
        if role == "reward":  # It has a tokenizer of its own, whose pad id is in its config.
            pad = getattr(text_config(unwrap(model)), "pad_token_id", None)
            if pad is not None and pad >= rows:
                message = f"Its pad id, {pad}, {past} The first padded batch would crash."
                fix = f"call resize_token_embeddings({pad + 1}) on the reward model"
                return Verdict("error", message, Remedy(fix))
        elif own_rows is not None and rows <= highest < own_rows:
            message = f"The rows hold {tokens.name(highest)}, which {past} The run would crash."
            return Verdict("error", message, resize)
        elif own_rows is not None and writes and rows < min(own_rows, tokens.size):
            message = f"The model can write {tokens.name(rows)}, which {past} The run would crash."
            return Verdict("warning", message, resize)
    return None


def _highest_id(split: Split) -> int:
    assert split.marks is not None
    tallies = (split.marks, split.marks.source, split.tally_for(Fact.OUT_OF_RANGE))
    return max(one.highest_id for one in tallies if one is not None)
