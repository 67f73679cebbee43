"""Finding out which labels a `compute_loss` of the user's own really trains on."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from safepad.model.intercepting import intercepting, output_field
from safepad.model.objective import Objective
from safepad.model.protocols import Model
from safepad.read import upstream
from safepad.rows.schema import IGNORE

_COLUMNS = ("input_ids", "attention_mask", "labels", "shift_labels", "position_ids")
#: These tell nothing of a tensor's values.
_BLIND_FUNCTIONS = {"to", "__get__", "__len__", "size", "dim", "numel", "contiguous"}
_MEASURES = {"shape", "size", "numel"}

Tensors = dict[str, torch.Tensor]
#: A tensor's place in the autograd graph: the function that made it, and which output it was.
_Edge = tuple[Any, int]


@dataclass(frozen=True)
class TrainedBatch:
    """What the model or the stock loss was given, in a step that trains on their loss."""

    columns: Tensors
    same_labels: bool
    same_inputs: bool
    #: No code looked at the batch on its way, so none can correct another batch either.
    is_unread: bool


@dataclass(frozen=True)
class ModelPass:
    """What the model is about to get."""

    given: Tensors
    #: No code looked at the batch's values or at its size.
    is_untouched: bool


class LabelWatch:
    """Watches one batch on its way from the dataloader to the model."""

    def __init__(
        self, inputs: Any, notes_reads: bool, before_pass: Callable[[ModelPass], None]
    ) -> None:
        self.batch = _copied(inputs, every_matrix=True) if isinstance(inputs, Mapping) else {}
        self._reads = _Reads() if notes_reads else None
        self._before_pass = before_pass
        self._passes: dict[_Edge, Tensors] = {}
        self._stock_losses: dict[_Edge, Tensors] = {}
        self._logits: set[_Edge] = set()
        self._kept_logits = False

    @contextmanager
    def watching(self, trainer: Any, model: Model) -> Iterator[None]:
        with (
            intercepting(model, self._note_pass),
            upstream.intercepting_stock_loss(trainer, self._note_stock_loss),
        ):
            try:
                if self._reads is not None:
                    self._reads.start()
                yield
            finally:
                self._stop_noting_reads()

    def trained_on(self, loss: torch.Tensor | None, objective: Objective) -> TrainedBatch | None:
        """None unless `loss` is made from the model's own loss, or from the stock `compute_loss`.

        The stock one counts too, since it reads the logits under label smoothing and for
        preferences. Other code that reads them may ignore the labels, or add to them.
        """
        if loss is None:
            return None
        # From a preference pair, the stock loss makes labels of its own for the model.
        given = None if objective.compares_answers else self._given_to_model(loss)
        return given or self._given_to_stock(loss)

    def _source_of(self, loss: torch.Tensor, sources: dict[_Edge, Tensors]) -> Tensors | None:
        """The one whole batch among `sources` that `loss` is made from."""
        reached = _reached(loss, {*sources, *self._logits})
        if not reached or reached & self._logits:
            return None
        given, *others = (columns for edge, columns in sources.items() if edge in reached)
        batch = self.batch
        if "input_ids" in batch and ("input_ids" not in given or _is_part(given, batch)):
            return None
        # One pass may train on what another leaves out.
        differ = any(not _equal(other.get("labels"), given.get("labels")) for other in others)
        return None if differ else given

    def _given_to_stock(self, loss: torch.Tensor) -> TrainedBatch | None:
        given = self._source_of(loss, self._stock_losses)
        # The stock loss may make its labels from any column.
        return None if given is None else self._compared(given, (*_COLUMNS, *given))

    def _given_to_model(self, loss: torch.Tensor) -> TrainedBatch | None:
        given, batch = self._source_of(loss, self._passes), self.batch
        if given is None:
            return None
        if self._kept_logits and given["labels"].shape != given["input_ids"].shape:
            # ms-swift takes out the positions that have no label, to make fewer logits.
            if "labels" not in batch or not _equal(_trained(given), _trained(batch)):
                return None
            given = {**given, "labels": batch["labels"]}
        return self._compared(given, ("labels", "shift_labels"))

    def _compared(self, given: Tensors, label_columns: tuple[str, ...]) -> TrainedBatch:
        def are_same(*names: str) -> bool:
            return all(_equal(given.get(name), self.batch.get(name)) for name in names)

        return TrainedBatch(
            given,
            same_labels=are_same(*label_columns),
            same_inputs=are_same("input_ids", "attention_mask"),
            is_unread=self._is_unread,
        )

    @property
    def _is_unread(self) -> bool:
        return self._reads is not None and not self._reads.happened

    def _stop_noting_reads(self) -> None:
        if self._reads is not None:
            self._reads.stop()

    def _note_stock_loss(self, call: Callable[[], Any], given: Mapping[str, Any]) -> Any:
        self._stop_noting_reads()
        columns, output = _copied(given, every_matrix=True), call()
        loss = output[0] if isinstance(output, tuple) else output
        self._stock_losses.update(dict.fromkeys(_edges({"loss": loss}, "loss"), columns))
        return output

    def _note_pass(self, call: Callable[[], Any], given: Mapping[str, Any]) -> Any:
        self._stop_noting_reads()
        columns = _copied(given)
        is_measured = self._reads is None or self._reads.measured
        self._before_pass(ModelPass(columns, self._is_unread and not is_measured))
        output = call()
        self._kept_logits |= "logits_to_keep" in given and "input_ids" in columns
        self._logits.update(_edges(output, "logits"))
        if "labels" in columns:
            # TRL's fused output layer returns the labels' log-probabilities in place of a loss.
            self._passes.update(dict.fromkeys(_edges(output, "loss", "log_probs"), columns))
        return output


class _Reads(TorchFunctionMode):
    """Notes whether any code looks at the values of a matrix of integers, such as the labels."""

    happened = False
    #: Some code asked for the size of one.
    measured = False

    def start(self) -> None:
        self.__enter__()  # type: ignore[no-untyped-call]

    def stop(self) -> None:
        if torch.overrides._get_current_function_mode() is self:  # type: ignore[no-untyped-call]
            self.__exit__(None, None, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(_holds_tokens(one) for one in args):
            self.happened |= getattr(func, "__name__", None) not in _BLIND_FUNCTIONS
            # A property, such as `shape`, arrives as its `__get__` method.
            self.measured |= getattr(getattr(func, "__self__", func), "__name__", None) in _MEASURES
        return func(*args, **(kwargs or {}))


def _holds_tokens(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 1 and not value.is_floating_point()


def _copied(inputs: Mapping[str, Any], *, every_matrix: bool = False) -> Tensors:
    """Copies, since a loss may edit its batch in place. Preference pairs have other columns."""
    return {
        name: one.detach().clone()
        for name, one in inputs.items()
        if (name in _COLUMNS and torch.is_tensor(one)) or (every_matrix and _holds_tokens(one))
    }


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
