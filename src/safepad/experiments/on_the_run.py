"""Which batches of a run the experiments take, and whether they may be run at all."""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from safepad.experiments.call import Call
from safepad.experiments.harness import harness_for
from safepad.experiments.leaks import Experiments, Results
from safepad.model.late import torch
from safepad.model.limits import limits_of
from safepad.model.objective import Objective
from safepad.model.structure import is_transformers_model, text_config, unreadable_weights
from safepad.read.evidence import Evidence
from safepad.read.split import Split
from safepad.report.errors import Unavailable


def results_of(evidence: Evidence) -> list[tuple[Split, Results]]:
    """One for each layout that the run's batches have. The real call replaces the sampled one."""
    if evidence.run.settings.objective is Objective.ONLINE_RL:
        return []
    found: dict[object, tuple[Split, Results]] = {}
    for split in evidence.splits:
        live = evidence.call if split is evidence.splits[0] else None
        is_collated = split.source.collator is not None and split.sample.batches
        if split.holds_prompts or not (live or is_collated):
            continue
        try:
            call = _call_of(evidence, split, live)
            key = (Experiments, _layout(call))
            found[key] = evidence.once(key, partial(_run, evidence, split, call))
        except Unavailable as reason:
            if not found:
                raise
            # What an earlier split showed still counts.
            found[split.source.name] = split, {"other_rows": str(reason)}
    if not found:
        raise Unavailable("no batch was read")
    return list(found.values())


def _call_of(evidence: Evidence, split: Split, live: Mapping[str, Any] | None) -> Call:
    if not (batch := live or split.sample.batches[0].whole):
        raise Unavailable("no whole batch could be kept")
    call = _as_the_model_takes_it(evidence, Call.of(batch))
    return call if live else _with_a_plain_mask(call)


def _layout(call: Call) -> Hashable:
    """Calls that are alike in this would give the same results."""
    inputs = frozenset(
        (name, value.ndim)
        for name, value in call.columns.items()
        if isinstance(value, torch.Tensor) and value.ndim > 1 and not name.endswith("labels")
    )
    return inputs, call.is_packed, call.padding() == "left"


def _as_the_model_takes_it(evidence: Evidence, call: Call) -> Call:
    """Some trainers give the model the sides of a pair one at a time."""
    if evidence.model is None or call.sides in ((), ("input_ids",)):
        return call
    takes = inspect.signature(evidence.model.forward).parameters
    answers = [side for side in call.sides if not side.startswith("prompt_")] or call.sides
    return call if call.sides[0] in takes else call.side(answers[-1])


def _with_a_plain_mask(call: Call) -> Call:
    """A mask that numbers the documents is meant for code that may run between the collator and
    the model. So only the model's real call can show whether it keeps them apart.
    """
    mask = call.columns.get("attention_mask")
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2 or mask.max() <= 1:
        return call
    kept = {name: value for name, value in call.columns.items() if name != "position_ids"}
    return replace(call, columns={**kept, "attention_mask": mask.clamp(max=1)})


def _without_idle_placeholders(call: Call, placeholders: frozenset[int]) -> Call:
    """With no media in the batch, the model would look them up in its embedding."""
    tensors = [one for one in call.columns.values() if isinstance(one, torch.Tensor)]
    if not placeholders or any(one.is_floating_point() for one in tensors):
        return call
    for side in call.sides:
        ids = call.columns[side].cpu()
        call = call.altered(side, torch.isin(ids, torch.tensor([*placeholders])), 0)
    return call


def _run(evidence: Evidence, split: Split, call: Call) -> tuple[Split, Results]:
    model, settings, task = evidence.run.model, evidence.run.settings, split.context.task
    call = _without_idle_placeholders(call, evidence.limits.placeholders)
    _require_safe(evidence, call)
    assert model is not None
    with harness_for(model, {"use_cache": False} if settings.disables_cache else {}) as harness:
        if settings.will_align_ids and evidence.limits.pools_by_pad:
            text_config(evidence.model).pad_token_id = evidence.tokens.pad  # As Trainer will.
        fixed = {*evidence.tokens.special, *evidence.limits.placeholders}
        return split, Experiments(harness, call, task, fixed).run()


def _require_safe(evidence: Evidence, call: Call) -> None:
    """On a GPU, an index that is out of range would ruin the process."""
    model = evidence.run.model
    if evidence.run.settings.sharded:
        raise Unavailable("the weights are sharded over processes")
    if reason := unreadable_weights(model):
        raise Unavailable(reason)
    assert model is not None
    limits = limits_of(next((one for one in model.modules() if is_transformers_model(one)), None))
    tables = [one.num_embeddings for one in model.modules() if isinstance(one, torch.nn.Embedding)]
    rows = limits.input_rows or max(tables, default=0)
    for name in {*call.sides, "labels", "decoder_input_ids"} & set(call.columns):
        ids, is_source = call.columns[name], name in call.sides
        if not is_source and limits.decoder_start is None:
            continue
        highest = rows if is_source else limits.output_rows or rows
        unknown = {one for one in ids.unique().tolist() if not 0 <= one < highest}
        if unknown - limits.placeholders - ({-100} if name == "labels" else set()):
            raise Unavailable("the rows hold ids that the model has no embedding for")
        positions = (limits.source_positions if is_source else None) or limits.positions
        if positions and _width(call, name, limits.padding_takes_positions) > positions:
            raise Unavailable("the rows are longer than the model has positions")


def _width(call: Call, name: str, with_padding: bool) -> int:
    positions = call.columns.get("position_ids")
    if name in call.sides and isinstance(positions, torch.Tensor):
        return int(positions.max()) + 1
    if name in call.sides and not with_padding:
        return int(call.real(name).sum(1).max())
    return int(call.columns[name].shape[1])
