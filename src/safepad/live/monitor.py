"""The metrics of a run, and what their course over the run shows."""

from collections import Counter
from dataclasses import replace

from safepad.checks.history import History, Log
from safepad.checks.judge import judge_subject
from safepad.checks.registry import Reads
from safepad.experiments.untrained import stop_row_is_frozen
from safepad.live.announcer import Announcer
from safepad.live.comparing import Comparison
from safepad.live.metrics import PAD_FRACTION, STOP_PROB, Sums, mean_of
from safepad.read.evidence import Evidence
from safepad.read.lengths import holds_blocks
from safepad.report.exceptions import Guard
from safepad.report.findings import Skip

#: float16 training skips its first steps while the loss scale settles.
_SCALING_STEPS = 32


class Monitor:
    def __init__(self, comparison: Comparison, announcer: Announcer, guard: Guard) -> None:
        self.comparison, self._announcer, self._guard = comparison, announcer, guard
        stored = comparison.evidence
        objective, is_frozen = stored.run.settings.objective, stop_row_is_frozen(stored)
        self.history = History(0, objective=objective, stop_row_is_frozen=is_frozen)
        self.sums = Sums(stored.tokens, objective)
        self._seen = Counter[str]()

    @property
    def evidence(self) -> Evidence:
        return self.comparison.evidence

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
            self._announcer.add(skipped=[Skip(STOP_PROB, "the model's logits are not finite")])
        return metrics

    def log(self, log: Log, sums: Counter[str]) -> None:
        """Judge the run's history, with `log` as its latest entry."""
        self._seen.update(sums)
        scaling_steps = _SCALING_STEPS if self._seen["in_float16"] else 0
        if log.step > scaling_steps:  # Until then, gradients are meant to overflow.
            log = replace(log, nonfinite_share=sums["nonfinite"] / max(sums["batches"], 1))
        self.history = replace(
            self.history,
            scaling_steps=scaling_steps,
            stop_is_trained=self._seen["stops"] > 0,
            stop_share=self._seen["stops"] / max(self._seen["attended"], 1),
            logs=(*self.history.logs, log),
        )
        self._announcer.add(judge_subject(Reads.HISTORY, self.history, self._guard))

    def _rows_should_stop(self) -> bool:
        """Blocks of a long text, and completions that were cut, end where nothing should stop."""
        splits, is_rl = self.evidence.labelled_splits, self.comparison.steps.is_signed
        return bool(splits) and not is_rl and not holds_blocks(splits[0])
