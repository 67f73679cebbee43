"""Writing a repaired copy of a model or an adapter, whole or not at all."""

import copy
import json
import shutil
import signal
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import GenerationConfig

from safepad.checks.ties import says_tied
from safepad.model.encoding import id_of
from safepad.model.objective import GENERATING
from safepad.model.protocols import Model, Tokenizer
from safepad.model.structure import task_of
from safepad.model.tokens import as_ids, default_template
from safepad.repairing import adapters
from safepad.repairing.change import Change
from safepad.repairing.serving import stop_everywhere
from safepad.report.errors import BadInput, blamed_on
from safepad.report.quiet import hush_libraries
from safepad.saved.checkpoint import ADAPTER_WEIGHTS, PROCESSOR_TEMPLATE, Checkpoint
from safepad.saved.loading import load_weights
from safepad.saved.saved_files import embeddings_differ
from safepad.saved.weightless import classifies, clear_impossible_pad, open_checkpoint

_BASE = "base"
#: transformers 5 does not save this file, and llama.cpp's converter needs it for Gemma and Phi-3.
_SENTENCEPIECE = "tokenizer.model"
#: What a folder may need that neither the model nor the tokenizer writes.
_COMPANIONS = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    PROCESSOR_TEMPLATE,
    _SENTENCEPIECE,
    "LICENSE",
)
#: More unused tensors than this under one prefix are listed on one line.
_LISTED_TENSORS = 8


def write_repaired(
    name: str,
    out: Path,
    dry_run: bool,
    trust_remote_code: bool,
    *,
    merge: bool = False,
    stop: str | None = None,
) -> list[Change]:
    hush_libraries()
    saved, tokenizer = open_checkpoint(name, trust_remote_code)
    if merge and not saved.adapter:
        raise BadInput(f"{name} is no adapter: it has no adapter_config.json. Leave out --merge.")
    if stop is not None and id_of(tokenizer, stop) is None:
        raise BadInput(f"{stop!r} is no token of {name}. Give --stop one token, as it is spelt.")
    with blamed_on(f"Cannot load the weights of {name}", "fix needs the whole model."):
        model, changes = _load(saved, merge)
    stays_adapter, out = bool(saved.adapter) and not merge, out.resolve()
    with blamed_on(f"Cannot repair {name}", "Nothing was written."):
        if merge:
            model, merging = adapters.merged(saved, model)
            changes += merging
        repair = adapters.fit_base if stays_adapter else adapters.repair_unless_it_pools
        changes += repair(saved, tokenizer, model)
        if task_of(model) in GENERATING and not classifies(saved):
            changes += stop_everywhere(tokenizer, model, id_of(tokenizer, stop), _own_stops(saved))
    if stays_adapter:
        changes.append(Change("base_model_name_or_path", saved.base, str(out / _BASE)))
    if not dry_run:
        with blamed_on(f"Cannot write {out}", "Nothing was written."), _whole(out) as folder:
            _save_model(saved, tokenizer, model, folder / _BASE if stays_adapter else folder)
            if stays_adapter:
                _save_adapter(saved, folder, out)
    return changes


def _load(saved: Checkpoint, merge: bool) -> tuple[Any, list[Change]]:
    load = adapters.load_to_merge if merge else load_weights
    saved = replace(saved, config=copy.deepcopy(saved.config))
    cleared = None if saved.adapter else clear_impossible_pad(saved.config)
    model, unused = load(saved)
    changes = _left_out(unused)
    if cleared is not None:
        changes.append(Change("config.pad_token_id", cleared, None, "It lay past the embedding."))
    # Only now are a hub model's weights on disk. transformers 4 has thrown one of the two away.
    if says_tied(model) and embeddings_differ(saved.base):
        del model
        changes.append(adapters.untie(saved.config))
        model, _ = load(saved)
    return model, changes


