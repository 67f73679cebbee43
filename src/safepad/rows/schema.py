"""The columns of rows and batches, and how the rows' values of each become one tensor."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import Enum, auto

#: The label that the loss ignores.
IGNORE = -100
#: Columns that are 1 where a token is in the loss, from which labels can be made.
LOSS_MASKS = ("completion_mask", "assistant_masks")
#: The columns that have the length of the target, where that is not the length of the input.
TARGET_COLUMNS = ("labels", "decoder_input_ids", "decoder_attention_mask")


class ColumnLayout(Enum):
    """How the rows' values of a column become one tensor."""

    #: One value for each token. It is trimmed and padded together with the tokens.
    PER_TOKEN = auto()
    #: One value for each row, always of the same shape. The values are stacked.
    PER_ROW = auto()
    #: One array for each row, such as its audio. Each axis is padded to the batch's largest.
    PADDED = auto()
    #: Any number of images, patches or clips for each row. They are joined along the first axis,
    #: and the other axes are padded.
    CONCATENATED = auto()


@dataclass(frozen=True)
class Column:
    layout: ColumnLayout
    #: How many axes the batch's tensor has, or None if that varies. It tells whether a row's value
    #: still has the batch axis that its processor gave it.
    ndim: int | None = None
    #: Whether a row may lack the column, as a row of text lacks `pixel_values`.
    optional: bool = False
    #: True where no model takes more than `ndim` axes, so a further leading axis of 1 is dropped.
    exact_ndim: bool = False
    #: The second axis counts a video's frames. A frame of padding would have no placeholder.
    counts_frames: bool = False


def _concatenated(ndim: int) -> Column:
    return Column(ColumnLayout.CONCATENATED, ndim, optional=True)


def _padded(ndim: int) -> Column:
    return Column(ColumnLayout.PADDED, ndim, optional=True)


PER_TOKEN_COLUMNS = {
    **dict.fromkeys(
        ("input_ids", "attention_mask", "token_type_ids", "special_tokens_mask", "position_ids"),
        Column(ColumnLayout.PER_TOKEN, 2),
    ),
    **dict.fromkeys((*LOSS_MASKS, *TARGET_COLUMNS), Column(ColumnLayout.PER_TOKEN, 2)),
    **dict.fromkeys(("shift_labels", "offset_mapping", "bbox"), Column(ColumnLayout.PER_TOKEN)),
    "mm_token_type_ids": Column(ColumnLayout.PER_TOKEN, 2, optional=True),
    "cross_attention_mask": Column(ColumnLayout.PER_TOKEN, 4, optional=True),
}

#: A column that the processor says it returns, and that is not listed here.
OTHER_MEDIA = _concatenated(1)
AUDIO_INPUTS = ("input_values", "input_features")
AUDIO_COLUMNS = {
    "input_values": _concatenated(2),
    "input_features": _concatenated(3),
    **dict.fromkeys(
        ("feature_attention_mask", "input_features_mask", "padding_mask"), _concatenated(2)
    ),
}
_MATRIX = replace(_concatenated(2), exact_ndim=True)
MEDIA_COLUMNS = {
    **AUDIO_COLUMNS,
    "pixel_values": _concatenated(4),
    "pixel_values_images": _concatenated(4),
    "pixel_values_videos": replace(_concatenated(5), counts_frames=True),
    "flattened_patches": _concatenated(3),
    "pixel_mask": _concatenated(3),
    "pixel_attention_mask": _padded(4),
    "image_sizes": _concatenated(2),
    "spatial_shapes": _concatenated(2),
    "image_position_ids": _concatenated(3),
    "image_grid_thw": _MATRIX,
    "video_grid_thw": _MATRIX,
    "aspect_ratio_ids": _padded(2),
    "aspect_ratio_mask": _padded(3),
    "second_per_grid_ts": OTHER_MEDIA,
    "batch_num_images": OTHER_MEDIA,
}

#: Model families lay out their pixels in different ways. Each is known by a name that its rows, its
#: `forward` or its config has. Where two names are present, the later entry wins.
FAMILIES = {
    # Idefics and SmolVLM: (rows, tiles, channels, height, width).
    "pixel_attention_mask": {"pixel_values": _padded(5)},
    # Llama 3.2 Vision: (rows, images, tiles, channels, height, width).
    "aspect_ratio_ids": {"pixel_values": _padded(6)},
    # LLaVA-NeXT and LLaVA-OneVision: (images, tiles, channels, height, width).
    "image_grid_pinpoints": {"pixel_values": _concatenated(5)},
    # LFM2-VL and Gemma 4: (images, patches, features).
    "spatial_shapes": {"pixel_values": _concatenated(3), "pixel_attention_mask": _concatenated(2)},
    "image_position_ids": {"pixel_values": _concatenated(3)},
    # Qwen-VL and GLM-4V: (patches, features), with a grid that says where each image ends.
    "image_grid_thw": {"pixel_values": _MATRIX},
    "video_grid_thw": {"pixel_values_videos": _MATRIX},
}


def media_columns(
    names: Collection[str], *, has_text: bool, has_placeholders: bool
) -> dict[str, Column]:
    """The layout of each image, video and audio column, for a model that is known by `names`.

    A model can only tell which row an image belongs to from the placeholders in `input_ids`.
    Without those, each row has exactly one entry in the batch.

    >>> media_columns([], has_text=True, has_placeholders=True)["pixel_values"].layout.name
    'CONCATENATED'
    >>> media_columns([], has_text=True, has_placeholders=False)["pixel_values"].layout.name
    'PER_ROW'
    """
    columns = dict(MEDIA_COLUMNS)
    families = [family for name, family in FAMILIES.items() if name in names]
    if not has_text or not (has_placeholders or families):
        columns = {name: Column(ColumnLayout.PER_ROW, one.ndim) for name, one in columns.items()}
    if not has_text:
        # With no tokens for it to cover, `attention_mask` covers the audio.
        audio = {**AUDIO_COLUMNS, "attention_mask": PER_TOKEN_COLUMNS["attention_mask"]}
        columns |= {name: Column(ColumnLayout.PADDED, one.ndim) for name, one in audio.items()}
    for family in families:
        columns |= family
    return columns
