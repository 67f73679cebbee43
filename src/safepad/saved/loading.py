"""Loading a saved model or adapter with its weights, as stock code loads it."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from safepad.model.limits import limits_of
from safepad.model.protocols import Tokenizer
from safepad.report.errors import BadInput, blamed_on
from safepad.saved.checkpoint import ADAPTER_WEIGHTS, Checkpoint
from safepad.saved.weightless import clear_impossible_pad, model_class

#: Most CPUs are several times slower in half precision. A model up to this size runs in float32.
_SMALL_MODEL = 2_000_000_000


def load_weights(
    saved: Checkpoint, cls: Any = None, changes: dict[str, Any] | None = None, **options: Any
) -> Any:
    """The model, or an adapter's base.

    `changes` are made to the config, and `options` go to `from_pretrained`.
    """
    if saved.adapter and not saved.adapter_shapes:
        raise ValueError(f"it has no {ADAPTER_WEIGHTS[0]}")
    config = copy.deepcopy(saved.config)
    config.dtype = None  # A config may state another dtype than its weights have.
    config.update(changes or {})
    clear_impossible_pad(config)
    with _base_alone(saved) as base:
        model, loading = (cls or model_class(saved)).from_pretrained(
            base,
            config=config,
            output_loading_info=True,
            revision=saved.revision,
            **saved.options,
            **{"dtype": "auto", **options},
        )
    # An adapter may bring a whole layer of its own, such as a classifier's head.
    missing = [key for key in loading["missing_keys"] if not _is_in(key, saved.adapter_shapes)]
    if missing:
        raise ValueError(f"they lack {sorted(missing)[:3]}")
    return model


@contextmanager
def _base_alone(saved: Checkpoint) -> Iterator[str]:
    """Where an adapter lies in its base model's folder, transformers would load the two as one."""
    if not saved.adapter or saved.base != saved.name:
        yield saved.base
        return
    with TemporaryDirectory(prefix="safepad-") as view:
        for path in Path(saved.name).resolve().iterdir():
            if not path.name.startswith("adapter_"):
                Path(view, path.name).symlink_to(path)
        yield view


def _is_in(key: str, names: Iterable[str]) -> bool:
    """Whether one of `names` is `key`, with or without a wrapper's prefix."""
    return any(f".{name}".endswith(f".{key}") for name in names)


def load_to_generate(saved: Checkpoint, tokenizer: Tokenizer) -> Any:
    """The model with its adapter, on a GPU if there is one."""
    has_gpu = torch.cuda.is_available() or torch.backends.mps.is_available()
    with blamed_on(f"Cannot load the weights of {saved.name}", "Download or save them again."):
        model = load_weights(saved, device_map="auto" if has_gpu else None)
        is_quantized = getattr(model, "is_quantized", False)
        if not has_gpu and not is_quantized and model.num_parameters() <= _SMALL_MODEL:
            model.float()
        if saved.adapter is None:
            return model
        rows = limits_of(model).input_rows or 0
        if (needed := saved.adapter_rows() or max(rows, len(tokenizer))) != rows:
            model.resize_token_embeddings(needed)
        return with_adapter(model, saved)


def with_adapter(base: Any, saved: Checkpoint) -> Any:
    """`base` inside PEFT's wrapper, with the saved adapter."""
    if find_spec("peft") is None:
        raise BadInput(f"{saved.name} is an adapter, which needs PEFT. Run: pip install peft")
    from peft import PeftModel

    return PeftModel.from_pretrained(base, saved.name)
