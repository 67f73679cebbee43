"""A saved model or adapter as a loader sees it, read without its weights."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils.peft_utils import find_adapter_config_file

from safepad.model.protocols import Model, Tokenizer
from safepad.model.structure import stop_in_place_of_eos, unwrap
from safepad.model.tokens import as_ids, default_template
from safepad.saved.runtimes import SavedModel
from safepad.saved.saved_files import (
    INPUT_LAYERS,
    OUTPUT_LAYERS,
    has_weights,
    read_json,
    saved_file,
    tensors_in,
)

ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
#: A processor's chat template, in the file that older releases wrote it to.
PROCESSOR_TEMPLATE = "chat_template.json"
#: The folder beside an adapter in which `fix` puts a copy of its base model.
OWN_BASE = "base"


@dataclass(frozen=True)
class Checkpoint:
    name: str
    #: The adapter's config. Loaders take the other two configs from its base model, and ignore
    #: a generation_config.json that lies beside the adapter.
    adapter: dict[str, Any] | None
    #: Where the configs and the weights come from, and the revision of it that an adapter pins.
    base: str
    revision: str | None
    config: Any
    generation_config: Any
    #: For `from_pretrained`.
    options: dict[str, Any]

    def describe(self, tokenizer: Tokenizer | None = None) -> SavedModel:
        """`tokenizer` is the one that was saved with the model, if it has been loaded already."""
        if tokenizer is None and self.has_tokenizer:
            tokenizer = self.tokenizer()
        config = self.config.get_text_config()
        stops = stop_in_place_of_eos(config, tokenizer)
        holders = (config, self.generation_config, tokenizer)
        return SavedModel(
            self.name,
            tuple(stops or as_ids(self.generation_config.eos_token_id)),
            is_adapter=self.adapter is not None,
            pad_ids=tuple(as_ids(getattr(one, "pad_token_id", None) for one in holders)),
            embedding_rows=self.adapter_rows() or getattr(config, "vocab_size", None),
            has_tokenizer=tokenizer is not None,
            bos_id=getattr(tokenizer, "bos_token_id", None),
            eos_id=getattr(tokenizer, "eos_token_id", None),
            chat_template=default_template(tokenizer),
            model_type=self.config.model_type,
        )

    @property
    def has_tokenizer(self) -> bool:
        return self.own_file("tokenizer_config.json") is not None

    def tokenizer(self) -> Any:
        """An adapter that was saved without a tokenizer uses its base model's."""
        if self.adapter and not self.has_tokenizer:
            tokenizer = AutoTokenizer.from_pretrained(
                self.base, revision=self.revision, **self.options
            )
        else:
            tokenizer = AutoTokenizer.from_pretrained(self.name, **self.options)
        if not default_template(tokenizer) and (path := self.own_file(PROCESSOR_TEMPLATE)):
            tokenizer.chat_template = read_json(Path(path))["chat_template"]
        return tokenizer

    def adapter_tensors(self) -> dict[str, torch.Tensor]:
        for filename in ADAPTER_WEIGHTS if self.adapter else ():
            if path := self.own_file(filename):
                return tensors_in(path)
        return {}

    @cached_property
    def adapter_shapes(self) -> dict[str, torch.Size]:
        return {key: tensor.shape for key, tensor in self.adapter_tensors().items()}

    def adapter_keys(self, layers: tuple[str, ...]) -> list[str]:
        return [key for key in self.adapter_shapes if not set(key.split(".")).isdisjoint(layers)]

    def adapter_table(self, layers: tuple[str, ...]) -> str | None:
        """The key of a whole weight of one of `layers`, where the adapter carries one."""
        keys = self.adapter_keys(layers)
        return next((key for key in keys if key.endswith("weight") and "lora_" not in key), None)

    def adapter_rows(self, layers: tuple[str, ...] = (*INPUT_LAYERS, *OUTPUT_LAYERS)) -> int | None:
        key = self.adapter_table(layers)
        return None if key is None else self.adapter_shapes[key][0]

    def own_file(self, filename: str) -> str | None:
        """A file of the model or the adapter itself, which is downloaded if need be."""
        return saved_file(self.name, filename, offline=self.options["local_files_only"])


def _base_of(name: str, adapter: dict[str, Any] | None) -> tuple[str, str | None]:
    """The model that holds the configs and the weights, and its revision.

    Where a config.json lies beside an adapter, transformers 5 takes the folder for a whole model.
    If the weights are not there too it fails, and only PEFT can load the adapter, onto its base.
    """
    folder = Path(name)
    is_whole = (folder / "config.json").is_file() and not transformers.__version__.startswith("4.")
    if adapter is None or (is_whole and has_weights(folder)):
        return name, None
    base = adapter.get("base_model_name_or_path") or ""
    was_moved = Path(base).is_absolute() and Path(base).name == OWN_BASE and not Path(base).exists()
    if was_moved and (folder / OWN_BASE).is_dir():
        base = str((folder / OWN_BASE).resolve())
    return base, adapter.get("revision")


def read_checkpoint(
    name: str, *, trust_remote_code: bool = False, offline: bool = False
) -> Checkpoint:
    options = {"trust_remote_code": trust_remote_code, "local_files_only": offline}
    path = find_adapter_config_file(name, local_files_only=offline)
    adapter = read_json(Path(path)) if path else None
    base, revision = _base_of(name, adapter)
    if not base:
        raise OSError("the adapter names no base model in adapter_config.json")
    config = AutoConfig.from_pretrained(base, revision=revision, **options)
    try:
        generation_config = GenerationConfig.from_pretrained(
            base, revision=revision or "main", local_files_only=offline
        )
    except OSError:
        generation_config = GenerationConfig.from_model_config(config)
    return Checkpoint(name, adapter, base, revision, config, generation_config, options)


def adapter_once_saved(model: Model) -> SavedModel | None:
    """How a PEFT model will load once it is saved. None for other models, and if it is unknown."""
    if not hasattr(model, "peft_config"):
        return None
    try:
        base = read_checkpoint(unwrap(model).name_or_path, offline=True)
    except (OSError, ValueError, AttributeError):  # The base was never saved, or has its own code.
        return None
    return SavedModel(None, tuple(as_ids(base.generation_config.eos_token_id)), is_adapter=True)
