"""The metrics that show whether the model is learning to stop."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from safepad.checks.history import History, Log
from safepad.experiments.output_rows import stop_row_is_frozen
from safepad.live.batch_sums import BatchSums
from safepad.live.first_loss import first_loss_of
from safepad.model.objective import Objective
from safepad.model.structure import configured_stops
from safepad.read.evidence import Evidence
from safepad.read.upstream import LogKind, kind_of_log, rollout_stop_rate
from safepad.report.errors import Unavailable
from safepad.verifying import trials
from safepad.verifying.questions import Prompt

STOP_PROB, PAD_FRACTION, STOP_RATE = (
    f"safepad/{name}" for name in ("stop_prob", "pad_fraction", "stop_rate")
)
#: Probes may run this share of the tokens that were trained on. A forward pass is a third of a
#: step, so a healthy run pays under 1%. A run that never trains a stop gets more, for its curve.
_PROBE_SHARE, _FAULTY_PROBE_SHARE = 0.02, 0.1


class Monitor:
    """Makes metrics of the batches' sums, and asks the model where those do not tell.

    `skip(what, reason)` is called for a metric that cannot be measured.
    """

    def __init__(
        self,
        sums: BatchSums,
        history: History,
        prompts: list[Prompt],
        skip: Callable[[str, str], None],
    ) -> None:
        self.sums, self.prompts, self._skip = sums, prompts, skip
        self.history = replace(history, stop_row_is_frozen=stop_row_is_frozen(sums.evidence))
        #: The last value of each metric.
        self.latest: dict[str, float] = {}
        #: `stop_rate` comes from the trainer's own completions, and not from `prompts`.
        self.rates_rollouts = history.objective is Objective.ONLINE_RL
        self._due: dict[str, float] = {}
        self._nonfinite_share = 0.0
        self._seen: Counter[str] = Counter()
        self._tokens_probed = 0
        self._rated_at: int | None = None
        self._given_up: set[str] = set()

    @property
    def evidence(self) -> Evidence:
        return self.sums.evidence

    @property
    def reloaded_stops(self) -> list[int]:
        """Where the model will stop once it is saved and loaded again."""
        run, tokenizer = self.evidence.run, self.evidence.tokens.tokenizer
        return list(run.saved.stop_ids) if run.saved else configured_stops(run.model, tokenizer)

    def take_first_loss(self) -> list[list[float]]:
        """This rank's sample of the first batch's losses. This waits for the device."""
        return [] if self.sums.first_loss is None else self.sums.first_loss.tolist()

    def combine_first_loss(self, ranks: list[list[list[float]]]) -> None:
        sample, evidence = [label for labels in ranks for label in labels], self.evidence
        first = first_loss_of(sample, evidence.tokens, trials.vocabulary_of(evidence))
        self.history = replace(self.history, first_loss=first)

    def take_sums(self) -> dict[str, float]:
        """This rank's sums since the last call, with a probe if no batch showed a stop."""
        sums = self.sums.take()
        if self.sums.lacks_ids:
            self._skip(PAD_FRACTION, "the model is given no input_ids")
        if sums.get("stops"):
            self.history = replace(self.history, stop_is_trained=True)
        if sums.get("batches") and not sums.get("read") and self.evidence.generates:
            with self._trying(STOP_PROB):
                sums.update(self._probe())
        return sums

    def combine(self, ranks: list[dict[str, float]]) -> None:
        """Make the next log's metrics from every rank's sums."""
        total: Counter[str] = Counter()
        for sums in ranks:
            total.update(sums)
        self._seen.update(stops=total["stops"], attended=total["attended"])
        self.history = replace(
            self.history,
            stop_is_trained=self._seen["stops"] > 0,
            stop_share=self._seen["stops"] / max(self._seen["attended"], 1),
        )
        self._nonfinite_share = total["nonfinite"] / max(total["batches"], 1)
        if total["positions"]:
            self._due[PAD_FRACTION] = 1 - total["attended"] / total["positions"]
        for count, chance in (("probes", "probed_chance"), ("read", "chance")):
            if total[count]:
                self._due[STOP_PROB] = total[chance] / total[count]

    def metrics_for(self, logs: Mapping[str, Any], step: int, top_rate: float) -> dict[str, float]:
        """What to add to this log of the trainer's.

        A log has only the first of the optimizer's learning rates. `top_rate` is the highest.
        """
        metrics, kind = {}, kind_of_log(logs)
        if kind in (LogKind.TRAINING, LogKind.FINAL):
            metrics, self._due = self._due, {}
            if (rate := rollout_stop_rate(logs)) is not None:
                metrics[STOP_RATE], self.rates_rollouts = rate, True
            if metrics or kind is LogKind.TRAINING:
                log = log_of(step, {**logs, **metrics})
                log = replace(log, learning_rate=log.learning_rate or top_rate)
                log = replace(log, nonfinite_share=self._nonfinite_share)
                self.history = replace(self.history, logs=(*self.history.logs, log))
        if kind in (LogKind.EVALUATION, LogKind.FINAL) and not self.rates_rollouts:
            if step != self._rated_at:
                self._rated_at = step
                self.measure_stop_rate()
            if STOP_RATE in self.latest:
                metrics[STOP_RATE] = self.latest[STOP_RATE]
        self.latest.update(metrics)
        return metrics

    def measure_stop_rate(self) -> None:
        if self.prompts and not self.rates_rollouts and STOP_RATE not in self._given_up:
            with self._trying(STOP_RATE):
                rate = trials.stop_rate(self.evidence, self.prompts, self.reloaded_stops)
                self.latest[STOP_RATE] = rate

    def _probe(self) -> dict[str, float]:
        evidence, trained = self.evidence, self.sums.tokens_trained
        model, stops = evidence.run.model, trials.stops_in_vocabulary(evidence)
        if STOP_PROB in self._given_up or model is None or not stops:
            return {}
        if self.sums.rollout is not None:
            ids, mask = self.sums.rollout
            ending: trials.Ending | None = trials.Ending(ids[mask != 0].tolist())
        else:
            ending = trials.typical_ending(evidence)
        if not ending:
            return {}
        if self.history.stop_is_trained:
            affordable = self._tokens_probed + len(ending) <= _PROBE_SHARE * trained
        else:
            affordable = self._tokens_probed <= _FAULTY_PROBE_SHARE * trained
        if not affordable:
            return {}
        evidence.require_weights()
        self._tokens_probed += len(ending)
        chance = trials.chance_of_stopping(
            model, ending, torch.tensor(stops), evidence.tokens.tokenizer
        )
        return {} if math.isnan(chance) else {"probes": 1, "probed_chance": chance}

    @contextmanager
    def _trying(self, metric: str) -> Iterator[None]:
        """A model may refuse a trial for reasons of its own. That is a skip, and no defect."""
        try:
            yield
        except Exception as error:
            self._given_up.add(metric)
            reason = str(error) if isinstance(error, Unavailable) else f"{error!r:.200}"
            self._skip(metric, reason)


def log_of(step: int, entry: Mapping[str, Any]) -> Log:
    """From a log of the trainer's, with safepad's metrics in it."""

    def number(name: str) -> float | None:
        return None if entry.get(name) is None else float(entry[name])

    return Log(
        step,
        loss=number("loss"),
        grad_norm=number("grad_norm"),
        learning_rate=number("learning_rate"),
        stop_prob=number(STOP_PROB),
        stop_rate=number(STOP_RATE),
    )
