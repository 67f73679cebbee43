"""Joining the rows' images, videos and audio, as their processor does for a whole batch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from safepad.collate import arrays
from safepad.collate.columns import Arrays, ColumnValues, lengths_of, stack_column
from safepad.collate.modalities import Modalities
from safepad.rows.schema import (
    AUDIO_COLUMNS,
    AUDIO_INPUTS,
    OTHER_MEDIA,
    PER_TOKEN_COLUMNS,
    Column,
    ColumnLayout,
    media_columns,
)

_AS_RETURNED = "Store it as the processor returned it, for one example."
_PASS_BOTH = (
    "If the model takes any number of images in a row, use SafePadCollator(processor, model). "
    "If not, give every row the same shape."
)
Parts = dict[str, list[NDArray[Any]]]


def take_media(columns: ColumnValues, modalities: Modalities, processing_class: Any) -> Arrays:
    """Remove the media from `columns`, and return their tensors.

    The columns that stay lose their batch axis, if the processor gave them one.
    """
    has_text = "input_ids" in columns
    if modalities.names.isdisjoint(columns):
        if has_text and modalities.is_multimodal and 1 in lengths_of(columns, "input_ids"):
            _drop_batch_axis(columns)
        return {}
    names = [name for name in columns if name in modalities.names]
    if not has_text and "attention_mask" in columns:
        names.append("attention_mask")
    media = {name: columns.pop(name) for name in names}
    had_batch_axis = _drop_batch_axis(columns)
    schema = media_columns(
        modalities.families.union(media, columns),
        has_text=has_text,
        # A row that is just as its processor returned it is joined just as its processor would.
        has_placeholders=bool(modalities.placeholders) or had_batch_axis,
    )
    batch, parts = {}, {}
    for name, values in media.items():
        column = schema.get(name, OTHER_MEDIA)
        if column.layout is ColumnLayout.PER_ROW and name in AUDIO_COLUMNS:
            # The model reads text, so this is a column of the user's that only shares the name.
            columns[name] = values
            continue
        given = [_to_array(name, row, value, column) for row, value in enumerate(values)]
        if column.layout is ColumnLayout.PER_ROW:
            batch[name] = stack_column(name, [_one_entry(one, column) for one in given], _PASS_BOTH)
        elif any(one is not None for one in given):
            parts[name] = _with_batch_axis(name, given, column)
    if not has_text and not parts.keys().isdisjoint(AUDIO_INPUTS):
        extractor = getattr(processing_class, "feature_extractor", None)
        return batch | _pad_audio(parts, extractor, modalities.frames)
    return batch | {name: arrays.join(values) for name, values in parts.items()}


def _drop_batch_axis(columns: ColumnValues) -> bool:
    """Replace `[[5, 6]]` by `[5, 6]`, and return whether any row's `input_ids` had that axis."""
    nested = {row for row, ids in enumerate(columns.get("input_ids", ())) if _is_batch_of_one(ids)}
    for name, values in columns.items():
        is_flat = name in PER_TOKEN_COLUMNS and PER_TOKEN_COLUMNS[name].ndim == 2
        for row, value in enumerate(values):
            if (is_flat or row in nested) and _is_batch_of_one(value):
                values[row] = np.asarray(value[0]) if hasattr(value[0], "ndim") else value[0]
    return bool(nested)


def _is_batch_of_one(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 1 and len(value) == 1
    return isinstance(value, list) and len(value) == 1 and np.ndim(value[0]) > 0


def _to_array(name: str, row: int, value: Any, column: Column) -> NDArray[Any] | None:
    """None stands for a row that has no such image or audio."""
    try:
        array = np.asarray([] if value is None else value)
    except ValueError:
        raise ValueError(
            f"Row {row}, column {name!r} holds arrays of several shapes. {_AS_RETURNED}"
        ) from None
    if array.dtype.kind not in "iubf":
        raise ValueError(f"Row {row}, column {name!r} does not hold numbers. {_AS_RETURNED}")
    if array.size == 0:
        if column.optional:
            return None
        raise ValueError(
            f"Row {row} has no {name!r}, and this model needs that in every row. Drop the row, or "
            "use SafePadCollator(processor, model) if the model also takes rows of plain text."
        )
    # Processors give float32, and a model's float32 weights refuse float64.
    return array.astype(np.float32) if array.dtype == np.float64 else array


def _one_entry(array: Any, column: Column) -> Any:
    return array[0] if array.ndim == column.ndim and len(array) == 1 else array


def _with_batch_axis(
    name: str, given: list[NDArray[Any] | None], column: Column
) -> list[NDArray[Any]]:
    """Give each row's array the axes of the batch's tensor, so that they join along the first."""
    present = [array for array in given if array is not None]
    ndim = column.ndim or 1
    if not column.exact_ndim or any(array.ndim > ndim + 1 for array in present):
        ndim = max(ndim, *(array.ndim for array in present))
    parts = []
    for row, array in enumerate(given):
        if array is None:
            if column.layout is ColumnLayout.PADDED:  # The row keeps its place, as padding.
                parts.append(np.zeros((1, *[0] * (ndim - 1)), present[0].dtype))
            continue
        part = array[0] if array.ndim > ndim and len(array) == 1 else array
        part = part.reshape((1,) * (ndim - part.ndim) + part.shape)
        has_many_rows = column.layout is ColumnLayout.PADDED and len(part) != 1
        # A flat vector is what `pixel_values[0]` leaves of a matrix of patches.
        is_one_patch = name.startswith("pixel_values") and array.ndim == 1
        if part.ndim != ndim or has_many_rows or is_one_patch:
            raise ValueError(
                f"Row {row}, column {name!r} has shape {array.shape}, which is not that of one "
                f"example for this model. {_AS_RETURNED}"
            )
        if column.counts_frames and parts and part.shape[1] != parts[0].shape[1]:
            raise ValueError(
                f"Row {row}, column {name!r} has {part.shape[1]} frames, and an earlier row has "
                f"{parts[0].shape[1]}. Sample the same number of frames from every video."
            )
        parts.append(part)
    return parts


def _pad_audio(parts: Parts, extractor: Any, frames: int | None) -> Arrays:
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


def _pad_whisper_features(parts: Parts, name: str, frames: int | None) -> Arrays:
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
