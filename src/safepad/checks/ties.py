"""Whether a model that says its embeddings are tied has one matrix for both."""

from __future__ import annotations

from safepad.checks.registry import Reads, Topic, Verdict, check, rule
from safepad.checks.remedies import Remedy, fix_command
from safepad.model.late import torch
from safepad.model.protocols import Model
from safepad.model.structure import embedding_layers, task_of, text_config
from safepad.read.evidence import Evidence
from safepad.saved.runtimes import SavedModel
from safepad.saved.saved_files import embeddings_differ, saved_json

_HARM = (
    "A loader that believes the config, as transformers 4 does, keeps one matrix for both, so the "
    "model that it serves is not the one that was trained."
)


@check(
    Reads.RUN,
    topic=Topic.WEIGHTS,
    level="warning",
    harm="""A config with tie_word_embeddings=True tells loaders that the input embedding and the
        output layer are one matrix. If they were trained apart, a loader that believes it throws
        one of them away, and serves a model that was never trained. transformers 4 does so;
        transformers 5 notices and keeps both.""",
    bad="model.config.tie_word_embeddings = True  # It was made with two matrices.",
    good="model.config.tie_word_embeddings = False",
    known_problems="""It reads decoder-only models, and saved weights only from local safetensors.
        It says nothing of an adapter that trains the two apart: that loads correctly, and recent
        PEFT unties the config when it merges. Check the merged folder.""",
)
def tie_broken(evidence: Evidence) -> Verdict | None:
    """The config ties the input embedding and the output layer, and their matrices differ."""
    model = evidence.model
    if not says_tied(model) or hasattr(evidence.run.model, "peft_config"):
        return None
    inputs, outputs = embedding_layers(model)
    # Sharding, offloading and quantising all give one matrix two homes.
    is_plain = type(outputs) is torch.nn.Linear and isinstance(inputs, torch.nn.Embedding)
    if not is_plain or evidence.run.settings.sharded or inputs.weight is outputs.weight:
        return None
    first, second = inputs.weight.detach(), outputs.weight.detach()
    if first.is_meta or (first.device, first.dtype) != (second.device, second.dtype):
        return None
    if first.shape != second.shape or torch.equal(first, second):
        return None
    is_composite = text_config(model) is not model.config
    also = "model.config.get_text_config().tie_word_embeddings = " if is_composite else ""
    return Verdict(
        "warning",
        "The config says tie_word_embeddings=True, but the input embedding and the output layer "
        f"are different matrices, and will be saved that way. {_HARM}",
        Remedy(f"model.config.tie_word_embeddings = {also}False"),
    )


@rule("tie-broken", Reads.SAVED)
def tie_is_broken_on_disk(evidence: Evidence, saved: SavedModel) -> Verdict | None:
    if saved.name is None or saved.is_adapter or not says_tied(evidence.model):
        return None
    # A config class may override what the file says, but other loaders read the file.
    is_untied = saved_json(saved.name, "config.json").get("tie_word_embeddings") is False
    if is_untied or not embeddings_differ(saved.name):
        return None
    by_hand = 'set "tie_word_embeddings": false wherever config.json has it'
    return Verdict(
        "warning",
        f"The config of {saved.name} says tie_word_embeddings=True, but its saved input embedding "
        f"and output layer are different matrices. {_HARM}",
        Remedy(by_hand, f"{fix_command(saved)}  # or {by_hand}"),
    )


def says_tied(model: Model) -> bool:
    """T5's config says so in transformers 5 whatever its weights are, so leave those models out."""
    if task_of(model) != "causal":
        return False
    # In transformers 4, a multimodal config says so by default, and its text config decides.
    configs = (model.config, text_config(model))
    stated = [one.tie_word_embeddings for one in configs if hasattr(one, "tie_word_embeddings")]
    return bool(stated and all(stated) and getattr(model, "_tied_weights_keys", None))
