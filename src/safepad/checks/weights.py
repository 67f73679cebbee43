"""Faults that show in the model's weights."""

from __future__ import annotations

from typing import TYPE_CHECKING

from safepad.checks.registry import Reads, Topic, Verdict, check
from safepad.core.remedy import Cure, Remedy
from safepad.evidence.output_rows import frozen_distinctness, output_layer_name, output_table

if TYPE_CHECKING:
    from safepad.evidence.evidence import Evidence

#: Rows that were never trained measure far below this; see docs/limits.md.
_INDISTINCT = 0.1


@check(
    Reads.RUN,
    topic=Topic.WEIGHTS,
    level="warning; info where it is not known which weights will train",
    harm="""A base model's end-of-turn token often has an output row that was never trained, and
        that cannot be told from its neighbours. LoRA leaves it frozen, so its probability stays
        low. Greedy decoding may hide this, and sampling then runs on.""",
    bad="""
        tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
        safepad.repair(tokenizer, model)
        rows = [tokenizer(text + "<|im_end|>") for text in texts]
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))""",
    good="""
        tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
        safepad.repair(tokenizer, model)
        rows = [tokenizer(text + "<|im_end|>") for text in texts]
        lora = LoraConfig(task_type="CAUSAL_LM", modules_to_save=["lm_head"])
        model = get_peft_model(model, lora)""",
)
def token_untrained(evidence: Evidence) -> Verdict | None:
    """A supervised special token has an output row that was never trained, and is frozen."""
    if not evidence.generates:
        return None
    tokens, ratios = evidence.tokens, frozen_distinctness(evidence)
    untrained = [token for token, ratio in ratios.items() if ratio < _INDISTINCT]
    if not untrained:
        return None
    untrained.sort(key=lambda token: token not in tokens.stops)
    first, known = untrained[0], not output_table(evidence).is_assumed_frozen
    others = f" The same holds for {', '.join(map(tokens.name, untrained[1:4]))}."
    return Verdict(
        "warning" if known else "info",
        f"The output row of {tokens.name(first)} was never trained: it is {ratios[first]:.2f} of "
        "the usual distance from its nearest neighbour. "
        f"{'It is frozen, so' if known else 'If it stays frozen, as under LoRA,'} the model cannot "
        f"learn to {'stop' if first in tokens.stops else 'write it'} reliably."
        + (others if len(untrained) > 1 else ""),
        Remedy(
            f'LoraConfig(modules_to_save=["{output_layer_name(evidence)}"]), or start from the '
            "instruct model",
            cure=Cure.MAKE_STOP_WORK if known and first in tokens.stops else None,
        ),
    )
