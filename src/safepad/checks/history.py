"""What a run has shown so far."""

from dataclasses import dataclass, field

from safepad.model.objective import Objective


@dataclass(frozen=True)
class Log:
    step: int
    loss: float | None = None
    grad_norm: float | None = None
    learning_rate: float | None = None
    #: The share of the batches since the last log whose loss was NaN or infinite. Trainer leaves
    #: those out of the loss that it logs.
    nonfinite_share: float = 0.0
    stop_prob: float | None = None
    stop_rate: float | None = None


@dataclass(frozen=True)
class FirstLoss:
    """How the model predicted some labels of the first batch, before any weight changed."""

    #: The cross-entropy of each label.
    losses: tuple[float, ...]
    #: Whether each label was among the few percent of tokens with the highest scores.
    is_likely: tuple[bool, ...]
    vocabulary: int
    #: The name of the token that had the highest score most often.
    favourite: str


@dataclass
class History:
    max_steps: int = 0
    warmup_steps: int = 0
    #: float16 training may skip this many steps while its loss scale settles.
    scaling_steps: int = 0
    objective: Objective = Objective.LABELS
    #: The optimizer frees each gradient during the backward pass, so the logged norm is always 0.
    hides_gradient: bool = False
    stop_row_is_frozen: bool = False
    #: The share of real tokens that are trained stops. A model that foresees no end predicts this.
    stop_share: float = 0.0
    first_loss: FirstLoss | None = None
    logs: list[Log] = field(default_factory=list)