def _left_out(unused: list[str]) -> list[Change]:
    groups = defaultdict(list)
    for key in unused:
        groups[key.partition(".")[0]].append(key)
    changes = []
    for prefix, keys in groups.items():
        names = [f"tensor {key}" for key in keys]
        if len(keys) > _LISTED_TENSORS:
            names = [f"{len(keys):,} tensors under {prefix}, from {keys[0]} to {keys[-1]}"]
        changes += [Change(name, "unused", "left out") for name in names]
    return changes


def _own_stops(saved: Checkpoint) -> list[int]:
    """The ids in a generation config that lies beside an adapter, where loaders ignore it."""
    if not saved.adapter or not saved.own_file("generation_config.json"):
        return []
    return as_ids(GenerationConfig.from_pretrained(saved.name).eos_token_id)


def _save_model(saved: Checkpoint, tokenizer: Tokenizer, model: Model, folder: Path) -> None:
    generation: Any = model.generation_config if model.can_generate() else None
    if generation is not None:  # transformers loads settings that it then refuses to save.
        model.generation_config = type(generation)()
    model.save_pretrained(folder)
    if generation is not None:
        generation.to_json_file(folder / "generation_config.json")
    tokenizer.save_pretrained(folder)
    for filename in _COMPANIONS:
        source = saved.own_file(filename) or saved.local_file(filename, of_base=True)
        if source is not None and not (folder / filename).exists():
            shutil.copyfile(source, folder / filename)
    if (folder / _SENTENCEPIECE).exists():
        _list_added_tokens(folder / "tokenizer_config.json", tokenizer)
    _update_processor_template(folder / PROCESSOR_TEMPLATE, tokenizer)


def _list_added_tokens(path: Path, tokenizer: Tokenizer) -> None:
    """Beside tokenizer.model, llama.cpp's converter looks for added tokens in this file.

    transformers 5 lists them only in tokenizer.json.
    """
    if path.is_file():
        added = {token: one.__getstate__() for token, one in tokenizer.added_tokens_decoder.items()}
        config = {"added_tokens_decoder": added, **json.loads(path.read_bytes())}
        path.write_text(json.dumps(config, indent=2), encoding="utf-8")


def _update_processor_template(path: Path, tokenizer: Tokenizer) -> None:
    """Where the tokenizer's template is this one behind a new first line, it gets that line too."""
    if path.is_file():
        old, new = json.loads(path.read_bytes()), default_template(tokenizer) or ""
        if new != old["chat_template"] and new.endswith(old["chat_template"]):
            path.write_text(json.dumps({**old, "chat_template": new}, indent=2), encoding="utf-8")


def _save_adapter(saved: Checkpoint, folder: Path, final: Path) -> None:
    """It gets its base model's small files too. Some servers read those beside an adapter."""
    for path in (folder / _BASE).iterdir():
        if path.is_dir():
            shutil.copytree(path, folder / path.name)
        elif path.name != "config.json" and not path.name.startswith(("model", "pytorch_model")):
            shutil.copyfile(path, folder / path.name)
    for filename in ADAPTER_WEIGHTS:
        if source := saved.own_file(filename):
            shutil.copyfile(source, folder / filename)
    adapter = {**(saved.adapter or {}), "base_model_name_or_path": str(final / _BASE)}
    (folder / "adapter_config.json").write_text(json.dumps(adapter, indent=2), encoding="utf-8")


@contextmanager
def _whole(out: Path) -> Iterator[Path]:
    """A folder that becomes `out` once the block has run to its end."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        # By default these signals end Python with no clean-up. Under nohup, SIGHUP stays ignored.
        for number in (signal.SIGTERM, getattr(signal, "SIGHUP", None)):
            if number is not None and signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, lambda caught, _: sys.exit(128 + caught))
                stack.callback(signal.signal, number, signal.SIG_DFL)
        scratch = stack.enter_context(TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent))
        folder = Path(scratch, "model")
        folder.mkdir()
        yield folder
        folder.replace(out)
