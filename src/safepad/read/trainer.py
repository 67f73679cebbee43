"""From a trainer, or from its parts, to a `Run`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from datasets import Dataset
from torch.utils import data
from transformers import Trainer

from safepad.model.encoding import require_tokenizer, text_tokenizer
from safepad.model.observing import random_state_kept
from safepad.model.protocols import Collator, Model
from safepad.model.structure import library_of
from safepad.read.collator_references import tokenizer_of
from safepad.read.isolation import is_arrow
from safepad.read.run import TRAIN, Run, Source, training_splits
from safepad.read.upstream import kinds, loop
from safepad.report.findings import Skip
from safepad.rows.settings import Settings
from safepad.saved.checkpoint import adapter_once_saved

#: Where a trainer's settings are unknown, neither its labels nor a forward pass can be trusted.
_UNKNOWN_SETTINGS = Settings(own_loss=True, sharded=True)


def read_run(
    trainer: Any, *, tokenizer: Any, model: Model | None, dataset: Any, collator: Collator | None
) -> Run:
    """What `audit` and `show` were given."""
    if trainer is not None and not isinstance(trainer, Trainer):
        raise TypeError(
            f"The first argument must be a Trainer, not {type(trainer).__name__}. Give parts by "
            "name: tokenizer=, model=, dataset= (which may be a DataLoader), collator=."
        )
    if tokenizer is not None:
        require_tokenizer(tokenizer)
    run = Run()
    if trainer is not None:
        run = run_of_trainer(trainer)
        aligns = trainer.processing_class is not None
        run = replace(run, settings=replace(run.settings, will_align_ids=aligns))
    elif all(part is None for part in (tokenizer, model, dataset, collator)):
        raise ValueError("Give a trainer, or any of tokenizer=, model=, dataset= and collator=.")
    sources = list(run.sources)
    if dataset is not None:
        sources = _given_sources(dataset, like=sources[0] if sources else Source(TRAIN, None))
        run = replace(run, lost_training_set=False)
    if collator is not None:
        sources = [replace(source, collator=collator) for source in sources]
    elif sources:
        collator = sources[0].collator
    if model is not None:
        run = replace(run, model=model, saved=adapter_once_saved(model))
    tokenizer = first_tokenizer(tokenizer, run.tokenizer, tokenizer_of(collator))
    return replace(run, tokenizer=tokenizer, sources=tuple(sources))


def first_tokenizer(*candidates: Any) -> Any:
    return next((one for one in candidates if text_tokenizer(one) is not None), None)


def run_of_callback(trainer: Any, given: Mapping[str, Any]) -> Run:
    """From what a callback is `given`, and from its trainer if that was found."""
    loader = given.get("train_dataloader")
    if trainer is not None:
        run = run_of_trainer(trainer, loader)
        # By now `train()` has made an optimizer, which `repair` would come before.
        run = replace(run, settings=replace(run.settings, has_optimizer=False))
    else:
        collator = getattr(loader, "collate_fn", None)
        lost = "the evaluation set, streams and the monitor"
        run = Run(
            first_tokenizer(given.get("processing_class"), tokenizer_of(collator)),
            given.get("model"),
            () if loader is None else (source_of_loader(TRAIN, loader),),
            _UNKNOWN_SETTINGS,
            skipped=(Skip(lost, "the trainer was not found from the callback"),),
            lost_training_set=loader is None,
        )
    return replace(run, sources=tuple(replace(one, is_about_to_run=True) for one in run.sources))


def run_of_trainer(trainer: Any, train_loader: Any = None) -> Run:
    sources, skipped, lost = [], [], []
    try:
        settings = kinds.settings_of(trainer)
    except AttributeError as error:
        settings = _UNKNOWN_SETTINGS
        skipped.append(Skip("the trainer's settings", f"they could not be read ({error})"))
    for name, key, dataset in _datasets(trainer, has_train_loader=train_loader is not None):
        try:
            with random_state_kept():
                loader = train_loader if name == TRAIN else None
                if loader is None:
                    loader = loop.dataloader_of(trainer, key, name != TRAIN)
            source = source_of_loader(name, loader, dataset)
        except Exception as error:
            reason = f"the trainer makes no dataloader of it ({error})"
            skipped.append(Skip(f"the {name} set", reason))
            lost.append(name)
            continue
        if all(one is not trainer.data_collator for one in (source.collator, source.own_collator)):
            source = replace(source, bypasses_data_collator=True)
        if name != TRAIN:
            source = replace(
                source,
                generates=kinds.generates_to_evaluate(trainer),
                read_differently=source.read_differently or kinds.overrides(trainer, "evaluate"),
            )
        sources.append(source)
    columns = [name for one in sources for name in getattr(one.original, "column_names", ())]
    if "overflow_to_sample_mapping" in columns:
        settings = replace(settings, splits_documents=True)
    return Run(
        first_tokenizer(trainer.processing_class, tokenizer_of(trainer.data_collator)),
        trainer.model,
        tuple(sources),
        settings,
        other_models=kinds.other_models(trainer),
        saved=adapter_once_saved(trainer.model),
        has_trainer=True,
        skipped=tuple(skipped),
        lost_training_set=TRAIN in lost,
    )


def _datasets(trainer: Any, has_train_loader: bool) -> Iterator[tuple[str, str | None, Any]]:
    """Each split's name, its key among the evaluation sets, and its rows."""
    has_loader = has_train_loader or kinds.overrides(trainer, "get_train_dataloader")
    if trainer.train_dataset is not None or has_loader:
        yield TRAIN, None, trainer.train_dataset
    if isinstance(trainer.eval_dataset, dict):
        for key, dataset in trainer.eval_dataset.items():
            yield f"eval_{key}", key, dataset
    elif trainer.eval_dataset is not None:
        yield "eval", None, trainer.eval_dataset


