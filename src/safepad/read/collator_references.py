"""What a collator holds: in its attributes, its closure or the globals that it names."""

from __future__ import annotations

import copy
import functools
import types
from typing import Any

from safepad.model.encoding import text_tokenizer
from safepad.model.late import datasets, torch, transformers
from safepad.model.protocols import Collator
from safepad.model.structure import library_of

_DEPTH = 4
#: A longer list or dict is data, and is not searched.
_MOST_ITEMS = 64


def tokenizer_of(collator: Collator | None) -> Any:
    """The tokenizer or processor that a collator holds, if there is just one."""
    for holder in (collator, getattr(collator, "data_collator", None)):
        for name in ("processor", "tokenizer"):
            if text_tokenizer(getattr(holder, name, None)) is not None:
                return getattr(holder, name)
    found = [value for value in _reachable(collator) if _is_tokenizer(value)]
    return found[0] if len(found) == 1 else None


def is_users_collator(collator: Collator | None) -> bool:
    """The collators of the libraries named here keep all of their state in themselves."""
    return not is_from(("safepad", "transformers", "trl", "torch"), collator)


def is_from(libraries: tuple[str, ...], collator: Collator | None) -> bool:
    """Whether this collator, and each one that it wraps, belongs to one of `libraries`."""
    if collator is None:
        return True
    wrapped = getattr(collator, "data_collator", None)
    return library_of(collator) in libraries and is_from(libraries, wrapped)


def collator_copy(collator: Collator | None) -> Collator | None:
    """A copy that shares the tokenizer, the model and the data, which collating only reads."""
    shared = {id(value): value for value in _reachable(collator) if _is_large(value)}
    return copy.deepcopy(collator, shared)


def _is_tokenizer(value: Any) -> bool:
    return hasattr(type(value), "convert_tokens_to_ids")


def _is_large(value: Any) -> bool:
    return isinstance(value, _large_kinds()) or _is_tokenizer(value)


@functools.cache
def _large_kinds() -> tuple[type, ...]:
    return (
        torch.nn.Module,
        transformers.ProcessorMixin,
        transformers.Trainer,
        datasets.Dataset,
        torch.utils.data.Dataset,
    )


def _reachable(root: Any) -> list[Any]:
    """What `root` holds or names, a few steps deep, without the insides of large things."""
    level, found = [root], {id(root): root}
    for _ in range(_DEPTH):
        opened = [value for value in level if not _is_large(value)]
        level = [part for value in opened for part in _parts(value) if id(part) not in found]
        found.update((id(value), value) for value in level)
    return list(found.values())


def _parts(value: Any) -> list[Any]:
    if isinstance(value, type | types.ModuleType):
        return []
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, types.FunctionType):
        inner = [one for one in value.__code__.co_consts if isinstance(one, types.CodeType)]
        names = [name for code in (value.__code__, *inner) for name in code.co_names]
        named = [value.__globals__.get(name) for name in names]
        return [*named, *(value.__closure__ or ()), *(value.__defaults__ or ())]
    if isinstance(value, types.CellType):
        return [] if value == types.CellType() else [value.cell_contents]
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return list(items) if len(value) <= _MOST_ITEMS else []
    return [*getattr(value, "__dict__", {}).values(), vars(type(value)).get("__call__")]
