"""Reading the first rollouts of a trainer that trains on what the model writes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from safepad.checks.registry import Reads
from safepad.checks.rollouts import GROUPS_OF_EQUAL_REWARDS
from safepad.experiments.rollouts import Ids, Rollout, Rollouts
from safepad.live.announcer import Announcer
from safepad.model.tokens import as_ids
from safepad.read.evidence import Evidence

_PARTS = ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask")
#: OnlineDPO and its kin keep no buffer of rollouts, and get their rewards from this method.
_REWARDS = "_calculate_rewards_from_functions"
#: Reading ends after this many steps, however few groups they held.
_STEPS = 32
_MOST_SAMPLES = 1024


class RolloutReader:
    """It makes no collective call, so each rank reads its own rollouts."""

    def __init__(self, trainer: Any, evidence: Evidence, announcer: Announcer) -> None:
        self._trainer, self._announcer, self._steps = trainer, announcer, 0
        self._rollouts = Rollouts(evidence.tokens)
        self._model, self._buffer = evidence.model, None
        self._sampled: list[Rollout] = []
        self._scored: list[Ids] = []
        guarded = announcer.guard("rollout-mismatch")
        self._spies = [_Spy(self._model, "generate", guarded(self._note_generate))]
        if (vllm := getattr(trainer, "vllm_generation", None)) is not None:
            self._spies.append(_Spy(vllm, "generate", guarded(self._note_vllm)))
        if hasattr(trainer, _REWARDS):
            self._spies.append(_Spy(trainer, _REWARDS, guarded(self._note_rewards)))

    def see(self, call: Mapping[str, Any]) -> None:
        """A pass that is trained on. It tells what is scored where the trainer keeps no buffer."""
        ids, mask = call.get("input_ids"), call.get("attention_mask")
        if self._spies and ids is not None and mask is not None and mask.shape == ids.shape:
            self._scored += _real(ids, mask)

    def end_step(self) -> None:
        if not self._spies:
            return
        rollouts, self._steps = self._rollouts, self._steps + 1
        sampled, scored, self._sampled, self._scored = self._sampled, self._scored, [], []
        rewarded = sampled if getattr(self._trainer, "reward_funcs", None) else []
        # TRL keeps a whole round of rollouts here, over the steps that train on it.
        buffer = getattr(self._trainer, "_buffered_inputs", None)
        if buffer and isinstance(buffer[0], Mapping) and set(_PARTS) <= set(buffer[0]):
            kept = [] if buffer is self._buffer else [r for one in buffer for r in _read(one)]
            scored, rewarded = [one.ids for one in kept], kept * ("advantages" in buffer[0])
            self._buffer = buffer
        rollouts.sampled += sampled[: _MOST_SAMPLES - len(rollouts.sampled)]
        if len(rollouts.sampled) < _MOST_SAMPLES or not rollouts.scored:
            rollouts.scored += scored[:_MOST_SAMPLES]
        size = getattr(self._trainer, "num_generations", 2)
        rollouts.add_groups([one for one in rewarded if one.completion], size)
        findings = self._announcer.judge(Reads.ROLLOUTS, rollouts)
        if findings or len(rollouts.groups) >= GROUPS_OF_EQUAL_REWARDS or self._steps >= _STEPS:
            self.close()
        if self._steps == 1 and not (rollouts.sampled and rollouts.scored):
            self._announcer.skip("rollout-mismatch", "what the generator reads could not be seen")

    def close(self) -> None:
        while self._spies:
            self._spies.pop().remove()
        self._buffer = None

    def _note_generate(self, args: Any, given: Mapping[str, Any], output: Any) -> None:
        ids = args[0] if args else given.get("input_ids", given.get("inputs"))
        if ids is None or self._model.config.is_encoder_decoder:
            return
        written = getattr(output, "sequences", output)[:, ids.shape[1] :].tolist()
        prompts = _real(ids, given.get("attention_mask"))
        configs = (given.get("generation_config"), self._model.generation_config)
        named = [given.get("eos_token_id"), *(getattr(c, "eos_token_id", None) for c in configs)]
        stops = next(filter(None, map(as_ids, named)), [])
        for number, row in enumerate(written):
            end = next((at + 1 for at, token in enumerate(row) if token in stops), len(row))
            prompt = prompts[number * len(prompts) // len(written)]
            self._sampled.append(Rollout(prompt, tuple(row[:end])))
        del self._sampled[_MOST_SAMPLES:]

    def _note_vllm(self, args: Any, given: Mapping[str, Any], output: Any) -> None:
        prompts, completions = output[:2]  # The prompts are the ids that vLLM itself read.
        if len(prompts) == len(completions):
            self._sampled += map(Rollout, map(tuple, prompts), map(tuple, completions))
        del self._sampled[_MOST_SAMPLES:]

    def _note_rewards(self, args: Any, given: Mapping[str, Any], output: Any) -> None:
        if len(output) == len(self._sampled):
            pairs = zip(self._sampled, output.tolist(), strict=True)
            self._sampled = [replace(one, advantage=reward) for one, reward in pairs]


class _Spy:
    """Stands in for a method of `holder`, and tells `note` of each call."""

    def __init__(self, holder: Any, name: str, note: Callable[[Any, Any, Any], None]) -> None:
        self._holder, self._name, self._note = holder, name, note
        self._own, self.__wrapped__ = vars(holder).get(name), getattr(holder, name)
        vars(holder)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = self.__wrapped__(*args, **kwargs)
        self._note(args, kwargs, output)
        return output

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the holder gets its class's own method."""
        return getattr, (self._holder, self._name)

    def remove(self) -> None:
        if vars(self._holder).get(self._name) is self:
            del vars(self._holder)[self._name]
            if self._own is not None:
                vars(self._holder)[self._name] = self._own


def _real(ids: torch.Tensor, mask: torch.Tensor | None) -> list[Ids]:
    keep = torch.ones_like(ids) if mask is None else mask
    return [tuple(row[own != 0].tolist()) for row, own in zip(ids.cpu(), keep.cpu(), strict=True)]


def _read(batch: Mapping[str, Any]) -> list[Rollout]:
    prompts = _real(batch["prompt_ids"], batch["prompt_mask"])
    completions = _real(batch["completion_ids"], batch["completion_mask"])
    advantages = batch.get("advantages")
    if advantages is None or advantages.ndim != 1:
        return list(map(Rollout, prompts, completions))
    return list(map(Rollout, prompts, completions, advantages.tolist()))
