"""What to do about a finding, as data, so that what is printed is also what is applied."""

from dataclasses import dataclass
from enum import Enum, auto


class Cure(Enum):
    """The changes that `safepad.repair(trainer)` can make."""

    #: Give a real stop token its label back.
    LABEL_STOPS = auto()
    #: Give padding the label -100.
    MASK_PADDING = auto()
    #: Leave out of the loss what the rows' own labels or loss masks leave out.
    RESTORE_PROMPT_MASK = auto()
    #: Make the attention mask 1 on real tokens and 0 on padding.
    CORRECT_ATTENTION = auto()
    #: Remove a BOS, a stop token or a decoder start that stands twice.
    DROP_DOUBLED = auto()
    #: Put BOS before rows that lack it.
    ADD_BOS = auto()
    #: Give image and audio placeholders the label -100.
    MASK_PLACEHOLDERS = auto()
    #: End rows that are whole on a stop token.
    APPEND_STOP = auto()
    #: Give the tokenizer and the configs a pad token and an EOS that the model has rows for.
    SET_SPECIAL_TOKENS = auto()
    #: Make `config.pad_token_id` the id that pads the batches.
    SET_POOLING_PAD = auto()
    #: Pad on the left the batches that the model generates from.
    PAD_PROMPTS_LEFT = auto()
    #: Make the saved model stop on the token that the run trains.
    MAKE_STOP_WORK = auto()


#: The cures that add tokens to a batch or take some out.
MOVING_CURES = (Cure.DROP_DOUBLED, Cure.ADD_BOS, Cure.APPEND_STOP)
#: The cures that edit the tokenizer and the configs. All others correct each batch.
SETTING_CURES = (
    Cure.SET_SPECIAL_TOKENS,
    Cure.SET_POOLING_PAD,
    Cure.PAD_PROMPTS_LEFT,
    Cure.MAKE_STOP_WORK,
)


@dataclass(frozen=True)
class Remedy:
    """One remedy, in each of the forms in which a user may need it.

    >>> remedy = Remedy("append EOS", command="safepad fix m --out fixed", cure=Cure.APPEND_STOP)
    >>> remedy.worded(has_trainer=True)
    'safepad.repair(trainer), or append EOS'
    >>> remedy.worded(on_command_line=True)
    'safepad fix m --out fixed'
    """

    #: What to type or do in Python.
    text: str
    #: What to type in a shell, where the fault is in a saved model or in a command's options.
    command: str | None = None
    #: Set only where this instance of the fault can be cured safely. The judge takes it away again
    #: where the trainer puts it out of `repair`'s reach.
    cure: Cure | None = None

    def worded(self, *, has_trainer: bool = False, on_command_line: bool = False) -> str:
        """The form that suits where the report is read."""
        if on_command_line:
            return self.command or self.text
        if has_trainer and self.cure is not None:
            return f"safepad.repair(trainer), or {self.text}"
        return self.text
