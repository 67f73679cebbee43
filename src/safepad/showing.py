"""Printing real collated rows."""

import sys
from collections import Counter
from dataclasses import replace
from typing import Any

from safepad.evidence.facts import Fact, Sighting
from safepad.evidence.gather import prepare
from safepad.evidence.isolation import is_stream
from safepad.evidence.run import Run
from safepad.evidence.sample import Uncopyable, take_sample
from safepad.render.html import rows_html
from safepad.render.pieces import Piece, folded_row
from safepad.render.terminal import rows_text, say
from safepad.tokens import IGNORE
from safepad.training.reading import read_run


def show(
    trainer: Any = None,
    rows: int = 3,
    *,
    tokenizer: Any = None,
    model: Any = None,
    dataset: Any = None,
    collator: Any = None,
) -> None:
    """Print the first `rows` rows as the run's collator makes them. Nothing is changed.

        show(trainer)

    The other arguments stand in for a trainer, as in `audit`.
    """
    run = read_run(trainer, tokenizer=tokenizer, model=model, dataset=dataset, collator=collator)
    titled = collated_rows(run, rows)
    ipython = sys.modules.get("IPython")
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        ipython.display.display({"text/html": rows_html(titled)}, raw=True)
    else:
        say(rows_text(titled))


def collated_rows(run: Run, count: int) -> list[tuple[str, list[Piece]]]:
    if count < 1:
        raise ValueError(f"rows must be at least 1, not {count}.")
    if run.tokenizer is None or not run.sources:
        raise ValueError("There is no tokenizer or no dataset. Pass tokenizer= and dataset=.")
    evidence = prepare(run)
    split = evidence.splits[0]
    source = split.source
    if is_stream(source.dataset):
        raise ValueError(
            "Reading a stream may use up its rows. Pass rows that can be spared: "
            "show(trainer, dataset=list(trainer.train_dataset.take(3)))."
        )
    # Whole batches, so that the rows are padded as the run would pad them.
    order = list(range(min(count + -count % source.batch_size, len(source.dataset))))
    try:
        split.sample = take_sample(
            replace(source, drop_last=False), run.settings, order, len(order)
        )
    except Uncopyable as error:
        raise ValueError(f"No batch can be made without changing the run: {error}.") from error
    if split.sample.failures:
        failure = split.sample.failures[0]
        raise ValueError(
            f"{failure.stage} row {failure.index[0]} failed: {failure.error}"
        ) from failure.error
    split.judge_sample()
    if split.marks is None:
        raise ValueError(f"There are no rows to show: {split.unread}.")
    sides = [("", split.marks)]
    if split.marks.source is not None:
        sides = [(" input", split.marks.source), (" target", split.marks)]
    found = [
        (row.index if row.index >= 0 else row.row, side, row)
        for side, marks in sides
        for row in marks.sightings(Fact.ROW)
        if row.marks is marks
    ]
    titled, seen = [], Counter[str]()
    for index, side, row in sorted(found, key=lambda entry: entry[0]):
        name = f"row {index}{side}"
        seen[name] += 1
        if index < count:  # A pair of answers, or a packed row's documents, share an index.
            part = f", part {seen[name]}" if seen[name] > 1 else ""
            titled.append((f"{name}{part}: {_counts(row)}", folded_row(row, evidence.tokens)))
    return titled


def _counts(row: Sighting) -> str:
    rows, real = row.marks.rows, len(row.real_ids)
    first, last = rows.offsets[row.row : row.row + 2]
    trained = ""
    if rows.labels is not None:
        trained = f", {int((rows.labels[first:last] != IGNORE).sum()):,} trained"
    return f"{real:,} tokens{trained}, {last - first - real:,} padding"
