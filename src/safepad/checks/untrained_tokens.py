"""Faults that show in the model's weights."""

import json
from typing import Any

from safepad.checks.registry import Reads, Topic, Verdict, check
from safepad.checks.remedies import Cure, Remedy
from safepad.checks.stop_ids import replacement_stop
from safepad.experiments.untrained import output_table, pretrained_stop, untrained_and_frozen
from safepad.model.structure import embedding_layers, plain_layer
from safepad.read.evidence import Evidence


@check(
    Reads.RUN,
    topic=Topic.WEIGHTS,
    level="warning; info where it is not known which weights will train",
    harm="""A base model's end-of-turn token often has an output row that was never trained, and
        that cannot be told from its neighbours. LoRA leaves it frozen, so its probability stays
        low. Greedy decoding may hide this, and sampling then runs on. The same goes for new words
        whose rows a resize has just made.""",
    given="""
        tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
        safepad.repair(tokenizer, model)
        rows = [tokenizer(text + "<|im_end|>") for text in texts]""",
    bad='model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))',
    good="""
        lora = LoraConfig(task_type="CAUSAL_LM", modules_to_save=["lm_head"])
        model = get_peft_model(model, lora)""",
    known_problems="""It judges by a row's distance from its neighbours and by its likeness to
        random noise, with thresholds that were measured on small models. It may miss a new row that
        was copied from a trained one. It ignores the markers that a prompt supplies, such as
        <|im_start|>, since the model never has to write them.""",
)
def token_untrained(evidence: Evidence) -> Verdict | None:
    """An added token that the model must write has an untrained output row, which is frozen."""
    untrained = untrained_and_frozen(evidence) if evidence.generates else []
    if not untrained:
        return None
    tokens, first = evidence.tokens, untrained[0]
    is_stop, is_known = first in tokens.stops, not output_table(evidence).is_assumed_frozen
    message = (
        f"The output row of {tokens.name(first)} was never trained: it cannot be told from its "
        "neighbours, or from the random noise that resizing draws. "
        f"{'It is frozen, so' if is_known else 'If it stays frozen, as under LoRA,'} the model "
        f"cannot learn to {'stop' if is_stop else 'write it'} reliably."
    )
    if others := [tokens.name(token) for token in untrained[1:4]]:
        message += f" The same holds for {', '.join(others)}."
    if is_stop:
        remedy = _remedy_for_stop(evidence, first, is_known)
    else:
        remedy = Remedy(_train_the_rows(evidence, *embedding_layers(evidence.model)))
    return Verdict("warning" if is_known else "info", message, remedy)


def _remedy_for_stop(evidence: Evidence, stop: int, is_known: bool) -> Remedy:
    tokens, saved = evidence.tokens, evidence.run.saved
    fix = _train_the_rows(evidence, embedding_layers(evidence.model)[1])
    if stop not in (saved.stop_ids if saved else tokens.configured):
        fix += ", and run safepad fix on what is saved, so that generation stops at this token"
    fix += "; or start from the instruct model"
    if (eos := replacement_stop(evidence, stop)) is not None:
        return Remedy(
            f"give each {tokens.name(stop)} the label {tokens.name(eos)}, which adds no weights; "
            f"or {fix}",
            cure=Cure.MAKE_STOP_WORK if is_known else None,
        )
    eos = pretrained_stop(evidence)
    if eos is None or tokens.is_fixed:
        return Remedy(fix)
    return Remedy(f"end each turn on {tokens.text(eos)!r} in the chat template; or {fix}")


def _train_the_rows(evidence: Evidence, *layers: Any) -> str:
    """PEFT's `modules_to_save` finds a layer by the last part of its name."""
    run, modules = evidence.run, evidence.model.named_modules()
    name_of = {id(module): name.rpartition(".")[2] for name, module in modules}
    names = [name_of.get(id(layer), "lm_head") for layer in layers]
    if not run.on_command_line and not hasattr(run.model, "peft_config"):
        return f"set requires_grad=True on the weights of {' and '.join(names)}"
    megabytes = len(layers) * plain_layer(layers[-1]).weight.nbytes / 1e6
    size = f"{megabytes:,.0f} MB" if megabytes >= 1 else "under 1 MB"
    return (
        f"LoraConfig(modules_to_save={json.dumps(names)}), which adds {size} to the adapter (vLLM "
        "then serves it only merged)"
    )
