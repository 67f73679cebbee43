"""SafePadCollator: its options, and the order of the steps that make a batch."""

import warnings
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from transformers import BatchEncoding, DataCollatorForLanguageModeling

from safepad.collate import arguments, bad_rows, lm_labels, stops, target_labels
from safepad.collate import task as tasks
from safepad.collate.arrays import Matrix
from safepad.collate.columns import Arrays, ColumnValues, lengths_of, stack_column, to_columns
from safepad.collate.media_inputs import take_media
from safepad.collate.modalities import Modalities, modalities_of
from safepad.collate.padder import Padder, pad_values
from safepad.collate.token_inputs import pad_inputs
from safepad.model.encoding import require_tokenizer, text_tokenizer
from safepad.model.limits import limits_of
from safepad.model.protocols import Model, Tokenizer
from safepad.model.structure import configured_stops
from safepad.model.tokens import Tokens
from safepad.report.exceptions import SafePadWarning
from safepad.report.old_pickles import provide
from safepad.rows.schema import IGNORE

# Released pickles hold objects of these classes. `__setstate__` needs only their attributes.
provide(
    SimpleNamespace,
    "safepad.tokens.Tokens",
    "safepad.templates.Template",
    "safepad.model.tokens.Tokens",
    "safepad.model.templates.Template",
    "safepad.collate.modalities.Modalities",
    "safepad.collate.stops.StopWatch",
)

_STRATEGIES = {True: "longest", False: "do_not_pad"}
#: What `_read_tokenizer` works out, and a pickle therefore leaves out.
_FROM_TOKENIZER = ("_read_for", "_tokens", "_is_encoder", "_pad_values", "_placeholders")
_STOPS_RESTORED = (
    "Pad is a stop token here, and the rows' own attention_mask or labels leave out every token "
    "with that id, real stops included. SafePadCollator put those stops back. To fix the rows "
    "themselves, end each text on the stop token, tokenize without padding, and mask nothing by id."
)


