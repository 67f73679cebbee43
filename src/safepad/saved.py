"""A saved model or adapter as a loader sees it, read without its weights."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils.hub import cached_file
from transformers.utils.peft_utils import find_adapter_config_file

from safepad.tokens import as_ids

OUTPUT_LAYERS = ("lm_head", "embed_out")
_INPUT_LAYERS = ("embed_tokens", "wte", "embed_in", "word_embeddings", "shared", "tokens_embed")


@dataclass(frozen=True)
class Saved:
    name: str
    #: The adapter's config. Loaders then take the other two from its base model, and pass over
    #: a generation_config.json that lies beside the adapter.
    adapter: dict[str, Any] | None
    config: Any
    generation_config: Any
    options: dict[str, Any]

    @property
    def base(self) -> str:
        return self.adapter["base_model_name_or_path"] if self.adapter else self.name

    @property
    def stops(self) -> list[int]:
        return as_ids(self.generation_config.eos_token_id)

    @property
    def has_tokenizer(self) -> bool:
        return (Path(self.name) / "tokenizer_config.json").is_file()

    def tokenizer(self) -> Any:
        own = self.has_tokenizer or not Path(self.name).is_dir()
        return AutoTokenizer.from_pretrained(self.name if own else self.base, **self.options)

    def adapter_rows(self, *, output: bool = False) -> int | None:
        """The size of the input or `output` embedding, where the adapter carries its own."""
        names = OUTPUT_LAYERS if output else _INPUT_LAYERS
        path = self.local_file("adapter_model.safetensors", of_base=False) if self.adapter else None
        if path is None:
            return None
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (not a dict)
                whole = key.endswith("weight") and "lora_" not in key
                if whole and not set(key.split(".")).isdisjoint(names):
                    return int(file.get_slice(key).get_shape()[0])
        return None

    def local_file(self, filename: str, *, of_base: bool) -> str | None:
        """From the folder or the hub's cache. Nothing is downloaded."""
        try:
            return cached_file(self.base if of_base else self.name, filename, local_files_only=True)
        except OSError:
            return None


def read_saved(name: str, *, trust_remote_code: bool = False, offline: bool = False) -> Saved:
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
    return Saved(name, adapter, config, generation_config, options)
