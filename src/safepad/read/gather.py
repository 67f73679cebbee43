"""Collecting the evidence about a run."""

import time
from dataclasses import replace
from itertools import zip_longest

from safepad.model.encoding import id_of, text_tokenizer
from safepad.model.limits import limits_of
from safepad.model.objective import Objective, Task
from safepad.model.structure import computes_own_loss, configured_stops, library_of, task_of
from safepad.model.tokens import Tokens, as_ids
from safepad.read.budget import choose_rows
from safepad.read.collator_references import is_users_collator
from safepad.read.evidence import Evidence
from safepad.read.isolation import is_arrow, is_stream
from safepad.read.marked_sample import with_sample
from safepad.read.prompt_encoder import PromptEncoder
from safepad.read.ranks import Ranks
from safepad.read.run import TRAIN, Run, Source
from safepad.read.sample import Sample, stored_names, take_sample
from safepad.read.scan import scan
from safepad.read.split import Split
from safepad.report.errors import Unavailable
from safepad.report.exceptions import Guard
from safepad.rows.facts import Fact
from safepad.rows.marking import RowContext
from safepad.rows.tally import Tally

_FAILED = "safepad failed to read the data"
#: Each split's sample has its own budget. A run with many slow splits gets no new one after this.
_SECONDS_FOR_SAMPLES = 60


def gather(run: Run, ranks: Ranks, guard: Guard) -> Evidence | None:
    """Read a run's rows. Every rank must call this, or the run hangs."""
    evidence = None
    with guard("all checks"):
        evidence = None if run.tokenizer is None else unread_evidence(run)
    splits = _read_splits(evidence.splits if evidence else (), ranks, guard)
    return evidence and replace(evidence, splits=splits)


def unread_evidence(run: Run) -> Evidence:
    """What is known of a run before any of its rows is read."""
    own_loss = run.settings.own_loss or computes_own_loss(run.model)
    run = replace(run, settings=replace(run.settings, own_loss=own_loss))
    tokens, limits = Tokens(run.tokenizer, _configured_stops(run)), limits_of(run.model)
    task, sources = _stated_task(run), run.sources
    context = RowContext(tokens, limits, task)
    if run.settings.objective is Objective.ONLINE_RL:
        encoder = PromptEncoder(tokens, run.settings.max_length)
        sources = tuple(replace(source, collator=encoder) for source in sources)
        context = replace(context, task=None)
    splits = tuple(Split(source, context, run, unread=_FAILED) for source in sources)
    return Evidence(run, tokens, limits, splits, task)


def _read_splits(unread: tuple[Split, ...], ranks: Ranks, guard: Guard) -> tuple[Split, ...]:
    """This makes two collective calls, also on a rank that has no split to read."""
    splits = {split.source.name: split for split in unread}
    fingerprints, deadline = {}, time.monotonic() + _SECONDS_FOR_SAMPLES
    for name, split in splits.items():
        with guard("reading the data"):
            splits[name] = split = _opened(_unless_late(split, deadline))
            if _can_be_scanned(split):
                fingerprints[name] = (split.size, split.source.dataset._fingerprint)
    # Ranks that were given different rows must each read all of their own.
    shared = all(theirs == fingerprints for theirs in ranks.gather(fingerprints))
    part = (ranks.rank, ranks.size) if shared and ranks.size > 1 else (0, 1)
    scans = {}
    for name in fingerprints:
        with guard("reading every row"):
            source, settings = splits[name].source, splits[name].run.settings
            dataset, names = source.with_all_columns, stored_names(source, settings)
            scans[name] = scan(dataset, names, splits[name].context, settings, *part)
    everyones = ranks.gather(scans)
    deadline = time.monotonic() + _SECONDS_FOR_SAMPLES
    for name, split in splits.items():
        with guard("collating a sample"):
            parts = [one.get(name) for one in (everyones if shared else [scans])]
            splits[name] = _sampled(_unless_late(split, deadline), parts)
    return tuple(splits.values())


