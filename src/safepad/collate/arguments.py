"""Checking the arguments of SafePadCollator, so that a mistake shows before the first batch."""

from collections.abc import Collection
from typing import Any

from safepad.model.encoding import in_vocabulary
from safepad.model.tokens import Tokens

_MLM_OPTIONS = (
    "mlm_probability",
    "mask_replace_prob",
    "random_replace_prob",
    "whole_word_mask",
    "seed",
)
_CHOICES = {
    "padding": ("longest", "max_length", "do_not_pad"),
    "padding_side": (None, "left", "right"),
    "return_tensors": ("pt", "np"),
}
#: A tokenizer with no length limit states a huge one.
_NO_LIMIT = 10**9


def check_mlm_options(names: Collection[str], mlm: bool | None) -> None:
    if unknown := sorted(set(names) - set(_MLM_OPTIONS)):
        raise TypeError(f"SafePadCollator got unexpected keyword arguments: {unknown}.")
    if names and mlm is None:
        raise ValueError(
            f"{sorted(names)} only apply to masked language modelling. "
            "Pass mlm=True, or mlm=False to ignore them."
        )


def pad_warning(tokens: Tokens) -> str | None:
    """Any pad token is safe here, but the tokenizer is also saved and used by other code."""
    name, fix = tokens.tokenizer.pad_token, "Fix: safepad.repair(tokenizer, model)"
    if name is not None and not in_vocabulary(tokens.tokenizer, name):
        return f"pad-not-in-vocab: The pad token {name!r} is not in the vocabulary. {fix}"
    if tokens.pad == tokens.unk != tokens.bos and tokens.emits_unk:
        return (
            f"pad-is-unk: The pad token {name!r} is also the unknown token. Code that masks by the "
            f"pad id will hide the text's unknown characters too. {fix}"
        )
    return None


def check_options(options: Any) -> None:
    """`options` is the collator, once its arguments are its attributes."""
    for name, allowed in _CHOICES.items():
        if getattr(options, name) not in allowed:
            raise ValueError(f"{name} must be one of {allowed}, not {getattr(options, name)!r}.")
    for name in ("max_length", "pad_to_multiple_of"):
        if getattr(options, name) is not None and getattr(options, name) < 1:
            raise ValueError(f"{name} must be at least 1, not {getattr(options, name)}.")
    if options.append_eos and options.task == "ctc":
        raise ValueError("A CTC model has no stop token to learn. Drop append_eos=True.")
    if options.max_length is not None:
        return
    if options.append_eos:
        raise ValueError(
            "append_eos=True needs max_length, the length that rows were truncated to: a row "
            "that was cut must not teach a stop in mid-sentence."
        )
    if options.padding == "max_length" and options.tokenizer.model_max_length > _NO_LIMIT:
        raise ValueError("padding='max_length' needs max_length: the tokenizer states none.")
