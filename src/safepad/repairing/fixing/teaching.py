"""`fix --data`: refitting the stop token's output row, and keeping it only if that is better."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch

from safepad.checks.ties import says_tied
from safepad.model.limits import limits_of
from safepad.model.protocols import Model
from safepad.model.structure import configured_stops, embedding_layers
from safepad.model.tokens import Tokens, as_ids
from safepad.repairing.edits import Change
from safepad.repairing.fixing.adapters import UNTIED
from safepad.repairing.fixing.endings import Answer, answers_in, read_positions
from safepad.repairing.fixing.patching import patch_configs
from safepad.repairing.fixing.stop_row import Chances, fitted_change
from safepad.repairing.fixing.weights import as_saved, read_tensors, write_tensors
from safepad.report.errors import BadInput
from safepad.report.libraries import progress
from safepad.saved.runtimes import stops_once_converted
from safepad.verifying.generating import generate
from safepad.verifying.generations import End

FEWEST_ROWS, MOST_ROWS, _MOST_TOKENS = 16, 512, 500_000
SAMPLES = 16
#: A new row must raise the chance of stopping exactly at the end by this much.
_LEAST_GAIN = 0.1
#: Bounds on the length of sampled answers, over that of the rows' own.
_TOO_SHORT, _TOO_LONG = 0.2, 1.5
#: llama.cpp's converter takes the input embedding for the output layer of these families.
_ALWAYS_TIED = ("gemma", "cohere", "openelm")


@dataclass(frozen=True)
class Stopping:
    """How a model stops on the rows that were kept back."""

    chances: Chances
    #: The share of sampled answers that stop.
    stopped: float
    #: The length of those that stop, over that of the rows' own answers.
    length: float
    #: The share of sampled answers that stop after a punctuation mark.
    punctuated: float

    @property
    def stops(self) -> bool:
        return self.stopped >= 0.9 or (self.stopped >= 0.5 and self.chances.at_end >= 0.1)

    @property
    def is_sound(self) -> bool:
        """A sound model may word its answers so that it would not stop where the rows do."""
        if self.stopped >= 0.9:
            return self.chances.at_end >= 0.1 or _TOO_SHORT <= self.length <= _TOO_LONG
        return self.stopped >= 0.5 and self.chances.at_end >= 0.5

    def flaw_beside(self, before: "Stopping") -> str | None:
        """Why this is no improvement, in words that follow "A refitted row"."""
        if self.stopped and self.length < _TOO_SHORT:
            return "made sampled answers far too short"
        if self.punctuated <= before.punctuated - 0.5:
            return "ended sampled answers in mid-sentence, as rows that were cut would teach"
        gain = self.chances.exact - before.chances.exact
        return None if gain >= _LEAST_GAIN and self.stopped >= before.stopped else "was no better"


@dataclass(frozen=True)
class Refit:
    changes: list[Change]
    fitted_on: int
    kept_back: int
    before: Stopping
    #: With the new row, whether or not it was kept. None for a model that was sound already.
    after: Stopping | None = None

    @property
    def stops(self) -> bool:
        return (self.after if self.changes and self.after else self.before).stops


def usable_answers(rows: Sequence[Mapping[str, Any]], tokens: Tokens, model: Model) -> list[Answer]:
    longest = min(limits_of(model).positions or _MOST_TOKENS, _MOST_TOKENS // FEWEST_ROWS) - 1
    answers = answers_in(rows, tokens, longest)
    if len(answers) < FEWEST_ROWS:
        raise BadInput(
            f"--data needs {FEWEST_ROWS} different rows with an answer that was not cut and fits "
            f"the model, and has {len(answers)} among {len(rows)}. Give its training rows, whole."
        )
    totals = accumulate(len(answer.ids) for answer in answers)
    return answers[: sum(total <= _MOST_TOKENS for total in totals)]


def teach_to_stop(
    folder: Path, model: Model, tokens: Tokens, answers: list[Answer], named: int | None
) -> Refit:
    """`model` was loaded from `folder`, whose files get the new row."""
    stops, kept_back = configured_stops(model), min(max(len(answers) // 5, 4), 64)
    stop, unties = _row_to_fit(model, tokens, answers, named)
    stored = read_tensors(folder)
    input_key, output_key = _keys_of_embeddings(model, stored)
    table = stored[output_key if output_key in stored else input_key]
    if table.dtype.itemsize < 2 or not table.is_floating_point():
        raise ValueError("its output layer is quantized")

    asked = [answers[number % kept_back] for number in range(SAMPLES)]
    positions = read_positions(model, answers, stop, stops)

    def stopping(change: torch.Tensor) -> Stopping:
        change = change.to(positions.hidden)
        chances = positions.chances(change, kept_back)
        return Stopping(chances, *_sample(model, tokens, asked, stop, change))

    old = table[stop].float()
    before = stopping(torch.zeros_like(old))
    refit = Refit([], len(answers) - kept_back, kept_back, before)
    if before.is_sound:
        return refit
    row = (old + fitted_change(positions, kept_back).cpu()).to(table.dtype)
    after = stopping(row.float() - old)  # The row is judged as it will be saved, rounded.
    if after.flaw_beside(before):
        return replace(refit, after=after)
    stays_tied = _is_tied(model) and not unties
    keys = [key for key in (input_key, output_key) if key in stored] if stays_tied else [output_key]
    tensors = {key: stored.get(key, table).clone() for key in keys}
    for tensor in tensors.values():
        tensor[stop] = row
    what = f"row {stop} of {' and '.join(keys)}"
    changes = [Change(what, "as trained", "refitted", tokens.name(stop))]
    if unties:
        note = f"So prompts read as before. The output layer takes {table.nbytes / 1e6:,.1f} MB."
        if model.config.model_type.startswith(_ALWAYS_TIED):
            note += " llama.cpp and Ollama may ignore it in this family, and then will not stop."
        changes.append(replace(UNTIED, note=note))
        tensors |= {} if input_key in stored else {input_key: table.clone()}
    changes += write_tensors(folder, model, tensors)
    patch_configs(folder, changes)
    return replace(refit, changes=changes, after=after)


def _row_to_fit(
    model: Model, tokens: Tokens, answers: list[Answer], named: int | None
) -> tuple[int, bool]:
    """The stop token, and whether the output layer must be parted from the input embedding."""
    stop = as_ids([named, tokens.reply_end])[0]
    if _is_tied(model) and model.config.model_type.startswith(_ALWAYS_TIED):
        # A tied row may change if no prompt holds its token, as none holds Gemma's <eos>.
        read = {tokens.bos, *tokens.template.markers}.union(*(answer.ids for answer in answers))
        free = stops_once_converted(tokens, model.config.model_type) - read
        for token in [stop, *configured_stops(model)]:
            if token in free:
                return token, False
    return stop, _is_tied(model)


def _is_tied(model: Model) -> bool:
    inputs, outputs = embedding_layers(model)
    return inputs.weight is outputs.weight or says_tied(model)


def _keys_of_embeddings(model: Model, stored: Mapping[str, Any]) -> list[str]:
    names = {module: name for name, module in model.named_modules()}
    weights = ({f"{names[layer]}.weight": layer.weight} for layer in embedding_layers(model))
    return [next(iter(as_saved(model, one, stored))) for one in weights]


def _sample(
    model: Model, tokens: Tokens, asked: list[Answer], stop: int, change: torch.Tensor
) -> tuple[float, float, float]:
    """The measures of `Stopping` that come from sampling, with `change` added to the row."""
    prompts = [list(answer.ids[: answer.prompt_length]) for answer in asked]
    lengths = [len(answer.ids) - answer.prompt_length for answer in asked]

    def with_new_row(_: Any, given: Any, output: torch.Tensor) -> None:
        output[..., stop] += (given[0].float() @ change.to(given[0].device)).to(output)

    stops, limit = configured_stops(model), 2 * max(lengths) + 32
    with (
        model.get_output_embeddings().register_forward_hook(with_new_row),
        progress("Sampling answers", len(asked)) as bar,
    ):
        written = generate(
            model, tokens, prompts, stops=stops, max_new_tokens=limit, on_step=bar.update
        )
    stopped = [number for number, one in enumerate(written) if one.end is End.STOPPED]
    length = sum(written[number].length - 1 for number in stopped)
    texts = (written[n].text.removesuffix(written[n].stop_text or "").rstrip() for n in stopped)
    return (
        len(stopped) / len(asked),
        length / max(sum(lengths[number] for number in stopped), 1),
        sum(not text[-1].isalnum() for text in texts if text) / len(asked),
    )
