"""Faults that break the law that a row reads only itself, and all of itself."""

import math
from typing import Any

from safepad.checks.registry import Reads, Topic, Verdict, check, rule
from safepad.checks.remedies import Remedy
from safepad.experiments.leaks import Leak, Results
from safepad.experiments.on_the_run import results_of
from safepad.model.objective import GENERATING
from safepad.read.evidence import Evidence
from safepad.read.split import Split
from safepad.report.errors import Unavailable
from safepad.rows.facts import Fact

_WHEN = {
    "later": "when only later tokens change",
    "later-unpadded": "when only later tokens change, in a batch that needs no padding",
    "left": "when it is padded on the left, as in these batches",
    "right": "when it is padded on the right, as in these batches",
    "packed": "when only the documents that are packed with it change",
    "beside": "when only the other rows of its batch change",
}
_KNOWN_PROBLEMS = """Two rows of one batch are tried. A change that rounding could explain is
    missed, which in half precision can be several percent."""


@check(
    Reads.RUN,
    topic=Topic.WEIGHTS,
    level="warning",
    harm="""The model reads the token that it is asked to predict. The loss falls fast, and the
        model cannot generate, because there the later tokens do not exist yet.""",
    given="""
        from transformers import BertConfig, BertLMHeadModel
        sizes = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=2)""",
    bad="""
        config = BertConfig(vocab_size=len(tokenizer), initializer_range=0.1, **sizes)
        model = BertLMHeadModel(config)""",
    good="""
        config = BertConfig(vocab_size=len(tokenizer), is_decoder=True, **sizes)
        model = BertLMHeadModel(config)""",
    known_problems=_KNOWN_PROBLEMS,
)
def attention_leak(evidence: Evidence) -> Verdict | None:
    """What a decoder computes at a trained position depends on the tokens after it."""
    if evidence.task not in GENERATING or not evidence.splits:
        return None
    if found := _first(results_of(evidence), "later_tokens"):
        split, leak = found
        return Verdict(
            "warning",
            f"The output at a trained position {_seen(leak)}. The model is not causal: it reads "
            "the future that it should predict, so the loss will fall and generation will not "
            "improve.",
            Remedy(
                "make the model causal: check any mask, attention function or BatchNorm of your "
                'own, set is_decoder=True for an encoder, or load with attn_implementation="eager"'
            ),
            explains=("padding-leaks",),
            split=split.source.name,
        )
    return None


@check(
    Reads.RUN,
    topic=Topic.WEIGHTS,
    level="warning",
    harm="""What the model computes for a row depends on what shares its batch, so training does
        not match inference. Left padding moves the positions of a model with a learned position
        table, pooling may read padding, and some models let packed documents attend to each
        other.""",
    bad='collator = SafePadCollator(tokenizer, padding_side="left")',
    good='collator = SafePadCollator(tokenizer, padding_side="right")',
    known_problems=_KNOWN_PROBLEMS,
)
def padding_leaks(evidence: Evidence) -> Verdict | None:
    """A row's output depends on its padding, or on the rows that are batched or packed with it."""
    if found := _first(results_of(evidence), "other_rows"):
        split, leak = found
        return Verdict(
            "warning",
            f"A row's output {_seen(leak)}. The model is trained on something other than what it "
            "will compute for that row alone.",
            Remedy(_remedy(evidence, split, leak)),
            split=split.source.name,
        )
    return None


@rule("attention-mismatch", Reads.RUN)
def model_misses_the_start(evidence: Evidence) -> Verdict | None:
    found = _first(_results_if_any(evidence), "misses_the_start")
    return found and Verdict(
        "warning",
        "The output at the end of a text stays exactly the same when its first words change. They "
        "are hidden from the model, so it cannot learn to use them.",
        Remedy(
            "raise or unset a sliding window that is this short, and check that any mask or "
            "attention function of your own lets a token see all that come before it"
        ),
        split=found[0].source.name,
    )


@rule("pooling-pad-mismatch", Reads.RUN)
def pooling_misses_the_end(evidence: Evidence) -> Verdict | None:
    found = _first(_results_if_any(evidence), "pooling_misses_the_end")
    return found and Verdict(
        "warning",
        "A row's pooled output stays exactly the same when its last words change. The model is "
        "trained on the start of each row only. In a decoder, only the last token has read it all.",
        Remedy("pool the last token whose attention_mask is 1, or the mean of all such tokens"),
        split=found[0].source.name,
    )


def _results_if_any(evidence: Evidence) -> list[tuple[Split, Results]]:
    try:
        return results_of(evidence)
    except Unavailable:  # `padding-leaks` lists the reason.
        return []


def _first(layouts: list[tuple[Split, Results]], experiment: str) -> tuple[Split, Any] | None:
    """The first split in which this experiment found something, and what it found."""
    for split, results in layouts:
        if isinstance(result := results.get(experiment), str):
            raise Unavailable(result)
        if result:
            return split, result
    return None


def _seen(leak: Leak) -> str:
    if math.isinf(leak.change):
        return f"has become NaN or infinite {_WHEN[leak.source]}"
    return (
        f"changes by {leak.change:.1%} {_WHEN[leak.source]}; rounding explains up to "
        f"{leak.tolerance:.1%}"
    )


def _remedy(evidence: Evidence, split: Split, leak: Leak) -> str:
    if leak.source == "packed":
        if "attention_mask" in split.batch_names:
            return (
                "leave attention_mask out of packed batches; or give them one that keeps documents "
                "apart, as LLaMA-Factory's neat_packing does; or pad instead of packing"
            )
        return "pad instead of packing, or set model.config.use_cache = False where that is True"
    if leak.source == "beside":
        return "find the layer that mixes rows, such as BatchNorm or one with no batch_first=True"
    if leak.source == "right":
        return "pool and normalise only where attention_mask is 1, or batch rows of equal length"
    if split.is_stored(Fact.PADDED_LEFT):
        return "the rows are stored with that padding: make them again, padded on the right"
    # safepad's collator has a setting of its own, which outranks the tokenizer's.
    if getattr(split.source.own_collator, "padding_side", None) == "left":
        return f'give {split.source.collator_name} padding_side="right"'
    if evidence.tokens.tokenizer.padding_side == "left":
        return 'tokenizer.padding_side = "right"'
    return f"make {split.source.collator_name} pad on the right"
