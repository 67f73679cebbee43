"""Writing several answers at once, with no work spent twice or on an answer that has ended."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from safepad.chat.spelling import shared_length
from safepad.model.late import torch, transformers
from safepad.model.limits import ModelLimits
from safepad.model.protocols import Model
from safepad.model.structure import unwrap
from safepad.verifying.endings import Draft

_ATTENTION_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer"}
#: A shorter start that prompts share does not repay a forward pass of its own.
_SHORTEST_SHARED_START = 16
#: Gives an answer the id of its next token.
Add = Callable[[Draft, int], None]


class AnswerBatch:
    """Prompts that are answered together.

    `generate` computes every row of a batch until the last one ends. So it is interrupted whenever
    half of the rows have ended, and called again on the others with their part of the cache.
    """

    def __init__(
        self,
        model: Model,
        prompts: Sequence[list[int]],
        settings: dict[str, Any],
        device: torch.device,
        limits: ModelLimits,
        may_interrupt: bool,
    ) -> None:
        plain = unwrap(model)
        # PEFT's wrapper has a `generate` of its own, which prompt tuning needs. DDP's has none.
        self._model: Any = next(one for one in model.modules() if hasattr(one, "generate"))
        self._settings = settings
        self._cache: Any = None
        arguments = inspect.signature(plain.forward).parameters
        self._cache_name = "cache" if "cache" in arguments else "past_key_values"
        is_seq2seq, config = plain.config.is_encoder_decoder, plain.generation_config
        adapter = getattr(self._model, "active_peft_config", None)
        # These count from the start of a call, or keep state for each row outside the cache.
        self._can_resume = may_interrupt and not (
            is_seq2seq
            or config.min_new_tokens
            or config.begin_suppress_tokens
            or config.exponential_decay_length_penalty
            or limits.multimodal
            or getattr(adapter, "is_prompt_learning", False)
        )
        can_share = self._can_resume and "position_ids" in arguments
        shared = self._read_shared_start(prompts, device) if can_share else 0
        width = max(map(len, prompts))
        self._ids = torch.full((len(prompts), width), settings["pad_token_id"], device=device)
        self._mask = torch.zeros_like(self._ids)
        for row, prompt in enumerate(prompts):
            # A decoder's padding comes first, or straight after the start that is in the cache.
            split = len(prompt) if is_seq2seq else shared
            place = [*range(split), *range(width - len(prompt) + split, width)]
            self._ids[row, place], self._mask[row, place] = torch.tensor(prompt, device=device), 1

    def write(self, answers: list[Draft], limit: int, add: Add) -> None:
        self._read_repeated_prompts_once()
        width = self._ids.shape[1]
        while answers:
            watcher = _Watcher(answers, len(answers) // 2 if self._can_resume else 0, add)
            output = self._generate(
                self._ids,
                self._mask,
                max_new_tokens=limit - (self._ids.shape[1] - width),
                stopping_criteria=transformers.StoppingCriteriaList([watcher]),
            )
            going = [row for row, answer in enumerate(answers) if answer.end is None]
            if not going or not watcher.is_done:
                return
            answers = [answers[row] for row in going]
            added = output.sequences.shape[1] - self._ids.shape[1]
            self._ids = output.sequences[going]
            self._mask = torch.nn.functional.pad(self._mask[going], (0, added), value=1)
            self._keep_cache(output, going)

    def _read_shared_start(self, prompts: Sequence[list[int]], device: torch.device) -> int:
        """Fill the cache with the tokens on which all prompts start, and return how many they are.

        A chat template's system prompt is often longer than the question.
        """
        start = prompts[0][: shared_length(*(prompt[:-2] for prompt in prompts))]
        if len(start) < _SHORTEST_SHARED_START or len(set(map(tuple, prompts))) == 1:
            return 0
        ids = torch.tensor([start], device=device)
        output = self._generate(ids, torch.ones_like(ids), max_new_tokens=1)
        self._keep_cache(output, [0] * len(prompts))
        # A sliding window would count the padding that then follows this start.
        if self._cache is not None and any(self._cache.is_sliding):
            self._cache = None
        return 0 if self._cache is None else len(start)

    def _read_repeated_prompts_once(self) -> None:
        """Fill the cache up to each prompt's last token, which `generate` must read itself."""
        both: Any = torch.stack([self._ids, self._mask], 1)
        distinct, place = both.cpu().unique(dim=0, return_inverse=True)
        if self._can_resume and len(distinct) < len(both) and self._mask.sum(1).min() > 1:
            ids, mask = distinct[:, :, :-1].to(both.device).unbind(1)
            if self._cache is not None:  # Its rows are all the same.
                self._cache.reorder_cache(torch.zeros(len(distinct), dtype=torch.long))
            self._keep_cache(self._generate(ids, mask, max_new_tokens=1), place.tolist())

    def _keep_cache(self, output: Any, rows: list[int]) -> None:
        """Only a plain attention cache is kept. Without one, the next call reads its rows again."""
        cache, self._cache = getattr(output, self._cache_name, None), None
        layers = {type(layer).__name__ for layer in getattr(cache, "layers", ())}
        if type(cache) is not transformers.DynamicCache or not layers <= _ATTENTION_LAYERS:
            return
        if cache.get_seq_length() == output.sequences.shape[1] - 1:
            cache.reorder_cache(torch.LongTensor(rows))
            self._cache = cache

    def _generate(self, ids: torch.Tensor, mask: torch.Tensor, **options: Any) -> Any:
        if self._cache is not None:
            options[self._cache_name] = self._cache
        return self._model.generate(input_ids=ids, attention_mask=mask, **options, **self._settings)


class _Watcher:
    """A stopping criterion that hands each new token to its answer."""

    def __init__(self, answers: list[Draft], left: int, add: Add) -> None:
        self._answers, self._left, self._add = answers, left, add
        #: No more than `left` answers are still being written.
        self.is_done = False

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        # On a GPU, `generate` may take one step more than it was told to, and then undo it.
        if not self.is_done:
            for answer, token in zip(self._answers, input_ids[:, -1].tolist(), strict=True):
                if answer.end is None:
                    self._add(answer, token)
            self.is_done = sum(answer.end is None for answer in self._answers) <= self._left
        flags = [self.is_done or answer.end is not None for answer in self._answers]
        return torch.tensor(flags, device=input_ids.device)
