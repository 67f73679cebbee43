"""The metrics that show whether the model is learning to stop."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from safepad.core.errors import Unavailable
from safepad.core.guard import Guard
from safepad.core.objective import Objective
from safepad.core.schema import IGNORE
from safepad.evidence import trials
from safepad.evidence.evidence import Evidence
from safepad.evidence.history import History, Log
from safepad.evidence.output_rows import stop_row_is_frozen
from safepad.model.structure import configured_stops
from safepad.monitor.head import head_of
from safepad.monitor.stop_prob import has_scores, stop_sums
from safepad.sources import upstream

STOP_PROB, PAD_FRACTION, STOP_RATE = (
    f"safepad/{name}" for name in ("stop_prob", "pad_fraction", "stop_rate")
)
#: Probes may run this share of the tokens that were trained on. A forward pass is a third of a
#: step, so a healthy run pays under 1%. A run that never trains a stop gets more, for its curve.
_PROBE_SHARE, _FAULTY_PROBE_SHARE = 0.02, 0.1
#: float16 training skips its first steps while the loss scale settles.
_SCALING_STEPS = 32


class Monitor:
    """Sums stay on the device until a log is due. `skip(what, why)` lists what is not measured."""

    def __init__(
        self,
        evidence: Evidence,
        args: Any,
        state: Any,
        prompts: list[Any],
        guard: Guard,
        skip: Callable[[str, str], None],
    ) -> None:
        self.evidence, self.prompts, self.guard, self.skip = evidence, prompts, guard, skip
        settings = evidence.run.settings
        self.history = History(
            state.max_steps,
            args.get_warmup_steps(state.max_steps),
            scaling_steps=_SCALING_STEPS if args.fp16 else 0,
            stop_row_is_frozen=stop_row_is_frozen(evidence),
            objective=settings.objective,
            logs=tuple(_log(one["step"], one) for one in state.log_history if "loss" in one),
        )
        self.latest: dict[str, float] = {}
        self._due: dict[str, float] = {}
        self._nonfinite_share = 0.0
        self._seen: Counter[str] = Counter()
        self._sums: dict[str, Any] = {}
        self._tokens_trained = self._tokens_probed = 0
        self._rollout: Any = None
        self._rated_at: int | None = None
        self._stops: dict[torch.device, torch.Tensor] = {}
        self._given_up: set[str] = set()
        # A hook inside a compiled model would recompile it.
        self._head = None if args.torch_compile else head_of(evidence)

    @contextmanager
    def watching(self, model: Any, inputs: Any) -> Iterator[None]:
        """Read the first forward pass with gradients that `model` makes inside the block."""
        # Trainer takes the labels out of the batch where it computes the loss itself.
        batch = dict(inputs) if isinstance(inputs, Mapping) else {}
        seen = False

        def read(_: Any, args: Any, kwargs: Any, output: Any) -> None:
            nonlocal seen
            if torch.is_grad_enabled() and not seen:
                seen = True
                if self._head is not None and (has_scores(output) or self._head.hidden is None):
                    self._head = None
                given = {name: value for name, value in kwargs.items() if value is not None}
                self._read(
                    {**batch, **dict(zip(["input_ids"], args, strict=False)), **given}, output
                )

        handle = model.register_forward_hook(read, with_kwargs=True)
        try:
            with self._head.listening() if self._head else nullcontext():
                yield
        finally:
            handle.remove()
        if not seen:
            self._head = None
            self._read(batch, None)

    def note_loss(self, loss: Any) -> None:
        self._add(batches=1, nonfinite=(~torch.as_tensor(loss).isfinite()).sum())

    def take_sums(self) -> dict[str, float]:
        """This rank's sums since the last call. It is here that the device is waited for."""
        sums = {name: float(value) for name, value in self._sums.items()}
        self._sums = {}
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
        """What to add to this log of the trainer's, which has only the first of the optimizer's
        learning rates. `top_rate` is the highest.
        """
        metrics, final = {}, "train_runtime" in logs
        if final or ("loss" in logs and "learning_rate" in logs):
            metrics, self._due = self._due, {}
            if (rate := upstream.rollout_stop_rate(logs)) is not None:
                metrics[STOP_RATE] = rate
            if metrics or not final:
                log = _log(step, {**logs, **metrics})
                log = replace(log, learning_rate=log.learning_rate or top_rate)
                log = replace(log, nonfinite_share=self._nonfinite_share)
                self.history = replace(self.history, logs=(*self.history.logs, log))
        evaluation = not final and any(name.endswith("_runtime") for name in logs)
        if (
            (final or evaluation)
            and self.prompts
            and self.history.objective is not Objective.ONLINE_RL
        ):
            if step != self._rated_at:
                self._rated_at = step
                self.measure_stop_rate()
            if STOP_RATE in self.latest:
                metrics[STOP_RATE] = self.latest[STOP_RATE]
        self.latest.update(metrics)
        return metrics

    def measure_stop_rate(self) -> None:
        if STOP_RATE in self._given_up:
            return
        with self._trying(STOP_RATE):
            if not self.evidence.generates:
                raise Unavailable("this model does not generate")
            self.evidence.require_weights()
            prompts = trials.encode_prompts(self.evidence, self.prompts)
            ended = trials.count_ended(self.evidence, prompts, self.reloaded_stops)
            self.latest[STOP_RATE] = ended / len(prompts)

    @property
    def reloaded_stops(self) -> list[int]:
        """Where the model will stop once it is saved and loaded again."""
        run = self.evidence.run
        return list(run.saved.stop_ids) if run.saved else configured_stops(run.model)

    def _read(self, inputs: Mapping[str, Any], output: Any) -> None:
        with self.guard("the monitor"), torch.no_grad():
            ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
            if ids is None and self.evidence.task == "seq2seq" and "labels" in inputs:
                ids, mask = inputs["labels"], inputs["labels"] != IGNORE  # From sound or pictures.
            if not isinstance(ids, torch.Tensor) or ids.ndim < 2:
                return self.skip(PAD_FRACTION, "the model is given no input_ids")
            self._tokens_trained += ids.numel()
            tokens = self.evidence.tokens
            if not isinstance(mask, torch.Tensor) or mask.shape != ids.shape:
                mask = None
            if mask is None and tokens.pad is not None and not tokens.pad_has_other_uses:
                attended: Any = (ids != tokens.pad).sum()
            else:
                attended = ids.numel() if mask is None else (mask != 0).sum()
            self._add(positions=ids.numel(), attended=attended)
            causal = self.evidence.task == "causal"
            if self.evidence.generates and ids.ndim == 2 and (causal or "labels" in inputs):
                stops, inputs = self._stop_ids(ids.device), {"input_ids": ids, **inputs}
                if self.evidence.limits.takes_shifted_labels:
                    inputs["shift_labels"] = inputs.get("labels")
                inputs["attention_mask"] = mask
                self._add(**stop_sums(inputs, output, stops, causal, self._head))
                if self.history.objective is Objective.ONLINE_RL and mask is not None:
                    self._rollout = ids[0], mask[0]

    def _add(self, **values: Any) -> None:
        for name, value in values.items():
            total = self._sums.get(name, 0)
            if isinstance(total, torch.Tensor) and isinstance(value, torch.Tensor):
                value = value.to(total.device)
            self._sums[name] = total + value

    def _stop_ids(self, device: torch.device) -> torch.Tensor:
        if device not in self._stops:
            rows = self.evidence.limits.output_rows or self.evidence.tokens.size
            stops = sorted(stop for stop in self.evidence.tokens.stops if 0 <= stop < rows)
            self._stops[device] = torch.tensor(stops, dtype=torch.long, device=device)
        return self._stops[device]

    def _probe(self) -> dict[str, float]:
        stops = self._stop_ids(torch.device("cpu"))
        if STOP_PROB in self._given_up or not len(stops) or not self.evidence.splits:
            return {}
        if self._rollout is not None:
            ids, mask = self._rollout
            ending: trials.Ending | None = trials.Ending(ids[mask != 0].tolist())
        else:
            ending = trials.typical_ending(self.evidence)
        if not ending:
            return {}
        if self.history.stop_is_trained:
            affordable = self._tokens_probed + len(ending) <= _PROBE_SHARE * self._tokens_trained
        else:
            affordable = self._tokens_probed <= _FAULTY_PROBE_SHARE * self._tokens_trained
        if not affordable:
            return {}
        self.evidence.require_weights()
        self._tokens_probed += len(ending)
        chance = trials.chance_of_stopping(self.evidence.run.model, ending, stops)
        return {"probes": 1, "probed_chance": chance} if chance == chance else {}

    @contextmanager
    def _trying(self, metric: str) -> Iterator[None]:
        """A model may refuse a trial for reasons of its own. That is a skip, and no defect."""
        try:
            yield
        except Exception as error:
            self._given_up.add(metric)
            reason = str(error) if isinstance(error, Unavailable) else f"{error!r:.200}"
            self.skip(metric, reason)


def _log(step: int, entry: Mapping[str, Any]) -> Log:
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
