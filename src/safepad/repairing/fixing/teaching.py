"""`fix --data`: refitting the stop token's output row, and keeping it only if that is better."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from safepad.model.limits import limits_of
from safepad.model.observing import random_state_kept
from safepad.model.protocols import Model
from safepad.model.structure import configured_stops, embedding_layers
from safepad.model.tokens import Tokens, as_ids
from safepad.repairing.change import Change
from safepad.repairing.fixing.adapters import UNTIED
from safepad.repairing.fixing.endings import Answer, answers_in, read_positions
from safepad.repairing.fixing.patching import patch_configs
from safepad.repairing.fixing.stop_row import Chances, fitted_change
from safepad.repairing.fixing.weights import as_saved, read_tensors, write_tensors
from safepad.report.errors import BadInput
from safepad.report.progress import progress

FEWEST_ROWS, MOST_ROWS, _MOST_TOKENS = 16, 512, 500_000
_SAMPLES, _TEMPERATURE = 16, 0.7
#: A new row must raise the chance of stopping exactly at the end by this much.
_LEAST_GAIN = 0.1
#: llama.cpp's converter takes the input embedding for the output layer of these families.
_ALWAYS_TIED = ("gemma", "cohere")


@dataclass(frozen=True)
class Stopping:
    """How a model stops on the rows that were kept back."""

    chances: Chances
    #: The share of sampled answers that stop.
    stopped: float
    #: Their mean length, over that of the rows' own answers.
    length: float

    @property
    def cuts_short(self) -> bool:
        return self.length < 0.2

    @property
    def stops(self) -> bool:
        return self.stopped >= 0.5 and self.chances.at_end >= 0.1

    @property
    def is_sound(self) -> bool:
        return self.stops and (self.chances.at_end >= 0.5 or self.stopped >= 0.9)

    def beats(self, other: "Stopping") -> bool:
        gain = self.chances.exact - other.chances.exact
        return gain >= _LEAST_GAIN and self.stopped >= other.stopped and not self.cuts_short


@dataclass(frozen=True)
class Lesson:
    changes: list[Change]
    fitted_on: int
    kept_back: int
    samples: int
    before: Stopping
    #: With the new row, whether or not it was kept. None for a model that was sound already.
    after: Stopping | None = None

    @property
    def stops(self) -> bool:
        return (self.after if self.changes and self.after else self.before).stops


def usable_answers(rows: Sequence[Mapping[str, Any]], tokens: Tokens, model: Model) -> list[Answer]:
    limits = limits_of(model)
    answers = answers_in(rows, tokens, (limits.positions or _MOST_TOKENS // FEWEST_ROWS) - 1)
    answers = [one for one in answers if 0 <= min(one.ids) <= max(one.ids) < tokens.size]
    if len(answers) < FEWEST_ROWS:
        raise BadInput(
            f"--data needs {FEWEST_ROWS} different rows with a whole answer that fits the model, "
            f"and has {len(answers)} among {len(rows)}. Give the rows that it was trained on."
        )
    totals = accumulate(len(answer.ids) for answer in answers)
    return answers[: sum(total <= _MOST_TOKENS for total in totals)]


def teach_to_stop(
    folder: Path, model: Model, tokens: Tokens, answers: list[Answer], named: int | None
) -> Lesson:
    """`model` was loaded from `folder`, whose files get the new row."""
    stops, kept_back = configured_stops(model), min(max(len(answers) // 5, 4), 64)
    stop, unties = _row_to_fit(model, tokens, answers, named)
    stored = read_tensors(folder)
    input_key, output_key = _keys_of_embeddings(model, stored)
    table = stored[output_key if output_key in stored else input_key]
    if table.dtype.itemsize < 2 or not table.is_floating_point():
        raise ValueError("its output layer is quantized")

    asked = [answers[number % kept_back] for number in range(_SAMPLES)]
    positions = read_positions(model, answers, stop, stops)

    def stopping(change: torch.Tensor) -> Stopping:
        change = change.to(positions.hidden)
        return Stopping(positions.chances(change, kept_back), *_sample(model, asked, stop, change))

    old = table[stop].float()
    before = stopping(torch.zeros_like(old))
    lesson = Lesson([], len(answers) - kept_back, kept_back, _SAMPLES, before)
    if before.is_sound:
        return lesson
    row = (old + fitted_change(positions, kept_back).cpu()).to(table.dtype)
    after = stopping(row.float() - old)  # The row is judged as it will be saved, rounded.
    if not after.beats(before):
        return replace(lesson, after=after)
    new = table.clone()
    new[stop] = row
    changes = [Change(f"row {stop} of {output_key}", "as trained", "refitted", tokens.name(stop))]
    tensors = {output_key: new}
    if unties:
        note = f"So prompts read as before. The output layer takes {new.nbytes / 1e6:,.1f} MB."
        changes.append(replace(UNTIED, note=note))
        tensors |= {} if input_key in stored else {input_key: table.clone()}
    elif _is_tied(model):
        tensors = {key: new.clone() for key in (input_key, output_key) if key in stored}
        changes = [replace(changes[0], what=f"row {stop} of {' and '.join(tensors)}")]
    changes += write_tensors(folder, model, tensors)
    patch_configs(folder, changes)
    return replace(lesson, changes=changes, after=after)


def _row_to_fit(
    model: Model, tokens: Tokens, answers: list[Answer], named: int | None
) -> tuple[int, bool]:
    """The stop token, and whether the output layer must be parted from the input embedding."""
    stop = as_ids([named, tokens.reply_end])[0]
    if _is_tied(model) and model.config.model_type.startswith(_ALWAYS_TIED):
        # A tied row may change if no prompt holds its token, as none holds Gemma's <eos>.
        read = {tokens.bos, *tokens.template.markers}.union(*(answer.ids for answer in answers))
        for token in [stop, *configured_stops(model)]:
            if token not in read:
                return token, False
    return stop, _is_tied(model)


def _is_tied(model: Model) -> bool:
    inputs, outputs = embedding_layers(model)
    return inputs.weight is outputs.weight


def _keys_of_embeddings(model: Model, stored: Mapping[str, Any]) -> list[str]:
    names = {module: name for name, module in model.named_modules()}
    weights = ({f"{names[layer]}.weight": layer.weight} for layer in embedding_layers(model))
    return [next(iter(as_saved(model, one, stored))) for one in weights]


def _sample(
    model: Model, asked: list[Answer], stop: int, change: torch.Tensor
) -> tuple[float, float]:
    """The share of answers that stop, and their relative length, with `change` added to the row."""
    stops = configured_stops(model)
    prompts = [torch.tensor(answer.ids[: answer.prompt_length]).flip(0) for answer in asked]
    ids = pad_sequence(prompts, batch_first=True).flip(1).to(model.device)
    mask = pad_sequence([torch.ones_like(one) for one in prompts], batch_first=True).flip(1)
    lengths = [len(answer.ids) - answer.prompt_length for answer in asked]
    room = (limits_of(model).positions or _MOST_TOKENS) - ids.shape[1]
    limit = min(2 * max(lengths) + 32, room)

    def with_new_row(_: Any, given: Any, output: torch.Tensor) -> None:
        output[..., stop] += (given[0].float() @ change.to(given[0].device)).to(output)
        bar.update()

    # The model's own settings, such as a forced last token, would blur what the row does.
    model.generation_config = GenerationConfig.from_dict(
        {"eos_token_id": stops, "pad_token_id": stops[0]}
    )
    with (
        model.get_output_embeddings().register_forward_hook(with_new_row),
        random_state_kept(model.device),
        progress("Sampling answers", limit) as bar,
    ):
        bar.unit = " tokens"
        torch.manual_seed(0)
        written = model.generate(
            input_ids=ids,
            attention_mask=mask.to(ids.device),
            do_sample=True,
            temperature=_TEMPERATURE,
            max_new_tokens=limit,
        )
    has_stopped = torch.isin(written[:, ids.shape[1] :].cpu(), torch.tensor(stops)).cumsum(1) > 0
    return float(has_stopped[:, -1].float().mean()), int((~has_stopped).sum()) / sum(lengths)
