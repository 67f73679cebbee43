"""The processes of a run. Every collective call that safepad makes goes through here."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    @staticmethod
    def of(args: Any) -> "Ranks":
        if args.world_size > 1 and dist.is_available() and dist.is_initialized():
            return Ranks(dist.get_rank(), dist.get_world_size())
        return Ranks()

    def gather(self, value: T) -> list[T]:
        """Every rank's value. All must call it, so never call it inside a guarded block."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values
