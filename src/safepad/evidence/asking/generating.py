"""Sampling answers from a model in batches, and leaving no trace on the model."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

from safepad.core.late import torch, transformers
from safepad.core.protocols import Model
from safepad.evidence.asking.answers import Answer, read_signs
from safepad.evidence.asking.generations import TEMPERATURE, Generation
from safepad.model.limits import ModelLimits, limits_of
from safepad.model.observing import observing
from safepad.model.structure import unwrap
from safepad.model.tokens import Tokens, as_ids

#: A batch of long prompts has fewer rows, so that its cache stays small.
_PROMPT_TOKENS_A_BATCH = 8192
_ATTENTION_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer"}
_TOP_K = 50
#: `_draw` does the sampling, so `generate`'s own is turned off.
_NO_SAMPLING = {
    "do_sample": False,
    **dict.fromkeys(("temperature", "top_k", "top_p", "min_p", "penalty_alpha")),
}
_ALWAYS = {
    # A stop that is forced at the limit is not the model's own.
    "forced_eos_token_id": None,
    "num_beams": 1,
    "num_return_sequences": 1,
    "max_time": None,
    # This would write several tokens in one step.
    "prompt_lookup_num_tokens": None,
    # `Answer` looks for these, since `generate` would need the tokenizer to do it.
    "stop_strings": None,
    "use_cache": True,
    "cache_implementation": None,
    "return_dict_in_generate": True,
}


def generate(
    model: Model,
    tokens: Tokens,
    prompts: Sequence[list[int]],
    *,
    stops: Collection[int],
    max_new_tokens: int,
    reasoning_tokens: int = 0,
    sample: bool = True,
    batch_size: int = 16,
    on_step: Callable[[int], object] = lambda ended: None,
) -> list[Generation]:
    """One generation for each of the encoded `prompts`, ended as soon as its verdict is known.

    Generation stops at the ids in `stops`. A model that opens with reasoning may write up to
    `reasoning_tokens`. It samples with a fixed seed; with `sample=False` the model's own generation
    config decides. After each token, `on_step` gets the number of samples that just ended.
    """
    plain, limits = unwrap(model), limits_of(model)
    is_seq2seq = bool(plain.config.is_encoder_decoder)
    strings = getattr(plain.generation_config, "stop_strings", None) or []
    signs = read_signs(
        tokens, stops, [strings] if isinstance(strings, str) else strings, is_seq2seq
    )
    rows, longest = limits.input_rows or tokens.size, max(map(len, prompts))
    if (largest := max(map(max, prompts))) >= rows:
        raise ValueError(f"a prompt holds {tokens.name(largest)}, past the {rows:,} embedding rows")
    room = (limits.positions or 10**9) - (1 if is_seq2seq else longest)
    if room < 1 or longest > (limits.source_positions or longest):
        raise ValueError(f"a prompt of {longest} tokens leaves the model no room to answer")
    limit = min(max_new_tokens, room)
    longer_limit = min(max(reasoning_tokens, limit), room)
    answers = [Answer(signs, prompt, limit, longer_limit) for prompt in prompts]
    sampling = {**_NO_SAMPLING, "logits_processor": [_draw]}
    settings = {
        **_ALWAYS,
        **(sampling if sample else {}),
        "eos_token_id": sorted(stops) or None,
        "pad_token_id": next(one for one in as_ids([tokens.pad, *stops, 0]) if one < rows),
    }
    size = max(min(batch_size, _PROMPT_TOKENS_A_BATCH // longest), 1)
    with observing(model, tokens.tokenizer, seed=0) as device:
        for begin in range(0, len(prompts), size):
            batch = _Batch(model, prompts[begin : begin + size], settings, device, limits)
            batch.write(answers[begin : begin + size], longer_limit, on_step)
    return [answer.result() for answer in answers]


def _draw(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Draw each row's next token from its likeliest ones, and give it the only finite score.

    `generate` samples from the same distribution, but draws a random number for every token of the
    vocabulary in every row.
    """
    best, tokens = scores.topk(min(_TOP_K, scores.shape[-1]))
    drawn = tokens.gather(1, torch.multinomial((best / TEMPERATURE).softmax(-1), 1))
    return torch.full_like(scores, -torch.inf).scatter_(1, drawn, 0.0)


class _Batch:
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
    ) -> None:
        plain = unwrap(model)
        # PEFT's wrapper has a `generate` of its own, which prompt tuning needs. DDP's has none.
        self._model: Any = next(one for one in model.modules() if hasattr(one, "generate"))
        self._settings = settings
        self._cache: Any = None
        is_renamed = "cache" in inspect.signature(plain.forward).parameters
        self._cache_name = "cache" if is_renamed else "past_key_values"
        is_seq2seq, config = plain.config.is_encoder_decoder, plain.generation_config
        adapter = getattr(self._model, "active_peft_config", None)
        # These count from the start of a call, or keep state for each row outside the cache.
        self._can_resume = not (
            is_seq2seq
            or config.min_new_tokens
            or config.begin_suppress_tokens
            or config.exponential_decay_length_penalty
            or limits.multimodal
            or getattr(adapter, "is_prompt_learning", False)
        )
        width = max(map(len, prompts))
        self._ids = torch.full((len(prompts), width), settings["pad_token_id"], device=device)
        self._mask = torch.zeros_like(self._ids)
        for row, prompt in enumerate(prompts):
            place = slice(len(prompt)) if is_seq2seq else slice(width - len(prompt), width)
            self._ids[row, place], self._mask[row, place] = torch.tensor(prompt, device=device), 1

    def write(self, answers: list[Answer], limit: int, on_step: Callable[[int], object]) -> None:
        self._read_repeated_prompts_once()
        width = self._ids.shape[1]
        while answers:
            watcher = _Watcher(answers, len(answers) // 2 if self._can_resume else 0, on_step)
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

    def _read_repeated_prompts_once(self) -> None:
        """Fill the cache up to each prompt's last token, which `generate` must read itself."""
        both: Any = torch.stack([self._ids, self._mask], 1)
        distinct, place = both.cpu().unique(dim=0, return_inverse=True)
        if self._can_resume and len(distinct) < len(both) and self._mask.sum(1).min() > 1:
            ids, mask = distinct[:, :, :-1].to(both.device).unbind(1)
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
        from safepad.model.weight_writes import weights_unwatched  # It imports torch.

        options |= {"input_ids": ids, "attention_mask": mask, **self._settings}
        if self._cache is None:
            return self._model.generate(**options)
        # The model has run already, so each weight that its forward pass writes to has been copied.
        with weights_unwatched():
            return self._model.generate(**options, **{self._cache_name: self._cache})


class _Watcher:
    """A stopping criterion that hands each new token to its answer."""

    def __init__(self, answers: list[Answer], left: int, on_step: Callable[[int], object]) -> None:
        self._answers, self._left, self._on_step = answers, left, on_step
        #: No more than `left` answers are still being written.
        self.is_done = False

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        # On a GPU, `generate` may take one step more than it was told to, and then undo it.
        if not self.is_done:
            pairs = zip(self._answers, input_ids[:, -1].tolist(), strict=True)
            going = [(answer, token) for answer, token in pairs if answer.end is None]
            for answer, token in going:
                answer.add(token)
            ended = sum(answer.end is not None for answer, _ in going)
            self._on_step(ended)
            self.is_done = len(going) - ended <= self._left
        flags = [self.is_done or answer.end is not None for answer in self._answers]
        return torch.tensor(flags, device=input_ids.device)
