"""Writing listed changes into a folder's JSON files. What is printed is what is applied."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safepad.model.protocols import Tokenizer
from safepad.repairing.edits import Change
from safepad.repairing.fixing.editing import edited_json, write_text
from safepad.saved.saved_files import read_json

_CONFIG, _BACKEND = "tokenizer_config.json", "tokenizer.json"
_MAP, _ADDED, _SENTENCEPIECE = "special_tokens_map.json", "added_tokens.json", "tokenizer.model"
#: The files that say what a tokenizer's special tokens and template are. They must not be mixed
#: from two folders.
TOKENIZER_SETTINGS = (
    *(_CONFIG, _BACKEND, _MAP, _ADDED),
    *("chat_template.jinja", "additional_chat_templates"),
)
TOKENIZER_FILES = (
    *TOKENIZER_SETTINGS,
    *("chat_template.json", "vocab.*", "merges.txt", "*.model", "tekken.json", "*.tiktoken"),
    *("*processor_config.json", "tokenization_*.py"),
)
EOS_IN_TEMPLATE = "eos_token in the chat template"


def patch_configs(folder: Path, changes: list[Change], generation_config: Any = None) -> None:
    """`generation_config` is written whole where it has changed and the folder has none."""
    if (folder / "config.json").is_file():
        with edited_json(folder / "config.json") as config:
            # A multimodal model has its text settings in a part of the file, at the top, or both.
            parts = [config, *filter(None, [config.get("text_config")])]
            for key, value in _under("config", changes):
                holders = [part for part in parts if part.get(key) is not None]
                for part in parts if key == "tie_word_embeddings" else holders or parts[-1:]:
                    if value is None:
                        part.pop(key, None)
                    else:
                        part[key] = value
    if changed := dict(_under("generation_config", changes)):
        with edited_json(folder / "generation_config.json") as settings:
            if not settings:
                settings |= generation_config.to_diff_dict()
                settings.pop("_from_model_config", None)
            settings |= changed


def patch_tokenizer(folder: Path, changes: list[Change], tokenizer: Tokenizer) -> None:
    """Each reader takes these settings from another file, so every file that has one is patched."""
    changed = dict(_under("tokenizer", changes))
    roles = {key: text for key, text in changed.items() if key in ("pad_token", "eos_token")}
    added = {token: one.__getstate__() for token, one in tokenizer.added_tokens_decoder.items()}
    named = [*roles.values(), *(one.after for one in changes if one.what.startswith("token "))]
    touched = {token: state for token, state in added.items() if state["content"] in named}
    with edited_json(folder / _CONFIG) as config:
        config |= roles
        if config.get("added_tokens_decoder"):
            config["added_tokens_decoder"] |= {str(token): one for token, one in touched.items()}
        if "add_eos_token" in changed:
            config["add_eos_token"] = False
    if roles and (folder / _MAP).is_file():
        with edited_json(folder / _MAP) as mapped:
            mapped |= roles
    if touched and ((folder / _ADDED).is_file() or not (folder / _BACKEND).is_file()):
        with edited_json(folder / _ADDED) as listed:
            listed |= {one["content"]: token for token, one in touched.items()}
    if (touched or changed) and (folder / _BACKEND).is_file():
        with edited_json(folder / _BACKEND) as backend:
            backend |= {key: None for key in ("truncation", "padding") if key in changed}
            if "add_eos_token" in changed:
                edited = json.loads(tokenizer.backend_tokenizer.to_str())
                backend["post_processor"] = edited["post_processor"]
            by_id = {one["id"]: one for one in backend["added_tokens"]}
            by_id |= {token: {"id": token, **state} for token, state in touched.items()}
            backend["added_tokens"] = [by_id[token] for token in sorted(by_id)]
    for change in changes:
        if change.what == EOS_IN_TEMPLATE:
            _pin_eos_in_templates(folder, change.after)


def backend_faults(folder: Path, tokenizer: Tokenizer) -> list[Change]:
    """Where servers that read only tokenizer.json would encode a prompt otherwise."""
    if not (backend := read_json(folder / _BACKEND)):
        return []
    listed = {one["id"] for one in backend["added_tokens"]}
    changes = [
        Change(f"token {token} in {_BACKEND}", None, one.content)
        for token, one in tokenizer.added_tokens_decoder.items()
        if token >= tokenizer.vocab_size and token not in listed
    ]
    # A tokenizer saves the truncation and the padding of its last call.
    note = "Servers that read tokenizer.json would apply it to every prompt."
    left_on = [key for key in ("truncation", "padding") if backend.get(key)]
    return changes + [Change(f"tokenizer.{key}", backend[key], None, note) for key in left_on]


def list_added_tokens(folder: Path, tokenizer: Tokenizer) -> list[Change]:
    """Beside tokenizer.model, converters miss the added tokens that are in tokenizer.json."""
    if not (folder / _SENTENCEPIECE).is_file():
        return []
    added, changes = tokenizer.added_tokens_decoder, []
    with edited_json(folder / _CONFIG) as config:
        if "added_tokens_decoder" not in config:
            config["added_tokens_decoder"] = {
                str(k): one.__getstate__() for k, one in added.items()
            }
            note = "llama.cpp's converter looks for added tokens there."
            changes.append(Change(f"added_tokens_decoder in {_CONFIG}", None, "written", note))
    past = {one.content: token for token, one in added.items() if token >= tokenizer.vocab_size}
    with edited_json(folder / _ADDED) as listed:
        if past.keys() - listed.keys():
            listed |= past
            changes.append(Change(_ADDED, None, "written", "Ollama looks for added tokens there."))
    return changes


def _under(owner: str, changes: list[Change]) -> Iterator[tuple[str, Any]]:
    for change in changes:
        if change.what.startswith(f"{owner}."):
            yield change.what.removeprefix(f"{owner}."), change.after


def _pin_eos_in_templates(folder: Path, eos: str) -> None:
    line = f"{{%- set eos_token = {json.dumps(eos, ensure_ascii=False)} %}}\n"

    def pinned(template: Any) -> Any:
        if isinstance(template, list):
            return [{**one, "template": pinned(one["template"])} for one in template]
        return line + template if "eos_token" in template else template

    for path in [*folder.glob("chat_template.jinja"), *folder.glob("additional_chat_templates/*")]:
        write_text(path, pinned(path.read_bytes().decode()))
    for name in (_CONFIG, "chat_template.json", "processor_config.json"):
        with edited_json(folder / name) as content:
            if content.get("chat_template"):
                content["chat_template"] = pinned(content["chat_template"])
