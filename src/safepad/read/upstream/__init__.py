"""The one package that relies on the internals of Trainer and TRL, and on how their versions and
the frameworks built on them differ.

tests/upstream/ pins each internal. Where one is lost, callers list a skip.
"""

from safepad.read.upstream.kinds import (
    generates_to_evaluate,
    has_own_step,
    is_sharded,
    other_models,
    overrides,
    settings_of,
)
from safepad.read.upstream.loop import (
    LogKind,
    add_notebook_columns,
    batch_of_step,
    callbacks_of,
    calling_trainer,
    dataloader_of,
    is_training,
    kind_of_log,
    place_callback,
    rollout_stop_rate,
    updates_weights_in_backward,
)

__all__ = [
    "LogKind",
    "add_notebook_columns",
    "batch_of_step",
    "callbacks_of",
    "calling_trainer",
    "dataloader_of",
    "generates_to_evaluate",
    "has_own_step",
    "is_sharded",
    "is_training",
    "kind_of_log",
    "other_models",
    "overrides",
    "place_callback",
    "rollout_stop_rate",
    "settings_of",
    "updates_weights_in_backward",
]
