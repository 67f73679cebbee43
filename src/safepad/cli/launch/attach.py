"""What happens inside the command when one of its trainers starts to train."""

import atexit
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from safepad.api.curing import repair
from safepad.cli.launch.exchange import Orders, new_report_path, write_report
from safepad.live.events import SafePadCallback
from safepad.read.upstream import callbacks_of
from safepad.report.findings import Report

_NOT_AUDITED = Report(summary="the trainer ended before its audit did.", complete=False)


@contextmanager
def attached(trainer: Any, folder: str) -> Iterator[None]:
    """Give `trainer` the callback for the call of `train()` in this block, and save its report."""
    if not Path(folder).is_dir():  # The command left this process running, and has ended.
        yield
        return
    orders = Orders.read(Path(folder))
    path = new_report_path(Path(folder)) if trainer.is_local_process_zero() else None
    _save(path, _NOT_AUDITED)
    callback = _callback_of(trainer, orders)
    if orders.repair:
        repair(trainer)
    if orders.dry_run:
        _start_no_trackers(trainer)
    after_audit = partial(_after_first_audit, path, orders.dry_run)
    try:
        vars(callback)["_after_first_audit"] = after_audit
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


def _after_first_audit(path: Path | None, dry_run: bool, report: Report) -> None:
    _save(path, report)
    if not dry_run:
        return
    if dist.is_available() and dist.is_initialized():
        # No rank may leave while another still talks to it.
        dist.barrier()
        atexit.register(_close_process_group)
    # Launchers take any other status for a crash. `safepad run` takes its own from the report.
    raise SystemExit(0)


def _close_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _save(path: Path | None, report: Report) -> None:
    if path is not None:
        with suppress(OSError):  # A full or cleaned temporary folder must not end a long run.
            write_report(path, report)
