"""What to do about a finding, as data, and the remedies that several checks share."""

import shlex
from dataclasses import dataclass
from enum import Enum, auto

from safepad.model.objective import Objective
from safepad.model.structure import library_of, text_config, unwrap
from safepad.read.run import Run
from safepad.read.split import Split
from safepad.rows.schema import MEDIA_COLUMNS
from safepad.saved.runtimes import SavedModel

APPEND_EOS = "tokenize text + tokenizer.eos_token"
MASK_BY_POSITION = "mask the labels where attention_mask is 0, not where they equal the pad id"
OWN_TOKENIZER = "load the tokenizer from the same checkpoint as the model, and tokenize again"
NEW_CTC_HEAD = "load the model with vocab_size=len(tokenizer), ignore_mismatched_sizes=True"
STOP_CODES = ("stop-masked", "stop-absent", "stop-truncated", "stop-not-configured")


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


def collator_or(split: Split, by_hand: str) -> str:
    """`SafePadCollator` where it can replace this split's collator, else the remedy `by_hand`."""
    line = safepad_collator(split)
    if line is None:
        return by_hand
    return line if _rows_were_seen(split) else f"{by_hand}; or {line}"


def safepad_collator(split: Split) -> str | None:
    """The line that uses `SafePadCollator`. None if it is in use already, or refuses the rows."""
    is_in_use = library_of(split.source.own_collator) == "safepad"
    if is_in_use or split.run.settings.objective is not Objective.LABELS or _is_packed(split):
        return None
    media = MEDIA_COLUMNS.keys() & split.batch_names
    if media or split.run.tokenizer is not split.context.tokens.tokenizer:
        line = "data_collator=SafePadCollator(processor, model)"
    elif split.context.task in (None, "causal") and not split.context.limits.media_tokens:
        line = "data_collator=SafePadCollator(tokenizer)"
    else:
        line = "data_collator=SafePadCollator(tokenizer, model)"
    if not _rows_were_seen(split):
        return f"{line}, if the rows are tokenized already"
    # It only pads, so it cannot replace a collator that tokenizes text or loads images.
    stored = {*split.stored_names, *split.sample.batches[0].row_names}
    needed = {*media, "input_ids" if "input_ids" in split.batch_names else "labels"}
    return line if needed <= stored else None


def is_known_collator(split: Split) -> bool:
    """safepad's and TRL's collators are known to mask by position, and to apply loss masks."""
    return library_of(split.source.own_collator) in ("safepad", "trl")


def _rows_were_seen(split: Split) -> bool:
    return bool(split.sample.batches) and not split.live


def _is_packed(split: Split) -> bool:
    """TRL refuses another collator for packed rows, and other code keeps them apart its own way."""
    has_documents = split.marks is not None and len(split.marks.rows) > split.sample.tried
    return has_documents or "position_ids" in split.batch_names


def position_limit(split: Split) -> int | None:
    """The longest row that the model takes, or that a rotary model was made for."""
    model, positions = unwrap(split.run.model), split.context.limits.positions
    if positions is not None or split.context.task != "causal" or not hasattr(model, "config"):
        return positions
    config = text_config(model)
    scaling = (
        getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    )
    kind = scaling.get("rope_type", scaling.get("type"))
    is_rotary = bool(scaling) or hasattr(config, "rope_theta")
    # These stretch the positions past the number that the config states.
    if not is_rotary or kind in ("linear", "dynamic", "yarn"):
        return None
    return getattr(config, "max_position_embeddings", None)


def raise_max_length(split: Split, length: int) -> str:
    """The first of two choices, as in "raise max_length above 512, or ". It may be empty."""
    positions = position_limit(split)
    if positions is not None and length >= positions:
        return ""
    return f"raise the max_length that cut them above {length}, or "


def keep_rows_whole(length: int) -> str:
    return f"max_length={length} keeps 99% of rows whole; or drop the rows that are longer"


def by_repairing_pair(
    run: Run | None, note: str = "", cure: Cure | None = Cure.SET_SPECIAL_TOKENS
) -> Remedy:
    """Repair the tokenizer and the model: in memory, or by writing a copy of a saved model."""
    comment = f"  # {note}" if note else ""
    command = fix_command(run.saved if run else None)
    return Remedy(f"safepad.repair(tokenizer, model){comment}", command and command + comment, cure)


def fix_command(saved: SavedModel | None) -> str | None:
    """None for a model that has not been saved."""
    if saved is None or saved.name is None:
        return None
    return f"safepad fix {shlex.quote(saved.name)} --out fixed"
