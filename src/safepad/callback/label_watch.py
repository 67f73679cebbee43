"""Finding out which labels a `compute_loss` of the user's own really trains on."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from safepad.core.protocols import Model
from safepad.core.schema import IGNORE
from safepad.model.intercepting import intercepting, output_field

_COLUMNS = ("input_ids", "attention_mask", "labels", "shift_labels", "position_ids")
#: These tell nothing of a tensor's values.
_BLIND_FUNCTIONS = {"to", "__get__", "__len__", "size", "dim", "numel", "contiguous"}

Tensors = dict[str, torch.Tensor]
#: A tensor's place in the autograd graph: the function that made it, and which output it was.
_Edge = tuple[Any, int]


@dataclass(frozen=True)
class TrainedBatch:
    """What the model was given, in a step whose loss is the model's own."""

    columns: Tensors
    same_labels: bool
    same_inputs: bool
    #: No code looked at the batch on its way, so none can correct another batch either.
    is_unread: bool


class LabelWatch:
    """Watches one batch on its way from the dataloader to the model."""

    def __init__(self, inputs: Any, notes_reads: bool) -> None:
        self._batch = _copied(inputs) if isinstance(inputs, Mapping) else {}
        self._reads = _Reads() if notes_reads else None
        self._passes: dict[_Edge, Tensors] = {}
        self._logits: set[_Edge] = set()
        self._kept_logits = False

    @contextmanager
    def watching(self, model: Model) -> Iterator[None]:
        with intercepting(model, self._note_pass):
            try:
                if self._reads is not None:
                    self._reads.start()
                yield
            finally:
                if self._reads is not None:
                    self._reads.stop()

    def trained_on(self, loss: torch.Tensor | None) -> TrainedBatch | None:
        """None unless `loss` is made from the model's own loss, and not from its logits.

        A loss that reads the logits may ignore the labels that the model was given, or add to them.
        """
        reached = set() if loss is None else _reached(loss, {*self._passes, *self._logits})
        if not reached or reached & self._logits:
            return None
        given, *others = (columns for edge, columns in self._passes.items() if edge in reached)
        batch = self._batch
        if "input_ids" in batch and ("input_ids" not in given or _is_part(given, batch)):
            return None
        if not all(_equal(other["labels"], given["labels"]) for other in others):
            return None  # One pass may train on what another leaves out.
        if self._kept_logits and given["labels"].shape != given["input_ids"].shape:
            # ms-swift takes out the positions that have no label, to make fewer logits.
            if "labels" not in batch or not _equal(_trained(given), _trained(batch)):
                return None
            given = {**given, "labels": batch["labels"]}
        same = {name: _equal(given.get(name), batch.get(name)) for name in _COLUMNS}
        return TrainedBatch(
            given,
            same_labels=same["labels"] and same["shift_labels"],
            same_inputs=same["input_ids"] and same["attention_mask"],
            is_unread=self._reads is not None and not self._reads.happened,
        )

    def _note_pass(self, call: Callable[[], Any], given: Mapping[str, Any]) -> Any:
        if self._reads is not None:
            self._reads.stop()
        columns, output = _copied(given), call()
        self._kept_logits |= "logits_to_keep" in given and "input_ids" in columns
        self._logits.update(_edges(output, "logits"))
        if "labels" in columns:
            # TRL's fused output layer returns the labels' log-probabilities in place of a loss.
            self._passes.update(dict.fromkeys(_edges(output, "loss", "log_probs"), columns))
        return output


class _Reads(TorchFunctionMode):
    """Notes whether any code looks at the values of a matrix of integers, such as the labels."""

    happened = False

    def start(self) -> None:
        self.__enter__()  # type: ignore[no-untyped-call]

    def stop(self) -> None:
        if torch.overrides._get_current_function_mode() is self:  # type: ignore[no-untyped-call]
            self.__exit__(None, None, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) not in _BLIND_FUNCTIONS:
            self.happened |= any(_holds_tokens(one) for one in args)
        return func(*args, **(kwargs or {}))


def _holds_tokens(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 1 and not value.is_floating_point()


def _copied(inputs: Mapping[str, Any]) -> Tensors:
    """Copies, since a loss may edit its batch in place."""
    found = {name: inputs.get(name) for name in _COLUMNS}
    return {name: one.detach().clone() for name, one in found.items() if torch.is_tensor(one)}


def _equal(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    if one is None or other is None:
        return one is other
    return torch.equal(one.cpu(), other.cpu())


def _is_part(given: Tensors, batch: Tensors) -> bool:
    """Whether the model got a piece of the batch. The rest may go to another pass or rank."""
    is_smaller = given["input_ids"].numel() < batch["input_ids"].numel()
    return is_smaller and _tokens_in(given) < _tokens_in(batch)


def _tokens_in(columns: Tensors) -> int:
    ids, mask = columns["input_ids"], columns.get("attention_mask")
    return ids.numel() if mask is None or mask.shape != ids.shape else int(mask.count_nonzero())


def _trained(columns: Tensors) -> torch.Tensor:
    labels = columns["labels"][..., 1:]
    return labels[labels != IGNORE]


def _edges(output: Any, *names: str) -> list[_Edge]:
    tensors = (output_field(output, name) for name in names)
    return [(one.grad_fn, one.output_nr) for one in tensors if one is not None and one.grad_fn]


def _reached(loss: torch.Tensor, ends: set[_Edge]) -> set[_Edge]:
    """Those of `ends` that the gradient of `loss` reaches without passing another."""
    waiting: list[_Edge] = [(loss.grad_fn, loss.output_nr)]
    seen: set[_Edge] = set()
    while waiting:
        edge = waiting.pop()
        if edge[0] is not None and edge not in seen:
            seen.add(edge)
            if edge not in ends:
                waiting.extend(edge[0].next_functions)
    return seen & ends
