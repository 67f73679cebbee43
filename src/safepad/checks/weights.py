"""Faults that only an experiment on the model shows."""

from __future__ import annotations

from typing import TYPE_CHECKING

from safepad.checks.registry import Reads, Verdict, check

if TYPE_CHECKING:
    from safepad.evidence.evidence import Evidence

#: Rows that were never trained measure far below this; see docs/limits.md.
_INDISTINCT = 0.1


@check(
    Reads.RUN,
    level="warning",
    harm="""What the model computes for a row depends on what shares its batch, so training does
        not match inference. Left padding moves the positions of a model with a learned position
        table, and some models let packed documents attend to each other.""",
    bad='collator = SafePadCollator(tokenizer, padding_side="left")',
    good='collator = SafePadCollator(tokenizer, padding_side="right")',
)
def padding_leaks(evidence: Evidence) -> Verdict | None:
    """A row's hidden states differ between alone and padded or packed as the run does it."""
    leak = evidence.leak()
    if leak is None or leak.change <= leak.tolerance:
        return None
    how, fix = {
        "left": ("it is padded on the left", 'tokenizer.padding_side = "right"'),
        "right": ("it is padded on the right", "batch rows of equal length, or one at a time"),
        "packed": (
            "another document is packed before it",
            "pad instead of packing, or set model.config.use_cache = False where that is True",
        ),
    }[leak.layout]
    return Verdict(
        "warning",
        f"A row's last hidden states change by {leak.change:.1%} when {how}, as in these batches; "
        f"rounding explains up to {leak.tolerance:.1%}. The model is trained on something other "
        "than what it will compute for that row alone.",
        fix,
        split=leak.split,
    )


@check(
    Reads.RUN,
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
    tokens, ratios = evidence.tokens, evidence.frozen_distinctness()
    untrained = [token for token, ratio in ratios.items() if ratio < _INDISTINCT]
    if not untrained:
        return None
    untrained.sort(key=lambda token: token not in tokens.stops)
    first, known = untrained[0], not evidence.output_rows.is_assumed_frozen
    others = f" The same holds for {', '.join(map(tokens.name, untrained[1:4]))}."
    return Verdict(
        "warning" if known else "info",
        f"The output row of {tokens.name(first)} was never trained: it is {ratios[first]:.2f} of "
        "the usual distance from its nearest neighbour. "
        f"{'It is frozen, so' if known else 'If it stays frozen, as under LoRA,'} the model cannot "
        f"learn to {'stop' if first in tokens.stops else 'write it'} reliably."
        + others
        * (len(untrained) > 1),
        f'LoraConfig(modules_to_save=["{evidence.output_layer_name}"]), or start from the '
        "instruct model",
    )
