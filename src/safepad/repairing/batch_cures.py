"""Cures that correct each batch, and putting them around the user's collator."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from safepad.checks.reach import has_plain_batches, is_in_stored_rows
from safepad.checks.remedies import MOVING_CURES, Cure
from safepad.collate.collator import SafePadCollator, stop_watch_of
from safepad.model.objective import Objective
from safepad.model.tokens import as_ids
from safepad.read.evidence import Evidence
from safepad.read.example import Row
from safepad.read.gather import unread_evidence
from safepad.read.isolation import is_stream, isolated
from safepad.read.run import Source
from safepad.read.upstream.copies import forget_dataloaders, keeping_columns
from safepad.read.whole_rows import whole_rows_of
from safepad.repairing.attempt import Attempt
from safepad.repairing.correcting import CorrectingCollator, Corrections
from safepad.repairing.edits import Change
from safepad.repairing.row_layout import RowLayout
from safepad.repairing.token_edits import TokenEdits
from safepad.rows.schema import LOSS_MASKS, MEDIA_COLUMNS

#: For each cure: what the batches were like, what they are like now, and what that alters.
_CHANGES = {
    Cure.RESTORE_PROMPT_MASK: ("prompts are trained", "the rows' own masks hold", ""),
    Cure.MASK_PLACEHOLDERS: ("placeholders are trained", "placeholders have label -100", ""),
    Cure.CORRECT_ATTENTION: ("attention_mask is wrong", "it is 1 on real tokens alone", ""),
    Cure.MASK_PADDING: (
        "padding is trained",
        "padding has label -100",
        "The loss will be higher, since padding no longer lowers it.",
    ),
    Cure.LABEL_STOPS: ("stop tokens are masked", "real stop tokens are trained", ""),
    Cure.DROP_DOUBLED: ("special tokens are doubled", "each stands once", ""),
    Cure.ADD_BOS: ("rows lack BOS", "rows start with BOS", "Rows grow by one token."),
    Cure.APPEND_STOP: (
        "rows lack a stop token",
        "whole rows end on one",
        "They grow by one token. A row that may have been cut gets none.",
    ),
}
_ROWS_FOR_LAYOUT = 32


def correct_batches(attempt: Attempt, cure: Cure) -> None:
    corrections = replace(
        attempt.corrections,
        cures=attempt.corrections.cures | {cure},
        ignores_completion_mask=attempt.evidence.run.settings.ignores_completion_mask,
    )
    if cure in MOVING_CURES:
        if (token_edits := _with_token_edit(attempt, cure)) is None:
            return
        corrections = replace(corrections, token_edits=token_edits)
    if cure is Cure.RESTORE_PROMPT_MASK:
        dropped, keeping = keeping_columns(attempt.trainer, LOSS_MASKS)
        attempt.edits.set(*keeping)
        corrections = replace(corrections, extra_columns=dropped)
    attempt.corrections = corrections
    attempt.edits.changes.append(Change("batches", *_CHANGES[cure]))


def install(attempt: Attempt) -> None:
    """Put the corrections around the user's collator, with the tokenizer as it is now."""
    trainer, evidence, edits = attempt.trainer, attempt.evidence, attempt.edits
    rolls_out = evidence.run.settings.objective is Objective.ONLINE_RL
    if attempt.corrections != Corrections() and evidence.splits and not rolls_out:
        context = replace(unread_evidence(evidence.run).splits[0].context, task=evidence.task)
        collator = CorrectingCollator(attempt.user_collator, attempt.corrections, context)
        edits.set(trainer, "data_collator", collator)
        if isinstance(collator.data_collator, SafePadCollator):
            # It would warn that no stop token is trained, of batches that are yet to be corrected.
            edits.set(stop_watch_of(collator.data_collator), "done", True)
    forget_dataloaders(trainer)
    edits.on_undo(lambda: forget_dataloaders(trainer))


def _with_token_edit(attempt: Attempt, cure: Cure) -> TokenEdits | None:
    """None where neither the rows nor the batches can be edited safely."""
    evidence, edits = attempt.evidence, attempt.corrections.token_edits
    splits, appends = evidence.read_splits, cure is Cure.APPEND_STOP
    layout = edits.layout or _layout(evidence)
    edits_rows = (
        layout is not None
        and (layout.rows_may_grow if appends else layout.tokens_may_shift)
        and any(is_in_stored_rows(cure, split) for split in splits)
    )
    if edits_rows:
        # A row is judged whole by its sizes as stored, so no other edit may come before that.
        cures = (cure, *edits.of_rows) if appends else (*edits.of_rows, cure)
        edits = replace(edits, of_rows=cures, layout=layout)
    elif all(map(has_plain_batches, splits)):
        edits = replace(edits, of_batches=(*edits.of_batches, cure))
    else:
        return None
    if appends:
        if evidence.splits[0].marks is None:  # Any row of the training set may be cut.
            return None
        samples = [split.stored if edits_rows else split.marks for split in splits]
        trainer = attempt.trainer
        streams = trainer.train_dataset is not None and is_stream(trainer.train_dataset)
        whole = whole_rows_of([one for one in samples if one is not None], evidence.tokens, streams)
        edits = replace(edits, whole_rows=whole)
    limits = [
        evidence.run.settings.max_length,
        getattr(attempt.user_collator, "max_length", None),
    ]
    return replace(edits, max_length=min(as_ids(limits), default=None))


def _layout(evidence: Evidence) -> RowLayout | None:
    """None where the rows are no dicts, or cannot be read."""
    layout = RowLayout()
    try:
        for split in evidence.read_splits:
            layout.learn(list(isolated(split.source, _some_rows)), evidence.task)
    except Exception:  # The user's dataset may raise anything, and the audit reports that.
        return None
    return layout


def _some_rows(source: Source) -> Iterator[Row]:
    """Rows from all over the dataset, with the columns that reach the user's collator."""
    kept = getattr(source.collator, "signature_columns", None)
    for index in np.unique(np.linspace(0, len(source.dataset) - 1, _ROWS_FOR_LAYOUT).astype(int)):
        row = source.dataset[int(index)]
        yield {
            name: value
            for name, value in row.items()
            if name not in MEDIA_COLUMNS and (kept is None or name in kept)
        }