class SafePadCollator:
    """Pads by position: padding gets label -100, and a real stop token keeps its label.

    It takes rows of text, of speech, and of text with images. It changes neither the tokenizer nor
    the rows, and it never truncates.

    >>> from tokenizers import Tokenizer, models
    >>> from transformers import PreTrainedTokenizerFast
    >>> words = Tokenizer(models.WordLevel({"</s>": 0, "a": 1, "b": 2}, unk_token="</s>"))
    >>> tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>")
    >>> tokenizer.pad_token = tokenizer.eos_token
    >>> batch = SafePadCollator(tokenizer)([{"input_ids": [1, 2, 0]}, {"input_ids": [1, 0]}])
    >>> batch["labels"].tolist()
    [[1, 2, 0], [1, 0, -100]]

    Args:
        tokenizer: A tokenizer, or the processor of a speech or vision-language model.
        model: Gives the task, the stop ids, the decoder's start token and the image placeholders.
        task: "causal", "seq2seq", "ctc", "classification" or "token-classification".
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
        self.tokenizer: Tokenizer = require_tokenizer(tokenizer)
        if model is not None and not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a model, not {model!r:.60}. Give options by name.")
        # The collator of TRL 0.x takes this option, so code that swaps collators may pass it.
        self._completion_only_loss = mlm_options.pop("completion_only_loss", True)
        arguments.check_mlm_options(mlm_options, mlm)
        self.task = tasks.stated_task(task, model, mlm)
        self.mlm = mlm
        self.model: Model | None = model if self.task == "seq2seq" else None
        self.padding = _STRATEGIES[padding] if isinstance(padding, bool) else padding
        self.max_length = max_length
        self.pad_to_multiple_of = pad_to_multiple_of
        self.padding_side = padding_side
        self.append_eos = append_eos
        self.label_pad_token_id = label_pad_token_id
        if self.task == "ctc" and label_pad_token_id == IGNORE:
            blank = limits_of(model).ignored_label
            self.label_pad_token_id = IGNORE if blank is None else blank
        self.return_tensors = return_tensors
        arguments.check_options(self)
        self._masker = None
        if mlm:
            options = {"mlm": True, "return_tensors": return_tensors, **mlm_options}
            self._masker = DataCollatorForLanguageModeling(text_tokenizer(tokenizer), **options)
        self._causal_was_stated = task == "causal" or mlm is False
        self._takes_classes = self.task == "classification" or (self.task is None and mlm is None)
        self._processing_class = tokenizer
        self._modalities = modalities_of(tokenizer, model)
        self._configured = configured_stops(model, self.tokenizer)
        self._warned: set[str] = set()
        self._watch = stops.StopWatch()
        self._read_tokenizer()
        if message := arguments.pad_warning(self._tokens):
            self._warn_once(message)
        if self.task == "classification":
            tasks.require_pad(self._tokens)

    def __call__(self, features: Sequence[Any], return_tensors: str | None = None) -> BatchEncoding:
        # `repair` or a trainer may change the tokenizer after the collator is made.
        if self._tokenizer_state() != self._read_for:
            self._read_tokenizer()
        modalities, kind = self._modalities, return_tensors or self.return_tensors
        columns = to_columns(features, modalities.optional, self._takes_classes)
        if not self._completion_only_loss:
            columns.pop("completion_mask", None)
        padder = Padder(
            self._tokens,
            self._pad_values,
            self.label_pad_token_id,
            self.padding,
            self.max_length,
            self.pad_to_multiple_of,
            (self.padding_side or self.tokenizer.padding_side) == "left",
            self.append_eos,
        )
        media = take_media(columns, modalities, self._processing_class)
        if "input_ids" in columns:
            try:
                batch = self._collate_text(columns, padder, has_media=bool(media))
            except (TypeError, IndexError) as error:
                raise bad_rows.first_bad_value("input_ids", columns["input_ids"]) or error from None
        elif media.keys() - {"attention_mask"} and not self.mlm:
            batch = self._collate_transcripts(columns, padder)
        else:
            first = features if hasattr(features, "keys") else features[0]
            raise bad_rows.no_inputs(list(first), self._processing_class is not self.tokenizer)
        batch.update(media)
        if self._masker is not None:
            lm_labels.mask_at_random(batch, self._masker, kind, padder)
        if self.model is not None:
            target_labels.add_decoder_inputs(batch, self.model, self.label_pad_token_id)
        encoding = BatchEncoding()
        # The constructor would copy the columns one at a time, which a small batch notices.
        encoding.data = batch
        if kind == "pt":
            encoding.data = {name: torch.from_numpy(array) for name, array in batch.items()}
        return encoding

    def __getstate__(self) -> dict[str, Any]:
        """No internal class is named, so that any of them can move without breaking a pickle."""
        state = {name: value for name, value in vars(self).items() if name not in _FROM_TOKENIZER}
        for name in ("_modalities", "_watch"):
            state[name] = SimpleNamespace(**vars(state[name]))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._watch = stops.StopWatch()
        vars(self._watch).update(vars(state["_watch"]))
        if "_modalities" in state:
            self._modalities = Modalities(**vars(state["_modalities"]))
        else:  # 0.1.0 collated only text.
            self._modalities = modalities_of(self._processing_class, self.model)
        self._read_tokenizer()

    def _collate_text(self, columns: ColumnValues, padder: Padder, has_media: bool) -> Arrays:
        lengths = lengths_of(columns, "input_ids")
        task = tasks.task_of_text(self.task, columns, lengths, self._tokens)
        if "labels" not in columns and not self.mlm:
            # Captioning models such as BLIP and GIT generate with BERT's tokenizer.
            is_causal = self._causal_was_stated or (has_media and self.task == "causal")
            task = tasks.task_without_labels(task, is_causal, self._is_encoder)
        batch, lengths, stops_restored = pad_inputs(columns, lengths, task, padder)
        if task == "seq2seq" and "labels" in columns:
            targets, lengths = target_labels.pad_targets(columns, padder, ends_on_stop=True)
            batch |= targets
            self._watch_stops(batch["labels"], lengths)
        _stack_the_rest(columns, batch)
        if task == "causal":
            placeholders = self._placeholders
            if has_media and not placeholders:
                placeholders = lm_labels.repeated_markers(batch["input_ids"], self._tokens)
            stops_restored |= lm_labels.add_causal_labels(
                batch,
                lengths,
                padder,
                placeholders=placeholders,
                # `pad_inputs` keeps the rows' own mask only if it has zeros between its ones.
                mask_has_holes="attention_mask" in columns,
                task_was_guessed=self.task is None,
            )
            if not self._watch.done:
                self._watch_stops(batch["labels"][:, 1:], lengths)
        if stops_restored:
            self._warn_once(_STOPS_RESTORED)
        return batch

    def _collate_transcripts(self, columns: ColumnValues, padder: Padder) -> Arrays:
        """Collate the labels of rows whose only input is audio or an image."""
        batch: Arrays = {}
        task = tasks.task_without_text(self.task, columns, self.tokenizer)
        if task == "ctc":
            batch, _ = target_labels.pad_targets(columns, padder, ends_on_stop=False)
        elif task == "seq2seq":
            start = tasks.decoder_start(self.model, self.tokenizer)
            batch, lengths = target_labels.pad_targets(
                columns, padder, ends_on_stop=True, decoder_start=start
            )
            self._watch_stops(batch["labels"], lengths)
        _stack_the_rest(columns, batch)
        return batch

    def _watch_stops(self, labels: Matrix, lengths: list[int]) -> None:
        if not self._watch.done and self._watch.none_supervised(labels, lengths, self._tokens):
            self._warn_once(
                f"stop-absent: none of the first {self._watch.rows} rows has a stop token in its "
                "labels, so the model will never learn to stop. End each text on "
                "tokenizer.eos_token, or pass append_eos=True and max_length to SafePadCollator."
            )

    def _tokenizer_state(self) -> tuple[object, ...]:
        tokenizer = self.tokenizer
        template = getattr(self._processing_class, "chat_template", None)
        if template is None and self._processing_class is not tokenizer:
            template = getattr(tokenizer, "chat_template", None)
        return tokenizer.pad_token, tokenizer.eos_token, template

    def _read_tokenizer(self) -> None:
        self._read_for = self._tokenizer_state()
        self._tokens = tokens = Tokens(self._processing_class, self._configured)
        self._is_encoder = tokens.is_encoder
        self._pad_values = pad_values(tokens)
        self._placeholders = sorted(self._modalities.placeholders - tokens.stops)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, SafePadWarning, stacklevel=3)


def stop_watch_of(collator: SafePadCollator) -> stops.StopWatch:
    """What warns that no stop token is trained. It is not part of the collator's public API."""
    return collator._watch


def _stack_the_rest(columns: ColumnValues, batch: Arrays) -> None:
    for name, values in columns.items():
        if name not in batch:
            batch[name] = stack_column(name, values)
