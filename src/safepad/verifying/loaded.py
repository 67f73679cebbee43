"""Putting `verify`'s questions to a model that is loaded in this process."""

from statistics import fmean
from typing import Any

from safepad.experiments.untrained import untrained_among
from safepad.model.encoding import encode
from safepad.model.limits import limits_of
from safepad.model.protocols import Model
from safepad.model.structure import configured_stops, task_of, unwrap
from safepad.model.tokens import Tokens, as_ids
from safepad.read.evidence import Evidence
from safepad.read.run import Run
from safepad.report.errors import BadInput, Unavailable, blamed_on
from safepad.report.libraries import progress
from safepad.saved.runtimes import SavedModel
from safepad.verifying.generating import generate
from safepad.verifying.generations import End, Generations
from safepad.verifying.questions import (
    REASONING_TOKENS,
    Prompt,
    Question,
    Request,
    as_user,
    repeated,
    token_limit,
)
from safepad.verifying.references import Encoded, chance_of_stopping, encoded

_GENERATE = (
    "Check that model.generate works with this tokenizer and these prompts. Logits that are not "
    "finite come from a run that diverged, or from an overflow in float16."
)


def sample_model(
    model: Model,
    tokenizer: Any,
    saved: SavedModel | None,
    request: Request,
    rows: list[Question],
) -> Generations:
    """Sample the model's answers, and measure its stop probability where the references end."""
    tokens, is_seq2seq = Tokens(tokenizer, configured_stops(model)), task_of(model) == "seq2seq"
    prompts = request.prompts_beside(rows)
    questions = [*(Question(_as_trained(tokens, prompt)) for prompt in prompts), *rows]
    with blamed_on("Cannot encode the prompts", "Give them in the form that the model takes."):
        asked = _that_fit(model, [encoded(tokens, one, is_seq2seq) for one in questions])
    lengths = [
        len(one.reference) - (0 if is_seq2seq else len(one.prompt))
        for one in asked
        if one.reference
    ]
    limit = request.max_new_tokens or token_limit(lengths)
    all_prompts = repeated([one.prompt for one in asked], request.samples)
    with progress("Sampling", len(all_prompts)) as bar, blamed_on("Cannot generate", _GENERATE):
        bar.unit = " samples"
        bar.miniters, bar.mininterval = 0, 1  # The clock then runs while no sample ends.
        written = generate(
            model,
            tokens,
            all_prompts,
            stops=tokens.configured,
            max_new_tokens=limit,
            reasoning_tokens=0 if request.max_new_tokens else REASONING_TOKENS,
            on_step=bar.update,
        )
    last_tokens = {one.prompt[-1] for one in asked}
    ends_in_stop = not is_seq2seq and len(last_tokens) == 1 and last_tokens <= tokens.stops
    all_stopped = all(one.end is End.STOPPED for one in written)
    return Generations(
        tuple(written),
        limit,
        tokens,
        saved,
        has_own_prompts=not request.prompts and not rows,
        stop_prob=_stop_prob(model, tokens, asked),
        reference_length=fmean(lengths or [0]),
        prompt_stop=last_tokens.pop() if ends_in_stop else None,
        stop_is_untrained=not all_stopped and _stop_is_untrained(model, tokens),
        blocking_setting=_blocking_setting(model, tokens, limit),
        is_seq2seq=is_seq2seq,
    )


def _as_trained(tokens: Tokens, prompt: Prompt) -> Prompt:
    """Text is a user's message to a chat model, unless it was rendered with the template."""
    if not tokens.has_template or not isinstance(prompt, str):
        return prompt
    is_rendered = not tokens.template.markers.isdisjoint(encode(tokens.tokenizer, prompt))
    return prompt if is_rendered else as_user(prompt)


def _that_fit(model: Model, asked: list[Encoded]) -> list[Encoded]:
    """Leave out the rows that are longer than a learned position table."""
    limits = limits_of(model)
    fitting = [
        one
        for one in asked
        if 0 < len(one.prompt) < (limits.source_positions or limits.positions or 10**9)
        and len(one.reference or ()) < (limits.positions or 10**9)
    ]
    if not fitting:
        raise BadInput("Every prompt is empty or too long for the model. Give shorter prompts.")
    return fitting


def _stop_prob(model: Model, tokens: Tokens, asked: list[Encoded]) -> float | None:
    """Of any token that ends a turn, even one at which generation does not stop."""
    endings = [one for one in asked if one.reference]
    rows = limits_of(model).output_rows or tokens.size
    stops = sorted(token for token in tokens.stops if token < rows)
    if not endings or not stops:
        return None
    chances, remedy = [], "Give data that this model's own tokenizer has encoded."
    with progress("Scoring", len(endings)) as bar, blamed_on("Cannot score the answers", remedy):
        for ending in endings:
            chances.append(chance_of_stopping(model, tokens, ending, stops))
            bar.update()
    return fmean(chances)


def _stop_is_untrained(model: Model, tokens: Tokens) -> bool:
    evidence = Evidence(Run(tokens.tokenizer, model), tokens, limits_of(model), (), task_of(model))
    stop = as_ids(tokens.reply_end)
    try:
        return bool(untrained_among(evidence, stop))
    except Unavailable:
        return False


def _blocking_setting(model: Model, tokens: Tokens, limit: int) -> str | None:
    config = unwrap(model).generation_config
    if tokens.reply_end in (config.suppress_tokens or ()):
        return "suppress_tokens"
    return "min_new_tokens" if (config.min_new_tokens or 0) > min(limit, 16) else None
