"""The metrics of a run, and what their course over the run shows."""

from collections import Counter
from dataclasses import replace

from safepad.checks.history import History, Log
from safepad.checks.registry import Reads
from safepad.experiments.untrained import stop_row_is_frozen
from safepad.live.announcer import Announcer
from safepad.live.comparing import Comparison
from safepad.live.metrics import PAD_FRACTION, STOP_PROB, Sums, mean_of
from safepad.read.lengths import holds_blocks

#: float16 training skips its first steps while the loss scale settles.
_SCALING_STEPS = 32


class Monitor:
    def __init__(self, comparison: Comparison, announcer: Announcer) -> None:
        self.comparison, self._announcer = comparison, announcer
        stored = comparison.evidence
        objective, is_frozen = stored.run.settings.objective, stop_row_is_frozen(stored)
        self.history = History(objective=objective, stop_row_is_frozen=is_frozen)
        self.sums = Sums(stored.tokens, objective)
        self._seen = Counter[str]()

    def metrics(self, sums: Counter[str]) -> dict[str, float]:
        metrics, measures = {}, self._announcer.report.measures
        if sums["positions"]:
            metrics[PAD_FRACTION] = 1 - sums["attended"] / sums["positions"]
        chance = mean_of(sums, "open" if not sums["stops"] and self._rows_should_stop() else "stop")
        if sums["batches"] and not sums["scored"]:  # Small batches are not all scored.
            chance = measures.get("stop_prob")
        if chance is not None:
            metrics[STOP_PROB] = measures["stop_prob"] = chance
        elif sums["stops"] and sums["nonfinite"] == sums["batches"]:
            self._announcer.skip(STOP_PROB, "the model's logits are not finite")
        return metrics

    def log(self, log: Log, sums: Counter[str]) -> None:
        """Judge the run's history, with `log` as its latest entry."""
        history, seen = self.history, self._seen
        seen.update(sums)
        history.scaling_steps = _SCALING_STEPS if seen["in_float16"] else 0
        history.stop_share = seen["stops"] / max(seen["attended"], 1)
        if log.step > history.scaling_steps:  # Until then, gradients are meant to overflow.
            log = replace(log, nonfinite_share=sums["nonfinite"] / max(sums["batches"], 1))
        history.logs.append(log)
        self._announcer.judge(Reads.HISTORY, history)

    def _rows_should_stop(self) -> bool:
        """Blocks of a long text, and completions that were cut, end where nothing should stop."""
        splits, is_rl = self.comparison.evidence.labelled_splits, self.comparison.steps.is_signed
        return bool(splits) and not is_rl and not holds_blocks(splits[0])
