"""Using a run's dataset, collator and model so that the run cannot tell."""

from __future__ import annotations

import copy
import functools
import operator
import random
import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from safepad.core.late import datasets, torch, transformers
from safepad.model.encoding import text_tokenizer
from safepad.model.observing import random_state_kept

_DEPTH = 4
_SMALL, _LARGE = 64, 2_000_000


def _is_tokenizer(value: Any) -> bool:
    return hasattr(type(value), "convert_tokens_to_ids")


def _is_shared(value: Any) -> bool:
    """Large things that collating only reads."""
    heavy = (
        torch.nn.Module,
        transformers.ProcessorMixin,
        transformers.Trainer,
        datasets.Dataset,
        torch.utils.data.Dataset,
    )
    return isinstance(value, heavy) or _is_tokenizer(value)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, type | types.ModuleType):
        return []
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, types.FunctionType):
        codes = [
            value.__code__,
            *filter(lambda c: hasattr(c, "co_names"), value.__code__.co_consts),
        ]
        named = [value.__globals__.get(name) for code in codes for name in code.co_names]
        return [*named, *(value.__closure__ or ()), *(value.__defaults__ or ())]
    if isinstance(value, types.CellType):
        return [] if value == types.CellType() else [value.cell_contents]
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return list(items) if len(value) <= _SMALL else []
    methods = [vars(type(value)).get(name) for name in ("__call__", "__getitem__")]
    return [*getattr(value, "__dict__", {}).values(), *methods]


def reachable(root: Any) -> list[Any]:
    """What `root` holds or names, a few steps deep, short of the insides of shared things."""
    level = [root]
    if isinstance(root, datasets.Dataset):
        level = [root.format["format_kwargs"].get("transform")]
    found = {id(value): value for value in level}
    for _ in range(_DEPTH):
        opened = [
            value
            for value in level
            if not _is_shared(value) or isinstance(value, torch.utils.data.Dataset)
        ]
        level = [part for value in opened for part in _parts(value) if id(part) not in found]
        found.update((id(value), value) for value in level)
    return list(found.values())


def tokenizer_of(collator: Any) -> Any:
    """The tokenizer or processor that a collator holds, if there is just one."""
    for holder in (collator, getattr(collator, "data_collator", None)):
        for name in ("processor", "tokenizer"):
            if text_tokenizer(getattr(holder, name, None)) is not None:
                return getattr(holder, name)
    found = [value for value in reachable(collator) if _is_tokenizer(value)]
    return found[0] if len(found) == 1 else None


def is_stream(dataset: Any) -> bool:
    """Whether reading `dataset` may use rows up."""
    if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__"):
        return True
    held = [part for value in getattr(dataset, "__dict__", {}).values() for part in _few(value)]
    return not hasattr(dataset, "__getitem__") or any(
        isinstance(one, Iterator)
        or (_is_inner_dataset(one) and one is not dataset and is_stream(one))
        for one in held
    )


def _few(value: Any) -> list[Any]:
    return value if type(value) is list and len(value) <= _SMALL else [value]


def _is_inner_dataset(value: Any) -> bool:
    return isinstance(value, torch.utils.data.Dataset) and not isinstance(value, datasets.Dataset)


def collator_copy(collator: Any) -> Any:
    """A collator may count its calls or own a random generator."""
    shared = {id(value): value for value in reachable(collator) if _is_shared(value)}
    return copy.deepcopy(collator, shared)


def dataset_copy(dataset: Any) -> Any:
    """A dataset may count its reads, or open on the first a file that workers must not share."""
    plain = isinstance(dataset, list | tuple | dict | datasets.Dataset) or hasattr(
        dataset, "__del__"
    )
    if plain or not hasattr(dataset, "__dict__"):
        return dataset
    try:  # Not copy.copy, which a __getattr__ that forwards to an attribute sends into recursion.
        twin = object.__new__(type(dataset))
    except TypeError:  # Its rows live in compiled code.
        return dataset
    vars(twin).update({name: _shielded(value) for name, value in vars(dataset).items()})
    return twin


class _CopiesOnRead(list[Any]):
    def __init__(self, items: list[Any]) -> None:
        super().__init__(items)
        self._copied: set[int] = set()

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        if id(item) not in self._copied and not isinstance(index, slice):
            self[index] = item = _shielded(item)
            self._copied.add(id(item))
        return item


def _shielded(value: Any) -> Any:
    """`value`, such that filling a cache or editing a row does not reach the run's own."""
    if _is_inner_dataset(value):
        return dataset_copy(value)
    if type(value) not in (list, dict, set, deque) or len(value) > _LARGE:
        return value
    if type(value) is list and value and type(value[0]) not in (int, float, str):
        return _CopiesOnRead(value)
    if type(value) is dict and len(value) <= _SMALL:
        return {key: _shielded(item) for key, item in value.items()}
    return value.copy()


def _restorer(value: Any) -> Callable[[], Any] | None:
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return functools.partial(value.setstate, value.getstate())
    if isinstance(value, np.random.RandomState | torch.Generator):
        generator: Any = value
        return functools.partial(generator.set_state, generator.get_state())
    if isinstance(value, np.random.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, types.CellType) and _parts(value):
        return functools.partial(setattr, value, "cell_contents", value.cell_contents)
    if isinstance(value, types.FunctionType):
        return _counter_restorer(value.__globals__, value.__code__.co_names)
    if type(value) is dict and len(value) <= _SMALL:
        return _counter_restorer(value, value)
    if type(value) is list and 0 < len(value) <= _SMALL and type(value[0]) in (int, float):
        return functools.partial(operator.setitem, value, slice(None), value.copy())
    return None


def _counter_restorer(holder: dict[Any, Any], names: Any) -> Callable[[], Any] | None:
    counters = {name: holder[name] for name in names if type(holder.get(name)) in (int, float)}
    return functools.partial(holder.update, counters) if counters else None


@contextmanager
def undisturbed(*holders: Any) -> Iterator[None]:
    """Put back the global random state, and any state that `holders` reach."""
    with random_state_kept(), ExitStack() as stack:
        for holder in holders:
            for restore in filter(None, map(_restorer, reachable(holder))):
                stack.callback(restore)
        yield


def is_arrow(dataset: Any) -> bool:
    """Whether the rows that `dataset` yields are the ones in its table."""
    return (
        isinstance(dataset, datasets.Dataset)
        and dataset.format["type"] != "custom"
        and type(dataset).__getitem__ is datasets.Dataset.__getitem__
    )
