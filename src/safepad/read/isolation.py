"""Where a run's dataset and collator may be used without the run being able to tell."""

from __future__ import annotations

import copy
import errno
import queue
import traceback
from collections.abc import Callable, Generator, Iterable
from concurrent import futures
from dataclasses import replace
from typing import Any, TypeVar

from safepad.model.encoding import settings_kept, text_tokenizer
from safepad.model.late import datasets, torch
from safepad.model.observing import random_state_kept
from safepad.read import child
from safepad.read.collator_references import collator_copy, is_from, is_users_collator, tokenizer_of
from safepad.read.run import Source
from safepad.report.errors import Unavailable
from safepad.rows.layouts import TOKEN_COLUMNS

T = TypeVar("T")

#: What code raises for a fault of its own or of its data, wherever it is run.
_PLAIN_ERRORS = (LookupError, TypeError, ValueError, AttributeError, NameError, FileNotFoundError)
#: What a child gets for want of the run's files, threads, connections or memory.
_REFUSED = (errno.EBADF, errno.ENOTSOCK, errno.EACCES, errno.EXDEV)
_UNANSWERED = (TimeoutError, futures.TimeoutError, queue.Empty, ConnectionError, MemoryError)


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


def skip_if_caused_by_fork(error: BaseException, *, of_every_row: bool) -> None:
    """Raise `Unavailable` unless the run itself is sure to meet `error` too.

    A child has no GPU and none of the run's threads or connections, and cannot write to files.
    """
    chain = [error]  # A network client wraps its errors several times.
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    if any(map(_is_refusal, chain)) or (of_every_row and not isinstance(error, _PLAIN_ERRORS)):
        text = f"{type(error).__name__}: {error!s:.160}"
        raise Unavailable(f"the rows cannot be read outside the run's process ({text})")


def _is_refusal(error: BaseException) -> bool:
    if isinstance(error, _UNANSWERED) or getattr(error, "errno", None) in _REFUSED:
        return True
    # `torch.save` and `soundfile.write` give no errno when they may not write.
    functions = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
    return not functions.isdisjoint(("save", "write"))


def _runs_only_safepad(source: Source) -> bool:
    """A table of token ids under safepad's own collator is not worth a process."""
    is_tokens = is_arrow(source.dataset) and set(source.dataset.format["columns"]) <= TOKEN_COLUMNS
    return is_tokens and is_from(("safepad",), source.collator)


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
