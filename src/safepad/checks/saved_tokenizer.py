"""Faults of a tokenizer and its chat template that show only once the model is saved."""

from pathlib import Path

from safepad.chat.conversations import Renderer
from safepad.chat.differences import marked
from safepad.checks.registry import Reads, Topic, Verdict, check, rule
from safepad.checks.remedies import Remedy, fix_command
from safepad.checks.stop_ids import CONVERT_AGAIN
from safepad.experiments import shipped
from safepad.model.objective import GENERATING
from safepad.model.structure import task_of, text_config
from safepad.model.templates import DIALOGUE
from safepad.read.evidence import Evidence
from safepad.saved.gguf_file import Export
from safepad.saved.runtimes import SavedModel
from safepad.saved.saved_files import saved_file, saved_json

_CONFIG, _MAP, _JINJA = "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"
#: The other files that may hold a chat template, who reads each, and how to clear it.
_OTHER_TEMPLATES = {
    _CONFIG: ("a conversion to GGUF", f"delete the key 'chat_template' from {_CONFIG}"),
    "chat_template.json": ("AutoProcessor", "delete chat_template.json"),
}


@check(
    Reads.RUN,
    topic=Topic.TOKENIZER,
    level="info before training; warning for a saved model",
    harm="""add_eos_token=True is a handy way to end training rows, but it is saved with the
        tokenizer. Every prompt then ends in EOS, after which the model has learnt to start a new
        text or to stop, so it ignores the prompt or answers with nothing.""",
    bad="""
        from tokenizers.processors import TemplateProcessing
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            "<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
        )  # This is what add_eos_token=True does.
        rows = [tokenizer(text) for text in texts]""",
    good="rows = [tokenizer(text + tokenizer.eos_token) for text in texts]",
    known_problems="""A decoder that is used for embeddings appends EOS on purpose: ignore the code
        there. Prompts that go through apply_chat_template(tokenize=True) get no EOS, and are not
        harmed.""",
)
def prompt_ends_in_stop(evidence: Evidence) -> Verdict | None:
    """A decoder's tokenizer appends EOS to every text, and so to every prompt."""
    if not _closes_prompts(evidence) or _is_served(evidence):
        return None
    return Verdict(
        "info",
        f"The tokenizer appends {_eos(evidence)} to every text. That suits the rows, but if it is "
        "saved this way, every prompt will end in EOS too.",
        Remedy(
            "tokenize text + tokenizer.eos_token with a tokenizer that adds no EOS; or run safepad "
            "fix on the saved model"
        ),
    )


@rule("prompt-ends-in-stop", Reads.SAVED)
def saved_tokenizer_closes_prompts(evidence: Evidence, saved: SavedModel) -> Verdict | None:
    if not _closes_prompts(evidence) or not _is_served(evidence):
        return None
    command = fix_command(saved)
    return Verdict(
        "warning",
        f"The tokenizer of {saved.name} appends {_eos(evidence)} to every text, so every prompt "
        "ends in EOS. The model takes the prompt for a finished text, and does not answer it.",
        Remedy(f"run: {command}", command),
    )


@rule("tokenizer-mismatch", Reads.SAVED)
def special_tokens_map_overrides_config(evidence: Evidence, saved: SavedModel) -> Verdict | None:
    """transformers 5 writes no map, but obeys one that an earlier save has left in the folder."""
    if saved.name is None:
        return None
    config, mapped = saved_json(saved.name, _CONFIG), saved_json(saved.name, _MAP)
    for role, token in (("eos_token", saved.eos_id), ("bos_token", saved.bos_id)):
        stated, loaded = _content(config.get(role)), _content(mapped.get(role))
        is_obeyed = token is not None and loaded == evidence.tokens.text(token)
        if stated and is_obeyed and stated != loaded:
            return Verdict(
                "warning",
                f"In {saved.name}, {_CONFIG} says that the {role} is {stated!r}, but {_MAP} says "
                f"{loaded!r}. transformers loads {loaded!r}, and a conversion to GGUF "
                f"takes {stated!r}.",
                Remedy(f"delete {_MAP}; or, if {loaded!r} is right, write it in {_CONFIG}"),
            )
    return None


@rule("prompt-mismatch", Reads.SAVED)
def two_saved_templates_disagree(evidence: Evidence, saved: SavedModel) -> Verdict | None:
    if saved.name is None or saved.chat_template is None or not saved_file(saved.name, _JINJA):
        return None
    tokens = evidence.tokens
    for filename, (reader, remedy) in _OTHER_TEMPLATES.items():
        if not isinstance(other := saved_json(saved.name, filename).get("chat_template"), str):
            continue
        own, text = (Renderer(tokens, one).prompt() for one in (saved.chat_template, other))
        # A template that refuses a conversation, or cannot read its form, proves nothing.
        if own and own != text and DIALOGUE[0]["content"] in text:
            return Verdict(
                "warning",
                f"{saved.name} has two chat templates, which write different prompts. "
                f"AutoTokenizer uses {_JINJA}, and {reader} takes the one in {filename}.",
                Remedy(
                    f"keep the template that the model was trained with in {_JINJA}, and {remedy}"
                ),
            )
    return None


