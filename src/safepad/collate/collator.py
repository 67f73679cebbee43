"""SafePadCollator."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import BatchEncoding, DataCollatorForLanguageModeling

from safepad.checks.tokenizer import pad_warnings
from safepad.collate import arrays, stops, trim
from safepad.collate import columns as cols
from safepad.collate.task import guess_task, require_labels_are_ids, stated_task
from safepad.core.objective import Task
from safepad.core.schema import IGNORE, LOSS_MASKS
from safepad.model.encoding import text_tokenizer
from safepad.model.structure import configured_stops
from safepad.model.tokens import Tokens, as_ids
from safepad.report.exceptions import SafePadWarning

_MLM_OPTIONS = (
    "mlm_probability",
    "mask_replace_prob",
    "random_replace_prob",
    "whole_word_mask",
    "seed",
)
_STRATEGIES = {True: "longest", False: "do_not_pad"}
_OVERRIDDEN = (
    "Pad is a stop token here, and the rows' own attention_mask or labels leave out every token "
    "with that id, real stops included. SafePadCollator put those stops back. To settle it at the "
    "source, end each text on the stop token, tokenize without padding, and mask nothing by id."
)


class SafePadCollator:
    """Pads by position: padding gets label -100, and a real stop token keeps its label.

    It changes neither the tokenizer nor the rows, and it never truncates.

        Trainer(..., data_collator=SafePadCollator(tokenizer))

    Args:
        tokenizer: A tokenizer, or a processor that has one.
        model: Tells the task and the stop ids. An encoder-decoder also gets `decoder_input_ids`.
        task: "causal", "seq2seq", "classification" or "token-classification".
        mlm: True masks tokens at random, as transformers does, with its `mlm_options`.
        padding: True or "longest", "max_length", or False.
        max_length: The width under `padding="max_length"`, and the length that rows were cut to.
        pad_to_multiple_of: Rounds the width up.
        padding_side: "left" or "right"; by default the tokenizer's.
        append_eos: Adds EOS to rows shorter than `max_length` that end on no stop token.
        label_pad_token_id: The label that the loss ignores.
        return_tensors: "pt" or "np".
    """

    def __init__(
        self,
        tokenizer: Any,
        model: Any = None,
        *,
        task: str | None = None,
        mlm: bool | None = None,
        padding: bool | str = True,
        max_length: int | None = None,
        pad_to_multiple_of: int | None = None,
        padding_side: str | None = None,
        append_eos: bool = False,
        label_pad_token_id: int = IGNORE,
        return_tensors: str = "pt",
        **mlm_options: Any,
    ) -> None:
        self.tokenizer = text_tokenizer(tokenizer)
        if self.tokenizer is None:
            raise TypeError(f"tokenizer must be a tokenizer or a processor, not {tokenizer!r:.60}.")
        if model is not None and not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a model, not {model!r:.60}. Give options by name.")
        self._completion_only_loss = mlm_options.pop("completion_only_loss", True)  # TRL 0.x's.
        if unknown := sorted(set(mlm_options) - set(_MLM_OPTIONS)):
            raise TypeError(f"SafePadCollator got unexpected keyword arguments: {unknown}.")
        if mlm_options and mlm is None:
            raise ValueError(
                f"{sorted(mlm_options)} only apply to masked language modelling. "
                "Pass mlm=True, or mlm=False to ignore them."
            )
        self.task = stated_task(task, model, mlm)
        self.mlm = mlm
        self.model: Any = model if self.task == "seq2seq" else None
        self.padding = _STRATEGIES[padding] if isinstance(padding, bool) else padding
        self.max_length = max_length
        self.pad_to_multiple_of = pad_to_multiple_of
        self.padding_side = padding_side
        self.append_eos = append_eos
        self.label_pad_token_id = label_pad_token_id
        self.return_tensors = return_tensors
        self._check_options()
        self._masker = (
            DataCollatorForLanguageModeling(
                self.tokenizer, mlm=True, return_tensors=return_tensors, **mlm_options
            )
            if mlm
            else None
        )
        self._causal_was_stated = task == "causal" or mlm is False
        self._takes_classes = self.task == "classification" or (self.task is None and mlm is None)
        self._processing_class = tokenizer
        self._configured = configured_stops(model)
        self._warned: set[str] = set()
        self._watch = stops.StopWatch()
        self._read_tokenizer()
        for message in pad_warnings(self._tokens):
            self._warn_once(message)
        if self.task == "classification":
            self._require_pad()

    def __call__(self, features: Sequence[Any], return_tensors: str | None = None) -> BatchEncoding:
        tokenizer = self.tokenizer
        # `repair` or a trainer may set these after the collator is made.
        if (
            tokenizer.pad_token,
            tokenizer.eos_token,
            getattr(tokenizer, "chat_template", None),
        ) != self._read_for:
            self._read_tokenizer()
        columns = cols.to_columns(features, self._takes_classes)
        if not self._completion_only_loss:
            columns.pop("completion_mask", None)
        try:
            batch = self._collate(columns)
        except (TypeError, IndexError) as error:
            raise cols.first_bad_value(columns, "input_ids") or error from None
        kind = return_tensors or self.return_tensors
        if self._masker is not None:
            self._mask_at_random(batch, kind)
        if kind == "pt":
            batch = {name: torch.from_numpy(values) for name, values in batch.items()}
        if self.model is not None and "labels" in batch and "decoder_input_ids" not in batch:
            self._add_decoder_inputs(batch, kind)
        return BatchEncoding(batch)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Read the tokenizer again, since an earlier release may have written this pickle."""
        vars(self).update(state)
        self._read_tokenizer()

    def _collate(self, columns: cols.Columns) -> dict[str, Any]:
        tokens = self._tokens
        lengths = cols.lengths_of(columns, "input_ids")
        task = self._task_for(columns, lengths)
        per_token = cols.per_token_columns(
            columns, lengths, labels=task not in ("seq2seq", "classification")
        )
        moved, overridden = trim.strip_padding(columns, per_token, tokens, task == "causal")
        if overridden:
            self._warn_once(_OVERRIDDEN)
        if self.append_eos and task != "seq2seq":
            self._append_stop(columns, "input_ids", per_token, task == "causal")
        if moved or self.append_eos:
            lengths = cols.lengths_of(columns, "input_ids")

        width = self._width(lengths, "input_ids")
        left = (self.padding_side or self.tokenizer.padding_side) == "left"
        batch = {"input_ids": self._pad(columns, "input_ids", width, left)}
        batch["attention_mask"] = arrays.ones_then_zeros(lengths, width, left)
        for name in per_token:
            batch[name] = self._pad(columns, name, width, left)
        if task == "seq2seq" and "labels" in columns:
            self._add_targets(batch, columns)
        for name in columns:
            if name not in batch:
                try:
                    batch[name] = arrays.stack(columns[name])
                except (TypeError, ValueError):
                    raise cols.unstackable(columns, name) from None
        if task == "causal":
            self._finish_causal_labels(batch, lengths, left, "attention_mask" in per_token)
        elif "start_positions" in batch:
            _move_answer_positions(batch, lengths, moved, left)
        return batch

    def _task_for(self, columns: cols.Columns, lengths: list[int]) -> Task:
        task = self.task or guess_task(columns, lengths)
        if task == "classification":
            self._require_pad()
        elif "labels" not in columns and not self.mlm and task in ("causal", "masked"):
            if self._causal_was_stated:
                return "causal"
            if task == "masked" or self._is_encoder:
                raise ValueError(
                    "The rows have no labels, and this is an encoder's tokenizer. Pass mlm=True "
                    "for masked language modelling, mlm=False to predict each next token, or "
                    "task='classification' for rows that need no labels."
                )
        return task

    def _pad(self, columns: cols.Columns, name: str, width: int, left: bool) -> Any:
        filler = (
            self.label_pad_token_id
            if name in ("labels", "shift_labels")
            else self._fillers.get(name)
        )
        try:
            if filler is None:
                return arrays.pad_numbers(columns[name], width, 0, left)
            return arrays.pad_integers(columns[name], width, filler, left)
        except (TypeError, ValueError):
            raise cols.bad_values(columns, name) from None

    def _finish_causal_labels(
        self, batch: dict[str, Any], lengths: list[int], left: bool, holes: bool
    ) -> None:
        ignore, tokens = self.label_pad_token_id, self._tokens
        ids, mask, labels = batch["input_ids"], batch["attention_mask"], batch.get("labels")
        if labels is None:
            batch["labels"] = labels = stops.labels_from_ids(batch, mask.astype(bool), ignore)
        else:
            if ignore != IGNORE:
                labels[labels == IGNORE] = ignore
            if holes:
                labels[mask == 0] = ignore
            ignored, padding = labels == ignore, ids.size - sum(lengths)
            if self.task is None:
                require_labels_are_ids(ids, labels, ignored)
            if tokens.pad_is_stop and trim.restore_stop_labels(batch, ignored, padding, tokens):
                self._warn_once(_OVERRIDDEN)
        if len(batch) > 3:
            for name in (*LOSS_MASKS, "special_tokens_mask", "offset_mapping"):
                batch.pop(name, None)
        if left:  # Padding would be what predicts a padded row's first token.
            width = ids.shape[1]
            padded = [row for row, length in enumerate(lengths) if 0 < length < width]
            labels[padded, [width - lengths[row] for row in padded]] = ignore
        if not self._watch.done:
            self._watch_stops(labels[:, 1:], lengths)

    def _add_targets(self, batch: dict[str, Any], columns: cols.Columns) -> None:
        cols.lengths_of(columns, "labels")
        trim.strip_target_padding(columns, self._tokens, self.label_pad_token_id)
        names = [name for name in cols.TARGET_COLUMNS if name in columns]
        if self.append_eos:
            self._append_stop(columns, "labels", names[1:], True)
        lengths = cols.lengths_of(columns, "labels")
        width = self._width([len(row) for name in names for row in columns[name]], "labels")
        for name in names:
            # Always on the right: a decoder that starts on padding learns the wrong start.
            batch[name] = self._pad(columns, name, width, left=False)
        if not self._watch.done:
            self._watch_stops(batch["labels"], lengths)

    def _add_decoder_inputs(self, batch: dict[str, Any], kind: str) -> None:
        if hasattr(self.model, "prepare_decoder_input_ids_from_labels"):
            labels = torch.as_tensor(batch["labels"])
            labels = labels.masked_fill(labels == self.label_pad_token_id, IGNORE)
            inputs = self.model.prepare_decoder_input_ids_from_labels(labels=labels)
            batch["decoder_input_ids"] = inputs if kind == "pt" else inputs.numpy()

    def _mask_at_random(self, batch: dict[str, Any], kind: str) -> None:
        assert self._masker is not None
        special = batch.pop("special_tokens_mask", None)
        if special is None:
            special = np.isin(batch["input_ids"], self.tokenizer.all_special_ids)
        given = {
            "input_ids": batch["input_ids"],
            "special_tokens_mask": np.where(batch["attention_mask"], special, 1),
        }
        if "offset_mapping" in batch:
            given["offset_mapping"] = batch.pop("offset_mapping")
        rows = zip(*(values.tolist() for values in given.values()), strict=True)
        masked = self._masker([dict(zip(given, row, strict=True)) for row in rows], kind)
        labels = np.asarray(masked["labels"])
        batch["input_ids"] = np.asarray(masked["input_ids"])
        batch["labels"] = np.where(labels == IGNORE, self.label_pad_token_id, labels)

    def _append_stop(
        self, columns: cols.Columns, name: str, alongside: list[str], trained: bool
    ) -> None:
        assert self.max_length is not None
        stops.append_stop(
            columns,
            name,
            alongside,
            self._tokens,
            self.max_length,
            self.label_pad_token_id,
            trained,
        )

    def _width(self, lengths: list[int], name: str) -> int:
        width = max(lengths)
        if self.padding == "do_not_pad":
            if min(lengths) != width:
                raise ValueError(
                    f"Row {lengths.index(min(lengths))} has {min(lengths)} {name!r} and another "
                    f"has {width}, so they cannot be stacked unpadded. Pass padding=True."
                )
            return width
        if self.padding == "max_length":
            limit: int = self.max_length or self.tokenizer.model_max_length
            if width > limit:
                raise ValueError(
                    f"Row {lengths.index(width)} has {width} {name!r}, past max_length={limit}. "
                    "Truncating would cut its stop token: raise max_length, or filter such rows."
                )
            width = limit
        return width + -width % (self.pad_to_multiple_of or 1)

    def _watch_stops(self, labels: arrays.Matrix, lengths: list[int]) -> None:
        if self._watch.none_supervised(labels, lengths, self._tokens):
            self._warn_once(
                f"stop-absent: none of the first {self._watch.rows} rows has a stop token in its "
                "labels, so the model will never learn to stop. End each text on "
                "tokenizer.eos_token, or pass append_eos=True and max_length to SafePadCollator."
            )

    def _read_tokenizer(self) -> None:
        tokenizer = self.tokenizer
        self._read_for = (
            tokenizer.pad_token,
            tokenizer.eos_token,
            getattr(tokenizer, "chat_template", None),
        )
        self._tokens = tokens = Tokens(self._processing_class, self._configured)
        self._is_encoder = tokens.is_encoder
        filler = as_ids([tokens.pad, tokens.eos, 0])[0]
        self._fillers = {
            "input_ids": filler,
            "decoder_input_ids": filler,
            "token_type_ids": getattr(tokenizer, "pad_token_type_id", 0),
            "special_tokens_mask": 1,
            **dict.fromkeys(("attention_mask", "decoder_attention_mask", *LOSS_MASKS), 0),
        }

    def _require_pad(self) -> None:
        if self._tokens.pad is None:
            raise ValueError(
                "A classifier finds the end of a row by its pad id, and this tokenizer has no pad "
                "token. Call safepad.repair(tokenizer, model) first."
            )

    def _check_options(self) -> None:
        for name, allowed in {
            "padding": ("longest", "max_length", "do_not_pad"),
            "padding_side": (None, "left", "right"),
            "return_tensors": ("pt", "np"),
        }.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {allowed}, not {getattr(self, name)!r}.")
        for name in ("max_length", "pad_to_multiple_of"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(self, name)}.")
        if self.max_length is None and self.append_eos:
            raise ValueError(
                "append_eos=True needs max_length, the length that rows were truncated to: a row "
                "that was cut must not teach a stop in mid-sentence."
            )
        unbounded = self.tokenizer.model_max_length > 10**9
        if self.max_length is None and self.padding == "max_length" and unbounded:
            raise ValueError("padding='max_length' needs max_length: the tokenizer states none.")

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, SafePadWarning, stacklevel=3)


def _move_answer_positions(
    batch: dict[str, Any], lengths: list[int], moved: dict[int, int], left: bool
) -> None:
    """An answer's positions count from the start of the row as it was given."""
    width = batch["input_ids"].shape[1]
    shift = [(width - n if left else 0) - moved.get(row, 0) for row, n in enumerate(lengths)]
    for name in ("start_positions", "end_positions"):
        if name in batch:
            batch[name] = np.where(batch[name] < 0, batch[name], (batch[name].T + shift).T)
