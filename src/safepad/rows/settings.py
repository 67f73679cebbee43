"""What a trainer does that its rows and batches do not show."""

from dataclasses import dataclass

from safepad.model.objective import Objective


@dataclass(frozen=True)
class Settings:
    objective: Objective = Objective.LABELS
    #: The length to which the trainer cuts rows.
    max_length: int | None = None
    #: It cuts them only inside the step, so the batches still hold whole rows.
    cuts_batches: bool = False
    #: It cuts off a row's start, not its end.
    keeps_end: bool = False
    #: Long documents go on in the next row, so a full row has lost nothing.
    splits_documents: bool = False
    text_column: str = "text"
    #: The trainer tokenizes the text and appends EOS itself.
    appends_eos: bool = False
    #: The chat template that the trainer renders rows with, where it is not the tokenizer's own.
    chat_template: str | None = None
    #: The prompt is meant to be trained, even where the rows have a `completion_mask`.
    ignores_completion_mask: bool = False
    #: The name of the setting that asks for prompts to be masked, such as "assistant_only_loss".
    asks_for_mask: str | None = None
    #: Rows of similar length are batched together.
    groups_by_length: bool = False
    #: The loss is computed by code that safepad does not know, which may change the labels.
    own_loss: bool = False
    #: Under online RL, the ids at which the trainer ends a completion.
    rollout_stops: tuple[int, ...] = ()
    #: The name and the value of the setting that limits the answers which the model writes.
    completion_limit: tuple[str, int] | None = None
    #: The run evaluates with `generate` between its steps.
    generates_in_training: bool = False
    #: The `max_length` that it then passes to `generate`.
    generation_length: int | None = None
    #: The trainer has yet to copy the tokenizer's pad and EOS to the model's configs.
    will_align_ids: bool = False
    #: The trainer calls the model with `use_cache=False`.
    disables_cache: bool = False
    #: A forward pass, or reading a weight, needs every rank.
    sharded: bool = False
    #: The reference model scores the rows once, ahead of training.
    has_reference_scores: bool = False
    #: `train()` makes a new model with `model_init`, so edits to the present one are lost.
    remakes_model: bool = False
    #: The user gave the trainer an optimizer, which holds the weights as they are now.
    has_optimizer: bool = False
    #: The EOS ids of the model's configs before the trainer overwrote them.
    original_ids: tuple[int, ...] = ()
