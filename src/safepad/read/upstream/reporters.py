"""What Trainer and TRL log, and the table that a notebook makes of it."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from safepad.read.upstream.loop import callbacks_of

#: Where online DPO, Nash-MD and XPO log the share of completions that ended.
_ENDED = ("val/contain_eos_token", "val/model_contain_eos_token")


class LogKind(Enum):
    TRAINING = auto()
    EVALUATION = auto()
    #: The summary that ends `train()`.
    FINAL = auto()
    OTHER = auto()


def kind_of_log(logs: Mapping[str, Any]) -> LogKind:
    # "train_runtime" does not mark the summary: a run that counts tokens logs it every time.
    if "total_flos" in logs:
        return LogKind.FINAL
    if "loss" in logs and "learning_rate" in logs:
        return LogKind.TRAINING
    timed = any(name.endswith("_runtime") and name != "train_runtime" for name in logs)
    return LogKind.EVALUATION if timed else LogKind.OTHER


def rollout_stop_rate(logs: Mapping[str, Any]) -> float | None:
    """The share of the trainer's own completions that ended, if this log has it."""
    if (clipped := logs.get("completions/clipped_ratio")) is not None:
        return 1 - float(clipped)
    return next((float(logs[name]) for name in _ENDED if logs.get(name) is not None), None)


def add_notebook_columns(trainer: Any, values: Mapping[str, float]) -> None:
    """Put `values` in this step's line of a notebook's table, ahead of the table's own callback.

    That callback shows only what `evaluate` returns, and safepad adds nothing to that.
    """
    for callback in callbacks_of(trainer):
        tracker = getattr(callback, "training_tracker", None)
        if values and tracker is not None and hasattr(tracker, "inner_table"):
            columns, state = tracker.inner_table[0], trainer.state
            place = int(state.epoch or 0) if columns[0] == "Epoch" else state.global_step
            # The table's first line must have every column.
            blanks = dict.fromkeys(columns, "No log") if len(tracker.inner_table) == 1 else {}
            tracker.write_line({**blanks, columns[0]: place, **values})
