"""A saved model or adapter as a loader sees it, read without its weights."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils.hub import cached_file
from transformers.utils.peft_utils import find_adapter_config_file

from safepad.core.saved_model import SavedModel
from safepad.model.structure import unwrap
from safepad.model.tokens import as_ids

OUTPUT_LAYERS = ("lm_head", "embed_out")
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
INPUT_LAYERS = ("embed_tokens", "wte", "embed_in", "word_embeddings", "shared", "tokens_embed")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    #: The adapter's config. Loaders then take the other two from its base model, and ignore
    #: a generation_config.json that lies beside the adapter.
    adapter: dict[str, Any] | None
    config: Any
    generation_config: Any
    options: dict[str, Any]

    @property
    def base(self) -> str:
        return self.adapter["base_model_name_or_path"] if self.adapter else self.name

    def describe(self, tokenizer: Any = None) -> SavedModel:
        """`tokenizer` is the one that was saved with the model, if it has been loaded already."""
        if tokenizer is None and self.has_tokenizer:
            tokenizer = self.tokenizer()
        config = self.config.get_text_config()
        holders = (config, self.generation_config, tokenizer)
        template = getattr(tokenizer, "chat_template", None)
        return SavedModel(
            self.name,
            tuple(as_ids(self.generation_config.eos_token_id)),
            is_adapter=self.adapter is not None,
            pad_ids=tuple(as_ids(getattr(one, "pad_token_id", None) for one in holders)),
            embedding_rows=self.adapter_rows() or getattr(config, "vocab_size", None),
            has_tokenizer=tokenizer is not None,
            bos_id=getattr(tokenizer, "bos_token_id", None),
            eos_id=getattr(tokenizer, "eos_token_id", None),
            chat_template=template.get("default") if isinstance(template, dict) else template,
        )

    @property
    def has_tokenizer(self) -> bool:
        return (Path(self.name) / "tokenizer_config.json").is_file()

    def tokenizer(self) -> Any:
        own = self.has_tokenizer or not Path(self.name).is_dir()
        return AutoTokenizer.from_pretrained(self.name if own else self.base, **self.options)

    @cached_property
    def adapter_shapes(self) -> dict[str, list[int]]:
        if self.adapter and (path := self.local_file(ADAPTER_WEIGHTS[0], of_base=False)):
            with safe_open(path, "pt") as file:
                return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
        if self.adapter and (path := self.local_file(ADAPTER_WEIGHTS[1], of_base=False)):
            tensors = torch.load(path, "meta", weights_only=True)
            return {key: list(tensor.shape) for key, tensor in tensors.items()}
        return {}

    def adapter_keys(self, layers: tuple[str, ...]) -> list[str]:
        return [key for key in self.adapter_shapes if not set(key.split(".")).isdisjoint(layers)]

    def adapter_table(self, layers: tuple[str, ...]) -> str | None:
        """The key of a whole weight of one of `layers`, where the adapter carries one."""
        keys = self.adapter_keys(layers)
        return next((key for key in keys if key.endswith("weight") and "lora_" not in key), None)

    def adapter_rows(self, layers: tuple[str, ...] = (*INPUT_LAYERS, *OUTPUT_LAYERS)) -> int | None:
        key = self.adapter_table(layers)
        return None if key is None else self.adapter_shapes[key][0]

    def local_file(self, filename: str, *, of_base: bool) -> str | None:
        """From the folder or the hub's cache. Nothing is downloaded."""
        try:
            return cached_file(self.base if of_base else self.name, filename, local_files_only=True)
        except OSError:
            return None


def read_checkpoint(
    name: str, *, trust_remote_code: bool = False, offline: bool = False
) -> Checkpoint:
    options = {"trust_remote_code": trust_remote_code, "local_files_only": offline}
    path = find_adapter_config_file(name, local_files_only=offline)
    adapter = json.loads(Path(path).read_bytes()) if path else None
    base = adapter.get("base_model_name_or_path") if adapter else name
    if not base:
        raise OSError("the adapter names no base model in adapter_config.json")
    config = AutoConfig.from_pretrained(base, **options)
    try:
        generation_config = GenerationConfig.from_pretrained(base, local_files_only=offline)
    except OSError:
        generation_config = GenerationConfig.from_model_config(config)
    return Checkpoint(name, adapter, config, generation_config, options)


def adapter_once_saved(model: Any) -> SavedModel | None:
    """How a PEFT model will load once it is saved. None for other models, and if it is unknown."""
    if not hasattr(model, "peft_config"):
        return None
    try:
        base = read_checkpoint(unwrap(model).name_or_path, offline=True)
    except (OSError, ValueError, AttributeError):  # The base was never saved, or has its own code.
        return None
    return SavedModel(None, tuple(as_ids(base.generation_config.eos_token_id)), is_adapter=True)
