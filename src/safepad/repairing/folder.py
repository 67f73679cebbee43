"""Writing a repaired copy of a model or an adapter, whole or not at all."""

import copy
import json
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import snapshot_download
from transformers import GenerationConfig
from transformers.utils.hub import cached_file

from safepad.core.errors import blamed_on
from safepad.model.limits import limits_of
from safepad.model.structure import configured_stops
from safepad.model.tokens import Tokens, as_ids
from safepad.repairing.change import Change
from safepad.repairing.pair import grow_embedding, repair_tokenizer_and_model
from safepad.sources.checkpoint import ADAPTER_WEIGHTS, INPUT_LAYERS, OUTPUT_LAYERS, Checkpoint
from safepad.sources.quiet import hush_libraries
from safepad.sources.weightless import classifies, model_class, open_checkpoint

_BASE = "base"
#: What a folder may need that neither the model nor the tokenizer writes.
_COMPANIONS = (
    *ADAPTER_WEIGHTS,
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "LICENSE",
)


def write_repaired(name: str, out: Path, dry_run: bool, trust_remote_code: bool) -> list[Change]:
    hush_libraries()
    saved, tokenizer = open_checkpoint(name, trust_remote_code)
    with blamed_on(f"Cannot load the weights of {name}", "fix needs the whole model."):
        model, changes = _load(saved)
    with blamed_on(f"Cannot repair {name}", "Nothing was written."):
        changes += (
            _fit_base(saved, tokenizer, model)
            if saved.adapter
            else repair_tokenizer_and_model(tokenizer, model)
        )
    out = out.resolve()
    if saved.adapter:
        changes.append(Change("base_model_name_or_path", saved.base, str(out / _BASE)))
    if not dry_run:
        with blamed_on(f"Cannot write {out}", "Nothing was written."), _whole(out) as folder:
            _save(saved, tokenizer, model, folder, out)
    return changes


def _load(saved: Checkpoint) -> tuple[Any, list[Change]]:
    """The model, and the saved tensors that it has no place for."""
    if saved.adapter and not Path(saved.name).is_dir():
        snapshot_download(saved.name, allow_patterns=list(ADAPTER_WEIGHTS))
    if saved.adapter and not saved.adapter_shapes:
        raise ValueError(f"it has no {ADAPTER_WEIGHTS[0]}")
    config = copy.deepcopy(saved.config)
    config.dtype = None  # A config may state another dtype than its weights have.
    model, loading = model_class(saved).from_pretrained(
        saved.base, config=config, dtype="auto", output_loading_info=True, **saved.options
    )
    if loading["missing_keys"]:
        raise ValueError(f"they lack {sorted(loading['missing_keys'])[:3]}")
    unused = sorted(loading["unexpected_keys"])
    return model, [Change(f"tensor {key}", "unused", "left out") for key in unused]


def _fit_base(saved: Checkpoint, tokenizer: Any, model: Any) -> list[Change]:
    """An adapter stops and pools as its base's configs say, so it gets a base of its own."""
    changes, rows = [], limits_of(model).input_rows or 0
    if (needed := saved.adapter_rows() or rows) != rows:
        changes.append(Change("embedding rows", rows, needed))
        grow_embedding(model, needed)
    # More rows would not fit the adapter's own, and another pad would move a classifier's pooling.
    grows = any(
        one.what == "embedding rows"
        for one in repair_tokenizer_and_model(tokenizer, model, dry_run=True)
    )
    keeps_pad = classifies(saved) and tokenizer.pad_token_id is not None
    if not keeps_pad and not (grows and saved.adapter_keys((*INPUT_LAYERS, *OUTPUT_LAYERS))):
        changes += repair_tokenizer_and_model(tokenizer, model)
    wanted: dict[str, Any] = {}
    if classifies(saved):
        wanted["config.pad_token_id"] = tokenizer.pad_token_id
        wanted["config.num_labels"] = saved.adapter_rows(
            ("score", "out_proj")
        ) or saved.adapter_rows(("classifier",))
    elif model.can_generate():
        tokens, stops = Tokens(tokenizer), configured_stops(model)
        more = as_ids([tokens.eos, tokens.template.end_of_turn])
        if saved.local_file("generation_config.json", of_base=False):
            more += as_ids(GenerationConfig.from_pretrained(saved.name).eos_token_id)
        if not set(more) <= set(stops):
            wanted["generation_config.eos_token_id"] = list(dict.fromkeys([*stops, *more]))
    for what, value in wanted.items():
        owner, name = getattr(model, what.partition(".")[0]), what.partition(".")[2]
        if value is not None and getattr(owner, name, None) != value:
            changes.append(Change(what, getattr(owner, name, None), value))
            setattr(owner, name, value)
    return changes


def _save(saved: Checkpoint, tokenizer: Any, model: Any, folder: Path, final: Path) -> None:
    tokenizer.save_pretrained(folder)
    generation: Any = model.generation_config if model.can_generate() else None
    if generation is not None:  # transformers loads settings that it then refuses to save.
        model.generation_config = type(generation)()
    home = folder / _BASE if saved.adapter else folder
    model.save_pretrained(home)
    for place in {home, folder} if generation else ():  # Some servers do read it beside an adapter.
        generation.to_json_file(place / "generation_config.json")
    if saved.adapter:
        tokenizer.save_pretrained(folder / _BASE)
        adapter = {**saved.adapter, "base_model_name_or_path": str(final / _BASE), "revision": None}
        (folder / "adapter_config.json").write_text(json.dumps(adapter, indent=2))
    for filename in _COMPANIONS:
        try:
            source = cached_file(saved.name, filename)
        except OSError:
            continue
        if source is not None:
            shutil.copyfile(source, folder / filename)


@contextmanager
def _whole(out: Path) -> Iterator[Path]:
    """A folder that becomes `out` once the block has run to its end."""
    out.parent.mkdir(parents=True, exist_ok=True)
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent) as scratch:
            folder = Path(scratch, "model")
            folder.mkdir()
            yield folder
            folder.replace(out)
    finally:
        signal.signal(signal.SIGTERM, handler)
