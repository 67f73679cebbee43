"""Making a tokenizer and its model safe under any collator."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from safepad.model.encoding import id_of, in_vocabulary, is_mistral_common
from safepad.model.limits import limits_of
from safepad.model.objective import GENERATING
from safepad.model.protocols import Model
from safepad.model.structure import (
    configured_stops,
    embedding_layers,
    plain_layer,
    task_of,
    text_config,
    unreadable_weights,
    unwrap,
)
from safepad.model.tokens import Tokens, as_ids
from safepad.repairing.change import Change
from safepad.repairing.embedding import grow_embedding
from safepad.repairing.spare_tokens import IN_USE, spare_pad
from safepad.rows.schema import AUDIO_INPUTS

_NEW_PAD, _NEW_EOS = "<|pad|>", "<|endoftext|>"


def repair_tokenizer_and_model(
    tokenizer: Any, model: Model, *, dry_run: bool = False
) -> list[Change]:
    """Raises ValueError, before anything is changed, where that cannot be done safely."""
    plan = PairPlan(Tokens(tokenizer, configured_stops(model)), model)
    plan.make()
    if not dry_run:
        plan.apply()
    return plan.changes


@dataclass
class PairPlan:
    """`make` lists the changes and makes none, so that a refusal leaves the pair as it was."""

    tokens: Tokens
    model: Any
    changes: list[Change] = field(default_factory=list)
    new_tokens: list[str] = field(default_factory=list)
    rows: int | None = None
    assignments: list[tuple[Any, str, Any]] = field(default_factory=list)

    def make(self) -> None:
        tokens, tokenizer = self.tokens, self.tokens.tokenizer
        has_model = self.model is not None
        generates = task_of(self.model) in GENERATING if has_model else not tokens.is_encoder
        end_of_turn, eos = tokens.template.end_of_turn, tokens.eos
        if generates and tokens.template.split_marker:
            end_of_turn = self._add(tokens.template.split_marker)
        if generates and eos is None:
            known = sorted(tokens.configured & tokens.added)
            named = tokenizer.eos_token
            eos = known[0] if known and not named else self._add(named or _NEW_EOS)
            self._set("tokenizer", tokenizer, "eos_token", self._text(eos))
        pad = self._choose_pad(set(as_ids([tokens.unk, eos, end_of_turn])))
        self._set("tokenizer", tokenizer, "pad_token", self._text(pad))
        if self.model is not None:
            stops = as_ids([eos, end_of_turn]) if generates else []
            # An image's placeholder never reaches the embedding, and may lie past it.
            words = [one for one in tokens.added if not IN_USE.search(tokens.text(one) or "")]
            self._plan_rows(max([pad, *stops, *words]) + 1)
            self._plan_configs(pad, stops)
        elif self.new_tokens:
            raise ValueError(
                f"The tokenizer needs the new token {self.new_tokens[0]!r}, and the model then "
                "needs an embedding row for it. Call repair(tokenizer, model)."
            )

    def _choose_pad(self, taken: set[int]) -> int:
        tokens, named = self.tokens, self.tokens.tokenizer.pad_token
        if self.model is not None and not limits_of(self.model).padding_takes_positions:
            return int(text_config(unwrap(self.model)).pad_token_id)  # RoBERTa counts from it.
        is_real = in_vocabulary(tokens.tokenizer, named)
        # A speech model's pad has a job: it is CTC's blank, and Whisper reads every id past its
        # vocabulary as a timestamp.
        if is_real and tokens.pad is not None and (tokens.pad not in taken or self._hears):
            return int(tokens.pad)
        if (spare := spare_pad(tokens, taken, below=tokens.size)) is not None:
            return spare
        if is_mistral_common(tokens.tokenizer) and tokens.unk is not None:
            # It takes no new token, and no text becomes its UNK.
            return int(tokens.pad if is_real and tokens.pad is not None else tokens.unk)
        return self._add(
            named if named and not is_real and named not in self.new_tokens else _NEW_PAD
        )

    @property
    def _hears(self) -> bool:
        return getattr(unwrap(self.model), "main_input_name", None) in AUDIO_INPUTS

    def _add(self, text: str) -> int:
        if (known := id_of(self.tokens.tokenizer, text)) is not None:
            return known
        if text not in self.new_tokens:
            self.new_tokens.append(text)
            self.changes.append(
                Change(f"token {self.tokens.size + len(self.new_tokens) - 1}", None, text)
            )
        return self.tokens.size + self.new_tokens.index(text)

    def _text(self, token: int) -> str | None:
        new = token - self.tokens.size
        return self.new_tokens[new] if new >= 0 else self.tokens.text(token)

    def _set(self, owner_name: str, owner: Any, name: str, value: Any) -> None:
        before = getattr(owner, name, None)
        if before != value:
            self.changes.append(Change(f"{owner_name}.{name}", before, value))
            self.assignments.append((owner, name, value))

    def _plan_rows(self, needed: int) -> None:
        tokens, rows = self.tokens, limits_of(self.model).input_rows
        if task_of(self.model) == "ctc" and not self.new_tokens:
            return  # It has no token embedding, and its head has a row for the blank.
        if rows is None:
            raise ValueError("The model has no token embedding that safepad can read.")
        if tokens.size - len(tokens.added) > rows:
            raise ValueError(
                f"The tokenizer has {tokens.size:,} tokens and the model {rows:,} embedding rows, "
                "so they do not belong together. Load both from the same checkpoint."
            )
        if self.new_tokens and max(tokens.tokenizer.get_vocab().values()) >= tokens.size:
            raise ValueError(
                "The tokenizer's ids have gaps, so a new token could take an id that is in use. "
                "Set tokenizer.pad_token to a token that the text never has."
            )
        if needed <= rows:
            return
        model, layers = unwrap(self.model), embedding_layers(unwrap(self.model))
        weights = [plain_layer(layer).weight for layer in layers if layer is not None]
        uncompiled = getattr(self.model, "_orig_mod", self.model)
        if model is not uncompiled or any(plain_layer(one) is not one for one in layers):
            reason = "the model is wrapped, and the wrapper would not save the new row"
        elif any(weight.dtype.itemsize < 2 or weight.ndim != 2 for weight in weights):
            reason = "its embeddings are quantised"
        else:
            reason = unreadable_weights(model) or ""
        if reason:
            raise ValueError(
                f"The embedding must grow to {needed:,} rows, but {reason}. Call repair on the "
                "plain model, straight after loading it in full."
            )
        self.rows = max(needed, tokens.size + len(self.new_tokens))
        self.changes.append(Change("embedding rows", rows, self.rows))

    def _plan_configs(self, pad: int, stops: list[int]) -> None:
        model = unwrap(self.model)
        config, generation = text_config(model), getattr(model, "generation_config", None)
        configs = {"config": config}
        if config is not model.config and getattr(model.config, "pad_token_id", None) is not None:
            configs = {"config": model.config, "config.text_config": config}
        for name, one in configs.items():
            self._set(name, one, "pad_token_id", pad)
        embedding = plain_layer(embedding_layers(model)[0])
        if getattr(embedding, "padding_idx", None) not in (None, pad):  # Its row gets no gradient.
            self._set("embedding", embedding, "padding_idx", pad)
        if stops and stops[0] not in as_ids(getattr(config, "eos_token_id", None)):
            self._set("config", config, "eos_token_id", stops[0])
        if stops and generation is not None:
            self._set("generation_config", generation, "pad_token_id", pad)
            before = as_ids(generation.eos_token_id)
            # An id past the tokenizer is a default of the config's class, and may now be pad.
            kept = [token for token in before if token < self.tokens.size]
            after = list(dict.fromkeys([*kept, *stops]))
            if after != before:
                value = after if len(after) > 1 else after[0]
                self._set("generation_config", generation, "eos_token_id", value)

    def apply(self, assign: Callable[[Any, str, Any], None] = setattr) -> None:
        # First, since it is the one step that can fail, for want of memory.
        if self.rows is not None:
            grow_embedding(unwrap(self.model), self.rows)
        if self.new_tokens:
            self.tokens.tokenizer.add_tokens(self.new_tokens, special_tokens=True)
        for owner, name, value in self.assignments:
            assign(owner, name, value)
            if owner is self.tokens.tokenizer:
                owner.add_special_tokens({name: value})
