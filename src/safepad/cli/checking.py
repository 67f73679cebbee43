"""From a model's name and a data file to a `Run`, and on to its report."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from safepad.checks.summary import report_on
from safepad.cli.sft import (
    ADDS_END_OF_TURN,
    DROPS_UNLABELLED,
    TRAINS_MERGED_TOKEN,
    Preparation,
    SFTCollator,
    trl_does,
)
from safepad.core.errors import BadInput, blamed_on
from safepad.core.guard import Guard
from safepad.core.objective import GENERATING
from safepad.core.ranks import Ranks
from safepad.core.run import TRAIN, Run, Source
from safepad.core.settings import Settings
from safepad.evidence.gather import gather
from safepad.model.structure import configured_stops, special_ids, task_of, unwrap
from safepad.model.tokens import Tokens, as_ids
from safepad.report.findings import Report
from safepad.sources import files
from safepad.sources.quiet import hush_libraries
from safepad.sources.weightless import SavedRows, open_checkpoint, skeleton


@contextmanager
def opened(
    model: str,
    name: str | None,
    max_length: int,
    text_column: str | None,
    trust_remote_code: bool,
    first_rows: int | None = None,
) -> Iterator[Run]:
    """The run lasts as long as the scratch folder that holds its rows."""
    hush_libraries()
    with TemporaryDirectory(prefix="safepad-") as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        given = None if name is None else files.read(name, text_column, Path(scratch), first_rows)
        saved, tokenizer = open_checkpoint(model, trust_remote_code)
        with blamed_on(f"Cannot read the weights of {model}", "Download or save them again."):
            network = skeleton(saved)
            run = Run(
                tokenizer,
                network,
                saved=saved.describe(tokenizer),
                output_rows=SavedRows(saved, network),
                on_command_line=True,
            )
        if given is not None:
            run, preparation = _as_sft_sets_up(run, given, max_length)
            rows = preparation.write(Path(scratch, "prepared.arrow"))
            kept = ["input_ids", *["labels"] * (preparation.task in GENERATING)]
            collator = SFTCollator(as_ids([tokenizer.pad_token_id, 0])[0])
            source = Source(TRAIN, rows.select_columns(kept), collator, original=rows)
            run = replace(run, sources=(source,))
        yield run


def checked(run: Run, ignore: frozenset[str]) -> tuple[Report, Counter[int]]:
    """The report, and how many rows there are of each length."""
    guard = Guard()
    report = report_on(gather(run, Ranks(), guard), run, ignore, guard)
    lengths: Counter[int] = Counter()
    for source in run.sources:
        for batch in source.original.select_columns("uncut_length").iter(10_000):
            lengths.update(batch["uncut_length"])
    return report, lengths


def _as_sft_sets_up(run: Run, given: files.Data, max_length: int) -> tuple[Run, Preparation]:
    tokenizer, task = run.tokenizer, task_of(run.model)
    if task == "seq2seq" and len(given.columns) == 1 and "labels" not in given.first:
        raise BadInput(
            f"An encoder-decoder needs prompt and completion columns; {given.name} has none."
        )
    settings = Settings(
        max_length=max_length,
        drops_unlabelled=trl_does(DROPS_UNLABELLED),
        will_align_ids=True,
        original_ids=tuple(special_ids(run.model)),
    )
    if tokenizer.pad_token is None and task == "causal":
        tokenizer.pad_token = tokenizer.eos_token
    preparation = Preparation(
        Tokens(tokenizer), task, given, max_length, trl_does(TRAINS_MERGED_TOKEN)
    )
    if task == "causal" and preparation.holds_conversations and trl_does(ADDS_END_OF_TURN):
        end_of_turn = as_ids(preparation.tokens.template.end_of_turn)
        unwrap(run.model).generation_config.eos_token_id = [
            *configured_stops(run.model),
            *end_of_turn,
        ]
    return replace(run, settings=settings), preparation
