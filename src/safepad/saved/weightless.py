"""A saved model's structure, and single rows of its embedding, without loading its weights."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers

from safepad.model.encoding import added_tokens
from safepad.model.protocols import Model
from safepad.report.console import printable, say
from safepad.report.errors import BadInput, blamed_on
from safepad.saved.checkpoint import Checkpoint, read_checkpoint
from safepad.saved.saved_files import INPUT_LAYERS, OUTPUT_LAYERS, saved_weight

_CHECK_THE_MODEL = (
    "Give a hub id or a folder made by save_pretrained; add --trust-remote-code if it has its "
    "own code."
)


def open_checkpoint(
    name: str, trust_remote_code: bool, tokenizer: Any = None
) -> tuple[Checkpoint, Any]:
    """The configs, and the saved tokenizer unless another `tokenizer` is given."""
    if not Path(name).is_dir() and (Path(name).exists() or name.startswith((".", "/"))):
        raise BadInput(f"The model {name} is not a folder. {_CHECK_THE_MODEL}")
    with blamed_on(f"Cannot load the model {name}", _CHECK_THE_MODEL):
        saved = read_checkpoint(name, trust_remote_code=trust_remote_code)
    if saved.adapter and saved.base not in (name, saved.adapter["base_model_name_or_path"]):
        advice = f"set base_model_name_or_path in its adapter_config.json to {saved.base}"
        say(printable(f"safepad: {name} was moved. For other loaders, {advice}."), to_errors=True)
    if tokenizer is not None:
        return saved, tokenizer
    remedy = "Save it there with tokenizer.save_pretrained."
    with blamed_on(f"Cannot load the tokenizer of {name}", remedy):
        tokenizer = saved.tokenizer()
    # Given a config alone, transformers 5 makes up a tokenizer with no vocabulary.
    if len(tokenizer) <= len(added_tokens(tokenizer)) + 1:
        raise BadInput(f"{name} has no tokenizer files. {remedy}")
    return saved, tokenizer


def model_class(saved: Checkpoint) -> Any:
    """The class that loads the saved weights. For an adapter, those are its base model's."""
    own_code = saved.options["trust_remote_code"] and getattr(saved.config, "auto_map", None)
    for name in saved.config.architectures or ():
        if not own_code and hasattr(transformers, name):
            return getattr(transformers, name)
    if saved.config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def classifies(saved: Checkpoint) -> bool:
    return bool(saved.adapter and saved.adapter.get("task_type") == "SEQ_CLS")


def clear_impossible_pad(config: Any) -> None:
    """No model can be built around a pad id past its embedding."""
    text = config.get_text_config()
    pad, rows = getattr(text, "pad_token_id", None), getattr(text, "vocab_size", None)
    if isinstance(pad, int) and rows and pad >= rows:
        text.pad_token_id = None


def skeleton(saved: Checkpoint) -> Any:
    """The model on the meta device, where it takes no memory."""
    config = copy.deepcopy(saved.config)
    if rows := saved.adapter_rows():
        config.get_text_config().vocab_size = rows
    clear_impossible_pad(config)
    cls = (
        transformers.AutoModelForSequenceClassification if classifies(saved) else model_class(saved)
    )
    with blamed_on(f"Cannot build the model {saved.name}", _CHECK_THE_MODEL), torch.device("meta"):
        if hasattr(cls, "from_config"):
            trusted = saved.options["trust_remote_code"]
            model = cls.from_config(config, trust_remote_code=trusted)
        else:
            model = cls(config)
    if model.can_generate():
        model.generation_config = saved.generation_config
    return model


class SavedRows:
    """An `OutputTable` that reads single rows from safetensors that are on disk."""

    def __init__(self, saved: Checkpoint, model: Model) -> None:
        # A plain model may yet be trained whole. An adapter has already left the layer frozen.
        self.is_assumed_frozen = saved.adapter is None
        self._saved, self._tied = saved, getattr(model.config, "tie_word_embeddings", False)
        layers = (*OUTPUT_LAYERS, *INPUT_LAYERS * self._tied)
        if key := saved.adapter_table(OUTPUT_LAYERS) or saved.adapter_table(layers):
            self._table: Any = saved.adapter_tensors()[key]
        else:
            self._table = saved_weight(saved.base, layers, saved.revision)
        self.unreadable = None
        if self._table is None or self._table.dtype.itemsize < 2:
            self.unreadable = "the output embedding is quantised, or in no local safetensors"

    def read(self, ids: list[int]) -> torch.Tensor:
        rows: torch.Tensor = self._table[ids]
        return rows.float()

    def is_frozen(self, token: int) -> bool:
        """PEFT also saves embeddings that it only resized, so the config decides."""
        adapter = self._saved.adapter or {}
        follows_input = self._tied and adapter.get("ensure_weight_tying")
        layers = (*OUTPUT_LAYERS, *INPUT_LAYERS * bool(follows_input))
        if any(name.endswith(layers) for name in adapter.get("modules_to_save") or ()):
            return False
        if any("lora_" in key for key in self._saved.adapter_keys(layers)):
            return False
        indices = adapter.get("trainable_token_indices") or {}
        by_layer = indices if isinstance(indices, dict) else {INPUT_LAYERS[0]: indices}
        return not any(
            token in listed and (self._tied or name.endswith(OUTPUT_LAYERS))
            for name, listed in by_layer.items()
        )
