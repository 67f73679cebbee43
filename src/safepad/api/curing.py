"""`repair`."""

from typing import Any

from safepad.model.encoding import text_tokenizer
from safepad.model.structure import is_transformers_model, unwrap
from safepad.repairing.change import Change
from safepad.repairing.pair import repair_tokenizer_and_model


def repair(tokenizer: Any, model: Any = None, *, dry_run: bool = False) -> list[Change]:
    """Give the pair a pad token of its own, an EOS and the right stop ids, in place.

        for change in repair(tokenizer, model):
            print(change)

    Call it before tokenizing, and before wrapping the model with PEFT. Existing embedding rows
    stay as they are. What cannot be done safely raises ValueError before anything is changed.
    """
    if text_tokenizer(tokenizer) is None:
        raise TypeError(f"tokenizer must be a tokenizer or a processor, not {tokenizer!r:.60}.")
    if model is not None and not is_transformers_model(unwrap(model)):
        raise TypeError(f"model must be a transformers model, not {type(model).__name__}.")
    return repair_tokenizer_and_model(tokenizer, model, dry_run=dry_run)
