"""Asking the model in training whether it stops, in a way that the run cannot tell.

On a GPU, an index out of range is an assertion that ends the process. So every id is checked here
before it reaches the device.
"""

import inspect
import math
from dataclasses import dataclass
from typing import Any

import torch

from safepad.model.limits import limits_of
from safepad.model.observing import observing
from safepad.model.protocols import Model, Tokenizer
from safepad.model.structure import text_config, unwrap
from safepad.read.evidence import Evidence
from safepad.read.lengths import holds_blocks
from safepad.read.text import encode_prompt
from safepad.report.errors import Unavailable
from safepad.rows.facts import Fact
from safepad.rows.schema import IGNORE
from safepad.verifying.generating import generate
from safepad.verifying.generations import End
from safepad.verifying.questions import Prompt

_PROBE_TOKENS = 512
_PROMPTS_A_BATCH = 8
_FEWEST_NEW_TOKENS, _MOST_NEW_TOKENS = 64, 1024


@dataclass(frozen=True)
class Ending:
    """A row up to where it should stop. An encoder-decoder's has a `source`."""

    ids: list[int]
    source: list[int] | None = None

    def __len__(self) -> int:
        return len(self.ids) + len(self.source or ())


def typical_ending(evidence: Evidence) -> Ending | None:
    """The ending of a training row of median length. None where rows are not meant to stop."""
    split = evidence.splits[0] if evidence.splits else None
    if split is None or split.marks is None or split.holds_prompts or holds_blocks(split):
        return None
    for fact, past in ((Fact.STOP_MASKED, 0), (Fact.CLOSED, 0), (Fact.STOPLESS_SHORTER, 1)):
        rows = sorted(split.occurrences(fact), key=lambda row: len(row.real_ids))
        if rows:
            row, source = rows[len(rows) // 2], split.marks.source
            ids = row.real_ids[: row.position + past - int(split.marks.start[row.row])]
            if source is not None:
                return Ending(ids, source.occurrences(Fact.ROW)[row.row].real_ids)
            return Ending(ids[-_PROBE_TOKENS:]) if evidence.task == "causal" else None
    return None


def vocabulary_of(evidence: Evidence) -> int:
    """How many ids are known both to the tokenizer and to the model's output layer."""
    return min(evidence.tokens.size, evidence.limits.output_rows or evidence.tokens.size)


def stops_in_vocabulary(evidence: Evidence) -> list[int]:
    return sorted(stop for stop in evidence.tokens.stops if 0 <= stop < vocabulary_of(evidence))


def chance_of_stopping(
    model: Model, ending: Ending, stops: torch.Tensor, tokenizer: Tokenizer | None = None
) -> float:
    """The probability of one of `stops` after `ending`, from one forward pass."""
    limits, ids, source = limits_of(model), ending.ids, ending.source or []
    rows = limits.input_rows or math.inf
    target_rows = (limits.output_rows or rows) if source else rows
    if not all(0 <= one < rows for one in source) or not all(0 <= one < target_rows for one in ids):
        raise Unavailable("a row holds an id that the model has no embedding row for")
    room = limits.positions or len(ids) + 1
    if len(source) > (limits.source_positions or len(source)) or (source and len(ids) >= room):
        raise Unavailable("a row is longer than the model can take")
    with observing(model, tokenizer) as device:
        inputs: dict[str, Any] = {"input_ids": torch.tensor([source or ids[-room:]], device=device)}
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        if source:
            inputs["labels"] = torch.tensor([[*ids, int(stops[0])]], device=device)
        elif "logits_to_keep" in inspect.signature(unwrap(model).forward).parameters:
            inputs["logits_to_keep"] = 1
        logits = model(**inputs).logits[0, -1].float()
        # Unsloth can return hidden states under this name.
        hidden_size = getattr(text_config(unwrap(model)), "hidden_size", None)
        if len(logits) <= int(stops.max()) or len(logits) == hidden_size != limits.output_rows:
            raise Unavailable("the model's logits are not scores of its vocabulary")
        return float(stop_chance(logits, stops.to(logits.device)))


def stop_rate(evidence: Evidence, prompts: list[Prompt], stops: list[int]) -> float:
    """The share of `prompts` whose answer reaches one of `stops`, with the model's own settings."""
    if not evidence.generates:
        raise Unavailable("this model does not generate")
    evidence.require_weights()
    assert evidence.run.model is not None
    if not stops:
        return 0.0
    answers = generate(
        evidence.run.model,
        evidence.tokens,
        [_encoded(evidence, prompt) for prompt in prompts],
        stops=stops,
        max_new_tokens=_answer_budget(evidence),
        sample=False,
        batch_size=_PROMPTS_A_BATCH,
    )
    return sum(answer.end is End.STOPPED for answer in answers) / len(answers)


def _encoded(evidence: Evidence, prompt: Prompt) -> list[int]:
    ids = encode_prompt(evidence.tokens, prompt)
    closed_by_tokenizer = isinstance(prompt, str) and evidence.tokens.adds_eos
    return ids[:-1] if closed_by_tokenizer and evidence.task == "causal" else ids


def _answer_budget(evidence: Evidence) -> int:
    """Half as much again as the longest sampled answer."""
    marks, longest = evidence.splits[0].marks if evidence.splits else None, 0
    if marks is not None and marks.rows.labels is not None:
        labels = marks.rows.labels
        spans = zip(marks.start, marks.end, strict=True)
        longest = max((int((labels[start:end] != IGNORE).sum()) for start, end in spans), default=0)
    return min(max(longest * 3 // 2, _FEWEST_NEW_TOKENS), _MOST_NEW_TOKENS)


def stop_chance(logits: torch.Tensor, stops: torch.Tensor) -> torch.Tensor:
    return (logits[..., stops] - logits.logsumexp(-1, keepdim=True)).exp().sum(-1)
