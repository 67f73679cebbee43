"""Making a decoder's tokenizer stop appending EOS to prompts."""

from tokenizers.processors import TemplateProcessing

from safepad.model.encoding import is_mistral_common
from safepad.model.tokens import Tokens
from safepad.repairing.change import Change


def stop_appending_eos(tokens: Tokens) -> list[Change]:
    """Change the tokenizer in place, so that it appends no EOS now or after a save and a load."""
    tokenizer = tokens.tokenizer
    if not tokens.adds_eos or is_mistral_common(tokenizer):
        return []
    adds_bos = tokens.adds_bos
    # Some tokenizer classes build the post-processor again from this setting when they are loaded.
    if getattr(tokenizer, "add_eos_token", False):
        tokenizer.add_eos_token = False
    if "add_eos_token" in tokenizer.init_kwargs:
        tokenizer.init_kwargs["add_eos_token"] = False
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        bos = [(tokens.text(tokens.bos), tokens.bos)] if adds_bos and tokens.bos is not None else []
        start = [text for text, _ in bos]
        backend.post_processor = TemplateProcessing(
            single=[*start, "$A"], pair=[*start, "$A", *start, "$B:1"], special_tokens=bos
        )
    return [Change("tokenizer.add_eos_token", True, False)]
