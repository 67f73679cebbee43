"""From a sample of batches to the facts about their rows."""

from dataclasses import replace

import numpy as np

from safepad.model.objective import Objective, Task
from safepad.model.structure import is_transformers_model, unwrap
from safepad.model.tokens import Tokens
from safepad.read.run import Run
from safepad.read.sample import Batch, Sample
from safepad.read.split import Split
from safepad.rows.facts import Fact
from safepad.rows.layouts import TARGET_TASKS, Columns, read_rows
from safepad.rows.marking import mark
from safepad.rows.ragged import Rows
from safepad.rows.schema import IGNORE, LOSS_MASKS

UNKNOWN_LAYOUT = "the batches have a layout that safepad does not know"


def with_sample(split: Split, sample: Sample) -> Split:
    """`split` with the facts that `sample` shows, or with the reason why it shows none."""
    later = (replace(batch, whole=None) for batch in sample.batches[1:])
    sample = replace(sample, batches=(*sample.batches[:1], *later))
    split = replace(split, sample=sample, stored=None, marks=None, unread=None)
    if not sample.batches:
        return replace(split, unread="no batch could be made")
    split = replace(split, context=replace(split.context, task=_task_of(split)))
    pairs = [_collated_and_stored(split, batch) for batch in sample.batches]
    collated = [rows for rows, _ in pairs if rows is not None]
    if len(collated) < len(pairs):
        return replace(split, unread=f"{UNKNOWN_LAYOUT} (columns: {split.batch_names})")
    marks = mark(Rows.joined(collated), split.context)
    stored_rows = [rows for _, rows in pairs if rows is not None]
    if len(stored_rows) < len(pairs):
        return replace(split, marks=marks)
    stored = mark(Rows.joined(stored_rows), split.context)
    if len(stored.rows) == len(marks.rows) and marks.rows.labels is not None:
        lost = stored.flags(Fact.PROMPT_MASKED) & marks.flags(Fact.LABELLED)
        lost &= ~marks.flags(Fact.PROMPT_MASKED)
        # A collator that cuts the prompt off has not lost its mask.
        lost &= marks.end - marks.start >= stored.end - stored.start
        marks.add_rows(Fact.MASK_LOST, lost, marks.start)
    return replace(split, marks=marks, stored=stored)


def _task_of(split: Split) -> Task | None:
    """What the labels mean. None where they cannot be lined up with the ids."""
    context, settings, first = split.context, split.run.settings, split.sample.batches[0]
    task, names = context.task, set(first.names)
    if task is None and settings.objective is not Objective.ONLINE_RL:
        uncollated = split.source.collator is None
        task = _inferred_task(names, first.collated, context.tokens, split.run, uncollated)
    if task != "causal":
        return task
    if context.limits.takes_shifted_labels or "shift_labels" in names:
        return None
    # With no labels, a loss of the user's own need not be about the next token at all.
    unlabelled = names.isdisjoint(("labels", *LOSS_MASKS))
    is_own = settings.own_loss or split.source.in_own_loop
    is_unknown = is_own and unlabelled and not settings.objective.compares_answers
    return None if is_unknown else task


def _inferred_task(
    names: set[str], columns: Columns, tokens: Tokens, run: Run, stored: bool
) -> Task | None:
    """The task of a batch with these column `names`, where no model tells it."""
    ids, labels = columns.get("input_ids"), columns.get("labels")
    if "decoder_input_ids" in names:
        # BLIP takes them without being an encoder-decoder, and shifts its labels as a decoder does.
        model = unwrap(run.model)
        has_no_decoder = is_transformers_model(model) and not model.config.is_encoder_decoder
        return None if has_no_decoder else "seq2seq"
    if ids is None and labels is not None and hasattr(tokens.tokenizer, "word_delimiter_token"):
        return "ctc"
    if labels is None and names & {"label", "labels", "start_positions"} and ids is not None:
        return "classification"
    if ids is None or tokens.is_encoder:
        return None
    if labels is None:
        implied = stored and run.model is None
        return "causal" if implied or "completion_mask" in names else None
    supervised = labels.values != IGNORE
    if not labels.lines_up_with(ids):
        return "seq2seq" if run.model is None and labels.values.max(initial=0) > 1 else None
    are_stops = np.isin([labels.values, ids.values], [*tokens.stops]).all(axis=0)
    matches = ((labels.values == ids.values) | are_stops)[supervised].sum()
    if run.model is None:  # A model of the user's own may well want them shifted.
        matches = max(matches, (labels.values == np.roll(ids.values, -1))[supervised].sum())
    return "causal" if matches >= 0.8 * supervised.sum() else None


def _collated_and_stored(split: Split, batch: Batch) -> tuple[Rows | None, Rows | None]:
    task, tokens, index = split.context.task, split.context.tokens, np.array(batch.index)
    stored = read_rows(batch.stored, index, task, split.run.settings)
    rows = read_rows(batch.collated, index, task, split.run.settings)
    if rows is not None and "position_ids" in batch.names and rows.attended is None:
        rows = _without_padding_documents(rows)
    if rows is not None and stored is not None and split.source.collator is not None:
        source = rows.source
        if source is not None and stored.source is not None:
            source = locate(source, stored.source, tokens, targets=False)
        rows = replace(locate(rows, stored, tokens, targets=task in TARGET_TASKS), source=source)
    return rows, stored


def _without_padding_documents(rows: Rows) -> Rows:
    """A packed row's padding has positions of its own, and so reads as one more document."""
    if rows.labels is None or not len(rows.ids):
        return rows
    begins, ends = rows.offsets[:-1], rows.offsets[1:]
    varied = np.minimum.reduceat(rows.ids, begins) != np.maximum.reduceat(rows.ids, begins)
    keep = varied | np.logical_or.reduceat(rows.labels != IGNORE, begins)
    unequal = None if rows.unequal is None else rows.unequal[keep]
    return replace(rows.between(begins[keep], ends[keep]), index=rows.index[keep], unequal=unequal)


def locate(rows: Rows, stored: Rows, tokens: Tokens, targets: bool) -> Rows:
    """Find each stored row within its collated one, so that the rest is known to be padding.

    A row that the collator changed in another way is left as it is. `targets` says that the rows
    are the labels of an encoder-decoder or of a CTC model.
    """
    if len(rows) != len(stored):
        return rows
    begins, ends = stored.attended_bounds()
    own, ids = np.full((len(rows), 2), -1), rows.ids.copy()
    for row in range(len(rows)):
        mine = stored.ids[begins[row] : ends[row]]
        whole = ids[rows.offsets[row] : rows.offsets[row + 1]]
        if targets and len(mine) > 1 and len(whole) and mine[0] != whole[0] == mine[1]:
            mine = mine[1:]  # Whisper's collators take the decoder's start off.
        spare = len(whole) - len(mine)
        if spare < 0:
            continue
        head = whole[: len(mine)]
        if targets and ((head == mine) | (head == IGNORE)).all():
            head[:] = mine  # A target that was masked has no id of its own in the batch.
        if np.array_equal(head, mine) and len(set(whole[len(mine) :].tolist())) <= 1:
            own[row] = 0, len(mine)
        elif np.array_equal(whole[spare:], mine) and len(set(whole[:spare].tolist())) == 1:
            added_bos = spare == 1 and whole[0] == tokens.bos
            own[row] = (-1, -1) if added_bos else (spare, len(whole))
    return replace(rows, ids=ids, own=own, index=stored.index)
