"""What a run has logged so far."""

from dataclasses import dataclass

from safepad.core.objective import Objective


@dataclass(frozen=True)
class Log:
    step: int
    loss: float | None = None
    grad_norm: float | None = None
    learning_rate: float | None = None
    #: Of the batches since the last log. Trainer leaves these out of the loss that it logs.
    nonfinite_share: float = 0.0
    stop_prob: float | None = None
    stop_rate: float | None = None


@dataclass(frozen=True)
class History:
    max_steps: int
    warmup_steps: int = 0
    scaling_steps: int = 0
    objective: Objective = Objective.LABELS
    #: Some batch had a stop token in its labels.
    stop_is_trained: bool = False
    stop_row_is_frozen: bool = False
    #: Stops over real tokens: what a model that cannot foresee an end would rightly predict.
    stop_share: float = 0.0
    logs: tuple[Log, ...] = ()
