"""The first rows of a run, as its collator makes them."""

from collections import Counter

from safepad.chat.differences import sides
from safepad.chat.round_trip import round_trip
from safepad.read.gather import unread_evidence
from safepad.read.isolation import is_stream
from safepad.read.marked_sample import with_sample
from safepad.read.run import Run
from safepad.read.sample import take_sample
from safepad.read.split import Split
from safepad.report.console import printable
from safepad.report.errors import Unavailable
from safepad.rows.facts import Fact, Occurrence
from safepad.rows.pieces import Piece, folded_row
from safepad.rows.schema import IGNORE


def collated_rows(run: Run, count: int, full: bool = False) -> list[tuple[str, list[Piece]]]:
    if count < 1:
        raise ValueError(f"rows must be at least 1, not {count}.")
    if run.tokenizer is None or not run.sources:
        raise ValueError("There is no tokenizer or no dataset. Pass tokenizer= and dataset=.")
    evidence = unread_evidence(run)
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
        sample = take_sample(source, run.settings, order, len(order))
    except Unavailable as error:
        raise ValueError(f"No batch can be made without changing the run: {error}.") from error
    if sample.failures:
        failure = sample.failures[0]
        raise ValueError(f"{failure.stage} row {failure.index[0]} raises {failure.error}")
    split = with_sample(split, sample)
    if split.marks is None:
        raise ValueError(f"There are no rows to show: {split.unread}.")
    sides = [("", split.marks)]
    if split.marks.source is not None:
        sides = [(" input", split.marks.source), (" target", split.marks)]
    found = [
        (row.index if row.index >= 0 else row.row, side, row)
        for side, marks in sides
        for row in marks.occurrences(Fact.ROW)
        if row.marks is marks
    ]
    titled, seen, notes = [], Counter[str](), _differences(split)
    for index, side, row in sorted(found, key=lambda entry: entry[0]):
        name = f"row {index}{side}"
        seen[name] += 1
        if index < count:  # A pair of answers, or a packed row's documents, share an index.
            part = f", part {seen[name]}" if seen[name] > 1 else ""
            pieces = folded_row(row, evidence.tokens, full)
            titled.append((f"{name}{part}: {_counts(row)}", pieces + notes.get(row.row, [])))
    return titled


def _differences(split: Split) -> dict[int, list[Piece]]:
    """For each row that a server would prompt otherwise, the first difference."""
    notes = {}
    for breach in round_trip(split).breaches:
        if breach.served is not None:
            trained, served = map(printable, sides(breach))
            lines = [Piece(f"\ntrained  {trained}", "fold"), Piece(f"\nserved   {served}", "fold")]
            notes[breach.row.occurrence(0).row] = lines
    return notes


def _counts(row: Occurrence) -> str:
    rows, real = row.marks.rows, len(row.real_ids)
    first, last = rows.offsets[row.row : row.row + 2]
    trained = ""
    if rows.labels is not None:
        trained = f", {int((rows.labels[first:last] != IGNORE).sum()):,} trained"
    return f"{real:,} tokens{trained}, {last - first - real:,} padding"
