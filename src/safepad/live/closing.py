"""The line that ends a run: does this model stop?"""

from collections.abc import Iterable
from statistics import fmean

from safepad.live.metrics import STOP_RATE, Monitor
from safepad.model.structure import configured_stops
from safepad.read.stop_tokens import knows_generation, trained_stop
from safepad.report.console import counted
from safepad.report.findings import Finding

_QUESTION = "safepad: does this model stop?"
_LAST_LOGS = 3
_LIKELY = 0.5
#: The findings that keep a model from stopping, the most fundamental first.
_CAUSES = (
    *("eos-missing", "stop-masked", "stop-absent", "stop-truncated"),
    *("token-untrained", "loss-too-high", "stop-not-configured", "not-stopping"),
)


def closing_line(monitor: Monitor, findings: Iterable[Finding]) -> str:
    """Where the answer is not "Yes", it names the finding that says why, and its remedy."""
    history = monitor.history
    # One batch is noisy, but a short run's early logs are not the finished model's.
    chances = [log.stop_prob for log in history.logs if log.stop_prob is not None]
    chances = chances[-max(min(len(chances) // 4, _LAST_LOGS), 1) :]
    chance, rate = fmean(chances) if chances else None, monitor.latest.get(STOP_RATE)
    facts = []
    if rate is not None:
        generations = counted(len(monitor.prompts), "generation")
        what = "the last completions" if monitor.rates_rollouts else generations
        facts.append(f"{rate:.0%} of {what} ended")
    if chance is not None:
        facts.append(f"where a row should stop, a stop token has probability {chance:.2g}")
    if not facts:
        return f"{_QUESTION} Not measured: no row showed where it should."
    answer, stop = _answer(rate, chance), trained_stop(monitor.evidence)
    has_config = knows_generation(monitor.evidence)
    if stop is not None and has_config and stop not in monitor.reloaded_stops:
        # `rate` is that of the reloaded model, so only the probability tells of the present one.
        stops_now = stop in configured_stops(monitor.evidence.model) and (chance or 0) >= _LIKELY
        answer = "It stops now, but will not after it is saved and loaded" if stops_now else "No"
        facts.append(f"the saved model will not stop at {monitor.evidence.tokens.name(stop)}")
    line = f"{_QUESTION} {answer}: {'; '.join(facts)}."
    causes = [one for one in findings if one.code in _CAUSES and one.reaches("warning")]
    if answer == "Yes" or not causes:
        return line
    cause = min(causes, key=lambda one: _CAUSES.index(one.code))
    return f"{line} The cause is {cause.code}. Fix: {cause.fix}"


def _answer(rate: float | None, chance: float | None) -> str:
    """Greedy generations can end on a token that is barely the likeliest, so both must agree."""
    if (rate is None or rate >= 0.9) and (chance is None or chance >= _LIKELY):
        return "Yes"
    if (chance or 0.0) < 0.1 if rate is None else rate < 0.5:
        return "No"
    return "Not reliably"
