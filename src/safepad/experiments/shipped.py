"""The law that what is shipped is what was trained: stock loaders are run on the saved files."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

from safepad.model.encoding import encode_all
from safepad.model.late import torch, transformers
from safepad.model.observing import random_state_kept
from safepad.model.tokens import Tokens
from safepad.report.errors import Unavailable
from safepad.saved.saved_files import saved_file, saved_json

_TEXTS = (
    "Hello, world! It's 12345.67 o'clock;  DON'T stop.\n\n    An indented line.",
    "Café naïve Straße 你好 Привет 🙂",
)
_CHAT = [{"role": "user", "content": "Say hello."}, {"role": "assistant", "content": "Hello."}]
_ADDED_TOKENS = 512
#: The class onto which PEFT's own loaders put an adapter for each task.
_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


@dataclass(frozen=True)
class Disagreement:
    text: str
    expected: list[int]
    found: list[int]
    #: The setting in tokenizer.json that causes it, if one does.
    setting: str | None


def library_disagreement(tokens: Tokens, path: str, limit: int | None) -> Disagreement | None:
    """A text that the tokenizer.json at `path` encodes otherwise than `tokens` does.

    Cutting a text to `limit` tokens or more is no difference, since the model could not read more.
    With no `limit`, cutting and padding are both as intended.
    """
    library, tokenizer = Tokenizer.from_file(path), tokens.tokenizer
    texts, cut = list(_TEXTS), (library.truncation or {}).get("max_length", 0)
    if limit is None or cut >= limit:
        library.no_truncation()
    elif cut:
        texts.append("a b " * cut)
    if limit is None:
        library.no_padding()
    with suppress(Exception):  # There may be no template, or it may want other turns.
        texts.append(tokenizer.apply_chat_template(_CHAT, tokenize=False))
    texts += filter(None, map(tokens.text, sorted(tokens.added)[-_ADDED_TOKENS:]))
    for text, expected in zip(texts, encode_all(tokenizer, texts, specials=True), strict=True):
        found = library.encode(text).ids
        if library.truncation and len(found) == cut < len(expected):
            return Disagreement(text, expected, found, "truncation")
        if library.padding and len(found) > len(expected):
            return Disagreement(text, expected, found, "padding")
        # Loaders differ in what they make of a character that the vocabulary lacks.
        if found != expected and (text.isascii() or tokens.unk not in (*found, *expected)):
            return Disagreement(text, expected, found, None)
    return None


@dataclass(frozen=True)
class Loading:
    """What stock code makes of the saved tensors."""

    #: Weights of the model that no saved tensor fills.
    missing: list[str]
    #: Saved tensors that fill no weight.
    unused: list[str]
    #: The names of the model's weights.
    names: list[str]

    @property
    def is_faulty(self) -> bool:
        return bool(self.missing or self.unused)


def weight_files(name: str) -> list[set[str]]:
    """Each set of files that holds the whole model. transformers loads the first, and no other."""
    found = []
    for whole in ("model.safetensors", "pytorch_model.bin"):
        shards = set(saved_json(name, f"{whole}.index.json").get("weight_map", {}).values())
        for files in ({whole}, shards - {whole}):
            if any(saved_file(name, one) for one in files):
                found.append(files)
        if found:  # Many folders hold the same weights in both formats.
            break
    return found


def model_loading(model: Any, paths: list[str]) -> Loading:
    """`from_pretrained` is given tensors of the saved names and shapes, with no values."""
    if not paths or getattr(model.config, "quantization_config", None):
        raise Unavailable("the weights are quantised, or not on this disk")
    tensors: dict[str, torch.Tensor] = {}
    try:
        with _quietly():
            for path in paths:
                tensors |= transformers.modeling_utils.load_state_dict(path, map_location="meta")
            loaded, info = type(model).from_pretrained(
                None,
                config=copy.deepcopy(model.config),
                state_dict=tensors,
                device_map="meta",
                use_kernels=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except SafetensorError:
        raise
    except Exception as error:  # A loader that raises does not serve another model in silence.
        raise Unavailable(f"transformers does not load these tensors ({error!r:.120})") from error
    misshapen = [one if isinstance(one, str) else one[0] for one in info["mismatched_keys"]]
    missing = sorted({*info["missing_keys"], *misshapen})
    return Loading(missing, sorted(info["unexpected_keys"]), list(loaded.state_dict()))


def adapter_loading(base: Any, name: str) -> Loading:
    """PEFT loads the adapter onto `base`, which has no weights, or onto the class of its task."""
    if find_spec("peft") is None:
        raise Unavailable("an adapter needs PEFT, which is not installed")
    from peft import PeftConfig

    config: Any = PeftConfig.from_pretrained(name)
    if config.is_prompt_learning:  # It has one tensor, and PEFT fails if that is not there.
        return Loading([], [], [])
    if hasattr(config, "init_lora_weights"):
        config.init_lora_weights = True  # Other ways read the base model's weights.
    stated = _CLASSES.get(config.task_type) or (config.auto_mapping or {}).get("base_model_class")
    cls: Any = getattr(transformers, stated or "", None)
    with suppress(Exception), _quietly():  # If this fails too, the other way gives the reason.
        with torch.device("meta"):
            other = getattr(cls, "from_config", cls)(copy.deepcopy(base.config))
        if type(other) is not type(base) and not (found := _onto(other, config, name)).is_faulty:
            return found
    with _quietly():
        return _onto(base, config, name)


def _onto(base: Any, config: Any, name: str) -> Loading:
    from peft import get_peft_model

    model = get_peft_model(base, copy.deepcopy(config), low_cpu_mem_usage=True)
    result = model.load_adapter(
        name,
        "default",
        torch_device="cpu",
        low_cpu_mem_usage=True,
        # Whoever loads a classifier gives the number of its labels.
        ignore_mismatched_sizes=config.task_type in ("SEQ_CLS", "TOKEN_CLS"),
    )
    # With save_embedding_layers, PEFT writes a trained embedding twice, and loads the other copy.
    unused = [key for key in result.unexpected_keys if ".modules_to_save." not in key]
    return Loading(sorted(result.missing_keys), sorted(unused), [])


@contextmanager
def _quietly() -> Iterator[None]:
    """A loader's own table of keys would say again what the finding says."""
    logging: Any = transformers.logging
    with random_state_kept(), ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        if logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        logging.set_verbosity_error()
        yield


def changes_nothing(path: str) -> bool:
    """Whether a LoRA adapter holds only its two factors, and one of each pair is still zero."""
    with safe_open(path, "pt") as file:
        keys = list(file.keys())
        second = [key for key in keys if ".lora_B." in key]
        is_all = 2 * len(second) == len(keys)
        return is_all and not any(file.get_tensor(key).any() for key in second)
