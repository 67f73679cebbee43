"""Faults that appear only once a checkpoint is loaded again. They share the audit's codes."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING

from safepad.report import Finding
from safepad.tokens import Tokens

if TYPE_CHECKING:
    from safepad.saved import Saved

SPLIT = "checkpoint"


def stop_is_lost(saved: Saved, trained: int | None, tokens: Tokens) -> list[Finding]:
    if trained is None or trained in saved.stops:
        return []
    stops = " or ".join(map(tokens.name, saved.stops)) or "no token"
    cause = "An adapter has no generation config, so its base model's holds. " * bool(saved.adapter)
    fix = f"model.generation_config.eos_token_id = {[*saved.stops, trained]} after loading"
    if saved.has_tokenizer and trained in (tokens.eos, tokens.template.end_of_turn):
        fix += f"; or run: {fix_command(saved.name)}"
    return [
        Finding(
            "stop-not-configured",
            "warning",
            f"The run ends turns on {tokens.name(trained)}, but loaded from {saved.name} the "
            f"model stops at {stops}. {cause}It will write its stop token and run straight on.",
            fix,
            SPLIT,
        )
    ]


def pad_is_lost(saved: Saved) -> list[Finding]:
    config = saved.config.get_text_config()
    rows = saved.adapter_rows() or getattr(config, "vocab_size", None)
    pads = [getattr(config, "pad_token_id", None), saved.generation_config.pad_token_id]
    if saved.has_tokenizer:
        pads.append(saved.tokenizer().pad_token_id)
    pad = max((pad for pad in pads if pad is not None), default=0)
    if rows is None or pad < rows:
        return []
    return [
        Finding(
            "id-out-of-range",
            "warning",
            f"Loaded from {saved.name}, the pad id is {pad}, past the model's {rows:,} embedding "
            "rows. The first padded batch will crash.",
            fix_command(saved.name),
            SPLIT,
        )
    ]


def fix_command(model: str) -> str:
    return f"safepad fix {shlex.quote(model)} --out fixed"
