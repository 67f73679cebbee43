"""Saved folders that stock code loads as something other than what was trained."""

import re
import shlex
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from packaging.version import Version
from safetensors import SafetensorError

from safepad.checks.registry import Reads, Topic, Verdict, check, rule
from safepad.checks.remedies import Remedy
from safepad.experiments import shipped
from safepad.model.structure import task_of
from safepad.read.evidence import Evidence
from safepad.report.console import counted
from safepad.report.errors import Unavailable
from safepad.saved.runtimes import SavedModel
from safepad.saved.saved_files import saved_file, saved_json

_SAVE_AGAIN = Remedy(
    "save it again with save_pretrained, from the model itself: unwrap torch.compile or DDP, "
    "merge_and_unload() an adapter, and keep the config that it was trained with"
)


@check(
    Reads.SAVED,
    topic=Topic.MODEL,
    level="error if weights are missing or an adapter is lost whole, else warning or info",
    harm="""A loader skips a tensor whose name it does not expect, and fills a weight that it does
        not find with random numbers. It only logs that, so the model that is served is not the one
        that was trained.""",
    given="""
        from tempfile import mkdtemp
        folder = mkdtemp()  # Afterwards: safepad check FOLDER
        tokenizer.save_pretrained(folder)""",
    bad="""
        compiled = {"_orig_mod." + key: value for key, value in model.state_dict().items()}
        model.save_pretrained(folder, state_dict=compiled)""",
    good="model.save_pretrained(folder)",
    known_problems="""Only `check` and `verify` look for it, and only in weights that are on this
        disk and not quantised.""",
)
def weights_mismatch(evidence: Evidence, saved: SavedModel) -> Verdict | None:
    """Stock code leaves saved tensors unused or weights unfilled, or an adapter changes nothing."""
    # Inside a run, loading a model may have to wait for the other ranks.
    if saved.name is None or not evidence.run.on_command_line:
        return None
    from safepad.saved.checkpoint import read_checkpoint  # These import torch.
    from safepad.saved.weightless import skeleton

    # By now a model with code of its own has been built, so the user has trusted it.
    trusted = type(evidence.model).__module__.startswith("transformers_modules")
    checkpoint = read_checkpoint(saved.name, trust_remote_code=trusted, offline=True)
    model = skeleton(checkpoint)
    if saved.is_adapter:
        return _of_an_adapter(model, saved.name)
    # FSDP2 puts its name before the class's.
    if not any(one.endswith(type(model).__name__) for one in model.config.architectures or ()):
        raise Unavailable("the config does not name the class that saved the weights")
    return _of_the_files(model, saved.name)


def _of_the_files(model: Any, name: str) -> Verdict | None:
    loaded, *others = shipped.weight_files(name) or [set()]
    copy_again = Remedy("copy the folder again, or save the model again where there is room")
    paths = [path for one in sorted(loaded) if (path := saved_file(name, one))]
    if absent := sorted(one for one in loaded if not saved_file(name, one)):
        if not Path(name).is_dir():
            raise Unavailable(f"{absent[0]} has not been downloaded")
        return Verdict("error", f"{name} lacks {_some(absent, 'file')} of weights.", copy_again)
    try:
        loading = shipped.model_loading(model, paths)
    except SafetensorError as error:
        return Verdict("error", f"A file of weights in {name} is damaged ({error}).", copy_again)
    if others:
        return Verdict(
            "warning",
            f"{name} holds the weights of two saves. transformers loads {min(loaded)}, and does "
            f"not use {_some(sorted(others[0]), 'file')}.",
            Remedy("delete the older of the two, or save the model again into an empty folder"),
        )
    if task_of(model) is None:  # A bare encoder is often saved without the pooler that it ignores.
        loading = replace(loading, missing=[key for key in loading.missing if "pooler" not in key])
    if not loading.is_faulty:
        return None
    message = f"When it loads {name}, transformers {_seen(loading)}."
    if loading.missing:
        return Verdict("error", f"{message} It fills that with random numbers.", _SAVE_AGAIN)
    # One more layer or a bias is a part of the model. Another head or an old buffer is not.
    layers = {_layer(key) for key in loading.names if key.endswith(".weight")}
    is_lost = any(_layer(key) in layers for key in loading.unused)
    return Verdict("warning" if is_lost else "info", message, _SAVE_AGAIN)


def _of_an_adapter(base: Any, name: str) -> Verdict | None:
    remedy = Remedy(
        "load the adapter onto the class that it was trained on, and save it again from the "
        "unwrapped PeftModel; or correct the names in its weights and adapter_config.json"
    )
    try:
        loading = shipped.adapter_loading(base, name)
    except NotImplementedError as error:  # torch raises it for a tensor that has no values.
        raise Unavailable("PEFT loads this adapter only onto real weights") from error
    except (ValueError, RuntimeError, KeyError) as error:
        reason = " ".join(str(error).split())
        return Verdict("error", f"PEFT cannot load the adapter {name}: {reason:.240}", remedy)
    if loading.is_faulty:
        return Verdict(
            "error" if loading.missing and loading.unused else "warning",
            f"When it loads the adapter {name}, PEFT {_seen(loading)}. What those learnt is lost.",
            remedy,
        )
    path = saved_file(name, "adapter_model.safetensors")
    if path is None or not shipped.changes_nothing(path):
        return None
    return Verdict(
        "warning",
        f"Every lora_B of the adapter {name} is still zero, so it changes nothing.",
        Remedy("save the adapter after training, and check that its weights require a gradient"),
    )


def _seen(loading: shipped.Loading) -> str:
    seen = []
    if loading.unused:
        seen.append(f"finds no place for {_some(loading.unused, 'saved tensor')}")
    if loading.missing:
        seen.append(f"finds nothing that fits {_some(loading.missing, 'weight')}")
    return ", and ".join(seen)


def _some(keys: list[str], noun: str) -> str:
    return f"{counted(len(keys), noun)} ({keys[0]!r}{', …' * (len(keys) > 1)})"


def _layer(key: str) -> str:
    """The kind of layer that a tensor belongs to.

    >>> _layer("layers.7.q_proj.bias"), _layer("layers.0.q_proj.lora_A.weight")
    ('layers.q_proj', 'layers.q_proj')
    """
    return re.sub(r"\.\d+(?=\.)|(\.lora_.*)?\.\w+$", "", key)


@rule("weights-mismatch", Reads.SAVED)
def transformers_drops_modules_to_save(evidence: Evidence, saved: SavedModel) -> Verdict | None:
    installed = version("transformers")
    if saved.name is None or not (5, 5) <= Version(installed).release[:2] <= (5, 12):
        return None
    modules = saved_json(saved.name, "adapter_config.json").get("modules_to_save")
    if not modules:
        return None
    return Verdict(
        "warning" if evidence.run.on_command_line else "info",
        f"transformers {installed}, like every release from 5.5 to 5.12, can load {saved.name} "
        f"without its modules_to_save ({', '.join(modules)}), and then serves those layers as they "
        "were before training. PEFT's own classes load them, and so does safepad.",
        Remedy(
            "upgrade transformers, or load it with peft.AutoPeftModel, or run: "
            f"safepad fix {shlex.quote(saved.name)} --merge --out fixed"
        ),
    )
