"""Sums over the run's own batches and forward passes. They stay on the device until a log."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from safepad.live.first_loss import sample_first_loss
from safepad.live.head import Head
from safepad.live.scores import Scores, logits_in, scores_of
from safepad.live.stop_prob import stop_sums
from safepad.model.intercepting import intercepting, output_field
from safepad.model.objective import Objective
from safepad.model.protocols import Model
from safepad.read.evidence import Evidence
from safepad.report.guard import Guard
from safepad.rows.schema import IGNORE
from safepad.verifying.trials import stops_in_vocabulary, vocabulary_of


class BatchSums:
    def __init__(self, evidence: Evidence, head: Head | None, guard: Guard) -> None:
        self.evidence, self._head, self._guard = evidence, head, guard
        self.tokens_trained = 0
        self.lacks_ids = False
        #: Under online RL, the ids and the attention mask of one recent completion.
        self.rollout: tuple[torch.Tensor, torch.Tensor] | None = None
        #: What `sample_first_loss` made of the first batch.
        self.first_loss: torch.Tensor | None = None
        self._sums: dict[str, Any] = {}
        self._stops: dict[torch.device, torch.Tensor] = {}

    @contextmanager
    def watching(self, model: Model, inputs: Any) -> Iterator[None]:
        """Read the first forward pass with gradients that `model` makes inside the block."""
        # Trainer takes the labels out of the batch where it computes the loss itself.
        batch = dict(inputs) if isinstance(inputs, Mapping) else {}
        seen = False

        def read(call: Callable[[], Any], given: Mapping[str, Any]) -> Any:
            nonlocal seen
            output = call()
            if torch.is_grad_enabled() and not seen:
                seen = True
                self._read({**batch, **self._model_inputs(given)}, output)
            return output

        with ExitStack() as stack:
            with self._guard("the monitor"):
                stack.enter_context(intercepting(model, read))
                if self._head is not None:
                    stack.enter_context(self._head.listening())
            yield
            if not seen:
                self._read({**batch, **self._model_inputs({})}, None)

    def note_loss(self, loss: torch.Tensor) -> None:
        self._add(batches=1, nonfinite=(~torch.as_tensor(loss).isfinite()).sum())

    def take(self) -> dict[str, float]:
        """This rank's sums since the last call. This waits for the device."""
        sums, self._sums = self._sums, {}
        return {name: float(value) for name, value in sums.items()}

    def _model_inputs(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """TRL's distillation gives its ids to the backbone alone."""
        has_ids = isinstance(given.get("input_ids"), torch.Tensor)
        return given if has_ids or self._head is None else {**given, **self._head.inputs}

    def _read(self, inputs: Mapping[str, Any], output: Any) -> None:
        with self._guard("the monitor"), torch.no_grad():
            evidence, is_first = self.evidence, not self.tokens_trained
            ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
            if ids is None and evidence.task == "seq2seq" and "labels" in inputs:
                ids, mask = inputs["labels"], inputs["labels"] != IGNORE  # From sound or pictures.
            if not isinstance(ids, torch.Tensor) or ids.ndim < 2:
                self.lacks_ids = True
                return
            if not isinstance(mask, torch.Tensor) or mask.shape != ids.shape:
                mask = None
            self._count_padding(ids, mask)
            causal = evidence.task == "causal"
            if not (evidence.generates and ids.ndim == 2 and (causal or "labels" in inputs)):
                return
            objective = evidence.run.settings.objective
            if objective is Objective.ONLINE_RL and mask is not None:
                self.rollout = ids[0], mask[0]
            inputs = {**inputs, "input_ids": ids, "attention_mask": mask}
            if evidence.limits.takes_shifted_labels:
                inputs["shift_labels"] = inputs.get("labels")
            is_packed = mask is None and "position_ids" in inputs
            wants_loss = is_first and causal and "labels" in inputs
            self._read_output(inputs, output, is_packed, wants_loss)

    def _read_output(
        self, inputs: Mapping[str, Any], output: Any, is_packed: bool, wants_loss: bool
    ) -> None:
        vocabulary, causal = vocabulary_of(self.evidence), self.evidence.task == "causal"
        head, self._head = self._head, None
        if head is not None and (head.hidden is None or logits_in(output, vocabulary) is not None):
            head = None
        has_log_probs = output_field(output, "log_probs") is not None
        for_stops = None if has_log_probs else head
        try:
            self._add_stops(scores_of(inputs, output, for_stops, causal, vocabulary), is_packed)
            if wants_loss:
                scores = scores_of(inputs, output, head, causal, vocabulary)
                if scores.has_logits and scores.targets.numel():
                    self.first_loss = sample_first_loss(scores, vocabulary)
        except Exception:
            # A model may need more of its backbone than hidden states. Probes then take over.
            if head is None:
                raise
        else:
            self._head = for_stops

    def _add_stops(self, scores: Scores, is_packed: bool) -> None:
        device = scores.targets.device
        if device not in self._stops:
            stops = stops_in_vocabulary(self.evidence)
            self._stops[device] = torch.tensor(stops, dtype=torch.long, device=device)
        self._add(**stop_sums(scores, self._stops[device], is_packed))

    def _count_padding(self, ids: torch.Tensor, mask: torch.Tensor | None) -> None:
        tokens = self.evidence.tokens
        self.tokens_trained += ids.numel()
        if mask is None and tokens.pad is not None and not tokens.pad_has_other_uses:
            mask = ids != tokens.pad
        attended = ids.numel() if mask is None else (mask != 0).sum()
        self._add(positions=ids.numel(), attended=attended)

    def _add(self, **values: Any) -> None:
        for name, value in values.items():
            total = self._sums.get(name, 0)
            if isinstance(total, torch.Tensor) and isinstance(value, torch.Tensor):
                value = value.to(total.device)
            self._sums[name] = total + value
