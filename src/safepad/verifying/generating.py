"""Sampling answers from a model in batches, and leaving no trace on the model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from safepad.chat.conversations import Renderer
from safepad.model.encoding import encode
from safepad.model.late import torch
from safepad.model.limits import limits_of
from safepad.model.observing import observing
from safepad.model.protocols import Model
from safepad.model.structure import unwrap
from safepad.model.tokens import Tokens, as_ids
from safepad.report.errors import Unavailable
from safepad.saved.runtimes import STOP_NAME
from safepad.verifying.answer_batch import AnswerBatch
from safepad.verifying.endings import REASONING, STRAY_NAME, USER_LABEL, Draft, Token, TokenKind
from safepad.verifying.generations import TEMPERATURE, Generation

#: A batch of long prompts has fewer rows, so that its cache stays small.
_PROMPT_TOKENS_A_BATCH = 8192
_TOP_K = 50
_SETTINGS = {
    # `_draw` does the sampling, so `generate`'s own is turned off.
    "do_sample": False,
    **dict.fromkeys(("temperature", "top_k", "top_p", "min_p", "penalty_alpha")),
    # A stop that is forced at the limit is not the model's own.
    "forced_eos_token_id": None,
    "num_beams": 1,
    "num_return_sequences": 1,
    "max_time": None,
    # This would write several tokens in one step.
    "prompt_lookup_num_tokens": None,
    # `Draft` looks for these, since `generate` would need the tokenizer to do it.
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
    batch_size: int = 16,
    may_interrupt: bool = True,
    on_step: Callable[[int], object] = lambda ended: None,
) -> list[Generation]:
    """One generation for each of the encoded `prompts`, ended as soon as its verdict is known.

    Generation stops at the ids in `stops`. A model that opens with reasoning may write up to
    `reasoning_tokens`. The seed is fixed. After each token, `on_step` gets the number of samples
    that just ended. Unless it `may_interrupt`, each batch is one call of the model's `generate`.
    """
    plain, limits = unwrap(model), limits_of(model)
    is_seq2seq = bool(plain.config.is_encoder_decoder)
    strings = getattr(plain.generation_config, "stop_strings", None) or []
    markers = StopMarkers(tokens, stops, [strings] if isinstance(strings, str) else strings)
    rows, longest = limits.input_rows or tokens.size, max(map(len, prompts))
    if (largest := max(map(max, prompts))) >= rows:
        raise ValueError(f"a prompt holds {tokens.name(largest)}, past the {rows:,} embedding rows")
    room = (limits.positions or 10**9) - (1 if is_seq2seq else longest)
    if room < 1 or longest > (limits.source_positions or longest):
        raise ValueError(f"a prompt of {longest} tokens leaves the model no room to answer")
    limit = min(max_new_tokens, room)
    longer_limit = min(max(reasoning_tokens, limit), room)
    answers = [markers.answer_to(prompt) for prompt in prompts]

    def add(answer: Draft, token: int) -> None:
        # An encoder-decoder such as BART rightly starts its answer on BOS.
        answer.add(markers.token(token, may_be_bos=is_seq2seq and not answer.tokens))
        length = len(answer.tokens)
        is_full = length >= longer_limit or (length >= limit and not _reasons(answer))
        if answer.end is None and (is_full or answer.loops()):
            answer.cut()
        on_step(int(answer.end is not None))

    settings = {
        **_SETTINGS,
        "logits_processor": [_draw],
        "eos_token_id": sorted(stops) or None,
        "pad_token_id": next(one for one in as_ids([tokens.pad, *stops, 0]) if one < rows),
    }
    size = max(min(batch_size, _PROMPT_TOKENS_A_BATCH // longest), 1)
    with observing(model, tokens.tokenizer, seed=0, generates=True) as device:
        for begin in range(0, len(prompts), size):
            part = prompts[begin : begin + size]
            batch = AnswerBatch(model, part, settings, device, limits, may_interrupt)
            batch.write(answers[begin : begin + size], longer_limit, add)
    return [answer.result() for answer in answers]


def _reasons(answer: Draft) -> bool:
    opening = answer.prompt[-len("<think>\n\n") :] + "".join(one.text for one in answer.tokens[:24])
    return bool(REASONING.search(opening))


def _draw(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Draw each row's next token from its likeliest ones, and give it the only finite score.

    `generate` samples from the same distribution, but draws a random number for every token of the
    vocabulary in every row.
    """
    best, tokens = scores.topk(min(_TOP_K, scores.shape[-1]))
    # On a GPU, `multinomial` would end the process with an assertion. `topk` puts NaN first.
    if not best[:, 0].isfinite().all():
        raise Unavailable("the model's logits are not finite")
    drawn = tokens.gather(1, torch.multinomial((best / TEMPERATURE).softmax(-1), 1))
    return torch.full_like(scores, -torch.inf).scatter_(1, drawn, 0.0)


class StopMarkers:
    """Generation stops at the ids in `stops`, and at the texts in `stop_strings`."""

    def __init__(
        self, tokens: Tokens, stops: Collection[int], stop_strings: Collection[str] = ()
    ) -> None:
        self._tokens, self._stop_strings = tokens, stop_strings
        names = {one: tokens.text(one) or "" for one in tokens.added - tokens.template.markers}
        turn_ends = tokens.stops | {one for one, name in names.items() if STOP_NAME.fullmatch(name)}
        strays = {one for one, name in names.items() if STRAY_NAME.fullmatch(name)}
        strays |= set(as_ids([tokens.pad, tokens.unk, tokens.bos])) & tokens.special
        self._strays = strays - turn_ends - set(stops)
        header = _user_header(tokens)
        self._kinds = dict.fromkeys(tokens.special.intersection(header[:1]), TokenKind.HEADER)
        self._kinds |= dict.fromkeys(turn_ends, TokenKind.TURN_END)
        self._kinds |= dict.fromkeys(stops, TokenKind.STOP)
        self._header = tokens.decode(header).strip()

    def answer_to(self, prompt: list[int]) -> Draft:
        tokens, header = self._tokens, self._header
        text = tokens.decode(prompt)
        if header and header in text:
            # A header of plain words, such as "User:", counts only at the start of a line.
            headers = [header if header[0] in "<[" else f"\n{header}"]
        else:
            words = tokens.decode(one for one in prompt if one != tokens.bos)
            headers = USER_LABEL.findall(words.lstrip())
        return Draft(text, headers, self._decode, self._stop_strings)

    def token(self, id_: int, may_be_bos: bool = False) -> Token:
        tokens = self._tokens
        plain = TokenKind.MARKER if id_ in tokens.markers else TokenKind.WORD
        kind = self._kinds.get(id_) or (TokenKind.BLANK if tokens.is_blank(id_) else plain)
        is_stray = id_ in self._strays and not (may_be_bos and id_ == tokens.bos)
        return Token(kind, tokens.text(id_) or "", id_, is_stray)

    def _decode(self, written: Sequence[Token]) -> str:
        return self._tokens.decode(as_ids(token.id for token in written))


def _user_header(tokens: Tokens) -> list[int]:
    """What the chat template puts between the end of an answer and the user's next words."""
    text = Renderer(tokens, tokens.template_source).prompt()
    header = encode(tokens.tokenizer, text.partition("Bravo")[2].partition("Delta")[0])
    while header and (header[0] in tokens.stops or tokens.is_blank(header[0])):
        header.pop(0)
    return header
