"""A saved model as plain data: what stock code finds when it loads the model."""

from dataclasses import dataclass

#: The `split` of a finding about a checkpoint that the run has written.
CHECKPOINT = "checkpoint"


@dataclass(frozen=True)
class SavedModel:
    #: A folder or a hub id. None for what a run will write but has not written yet.
    name: str | None
    #: The ids at which transformers' `generate` stops. For an adapter, its base model's.
    stop_ids: tuple[int, ...]
    is_adapter: bool = False
    #: Every pad id that the tokenizer and the configs name.
    pad_ids: tuple[int, ...] = ()
    embedding_rows: int | None = None
    #: The next three fields are None where no tokenizer was saved with the model.
    has_tokenizer: bool = False
    bos_id: int | None = None
    eos_id: int | None = None
    chat_template: str | None = None
    #: The config's `model_type`, on which llama.cpp's converter acts.
    model_type: str | None = None
