"""What a GGUF file's metadata says about stopping. No tensor is read."""

from __future__ import annotations

import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from safepad.model.late import transformers
from safepad.model.tokens import Tokens, as_ids
from safepad.report.errors import BadInput, blamed_on
from safepad.saved.runtimes import LLAMA_CPP_NAMES, llama_cpp_stops

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_STATED_STOPS = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")
#: The EOS that llama.cpp assumes for each kind of tokenizer, where the file names none.
_DEFAULT_EOS = {"llama": 2, "gpt2": 11, "t5": 1}
_CONTROL, _USER_DEFINED = 3, 4


@dataclass(frozen=True)
class Export:
    name: str
    #: Its vocabulary and chat template. `tokens.configured` is where llama.cpp stops.
    tokens: Tokens
    #: llama.cpp appends EOS to every prompt of a decoder.
    appends_eos: bool
    #: False for a model that makes embeddings.
    generates: bool


def is_gguf(name: str) -> bool:
    """By its name, or by its first bytes: Ollama keeps GGUF files under names with no suffix."""
    path = Path(name)
    if path.suffix.lower() == ".gguf":
        return not path.is_dir()
    if not path.is_file():
        return False
    with blamed_on(f"Cannot read {name}", "Check its permissions."), path.open("rb") as file:
        return file.read(4) == b"GGUF"


def read_export(name: str) -> Export:
    """Any part of a split model may be given. Each part must be there, and be whole."""
    if find_spec("gguf") is None:
        raise BadInput("Reading a GGUF file needs the gguf package. Run: pip install gguf")
    parts = [name]
    if split := _PART.search(name):
        count, stem = int(split[1]), name[: split.start()]
        parts = [f"{stem}-{part:05}-of-{count:05}.gguf" for part in range(1, max(count, 1) + 1)]
    metadata, *_ = [_read_metadata(part) for part in parts]
    if "tokenizer.ggml.tokens" not in metadata:
        raise BadInput(
            f"{name} has no vocabulary, as a LoRA adapter, a vision projector or a later part of a "
            "split model has none. Give the model's own GGUF, or its first part."
        )
    with blamed_on(f"Cannot read the vocabulary of {name}", "Convert the model again."):
        return _export(name, metadata)


def _read_metadata(name: str) -> dict[str, Any]:
    from safepad.saved.gguf_reader import metadata_of

    if not Path(name).is_file():
        raise BadInput(f"{name} does not exist. Check the path, and that no part is missing.")
    remedy = "Download or convert it again; for a new kind of quantization, upgrade gguf."
    with blamed_on(f"Cannot read {name} as a GGUF file", remedy):
        return metadata_of(name)


def _export(name: str, metadata: dict[str, Any]) -> Export:
    def value(key: str) -> Any:
        return metadata.get(f"tokenizer.ggml.{key}")

    def token(role: str) -> int | None:
        stated = value(f"{role}_token_id")
        return stated if stated is not None and 0 <= stated < len(texts) else None

    texts, kinds = value("tokens"), value("token_type") or ()
    eos = _DEFAULT_EOS.get(value("model")) if token("eos") is None else token("eos")
    vocabulary: dict[str, int] = {}
    for number, text in enumerate(texts):  # A vocabulary may hold one text twice.
        vocabulary[text if text and text not in vocabulary else f"{text} ({number})"] = number
    texts = list(vocabulary)
    special = [texts[one] for one, kind in enumerate(kinds) if kind in (_CONTROL, _USER_DEFINED)]
    special += [text for text in LLAMA_CPP_NAMES if text in vocabulary]
    roles = {"eos_token": eos, "bos_token": token("bos"), "pad_token": token("padding")}
    tokenizer = _stand_in(
        vocabulary, special, {k: texts[v] for k, v in roles.items() if v is not None}
    )
    tokenizer.chat_template = metadata.get("tokenizer.chat_template")
    stops = llama_cpp_stops(vocabulary, as_ids([eos, *map(token, _STATED_STOPS)]))
    pooling = metadata.get(f"{metadata.get('general.architecture')}.pooling_type")
    return Export(
        name,
        Tokens(tokenizer, stops),
        appends_eos=bool(value("add_eos_token")) and value("model") != "t5",
        generates=not pooling and value("model") != "bert",
    )


def _stand_in(vocabulary: dict[str, int], special: list[str], roles: dict[str, str]) -> Any:
    """A tokenizer that finds the special tokens, which is all that reading a template takes."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    word = "any other word"
    backend = Tokenizer(models.WordLevel({**vocabulary, word: len(vocabulary)}, unk_token=word))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(special)
    wrapper: Any = transformers.PreTrainedTokenizerFast
    return wrapper(tokenizer_object=backend, **roles)
