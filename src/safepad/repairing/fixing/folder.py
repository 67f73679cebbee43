"""The steps of `fix`. Each reads the copy as a loader would, and patches it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safepad.model.encoding import id_of
from safepad.model.protocols import Model, Tokenizer
from safepad.model.structure import configured_stops, task_of
from safepad.model.tokens import Tokens, as_ids
from safepad.repairing.edits import Change
from safepad.repairing.fixing.adapters import merge_into
from safepad.repairing.fixing.copying import Copier, local_folder, other_copies, staged
from safepad.repairing.fixing.editing import edited_json
from safepad.repairing.fixing.endings import Answer
from safepad.repairing.fixing.modelfile import NoModelfile, write_modelfile
from safepad.repairing.fixing.patching import TOKENIZER_FILES, TOKENIZER_SETTINGS
from safepad.repairing.fixing.serving import repair_settings
from safepad.repairing.fixing.teaching import Refit, teach_to_stop, usable_answers
from safepad.repairing.fixing.weights import as_saved, read_tensors
from safepad.report.errors import BadInput, blamed_on
from safepad.report.libraries import hush_libraries
from safepad.saved.checkpoint import OWN_BASE, Checkpoint
from safepad.saved.loading import load_to_generate, load_weights
from safepad.saved.saved_files import read_json
from safepad.saved.weightless import open_checkpoint, skeleton

_ADAPTER_FILES = ("adapter_config.json", "adapter_model.*")
_MODEL_FILES = ("config.json", "generation_config.json", "model*.safetensors*", "pytorch_model*")


@dataclass(frozen=True)
class FixRequest:
    model: str
    out: Path
    merge: bool = False
    #: The token that ends a turn, as the user spelt it.
    stop: str | None = None
    #: Reads the user's rows. Its argument says whether the model takes conversations.
    read_rows: Callable[[bool], Sequence[Mapping[str, Any]]] | None = None
    dry_run: bool = False
    trust_remote_code: bool = False


@dataclass
class FixResult:
    changes: list[Change] = field(default_factory=list)
    #: What `--data` measured and did.
    refit: Refit | None = None
    #: What `fix` could not do, in sentences.
    notes: list[str] = field(default_factory=list)


def write_fixed(request: FixRequest) -> FixResult:
    hush_libraries()
    name, out = request.model, request.out.resolve()
    saved, tokenizer = open_checkpoint(name, request.trust_remote_code)
    model = skeleton(saved)
    stop, answers = _checked(request, saved, tokenizer, model)
    with blamed_on(f"Cannot load the weights of {name}", "fix needs the whole model."):
        own, base = local_folder(name), local_folder(saved.base, saved.revision)
        _require_weights(saved, model, base)
    result = FixResult()
    with (
        blamed_on(f"Cannot repair {name}", "Nothing was written."),
        staged(out, request.dry_run) as folder,
    ):
        copier = Copier(links=request.dry_run, outside=[out, folder.parent, own, base])
        _lay_out(copier, saved, own, base, folder, request.merge)
        result.changes += copier.left_out
        if request.merge:
            result.changes += merge_into(folder, saved)
        # Loaders ignore a generation config that lies beside an adapter.
        inherited = as_ids(read_json(own / "generation_config.json").get("eos_token_id"))
        copy = open_checkpoint(str(folder), request.trust_remote_code)
        result.changes += repair_settings(*copy, stop, inherited if saved.adapter else [])
        fixed, tokenizer = open_checkpoint(str(folder), request.trust_remote_code)
        tokens = Tokens(tokenizer, as_ids(fixed.generation_config.eos_token_id))
        if answers:
            loaded = load_to_generate(fixed, tokenizer)
            result.refit = teach_to_stop(folder, loaded, tokens, answers, stop)
            result.changes += result.refit.changes
        elif marker := tokens.template.split_marker:
            result.notes.append(
                f"Not cured: turns end on the text {marker!r}, which is no token. A new token "
                "would be one that the model never learnt, so give that text as a stop string."
            )
        if tokens.has_template and task_of(model) == "causal":
            try:
                if fixed.adapter:
                    raise NoModelfile("Ollama takes few adapters unmerged, so pass --merge")
                result.changes += write_modelfile(folder, tokens, sorted(tokens.stops))
            except NoModelfile as reason:
                result.notes.append(f"No Modelfile was written: {reason}.")
        if fixed.adapter:
            result.changes.append(_name_base(folder, out / OWN_BASE, saved.base))
        if result.changes and (others := other_copies(folder)):
            result.notes.append(f"Copied as they were, and not repaired: {', '.join(others)}.")
    if not answers and model.can_generate():
        result.notes.append(
            "The model was not run. If it never learnt to write its stop token, it still does not "
            "stop: safepad verify tells, and fix --data FILE cures that."
        )
    return result


def _checked(
    request: FixRequest, saved: Checkpoint, tokenizer: Tokenizer, model: Model
) -> tuple[int | None, list[Answer]]:
    """The id of `--stop` and the answers in `--data`. Bad input is refused before any copying."""
    name, stop = request.model, id_of(tokenizer, request.stop)
    if request.merge and not saved.adapter:
        raise BadInput(f"{name} is no adapter: it has no adapter_config.json. Leave out --merge.")
    adapter = saved.adapter or {}
    if request.merge and (adapter.get("num_virtual_tokens") or adapter.get("layer_replication")):
        raise BadInput(
            f"{name} adds virtual tokens or layers, which its base model has no weights for, so it "
            "cannot be merged. Leave out --merge and --data."
        )
    if request.stop is not None and stop is None:
        raise BadInput(
            f"{request.stop!r} is no token of {name}. Give --stop one token, as it is spelt."
        )
    if request.read_rows is None:
        return stop, []
    if task_of(model) != "causal" or model.main_input_name != "input_ids":
        kind = type(model).__name__
        raise BadInput(f"--data is for decoder-only language models, not a {kind}. Leave it out.")
    if saved.adapter and not request.merge:
        raise BadInput(
            f"{name} is an adapter, and --data changes a row of its base model. Pass --merge too."
        )
    tokens = Tokens(tokenizer, as_ids([*configured_stops(model), stop]))
    rows = request.read_rows(tokens.has_template)
    with blamed_on("Cannot tokenize --data", f"Run safepad check {name} --data ... to see why."):
        return stop, usable_answers(rows, tokens, model)


def _require_weights(saved: Checkpoint, model: Model, base: Path) -> None:
    """The names and shapes in the files mostly show that none is missing. Else a load decides."""
    stored = read_tensors(base)
    needed = as_saved(model, dict(model.named_parameters()), stored)
    is_whole = all(key in stored and stored[key].shape == one.shape for key, one in needed.items())
    is_quantized = getattr(saved.config, "quantization_config", None)
    if not (is_whole or is_quantized) or (saved.adapter and not saved.adapter_shapes):
        load_weights(saved)


def _lay_out(
    copier: Copier, saved: Checkpoint, own: Path, base: Path, folder: Path, merge: bool
) -> None:
    """Copy a model; or an adapter, with its base model in base/ or, for a merge, beneath it."""
    if not saved.adapter:
        copier.copy(own, folder)
        return
    model_folder = folder if merge else folder / OWN_BASE
    if not merge and (own / OWN_BASE).exists() and (own / OWN_BASE).resolve() != base:
        raise ValueError(f"its {OWN_BASE}/ is not its base model. Rename that, or pass --merge")
    replaced: tuple[str, ...] = TOKENIZER_SETTINGS if saved.has_tokenizer else ()
    if any(own.glob("chat_template.*")):
        replaced += ("chat_template.json",)
    copier.copy(base, model_folder, without=(*_ADAPTER_FILES, *replaced))
    if merge:
        copier.copy(own, folder, without=(*_ADAPTER_FILES, *_MODEL_FILES))
        for path in (one for pattern in _MODEL_FILES for one in own.glob(pattern) if own != base):
            copier.leave_out(path, "Loaders take the base model's.")
        return
    copier.copy(own, model_folder, only=TOKENIZER_FILES)
    # Some servers read these beside an adapter.
    copier.copy(model_folder, folder, only=(*TOKENIZER_FILES, "generation_config.json"))
    copier.copy(own, folder)
    _name_base(folder, model_folder, saved.base)


def _name_base(folder: Path, base: Path, before: str) -> Change:
    with edited_json(folder / "adapter_config.json") as adapter:
        adapter["base_model_name_or_path"] = str(base)
    note = "If you move the folder, loaders other than safepad need the new path there."
    return Change("base_model_name_or_path", before, str(base), note)
