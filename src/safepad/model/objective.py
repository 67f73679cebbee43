"""What a model is for, and what a run optimises."""

from enum import Enum, auto
from typing import Literal

#: What the model's head does, which decides what its labels mean.
Task = Literal["causal", "seq2seq", "masked", "classification", "token-classification", "ctc"]
#: The tasks whose models write text, and so must learn to stop.
GENERATING = ("causal", "seq2seq")


class Objective(Enum):
    """What a run optimises."""

    #: The loss of the batches' labels: the next token, a masked token or a class.
    LABELS = auto()
    #: One answer is made likelier than another, as in DPO, KTO, CPO and ORPO.
    PREFERENCE = auto()
    #: A reward model learns to score one answer above another.
    REWARD = auto()
    #: The rows are prompts. The model completes them during the run, as in GRPO and RLOO.
    ONLINE_RL = auto()

    @property
    def compares_answers(self) -> bool:
        return self in (Objective.PREFERENCE, Objective.REWARD)
