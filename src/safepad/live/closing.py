"""Asking the model in training whether it stops, and the line that ends a run."""

from collections.abc import Iterable
from statistics import fmean

from safepad.checks.history import History
from safepad.model.structure import configured_stops
from safepad.read.evidence import Evidence
from safepad.read.stop_tokens import knows_generation, trained_stop
from safepad.read.text import encode_prompt
from safepad.report.errors import Unavailable
from safepad.report.findings import Finding
from safepad.rows.schema import IGNORE
from safepad.verifying.generating import generate
from safepad.verifying.generations import FAULTY_SHARE, LOW_STOP_PROB, End
from safepad.verifying.questions import Prompt

_QUESTION = "safepad: does this model stop?"
_LAST_LOGS = 3
_ANSWERS_A_BATCH = 8
_FEWEST_NEW_TOKENS, _MOST_NEW_TOKENS = 64, 1024
#: The findings that keep a model from stopping, the most fundamental first.
_CAUSES = (
    *("eos-missing", "stop-masked", "stop-absent", "stop-truncated"),
    *("token-untrained", "loss-too-high", "stop-not-configured", "not-learning", "not-stopping"),
)


def stop_rate(evidence: Evidence, prompts: list[Prompt]) -> float:
    """The share of answers, sampled as `verify` does, that end where the saved model would."""
    if not evidence.generates:
        raise Unavailable("this model does not generate")
    evidence.require_weights()
    assert evidence.run.model is not None
    if not (stops := _reloaded_stops(evidence)):
        return 0.0
    answers = generate(
        evidence.run.model,
        evidence.tokens,
        [_encoded(evidence, prompt) for prompt in prompts],
        stops=stops,
        max_new_tokens=_answer_budget(evidence),
        batch_size=_ANSWERS_A_BATCH,
        # Libraries such as Unsloth switch the whole model over at each call of `generate`.
        may_interrupt=False,
    )
    return sum(answer.end is End.STOPPED for answer in answers) / len(answers)


def closing_line(
    evidence: Evidence,
    history: History,
    findings: Iterable[Finding],
    rate: float | None,
    answers: int | None,
) -> str:
    """`rate` is of this many `answers`, or of the trainer's own completions. Where the answer is
    not "Yes", the line names the finding that says why, and its remedy.
    """
    # One batch is noisy, but a short run's early logs are not the finished model's.
    chances = [log.stop_prob for log in history.logs if log.stop_prob is not None]
    chances = chances[-max(min(len(chances) // 4, _LAST_LOGS), 1) :]
    chance, facts = fmean(chances) if chances else None, []
    answer = _answer(rate, chance)
    if rate is not None and answers is not None:
        facts.append(f"{rate:.0%} of {answers} generations ended")
    elif rate is not None:
        limit = evidence.run.settings.completion_limit
        cap = "the length cap" if limit is None else "{}={}".format(*limit)
        facts.append(f"{rate:.0%} of the last completions ended within {cap}")
        # A completion that was cut may only have needed more room.
        answer = "Yes" if 1 - rate < FAULTY_SHARE else "It cannot be told"
    if chance is not None:
        facts.append(f"where a row should stop, a stop token has probability {chance:.2g}")
    if not facts:
        is_broken = bool(history.logs) and history.logs[-1].nonfinite_share == 1
        why = "its logits are not finite" if is_broken else "no row showed where it should"
        return f"{_QUESTION} Not measured: {why}."
    stop = trained_stop(evidence)
    if stop is not None and knows_generation(evidence) and stop not in _reloaded_stops(evidence):
        # `rate` is that of the reloaded model, so only the probability tells of the present one.
        stops_now = stop in configured_stops(evidence.model) and (chance or 0) >= LOW_STOP_PROB
        answer = "It stops now, but will not after it is saved and loaded" if stops_now else "No"
        facts.append(f"the saved model will not stop at {evidence.tokens.name(stop)}")
    line = f"{_QUESTION} {answer}: {'; '.join(facts)}."
    causes = [one for one in findings if one.code in _CAUSES and one.reaches("warning")]
    if answer == "Yes" or not causes:
        return line
    cause = min(causes, key=lambda one: _CAUSES.index(one.code))
    named = "" if cause.code == "not-stopping" else f" The cause is {cause.code}."
    return f"{line}{named} Fix: {cause.fix}"


def _answer(rate: float | None, chance: float | None) -> str:
    """By the limits of `verify`, for which answers that stop outweigh a low probability."""
    if rate is None:
        return "Yes" if (chance or 0) >= LOW_STOP_PROB else "No"
    if 1 - rate < FAULTY_SHARE:
        return "Yes"
    return "No" if rate < 0.5 else "Not reliably"


def _reloaded_stops(evidence: Evidence) -> list[int]:
    run = evidence.run
    if run.saved is not None:
        return list(run.saved.stop_ids)
    return configured_stops(run.model, evidence.tokens.tokenizer)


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
