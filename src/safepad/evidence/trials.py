"""Asking the model in training whether it stops, in a way that the run cannot tell."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from safepad.core.schema import IGNORE
from safepad.evidence.evidence import Evidence
from safepad.evidence.lengths import holds_blocks
from safepad.evidence.text import encode_prompt
from safepad.model.observing import observing
from safepad.model.structure import unwrap
from safepad.model.tokens import as_ids
from safepad.rows.facts import Fact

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
    """Of a training row of median length. None where rows are not meant to stop."""
    split = evidence.splits[0]
    if split.marks is None or split.holds_prompts or holds_blocks(split):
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


def chance_of_stopping(model: Any, ending: Ending, stops: torch.Tensor) -> float:
    with observing(model) as device:
        inputs: dict[str, Any] = {
            "input_ids": torch.tensor([ending.source or ending.ids], device=device)
        }
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        if ending.source is not None:
            inputs["labels"] = torch.tensor([[*ending.ids, int(stops[0])]], device=device)
        elif "logits_to_keep" in inspect.signature(unwrap(model).forward).parameters:
            inputs["logits_to_keep"] = 1
        logits = model(**inputs).logits[0, -1].float()
        return float(stop_chance(logits, stops.to(logits.device)))


def as_prompts(prompts: Any) -> list[Any]:
    """A list of texts and conversations, from one of them or from several."""
    if prompts is None:
        return []
    given = [prompts] if isinstance(prompts, str) else list(prompts)
    if given and all(_is_turn(one) for one in given):
        given = [given]
    for number, prompt in enumerate(given):
        if not prompt or not (isinstance(prompt, str) or _is_conversation(prompt)):
            raise ValueError(
                f"prompts[{number}] is {prompt!r:.60}. Give each prompt as text, or as a list of "
                "{'role': ..., 'content': ...} turns."
            )
    return given


def _is_turn(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_turn, value))


def encode_prompts(evidence: Evidence, prompts: list[Any]) -> list[list[int]]:
    tokens, rows = evidence.tokens, []
    for prompt in prompts:
        ids = encode_prompt(tokens, prompt)
        closed_by_tokenizer = isinstance(prompt, str) and tokens.adds_eos
        rows.append(ids[:-1] if closed_by_tokenizer and evidence.task == "causal" else ids)
    return rows


def count_ended(evidence: Evidence, prompts: list[list[int]], stops: list[int]) -> int:
    """How many generations reach one of `stops`, with the model's own generation settings."""
    if not stops:
        return 0
    model, causal, ended = evidence.run.model, evidence.task == "causal", 0
    assert model is not None
    pad_id = as_ids([evidence.tokens.pad, *stops])[0]
    pad_id = pad_id if pad_id < (evidence.limits.input_rows or 0) else stops[0]
    with observing(model) as device:
        torch.default_generator.manual_seed(0)
        for begin in range(0, len(prompts), _PROMPTS_A_BATCH):
            batch = prompts[begin : begin + _PROMPTS_A_BATCH]
            width = max(map(len, batch))
            room = (evidence.limits.positions or 10**9) - (width if causal else 1)
            if room < 1:
                raise ValueError(f"a prompt of {width} tokens leaves the model no room to answer")
            ids = torch.full((len(batch), width), pad_id, device=device)
            mask = torch.zeros_like(ids)
            for row, prompt in enumerate(batch):
                place = slice(width - len(prompt), width) if causal else slice(len(prompt))
                ids[row, place], mask[row, place] = torch.tensor(prompt, device=device), 1
            written = model.generate(
                input_ids=ids,
                attention_mask=mask,
                max_new_tokens=min(_answer_budget(evidence), room),
                eos_token_id=stops,
                pad_token_id=pad_id,
                # A stop that is forced at the limit is not the model's own.
                forced_eos_token_id=None,
                num_return_sequences=1,
                return_dict_in_generate=False,
                use_cache=True,
                cache_implementation=None,
            )[:, width if causal else 1 :]
            ended += sum(not set(stops).isdisjoint(row) for row in written.tolist())
    return ended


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
