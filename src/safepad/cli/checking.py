"""From a model's name and a data file to a `Run`, and on to its report."""

import logging
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import datasets
import transformers

from safepad.auditing import gather, report_on
from safepad.checks.checkpoint import fix_command
from safepad.checks.tokenizer import REPAIR
from safepad.cli import data
from safepad.cli.errors import BadInput, blamed_on
from safepad.cli.sft import (
    ADDS_END_OF_TURN,
    DROPS_UNLABELLED,
    TRAINS_MERGED_TOKEN,
    Preparation,
    SFTCollator,
    trl_does,
)
from safepad.cli.weightless import SavedRows, open_saved, skeleton
from safepad.defects import Guard
from safepad.evidence.run import TRAIN, Run, Settings, Source
from safepad.models import GENERATING, configured_stops, special_ids, task_of
from safepad.ranks import Ranks
from safepad.report import Report
from safepad.tokens import Tokens, as_ids


def hush_libraries() -> None:
    """Their logs repeat our messages, and may quote the data with its terminal escapes."""
    transformers.logging.set_verbosity(logging.ERROR)
    datasets.logging.set_verbosity(logging.CRITICAL)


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
        given = None if name is None else data.read(name, text_column, Path(scratch), first_rows)
        saved, tokenizer = open_saved(model, trust_remote_code)
        with blamed_on(f"Cannot read the weights of {model}", "Download or save them again."):
            run = Run(tokenizer, skeleton(saved))
            run.output_rows = SavedRows(saved, run.model)
        if given is not None:
            preparation = _as_sft_sets_up(run, given, max_length)
            rows = preparation.write(Path(scratch, "prepared.arrow"))
            kept = ["input_ids", *["labels"] * (preparation.task in GENERATING)]
            collator = SFTCollator(as_ids([tokenizer.pad_token_id, 0])[0])
            run.sources = [Source(TRAIN, rows.select_columns(kept), collator, original=rows)]
        yield run


def checked(run: Run, model: str, ignore: frozenset[str]) -> tuple[Report, Counter[int]]:
    """The report, and how many rows there are of each length."""
    guard = Guard()
    report = report_on(gather(run, Ranks(), guard), run, ignore, guard)
    for place, finding in enumerate(report.findings):
        unstopped = finding.code == "stop-not-configured" and not run.sources
        if unstopped or finding.fix.startswith(REPAIR):
            command = fix_command(model)
            fix = command if unstopped else finding.fix.replace(REPAIR, command)
            report.findings[place] = replace(finding, fix=fix)
    lengths: Counter[int] = Counter()
    for source in run.sources:
        for batch in source.original.select_columns("uncut_length").iter(10_000):
            lengths.update(batch["uncut_length"])
    return report, lengths


def _as_sft_sets_up(run: Run, given: data.Data, max_length: int) -> Preparation:
    tokenizer, task = run.tokenizer, task_of(run.model)
    if task == "seq2seq" and len(given.columns) == 1 and "labels" not in given.first:
        raise BadInput(
            f"An encoder-decoder needs prompt and completion columns; {given.name} has none."
        )
    run.settings = Settings(
        max_length, drops_unlabelled=trl_does(DROPS_UNLABELLED), will_align_ids=True
    )
    run.settings.original_ids = special_ids(run.model)
    if tokenizer.pad_token is None and task == "causal":
        tokenizer.pad_token = tokenizer.eos_token
    preparation = Preparation(
        Tokens(tokenizer), task, given, max_length, trl_does(TRAINS_MERGED_TOKEN)
    )
    if task == "causal" and preparation.holds_conversations and trl_does(ADDS_END_OF_TURN):
        end_of_turn = as_ids(preparation.tokens.template.end_of_turn)
        run.model.generation_config.eos_token_id = [*configured_stops(run.model), *end_of_turn]
    return preparation
