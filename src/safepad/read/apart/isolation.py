"""Where a run's dataset and collator may be used without the run being able to tell."""

from __future__ import annotations

import copy
import errno
import os
import traceback
from collections.abc import Callable, Generator, Iterable
from dataclasses import replace
from typing import Any, TypeVar

from safepad.model.encoding import settings_kept, text_tokenizer
from safepad.model.late import datasets, torch
from safepad.model.library import library_of
from safepad.model.observing import random_state_kept
from safepad.model.protocols import Collator
from safepad.read.apart import child
from safepad.read.apart.holdings import collator_copy, tokenizer_of
from safepad.read.run import Source
from safepad.report.errors import Unavailable
from safepad.rows.layouts import TOKEN_COLUMNS

T = TypeVar("T")

#: The collators of these libraries keep all of their state in themselves.
_LIBRARIES = ("safepad", "transformers", "trl", "torch")
#: What code raises for a fault of its own or of its data, wherever it is run.
_PLAIN_ERRORS = (LookupError, TypeError, ValueError, AttributeError, NameError, FileNotFoundError)
#: Code that raises inside one of these was talking to another thread, process or machine.
_TALKING_MODULES = (
    *("socket", "ssl", "selectors", "asyncio", "threading", "queue", "concurrent"),
    *("multiprocessing", "torch.distributed"),
)
_CUT_OFF_WORDS = (
    *("CUDA", "HIP error", "fork"),
    *map(os.strerror, (errno.EBADF, errno.ENOTSOCK, errno.EACCES, errno.EXDEV)),
    *("cannot be opened", "System error"),  # So torch.save and soundfile word a refused write.
)


def is_stream(dataset: Any) -> bool:
    """Whether `dataset` can only be iterated over, which may use its rows up."""
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return isinstance(dataset, torch.utils.data.IterableDataset) or not is_indexed


def is_arrow(dataset: Any) -> bool:
    """Whether the rows that `dataset` yields are the ones in its table."""
    return (
        isinstance(dataset, datasets.Dataset)
        and dataset.format["type"] != "custom"
        and type(dataset).__getitem__ is datasets.Dataset.__getitem__
    )


def isolated(source: Source, read: Callable[[Source], Iterable[T]]) -> Generator[T, None, None]:
    """The items of `read(source)`, made in a forked child, or else on copies.

    Raises `Unavailable` where neither can be done.
    """
    if child.CAN_FORK and not _runs_only_safepad(source):
        yield from child.iterate_in_child(lambda: read(source))
        return
    copied = _copy_of(source)
    with random_state_kept(), settings_kept(text_tokenizer(tokenizer_of(source.collator))):
        items = list(read(copied))
    yield from items


def raise_if_cut_off(error: Exception, has_read_a_row: bool) -> None:
    """Raise `Unavailable` if isolation may have caused `error`, so that it is no fault of the run.

    A child has no GPU and none of the run's threads or connections, and cannot write to files.
    """
    is_unexplained = not has_read_a_row and not isinstance(error, _PLAIN_ERRORS)
    if is_unexplained or any(map(_shows_a_cut, _chain_of(error))):
        cause = f"{type(error).__name__}: {error!s:.160}"
        raise Unavailable(f"the rows cannot be read outside the run's process ({cause})")


def is_users_collator(collator: Collator | None) -> bool:
    return not _is_from(_LIBRARIES, collator)


def _chain_of(error: BaseException) -> list[BaseException]:
    """`error` and all that led to it. A network client wraps its errors several times."""
    chain = [error]
    for one in chain:
        causes = (one.__cause__, one.__context__)
        chain.extend(cause for cause in causes if cause is not None and cause not in chain)
    return chain


def _shows_a_cut(error: BaseException) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    modules = [f"{frame.f_globals.get('__name__')}." for frame in frames]
    return (
        isinstance(error, MemoryError | ConnectionError | TimeoutError)
        or type(error).__name__ == "OperationalError"  # Python's database drivers raise this.
        or (not isinstance(error, _PLAIN_ERRORS) and any(w in str(error) for w in _CUT_OFF_WORDS))
        or any(one.startswith(f"{name}.") for one in modules for name in _TALKING_MODULES)
    )


def _runs_only_safepad(source: Source) -> bool:
    """A table of token ids under safepad's own collator is not worth a process."""
    is_tokens = is_arrow(source.dataset) and set(source.dataset.format["columns"]) <= TOKEN_COLUMNS
    return is_tokens and _is_from(("safepad",), source.collator)


class _CopiedRows:
    """A list's rows are the run's own objects, and a collator may edit them."""

    def __init__(self, rows: Any) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return copy.deepcopy(self._rows[index])


def _copy_of(source: Source) -> Source:
    """A copy isolates only plain rows and the libraries' collators. Any other collator is copied
    just when the user asked for its batches, and they can be had in no other way.
    """
    dataset = source.dataset
    if type(dataset) in (list, tuple):
        dataset = _CopiedRows(dataset)
    elif not is_arrow(dataset):
        raise Unavailable(
            "reading this dataset runs your own code, which this platform cannot keep apart from "
            "the run; use SafePadCallback, or pass a list of rows as dataset="
        )
    if source.is_about_to_run and is_users_collator(source.collator):
        raise Unavailable("this platform cannot keep a collator of your own apart from the run")
    try:
        return replace(source, dataset=dataset, collator=collator_copy(source.collator))
    except Exception as error:
        raise Unavailable(f"the collator cannot be copied ({error})") from error


def _is_from(libraries: tuple[str, ...], collator: Collator | None) -> bool:
    """Whether this collator, and each one that it wraps, belongs to one of `libraries`."""
    if collator is None:
        return True
    wrapped = getattr(collator, "data_collator", None)
    return library_of(collator) in libraries and _is_from(libraries, wrapped)
