"""Padding the audio of a speech model as its feature extractor would."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from safepad.collate import arrays
from safepad.collate.columns import Batch
from safepad.rows.schema import AUDIO_INPUTS

Parts = dict[str, list[NDArray[Any]]]


class FeatureExtractor(Protocol):
    model_input_names: list[str]
    padding_side: str
    padding_value: float
    return_attention_mask: bool


def pad_audio(parts: Parts, extractor: FeatureExtractor | None, frames: int | None) -> Batch:
    """Join each column's arrays, which have a batch axis of 1.

    `frames` is the width of the spectrogram, for a model that takes only one width.
    """
    name = next(name for name in AUDIO_INPUTS if name in parts)
    if frames is not None or hasattr(extractor, "nb_max_frames"):
        return _pad_whisper_features(parts, name, frames)
    lengths = [audio.shape[1] for audio in parts[name]]
    if extractor is None and len(set(lengths)) > 1 and "attention_mask" not in parts:
        raise ValueError(
            "The rows' audio differs in length, and only the feature extractor knows whether the "
            "model takes an attention mask. Use SafePadCollator(processor, model)."
        )
    left = extractor is not None and extractor.padding_side == "left"
    value = 0.0 if extractor is None else extractor.padding_value
    batch = {
        column: arrays.join(values, value if column == name else 0, left)
        for column, values in parts.items()
    }
    # Models such as wav2vec2-base were trained with no mask, and give worse results with one.
    if (
        extractor is not None
        and extractor.return_attention_mask
        and "attention_mask" in extractor.model_input_names
    ):
        batch.setdefault("attention_mask", arrays.ones_then_zeros(lengths, max(lengths), left))
    return batch


def _pad_whisper_features(parts: Parts, name: str, frames: int | None) -> Batch:
    """Whisper's features are (1, mel bins, frames), and are padded with silence, which is not 0."""
    width = max(frames or 0, *(features.shape[-1] for features in parts[name]))
    batch = {}
    for column, values in parts.items():
        padded = [_widen(one, width, _silence(one) if column == name else 0) for one in values]
        batch[column] = arrays.join(padded)
    return batch


def _silence(features: NDArray[Any]) -> float:
    """The extractor clips log10 of the power to -10, and to 8 below the clip's loudest value.

    It then adds 4 and divides by 4, which turns those limits into -1.5 and 2.
    """
    return max(-1.5, float(features.max()) - 2)


def _widen(array: NDArray[Any], width: int, value: float) -> NDArray[Any]:
    if array.shape[-1] >= width:
        return array
    amounts = [(0, 0)] * (array.ndim - 1) + [(0, width - array.shape[-1])]
    return np.pad(array, amounts, constant_values=value)
