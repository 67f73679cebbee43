"""A saved model as plain data, and the ids at which each runtime will stop it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from safepad.model.tokens import Tokens, as_ids

#: The `split` of a finding about a checkpoint that the run has written.
CHECKPOINT = "checkpoint"
TRANSFORMERS, VLLM, LLAMA_CPP = "transformers", "vLLM", "llama.cpp"
#: The names that llama.cpp knows for a token that ends a turn or a document. Only its latest
#: releases know <|eot|>, so a model must not rely on that one.
TURN_END_NAMES = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>", "<|flush|>"),
    *("<|calls|>", "<end_of_turn>", "<|endoftext|>", "</s>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]"),
    *("<|end_of_text|>", "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>"),
    "<｜end▁of▁sentence｜>",
)
#: It also stops at one token for each of three roles in fill-in-the-middle: pad, repository, file.
FIM_NAMES = (
    ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    ("<|file_sep|>",),
)
#: The list grows with llama.cpp's releases, and `make test-servers` compares it with a server's.
LLAMA_CPP_NAMES = (*TURN_END_NAMES, *(name for names in FIM_NAMES for name in names))


@dataclass(frozen=True)
class SavedModel:
    #: A folder or a hub id. None for what a run will write but has not written yet.
    name: str | None
    #: The ids at which transformers' `generate` stops. For an adapter, its base model's.
    stop_ids: tuple[int, ...]
    is_adapter: bool = False
    #: Every pad id that the tokenizer and the configs name.
    pad_ids: tuple[int, ...] = ()
    embedding_rows: int | None = None
    #: The next three fields are None where no tokenizer was saved with the model.
    has_tokenizer: bool = False
    bos_id: int | None = None
    eos_id: int | None = None
    chat_template: str | None = None
    #: The config's `model_type`, on which llama.cpp's converter acts.
    model_type: str | None = None


#: The names that model families give to tokens that end a turn or a document.
STOP_NAME = re.compile(
    r"(?i:[<\[][^<>\[\]\s]*?(?:end.?of.?(?:turn|text|sentence|utterance)|(?<![a-z])eo[st](?![a-z])"
    rf"|im_end)[^<>\[\]\s]*[>\]])|{'|'.join(map(re.escape, TURN_END_NAMES))}"
)
LAST_STOP_NAME = re.compile(rf"({STOP_NAME.pattern})\s*$")


def llama_cpp_stops(vocabulary: Mapping[str, int], stated: Iterable[int]) -> frozenset[int]:
    """`stated` are the ids that the GGUF names, such as its EOS.

    >>> sorted(llama_cpp_stops({"<|im_end|>": 5, "<|end_of_turn|>": 6}, stated=[2]))
    [2, 5]
    """
    names = {name for name in LLAMA_CPP_NAMES if name in vocabulary}
    stops = {vocabulary[name] for name in names} | set(stated)
    # In gpt-oss and Solar, <|end|> closes the reasoning. In Gemma 4, </s> is ordinary text.
    if (
        "<|end|>" in names
        and names & {"<|call|>", "<|calls|>"}
        and names & {"<|return|>", "<|flush|>"}
    ):
        stops.remove(vocabulary["<|end|>"])
    if {"<|tool_response>", "</s>"} <= names:
        stops.remove(vocabulary["</s>"])
    return frozenset(stops)


def stops_once_converted(tokens: Tokens, model_type: str | None) -> frozenset[int]:
    """llama.cpp's converter takes the tokenizer's EOS, and ignores the generation config."""
    vocabulary = tokens.tokenizer.get_vocab()
    stated = [tokens.eos]
    if "glm" in (model_type or ""):  # For this family it names the next role's marker too.
        stated += [vocabulary.get("<|user|>")]
    return llama_cpp_stops(vocabulary, as_ids(stated))


def runtime_stops(tokens: Tokens, saved: SavedModel) -> dict[str, frozenset[int]]:
    return {
        TRANSFORMERS: frozenset(saved.stop_ids),
        VLLM: frozenset(as_ids([tokens.eos, *saved.stop_ids])),
        LLAMA_CPP: stops_once_converted(tokens, saved.model_type),
    }