def _given_sources(dataset: Any, like: Source) -> list[Source]:
    """From rows, a DataLoader, or a mapping of names to either. Training splits come first."""
    if isinstance(dataset, Mapping) and "input_ids" in dataset:
        raise TypeError("dataset must hold rows, not columns. Wrap it: Dataset.from_dict(dataset).")
    if isinstance(dataset, str):
        raise TypeError("dataset must hold rows. For a file, run: safepad check MODEL --data FILE")
    named = dataset if isinstance(dataset, Mapping) else {TRAIN: dataset}
    sources = [
        replace(source_of_loader(str(name), rows), in_own_loop=like.dataset is None)
        if isinstance(rows, data.DataLoader)
        else _without_text(replace(like, name=str(name), dataset=rows, original=None))
        for name, rows in named.items()
    ]
    trained = training_splits([source.name for source in sources])
    return sorted(sources, key=lambda source: source.name not in trained)


def _without_text(source: Source) -> Source:
    """A trainer would drop the text of tokenized rows before its collator sees them."""
    dataset = source.dataset
    if not is_arrow(dataset) or "input_ids" not in dataset.column_names:
        return source
    text = [name for name, kind in dataset.features.items() if "string" in str(kind)]
    return replace(source, dataset=dataset.remove_columns(text), original=dataset)


def source_of_loader(name: str, loader: Any, original: Any = None) -> Source:
    """`original` is the dataset before the trainer dropped columns from it."""
    if not all(hasattr(loader, part) for part in ("dataset", "batch_sampler", "collate_fn")):
        # Frameworks wrap a loader in an object that can only be iterated over.
        return Source(name, loader, getattr(loader, "collate_fn", None), fetches_batches=True)
    dataset, sampler = loader.dataset, loader.batch_sampler
    # accelerate wraps the sampler to share it among ranks.
    sampler = getattr(sampler, "batch_sampler", sampler)
    same_rows = (
        isinstance(original, Dataset)
        and isinstance(dataset, Dataset)
        and len(original) == len(dataset)
        and set(dataset.column_names) < set(original.column_names)
    )
    return Source(
        name,
        dataset,
        loader.collate_fn,
        batch_size=getattr(sampler, "batch_size", None) or loader.batch_size or 1,
        original=original if same_rows else None,
        read_differently=loader.num_workers > 0,
        may_skip_rows=sampler is not None and not _draws_every_row(sampler),
        fetches_batches=sampler is None,
    )


def _draws_every_row(batch_sampler: Any) -> bool:
    if type(batch_sampler) is not data.BatchSampler:
        return False
    sampler, partial = batch_sampler.sampler, (data.SubsetRandomSampler, data.WeightedRandomSampler)
    is_known = library_of(sampler) in ("torch", "transformers", "accelerate", "trl")
    return is_known and not isinstance(sampler, partial)
