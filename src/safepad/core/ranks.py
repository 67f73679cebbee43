"""The processes of a run. Every collective call that safepad makes goes through here."""

import itertools
import time
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")

_PATIENCE_SECONDS = 30
_MEETINGS = itertools.count()


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    #: How many work together: 1 where some of the run's processes do not have the callback.
    size: int = 1

    @staticmethod
    def of(args: Any) -> "Ranks":
        if args.world_size > 1 and dist.is_available() and dist.is_initialized():
            size = dist.get_world_size()
            return Ranks(dist.get_rank(), size if _all_are_here(size) else 1)
        return Ranks()

    def gather(self, value: T) -> list[T]:
        """Every rank's value. All must call it, so never call it inside a guarded block."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values


def _all_are_here(size: int) -> bool:
    """People add callbacks on rank 0 alone, where a collective call would wait for ever."""
    try:
        store = dist.distributed_c10d._get_default_store()
    except AttributeError:
        return True
    key, deadline = f"safepad/{next(_MEETINGS)}", time.monotonic() + _PATIENCE_SECONDS
    present = store.add(f"{key}/present", 1)
    while present < size and time.monotonic() < deadline:
        time.sleep(0.01)
        present = store.add(f"{key}/present", 0)
    # The first verdict holds for all, so that a rank that comes late agrees with the others.
    return bool(store.compare_set(f"{key}/verdict", "", str(present == size)) == b"True")
