"""Collecting the evidence about a run."""

from dataclasses import replace
from typing import Any

from safepad.defects import Guard
from safepad.encoding import text_tokenizer
from safepad.evidence.evidence import Evidence
from safepad.evidence.facts import Fact, Tally
from safepad.evidence.isolation import is_stream
from safepad.evidence.marking import Lens
from safepad.evidence.run import Run
from safepad.evidence.sample import Uncopyable, choose_rows, stored_names, take_sample
from safepad.evidence.scan import is_arrow, scan
from safepad.evidence.split import Split
from safepad.evidence.text import PromptEncoder
from safepad.models import (
    Task,
    computes_own_loss,
    configured_stops,
    is_transformers_model,
    shape_of,
    task_of,
    text_config,
    unwrap,
)
from safepad.ranks import Ranks
from safepad.tokens import Tokens, as_ids


def prepare(run: Run) -> Evidence:
    """The evidence with its splits still unread."""
    run.settings.own_loss |= computes_own_loss(run.model)
    tokens = Tokens(run.tokenizer, run.settings.rollout_stops or _stops_of(run))
    if run.settings.will_align_ids and run.settings.rollout_stops is None:
        tokens.configured |= frozenset(as_ids(tokens.eos))
    shape = shape_of(run.model)
    lens = Lens(tokens, shape, _stated_task(run))
    splits = [Split(source, lens, run) for source in run.sources]
    if run.settings.rollout_stops is not None:
        for split in splits:
            encoder = PromptEncoder(tokens, run.settings.max_length)
            split.source = replace(split.source, collator=encoder)
            split.lens = replace(lens, task=None)
    return Evidence(run, tokens, shape, splits, lens.task)


def read_splits(evidence: Evidence | None, ranks: Ranks, guard: Guard) -> None:
    """Every rank must call this, even one with no evidence: it makes two collective calls."""
    splits = evidence.splits if evidence else []
    keys: dict[str, Any] = {}
    for split in splits:
        with guard("reading the data"):
            split.unread = "safepad failed to read the data"
            if _open(split):
                keys[split.source.name] = (split.size, split.source.dataset._fingerprint)
    # Ranks that were given different rows must each read all of their own.
    shared = all(theirs == keys for theirs in ranks.gather(keys))
    part = (ranks.rank, ranks.size) if shared and ranks.size > 1 else (0, 1)
    scans = {}
    for split in splits:
        if split.source.name in keys:
            with guard("reading every row"):
                source, settings = split.source, split.run.settings
                dataset = source.dataset if source.original is None else source.original
                names = stored_names(source, settings)
                scans[source.name] = scan(dataset, names, split.lens, settings, *part)
    everyones = ranks.gather(scans)
    for split in splits:
        with guard("collating a sample"):
            parts = [one.get(split.source.name) for one in (everyones if shared else [scans])]
            _finish(split, parts)


def _stops_of(run: Run) -> list[int]:
    stops, model = configured_stops(run.model), unwrap(run.model)
    if is_transformers_model(model) and text_tokenizer(run.tokenizer).eos_token is None:
        stops += as_ids(getattr(text_config(model), "sep_token_id", None))  # As BLIP does.
    return stops


def _stated_task(run: Run) -> Task | None:
    task = run.task or task_of(run.model)
    if task is None and run.sources:
        collator = run.sources[0].own_collator
        if getattr(collator, "mlm", None) is True:
            return "masked"
        if type(collator).__module__.startswith("safepad"):
            task = getattr(collator, "task", None)
    return task


def _open(split: Split) -> bool:
    """Find out how the split can be read. True if it can be scanned."""
    source, run = split.source, split.run
    if source.fetches_batches or is_stream(source.dataset):
        split.live, split.unread = True, "a stream is never read ahead of the run"
        return False
    if not len(source.dataset):
        split.unread = "the dataset is empty"
        return False
    try:
        if split.lens.task is None:  # The scan needs it, and a batch may show it.
            order = choose_rows(len(source.dataset), [])[: source.batch_size]
            split.sample = take_sample(source, run.settings, order, 0)
            split.judge_sample()
    except Uncopyable:
        return False
    split.marks = split.unread = None
    return is_arrow(source.dataset) and bool(stored_names(source, run.settings))


def _finish(split: Split, scans: list[Tally | None]) -> None:
    if split.live or not split.size:
        return
    split.unread, nominated = "safepad failed to read the data", []
    if None not in scans:
        total = Tally()
        for part in filter(None, scans):
            total.absorb(part)
        if total.shortest is not None:
            split.scan = total
            # The longest and the shortest row share a batch, so that it has padding.
            nominated = [*total.examples[Fact.LONGEST][:1], total.shortest[1]]
            nominated += sorted({row for rows in total.examples.values() for row in rows})
    order = choose_rows(split.size, nominated)
    try:
        split.sample = take_sample(split.source, split.run.settings, order, len(nominated) + 2)
    except Uncopyable as error:
        split.live, split.scan, split.unread = True, None, str(error)
        return
    split.judge_sample()
