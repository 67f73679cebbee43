"""The processes of a run. Every collective call that safepad makes goes through here."""

import itertools
import time
from dataclasses import dataclass
from typing import TypeVar

import torch.distributed as dist

T = TypeVar("T")

_PATIENCE_SECONDS = 60
_MEETINGS = itertools.count()


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    #: How many work together: 1 where some of the run's processes are not watched.
    size: int = 1
    #: The run has other processes, but they did not all come in time.
    is_alone: bool = False

    @staticmethod
    def of_this_run() -> "Ranks":
        """People watch rank 0 alone, where a collective call would wait for ever. So the ranks
        first meet in torch's key-value store, which can give up.
        """
        if not dist.is_available() or not dist.is_initialized() or dist.get_world_size() == 1:
            return Ranks()
        store, size = dist.distributed_c10d._get_default_store(), dist.get_world_size()
        key, deadline = f"safepad/{next(_MEETINGS)}", time.monotonic() + _PATIENCE_SECONDS
        present = store.add(f"{key}/present", 1)
        while present < size and time.monotonic() < deadline:
            time.sleep(0.01)
            present = store.add(f"{key}/present", 0)
        # The first verdict holds for all, so that a rank that comes late agrees with the others.
        have_met = store.compare_set(f"{key}/verdict", "", str(present == size)) == b"True"
        return Ranks(dist.get_rank(), size if have_met else 1, is_alone=not have_met)

    def gather(self, value: T) -> list[T]:
        """Every rank's value. Every rank must call this, so never call it under the guard."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values
