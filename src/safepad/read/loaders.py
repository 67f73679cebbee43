"""From a dataloader to the rows and the collator inside it."""

from typing import Any

from datasets import Dataset
from torch.utils import data

from safepad.model.library import library_of
from safepad.read.run import Source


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
    collator = loader.collate_fn
    return Source(
        name,
        dataset,
        collator,
        batch_size=getattr(sampler, "batch_size", None) or loader.batch_size or 1,
        original=original if same_rows else None,
        drops_columns=same_rows or hasattr(collator, "signature_columns"),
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
