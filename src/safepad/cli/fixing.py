"""Writing a repaired copy of a model or an adapter, whole or not at all."""

import json
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import GenerationConfig
from transformers.utils.hub import cached_file

from safepad.cli.checking import hush_libraries
from safepad.cli.errors import blamed_on
from safepad.cli.weightless import model_class, open_saved
from safepad.models import shape_of
from safepad.repairing import Change, grow_embedding, repair
from safepad.saved import Saved
from safepad.tokens import Tokens, as_ids

_BASE = "base"
#: What a folder may need that neither the model nor the tokenizer writes.
_COMPANIONS = (
    "adapter_model.safetensors",
    "adapter_model.bin",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "LICENSE",
)


def write_repaired(name: str, out: Path, dry_run: bool, trust_remote_code: bool) -> list[Change]:
    hush_libraries()
    saved, tokenizer = open_saved(name, trust_remote_code)
    with blamed_on(f"Cannot load the weights of {saved.base}", "fix needs the whole model."):
        model = model_class(saved).from_pretrained(saved.base, dtype="auto", **saved.options)
    with blamed_on(f"Cannot repair {name}", "Nothing was written."):
        changes = _fit_base(saved, tokenizer, model) if saved.adapter else repair(tokenizer, model)
    out = out.resolve()
    if saved.adapter:
        changes.append(Change("base_model_name_or_path", saved.base, str(out / _BASE)))
    if not dry_run:
        with blamed_on(f"Cannot write {out}", "Nothing was written."), _whole(out) as folder:
            _save(saved, tokenizer, model, folder, out)
    return changes


def _fit_base(saved: Saved, tokenizer: Any, model: Any) -> list[Change]:
    """An adapter stops where its base does, so it gets a base of its own. Its tokenizer stays as
    it was trained: a new token would not fit the embeddings that the adapter may carry.
    """
    changes, tokens, rows = [], Tokens(tokenizer), shape_of(model).input_rows or 0
    needed = saved.adapter_rows() or saved.adapter_rows(output=True) or max(rows, tokens.size)
    if needed != rows:
        changes.append(Change("embedding rows", rows, needed))
        grow_embedding(model, needed)
    if not model.can_generate():
        return changes
    wanted = [*saved.stops, *as_ids([tokens.eos, tokens.template.end_of_turn])]
    if saved.local_file("generation_config.json", of_base=False):
        wanted += as_ids(GenerationConfig.from_pretrained(saved.name).eos_token_id)
    if (stops := list(dict.fromkeys(wanted))) != saved.stops:
        changes.append(Change("generation_config.eos_token_id", saved.stops, stops))
        model.generation_config.eos_token_id = stops
    return changes


def _save(saved: Saved, tokenizer: Any, model: Any, folder: Path, final: Path) -> None:
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder / _BASE if saved.adapter else folder)
    if saved.adapter:
        tokenizer.save_pretrained(folder / _BASE)
        adapter = {**saved.adapter, "base_model_name_or_path": str(final / _BASE), "revision": None}
        (folder / "adapter_config.json").write_text(json.dumps(adapter, indent=2))
        if model.can_generate():  # For servers that do read it from here.
            model.generation_config.save_pretrained(folder)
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