def _unless_late(split: Split, deadline: float) -> Split:
    if split.live or time.monotonic() < deadline:
        return split
    return replace(split, live=True, unread="the other splits used up the time for sampling")


def _configured_stops(run: Run) -> list[int]:
    """The ids at which generation will stop once training has begun."""
    if run.settings.rollout_stops:
        return list(run.settings.rollout_stops)
    tokenizer = text_tokenizer(run.tokenizer)
    stops = configured_stops(run.model, tokenizer)
    if run.settings.will_align_ids:
        stops += as_ids(id_of(tokenizer, tokenizer.eos_token))
    return stops


def _stated_task(run: Run) -> Task | None:
    task = task_of(run.model)
    if task is None and run.sources:
        collator = run.sources[0].own_collator
        if getattr(collator, "mlm", None) is True:
            return "masked"
        if library_of(collator) == "safepad":
            task = getattr(collator, "task", None)
    return task


def _opened(split: Split) -> Split:
    """Find out how the split can be read, and what its labels mean."""
    source = split.source
    if split.live:
        return split
    if source.fetches_batches or is_stream(source.dataset):
        return replace(split, live=True, unread="a stream is never read ahead of the run")
    if not len(source.dataset):
        return replace(split, unread="the dataset is empty")
    if split.context.task is not None:
        return split
    # The scan needs the task, and one batch may show it.
    order = choose_rows(len(source.dataset), [])[: source.batch_size]
    first = _with_rows(split, order, 0)
    return first if first.live else replace(split, context=first.context)


def _can_be_scanned(split: Split) -> bool:
    source = split.source
    has_table = bool(split.size) and is_arrow(source.dataset)
    return has_table and bool(stored_names(source, split.run.settings))


def _sampled(split: Split, scans: list[Tally | None]) -> Split:
    size = split.size
    if not size:
        return split
    nominated = []
    if None not in scans:
        total = Tally()
        for part in filter(None, scans):
            total.absorb(part)
        if total.shortest is not None:
            split = replace(split, scan=total)
            # The longest and the shortest row share a batch, so that it has padding.
            nominated = [*total.examples(Fact.LONGEST)[:1], total.shortest[1]]
            # One example of each fact comes first, in case the budget ends the sample early.
            for examples in zip_longest(*map(total.examples, Fact)):
                nominated += sorted(row for row in examples if row is not None)
    nominated = list(dict.fromkeys(nominated))
    split = _with_rows(split, choose_rows(size, nominated), len(nominated) + 2)
    return split if _shows_every_fact(split, nominated) else replace(split, scan=None)


def _shows_every_fact(split: Split, nominated: list[int]) -> bool:
    """A fact of the scan is reported only if the sample shows it too. So where the sample ended
    before it reached an example of each, the report must not say that every row was checked.
    """
    if split.scan is None:
        return False
    tried = set(nominated[: split.sample.tried])
    return all(tried.intersection(split.scan.examples(fact)) for fact in split.scan.rows)


def _with_rows(split: Split, order: list[int], at_least: int) -> Split:
    """Where no sample can be had, the batches are left to be read as the run uses them."""
    try:
        header = split.context.tokens.template.reply_header
        sample = take_sample(split.source, split.run.settings, order, at_least, header)
    except Unavailable as reason:
        return replace(split, live=True, scan=None, unread=str(reason))
    return replace(with_sample(split, sample), live=_may_need_the_run(split.source, sample))


def _may_need_the_run(source: Source, sample: Sample) -> bool:
    """Code that makes no batch at all may lack something that only the run sets up, as with a
    `worker_init_fn` or `set_epoch`. If it is really broken, the first step shows that at once.
    """
    if sample.batches:
        return False
    is_unreadable = any(failure.stage == "Reading" for failure in sample.failures)
    is_starting = source.is_about_to_run and source.name == TRAIN
    if is_starting and (is_unreadable or is_users_collator(source.collator)):
        return True
    return source.read_differently or not sample.failures
