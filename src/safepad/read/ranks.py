"""The processes of a run. Every collective call that safepad makes goes through here."""

import itertools
import time
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch.distributed as dist

T = TypeVar("T")

_PATIENCE_SECONDS = 30
_MEETINGS, _TRAINERS = itertools.count(), itertools.count()


class Arguments(Protocol):
    """What is used here of `TrainingArguments`."""

    ddp_timeout: int

    @property
    def world_size(self) -> int: ...


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    #: How many work together: 1 where some of the run's processes do not have the callback.
    size: int = 1
    #: The run has other processes, but they did not all come in time.
    is_alone: bool = False

    @staticmethod
    def of(args: Arguments, promise: str | None = None) -> "Ranks":
        """Wait for the other ranks. `promise` is what `promise_to_come` returned on this one."""
        if not _is_distributed(args):
            return Ranks()
        size = dist.get_world_size()
        if _all_are_here(size, promise, args.ddp_timeout):
            return Ranks(dist.get_rank(), size)
        return Ranks(dist.get_rank(), is_alone=True)

    def gather(self, value: T) -> list[T]:
        """Every rank's value. Every rank must call this, so never call it under the guard."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values


def promise_to_come(args: Arguments) -> str | None:
    """Tell the other ranks, without waiting for them, that this one's trainer has the callback."""
    if not _is_distributed(args):
        return None
    key = f"safepad/trainer {next(_TRAINERS)}"
    dist.distributed_c10d._get_default_store().add(key, 1)
    return key


def _is_distributed(args: Arguments) -> bool:
    return args.world_size > 1 and dist.is_available() and dist.is_initialized()


def _all_are_here(size: int, promise: str | None, timeout: float) -> bool:
    """People add callbacks on rank 0 alone, where a collective call would wait for ever.

    A rank may also just be late, as `wandb.init` can make rank 0. So where every rank has promised
    to come, they wait for each other as long as a collective call would.
    """
    try:
        store = dist.distributed_c10d._get_default_store()
    except AttributeError:  # It is private to torch.
        return True
    key, start = f"safepad/{next(_MEETINGS)}", time.monotonic()
    present = store.add(f"{key}/present", 1)
    while present < size:
        all_promised = promise is not None and store.add(promise, 0) == size
        if time.monotonic() - start > (timeout if all_promised else _PATIENCE_SECONDS):
            break
        time.sleep(0.01)
        present = store.add(f"{key}/present", 0)
    # The first verdict holds for all, so that a rank that comes late agrees with the others.
    return bool(store.compare_set(f"{key}/verdict", "", str(present == size)) == b"True")
