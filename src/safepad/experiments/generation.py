"""The law that generation starts and ends as the labels do.

`generate` is run up to its first token, which gives the tokens that it starts with and the rules
that it would apply. Those rules are then applied to a model that has learnt a target perfectly.
No weight is read, so this costs no forward pass, and works on sharded weights and on none.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import wraps
from typing import Any

from safepad.experiments.targets import Target
from safepad.model.late import torch, transformers
from safepad.model.observing import observing
from safepad.read.evidence import Evidence
from safepad.report.errors import Unavailable

#: How far the score of the token that was learnt is above all the others.
_CERTAINTY = 30.0
#: transformers 4 writes its default `max_length` into every config.
_DEFAULT_LENGTH = 20
_ROOM = 4
#: These only choose among the tokens that are allowed, and the best token is always among them.
_GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1.0}
_NO_CACHE = {"use_cache": False, "cache_implementation": None}


@dataclass(frozen=True)
class Departure:
    """The first place at which `generate` does not write a target."""

    target: Target
    #: The number of the target's tokens that come before it, or -1 at the decoder's start token.
    position: int
    #: The token that is written in place of the target's. None where that one is only forbidden.
    written: int | None = None
    #: Nothing is written there, since generation has ended.
    is_end: bool = False


class _Prepared(Exception):
    """Carries what `generate` hands to its decoding loop."""


def rehearse(evidence: Evidence, targets: list[Target]) -> tuple[list[Departure], dict[str, Any]]:
    """Where `generate` departs from the targets, and the settings that cause the first of these."""
    model = evidence.model
    with observing(model, evidence.tokens.tokenizer):
        # `generate` makes its tensors on the device of the model's first weight.
        model._parameters = {"on_cpu": torch.nn.Parameter(torch.zeros(0)), **model._parameters}
        rehearsal = _Rehearsal(evidence, targets)
        departures = rehearsal.departures()
        return departures, rehearsal.causes(departures[0]) if departures else {}


class _Rehearsal:
    def __init__(self, evidence: Evidence, targets: list[Target]) -> None:
        self._model, self._tokens, self._targets = evidence.model, evidence.tokens, targets
        self._settings = evidence.run.settings
        config = self._model.config.get_text_config(decoder=True)
        self._vocabulary = max(getattr(config, "vocab_size", 0), self._tokens.size)

    def departures(self) -> list[Departure]:
        """Most decoders have no rule but their stop ids, and then one call serves every target."""
        found, processors, criteria = [], None, None
        may_differ = self._model.config.is_encoder_decoder or self._has_length_limit()
        for target in self._targets:
            start = target.prompt
            if criteria is None or processors or may_differ:
                start, processors, criteria = self._prepare(target)
            if departure := self._departure(target, start, processors, criteria):
                found.append(departure)
        return found

    def _departure(
        self, target: Target, start: list[int], processors: Any, criteria: Any
    ) -> Departure | None:
        ids, given = [*target.prompt, *target.ids], len(target.prompt)
        for place, (forced, trained) in enumerate(zip(start, ids, strict=False)):
            if forced != trained:
                return Departure(target, place - given, forced)
        row, scores, ends = torch.tensor([ids]), None, self._possible_ends(ids, criteria)
        tried = _some_places(len(start), len(ids))
        for place in range(len(start), len(ids)):
            if processors and place in tried:
                scores = processors(row[:, :place], self._scores(ids[place]))[0]
                if scores.argmax() != ids[place]:
                    is_forced = scores.isfinite().sum() == 1
                    written = int(scores.argmax()) if is_forced else None
                    return Departure(target, place - given, written)
            if target.is_answer and place in ends and criteria(row[:, : place + 1], scores).any():
                is_early = self._tokens.words(ids[place + 1 :]).strip()
                return Departure(target, place + 1 - given, is_end=True) if is_early else None
        return None

    def _possible_ends(self, ids: list[int], criteria: Any) -> set[int]:
        """Asking `criteria` about every token of every target would take a third of an audit."""
        if self._model.generation_config.stop_strings:
            return set(range(len(ids)))
        named = [one.eos_token_id for one in criteria if hasattr(one, "eos_token_id")]
        stops = {token for some in named for token in some.flatten().tolist()}
        length = criteria.max_length or len(ids)
        return {at for at, token in enumerate(ids) if token in stops or at + 1 >= length}

    def causes(self, departure: Departure) -> dict[str, Any]:
        """The settings without which `generate` does not depart in that way."""
        config, target = self._model.generation_config, departure.target
        defaults = vars(type(config)())
        found = {}
        for name, value in list(vars(config).items()):
            if name.startswith("_") or isinstance(value, dict) or value == defaults.get(name):
                continue
            setattr(config, name, defaults.get(name))
            try:
                other = self._departure(target, *self._prepare(target))
                # Without some settings `generate` goes wrong sooner, and they are no cause.
                if other is None or (other != departure and other.position >= departure.position):
                    found[name] = value
            except Unavailable:  # `generate` cannot do without it.
                pass
            finally:
                setattr(config, name, value)
        # Rules about the end, such as a minimum length, also go when the stop ids do.
        return {name: found[name] for name in found if name != "eos_token_id"} or found

    def _scores(self, token: int) -> torch.Tensor:
        scores = torch.zeros(1, max(self._vocabulary, token + 1))
        scores[0, token] = _CERTAINTY
        return scores

    def _prepare(self, target: Target) -> tuple[list[int], Any, Any]:
        model, config = self._model, self._model.generation_config

        def decode(
            model: Any, input_ids: Any, logits_processor: Any, stopping_criteria: Any, **_: Any
        ) -> None:
            raise _Prepared(input_ids[0].tolist(), logits_processor, stopping_criteria)

        @wraps(model.forward)
        def forward(*_: Any, **__: Any) -> Any:
            """Whisper asks the model for the language before it decodes."""
            logits: Any = self._scores(target.ids[0])[None]
            return transformers.modeling_outputs.CausalLMOutput(logits=logits)

        inputs: dict[str, Any] = {"input_ids": torch.tensor([target.prompt])}
        if model.config.is_encoder_decoder:
            states: Any = torch.zeros(1, len(target.source) or 1, 1)
            inputs = {"encoder_outputs": transformers.modeling_outputs.BaseModelOutput(states)}
            if target.source:
                inputs["input_ids"] = torch.tensor([target.source])
        if "input_ids" in inputs:
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        if config.stop_strings:
            tokenizer: Any = self._tokens.tokenizer
            criterion = transformers.StopStringCriteria(tokenizer, config.stop_strings)
            # `generate` keeps its tokenizer from a loop that it is given, so it cannot make this.
            inputs |= {"stop_strings": None, "stopping_criteria": [criterion]}
        vars(model).update(forward=forward, _compiled_call_impl=forward)
        options = {**inputs, **_GREEDY, **_NO_CACHE, **self._length_for(target)}
        try:
            # The class's own, since a framework may have wrapped the model's in a change of mode.
            type(model).generate(model, **options, synced_gpus=False, custom_generate=decode)
        except _Prepared as prepared:
            return prepared.args
        except Exception as error:
            raise Unavailable(f"generate fails on a row ({error!r:.120})") from error
        raise Unavailable("the model has a decoding loop of its own")

    def _length_for(self, target: Target) -> dict[str, int | None]:
        if self._settings.generates_in_training and self._settings.generation_length is not None:
            return {"max_length": self._settings.generation_length}
        if target.is_answer and self._has_length_limit():
            return {}
        longest = max(len(one.prompt) + len(one.ids) for one in self._targets)
        return {"max_length": longest + _ROOM, "max_new_tokens": None}

    def _has_length_limit(self) -> bool:
        """Whoever calls `generate` later passes a length, unless the settings state one. A run that
        generates passes no other, so there even the default counts.
        """
        config = self._model.generation_config
        is_stated = config.max_new_tokens or config.max_length not in (None, _DEFAULT_LENGTH)
        return bool(is_stated or self._settings.generates_in_training)


def _some_places(begin: int, end: int) -> set[int]:
    """Each place costs a pass over the vocabulary. Most rules act on an answer's start or end.

    >>> len(_some_places(3, 20)), len(_some_places(0, 4096))
    (17, 24)
    """
    middle = range(begin + 8, end - 4)
    spread = middle[:: math.ceil(len(middle) / 12) or 1]
    return {*range(begin, end)[:8], *spread, *range(begin, end)[-4:]}