def _closes_prompts(evidence: Evidence) -> bool:
    return evidence.task == "causal" and evidence.tokens.adds_eos and not evidence.tokens.is_fixed


def _is_served(evidence: Evidence) -> bool:
    """Whether the subject is a saved model, and not a run that starts from one."""
    run = evidence.run
    if run.saved is None or run.saved.name is None or not run.saved.has_tokenizer:
        return False
    return not (run.on_command_line and evidence.splits)


def _eos(evidence: Evidence) -> str:
    assert evidence.tokens.eos is not None
    return evidence.tokens.name(evidence.tokens.eos)


def _content(token: object) -> object:
    """A token is saved as its text, or as a dict that holds the text."""
    return token.get("content") if isinstance(token, dict) else token


@rule("prompt-mismatch", Reads.SAVED)
def saved_with_another_template(evidence: Evidence, saved: SavedModel) -> Verdict | None:
    tokens = evidence.tokens
    if saved.name is None or not saved.has_tokenizer:
        return None
    if evidence.run.on_command_line:
        checkpoints = Path(saved.name).glob("checkpoint-*/chat_template.jinja")
        path = max(checkpoints, key=lambda one: one.stat().st_mtime, default=None)
        if path is None:
            return None
        trained, fix = path.read_text(encoding="utf-8"), f"copy {path} into {saved.name}"
    else:
        trained = tokens.template_source or ""
        fix = (
            f"save the {tokens.template_holder} that made the rows beside the weights, with its "
            "chat template as it was then"
        )
    before, after = (
        Renderer(tokens, source).prompt() if source else ""
        for source in (trained, saved.chat_template)
    )
    if not before or before == after or (saved.chat_template and not after):
        return None
    if tokens.template_holder == "processor" and not after:  # It has a file of its own.
        return None
    has = "a chat template that writes other prompts than" if after else "no chat template, unlike"
    lines = marked("", before, after)
    return Verdict(
        "warning",
        f"{saved.name} has {has} the tokenizer that it was trained with. The model will be asked "
        "to answer after tokens that it was not trained on.",
        Remedy(fix),
        excerpts=(f"trained  {lines[0]}", f"served   {lines[1]}") if after else (),
    )


@rule("tokenizer-mismatch", Reads.SAVED)
def tokenizer_json_encodes_otherwise(evidence: Evidence, saved: SavedModel) -> Verdict | None:
    """Servers that are not written in Python read tokenizer.json alone."""
    path = saved.name and saved_file(saved.name, "tokenizer.json")
    # Where `check` is given data, the folder is only the start of a run that will save its own.
    if not path or (evidence.run.on_command_line and evidence.splits):
        return None
    # A model that does not generate is meant to get its texts cut and padded as in training.
    limit = None
    if task_of(evidence.model) in GENERATING:
        positions = getattr(text_config(evidence.model), "max_position_embeddings", None)
        limit = positions or evidence.tokens.tokenizer.model_max_length
    found = shipped.library_disagreement(evidence.tokens, path, limit)
    if found is None:
        return None
    harm = "So a server that reads only that file gives the model other ids than transformers does."
    if found.setting is None:
        tokens = evidence.tokens
        expected, got = (
            [tokens.text(one) for one in ids[:24]] for ids in (found.expected, found.found)
        )
        return Verdict(
            "warning",
            f"The tokenizer.json of {saved.name} encodes {found.text!r} as {got}, and transformers "
            f"as {expected}. {harm}",
            Remedy(
                "load the tokenizer that the model was trained with, and save_pretrained it there"
            ),
        )
    call = f"tokenizer.backend_tokenizer.no_{found.setting}()"
    command = fix_command(saved)
    return Verdict(
        "warning",
        f"The tokenizer.json of {saved.name} keeps the {found.setting} of the tokenizer's last "
        f"call: a text of {len(found.expected):,} tokens comes out with {len(found.found):,}. "
        + harm,
        Remedy(f"call {call} before saving, or run: {command}", command),
    )


@rule("prompt-ends-in-stop", Reads.EXPORT)
def llama_cpp_closes_prompts(export: Export) -> Verdict | None:
    if not export.generates or not export.appends_eos:
        return None
    option = "--override-kv tokenizer.ggml.add_eos_token=bool:false"
    return Verdict(
        "warning",
        "This file tells llama.cpp to append EOS to every prompt. The model takes the prompt for a "
        "finished text, and does not answer it.",
        Remedy(f"{CONVERT_AGAIN}; or start llama-server with {option}"),
    )
