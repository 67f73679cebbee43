"""From a trainer, or from its parts, to a `Run`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from datasets import Dataset
from transformers import Trainer

from safepad.core.run import TRAIN, Run, Source
from safepad.core.settings import Settings
from safepad.model.encoding import text_tokenizer
from safepad.model.observing import random_state_kept
from safepad.report.skip import Skip
from safepad.sources import upstream
from safepad.sources.checkpoint import adapter_once_saved
from safepad.sources.isolation import is_arrow, tokenizer_of

#: Where a trainer's settings are unknown, neither its labels nor a forward pass can be trusted.
_UNKNOWN_SETTINGS = Settings(own_loss=True, sharded=True)


def read_run(trainer: Any, *, tokenizer: Any, model: Any, dataset: Any, collator: Any) -> Run:
    """What `audit` and `show` were given."""
    if trainer is not None and not isinstance(trainer, Trainer):
        raise TypeError(
            f"The first argument must be a Trainer, not {type(trainer).__name__}. Give parts by "
            "name: tokenizer=, model=, dataset=, collator=."
        )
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
        first = sources[0] if sources else Source(TRAIN, None)
        splits = dataset if _is_named_splits(dataset) else {TRAIN: dataset}
        sources = [
            _without_text(replace(first, name=str(name), dataset=rows, original=None))
            for name, rows in sorted(splits.items(), key=lambda item: item[0] != TRAIN)
        ]
    if collator is not None:
        sources = [replace(source, collator=collator) for source in sources]
    if model is not None:
        run = replace(run, model=model, saved=adapter_once_saved(model))
    tokenizer = first_tokenizer(tokenizer, run.tokenizer, tokenizer_of(collator))
    return replace(run, tokenizer=tokenizer, sources=tuple(sources))


def require_tokenizer(tokenizer: Any) -> None:
    if tokenizer is not None and text_tokenizer(tokenizer) is None:
        raise TypeError(f"tokenizer must be a tokenizer or a processor, not {tokenizer!r:.60}.")


def first_tokenizer(*candidates: Any) -> Any:
    return next((one for one in candidates if text_tokenizer(one) is not None), None)


def run_of_callback(trainer: Any, given: Mapping[str, Any]) -> Run:
    """From what a callback is `given`, and from its trainer if that was found."""
    loader = given.get("train_dataloader")
    if trainer is not None:
        return run_of_trainer(trainer, loader)
    collator = getattr(loader, "collate_fn", None)
    lost = "the evaluation set, streams and the monitor"
    return Run(
        first_tokenizer(given.get("processing_class"), tokenizer_of(collator)),
        given.get("model"),
        () if loader is None else (source_of_loader(TRAIN, loader),),
        _UNKNOWN_SETTINGS,
        skipped=(Skip(lost, "the trainer was not found from the callback"),),
    )


def run_of_trainer(trainer: Any, train_loader: Any = None) -> Run:
    sources, skipped = [], []
    try:
        settings = upstream.settings_of(trainer)
    except AttributeError as error:
        settings = _UNKNOWN_SETTINGS
        skipped.append(Skip("the trainer's settings", f"they could not be read ({error})"))
    for name, key, dataset in _datasets(trainer):
        try:
            with random_state_kept():
                loader = train_loader if name == TRAIN else None
                if loader is None:
                    loader = upstream.dataloader_of(trainer, key, name != TRAIN)
            source = source_of_loader(name, loader, dataset)
        except Exception as error:
            reason = f"the trainer makes no dataloader of it ({error})"
            skipped.append(Skip(f"the {name} set", reason))
            continue
        if name != TRAIN:
            source = replace(
                source,
                generates=upstream.generates_to_evaluate(trainer),
                read_differently=source.read_differently or upstream.overrides(trainer, "evaluate"),
            )
        sources.append(source)
    if any(_has_column(source, "overflow_to_sample_mapping") for source in sources):
        settings = replace(settings, splits_documents=True)
    return Run(
        first_tokenizer(trainer.processing_class, tokenizer_of(trainer.data_collator)),
        trainer.model,
        tuple(sources),
        settings,
        saved=adapter_once_saved(trainer.model),
        has_trainer=True,
        skipped=tuple(skipped),
    )


def source_of_loader(name: str, loader: Any, original: Any = None) -> Source:
    dataset, sampler = loader.dataset, loader.batch_sampler
    # accelerate wraps the sampler to share it among ranks.
    sampler = getattr(sampler, "batch_sampler", sampler)
    same_rows = (
        isinstance(original, Dataset)
        and isinstance(dataset, Dataset)
        and len(original) == len(dataset)
        and set(dataset.column_names) < set(original.column_names)
    )
    collator = loader.collate_fn
    return Source(
        name,
        dataset,
        collator,
        batch_size=getattr(sampler, "batch_size", None) or loader.batch_size or 1,
        drop_last=getattr(sampler, "drop_last", False),
        original=original if same_rows else None,
        drops_columns=same_rows or hasattr(collator, "signature_columns"),
        read_differently=loader.num_workers > 0,
        may_skip_rows=not _draws_every_row(getattr(sampler, "sampler", sampler)),
        fetches_batches=sampler is None,
        own_batching=type(sampler) is not torch.utils.data.BatchSampler,
    )


def _draws_every_row(sampler: Any) -> bool:
    library = type(sampler).__module__.partition(".")[0]
    partial = (torch.utils.data.SubsetRandomSampler, torch.utils.data.WeightedRandomSampler)
    known = library in ("torch", "transformers", "accelerate", "trl")
    return sampler is None or (known and not isinstance(sampler, partial))


def _datasets(trainer: Any) -> Iterator[tuple[str, str | None, Any]]:
    """Each split's name, its key among the evaluation sets, and its rows."""
    if trainer.train_dataset is not None:
        yield TRAIN, None, trainer.train_dataset
    if isinstance(trainer.eval_dataset, dict):
        for key, dataset in trainer.eval_dataset.items():
            yield f"eval_{key}", key, dataset
    elif trainer.eval_dataset is not None:
        yield "eval", None, trainer.eval_dataset


def _is_named_splits(dataset: Any) -> bool:
    if isinstance(dataset, Mapping) and "input_ids" in dataset:
        raise TypeError("dataset must hold rows, not columns. Wrap it: Dataset.from_dict(dataset).")
    if isinstance(dataset, str):
        raise TypeError("dataset must hold rows. For a file, run: safepad check MODEL --data FILE")
    return isinstance(dataset, Mapping)


def _without_text(source: Source) -> Source:
    """A trainer would drop the text of tokenized rows before its collator sees them."""
    dataset = source.dataset
    if not is_arrow(dataset) or "input_ids" not in dataset.column_names:
        return source
    text = [name for name, kind in dataset.features.items() if "string" in str(kind)]
    return replace(source, dataset=dataset.remove_columns(text), original=dataset)


def _has_column(source: Source, name: str) -> bool:
    return name in getattr(source.original, "column_names", ())
