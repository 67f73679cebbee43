"""The line that ends a run: does this model stop?"""

from statistics import fmean

from safepad.training.monitor import STOP_RATE, Monitor

_LAST_LOGS = 3


def closing_line(monitor: Monitor) -> str:
    history, evidence = monitor.history, monitor.evidence
    # One batch is noisy, but a short run's early logs are not the finished model's.
    chances = [log.stop_prob for log in history.logs if log.stop_prob is not None]
    chances = chances[-max(min(len(chances) // 4, _LAST_LOGS), 1) :]
    chance, rate = fmean(chances) if chances else None, monitor.latest.get(STOP_RATE)
    facts = []
    if rate is not None:
        what = (
            "the last completions" if history.rolls_out else f"{len(monitor.prompts)} generations"
        )
        facts.append(f"{rate:.0%} of {what} ended")
    if chance is not None:
        facts.append(f"where a row should stop, a stop token has probability {chance:.2g}")
    if not facts:
        return "safepad: does this model stop? Not measured: no row showed where it should."
    answer = _answer(rate, chance)
    trained = evidence.trained_stop
    if trained is not None and evidence.knows_generation and trained not in monitor.reloaded_stops:
        answer = "Not once reloaded" if trained in evidence.stops_now else "No"
        facts.append(f"the saved model will not stop at {evidence.tokens.name(trained)}")
    return f"safepad: does this model stop? {answer}: {'; '.join(facts)}."


def _answer(rate: float | None, chance: float | None) -> str:
    """Greedy generations can end on a token that is barely the likeliest, so both must agree."""
    if (rate is None or rate >= 0.9) and (chance is None or chance >= 0.5):
        return "Yes"
    if (chance or 0.0) < 0.1 if rate is None else rate < 0.5:
        return "No"
    return "Not reliably"
