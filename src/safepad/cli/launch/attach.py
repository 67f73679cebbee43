"""What happens inside the command when one of its trainers starts to train."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from safepad.api.curing import repair
from safepad.cli.launch.dry_run import Guards
from safepad.cli.launch.exchange import Orders, new_report_path, write_report
from safepad.live.events import SafePadCallback
from safepad.read.upstream.loop import callbacks_of
from safepad.report.findings import Report

_NOT_AUDITED = Report(summary="the trainer ended before its audit did.", complete=False)


@contextmanager
def attached(trainer: Any, folder: str, guards: Guards | None) -> Iterator[None]:
    """For the call of `train()` in this block. A dry run has `guards`, and never leaves it."""
    if guards is None:
        # The folder is gone if the command left this process running, and has ended.
        with _audited(trainer, Path(folder), None) if Path(folder).is_dir() else nullcontext():
            yield
        return
    try:
        _start_no_trackers(trainer)
        guards.allows_gradients = True
        with _audited(trainer, Path(folder), guards):
            yield
    except BaseException:
        traceback.print_exc()
    finally:
        guards.end(_NOT_AUDITED.summary)


@contextmanager
def _audited(trainer: Any, folder: Path, guards: Guards | None) -> Iterator[None]:
    """Give `trainer` the callback, and save its report."""
    orders = Orders.read(folder)
    path = new_report_path(folder) if trainer.is_local_process_zero() else None
    _save(path, _NOT_AUDITED)
    callback = _callback_of(trainer, orders)
    if orders.repair:
        repair(trainer, ignore=callback.ignore)
    try:
        vars(callback)["_after_first_audit"] = partial(_after_first_audit, path, guards)
        yield
    finally:
        del vars(callback)["_after_first_audit"]
        _save(path, callback.report or _NOT_AUDITED)


def _callback_of(trainer: Any, orders: Orders) -> SafePadCallback:
    """The script's own callback if it has one, so that no trainer gets two."""
    found = (one for one in callbacks_of(trainer) if isinstance(one, SafePadCallback))
    callback = next(found, None)
    if callback is None:
        callback = SafePadCallback()
        trainer.add_callback(callback)
        # It has missed this event, in which it notes the ids that `train()` will overwrite.
        callback.on_init_end(trainer.args, trainer.state, trainer.control, model=trainer.model)
    callback.ignore |= frozenset(orders.ignore)
    if orders.fail_on is not None:
        vars(callback)["fail_on"] = None if orders.fail_on == "none" else orders.fail_on
    return callback


def _start_no_trackers(trainer: Any) -> None:
    """A dry run must not open a run in Weights & Biases, or write TensorBoard's files."""
    for callback in callbacks_of(trainer):
        if type(callback).__module__.startswith("transformers.integrations."):
            trainer.remove_callback(callback)


def _after_first_audit(path: Path | None, guards: Guards | None, report: Report) -> None:
    _save(path, report)
    if guards is not None:
        if dist.is_available() and dist.is_initialized():
            dist.barrier()  # No rank may end the run before the report is saved.
        guards.end()


def _save(path: Path | None, report: Report) -> None:
    if path is not None:
        with suppress(OSError):  # A full or cleaned temporary folder must not end a long run.
            write_report(path, report)
