"""What a processor and a model say about the images and the audio that their rows hold."""

import inspect
from dataclasses import dataclass
from typing import Any

from safepad.model.encoding import id_of, text_tokenizer
from safepad.model.limits import limits_of
from safepad.model.protocols import Model
from safepad.model.structure import is_transformers_model, unwrap
from safepad.model.tokens import as_ids
from safepad.rows.schema import FAMILIES, MEDIA_COLUMNS, PER_TOKEN_COLUMNS

_MEDIA_TOKENS = ("image_token", "video_token", "audio_token")
_PROCESSOR_PARTS = ("image_processor", "video_processor", "feature_extractor")


@dataclass(frozen=True)
class Modalities:
    """Plain data, so that the collator need not hold the model and send it to every worker."""

    #: The image, video and audio columns that rows may hold.
    names: frozenset[str]
    #: Those, and the per-token columns that a row of plain text may lack.
    optional: frozenset[str]
    #: The keys of `FAMILIES` that the model or the processor is known by.
    families: frozenset[str]
    #: The ids that stand in the text for an image, a video or audio.
    placeholders: frozenset[int]
    #: Whether a processor may have made the rows, even those that hold only text.
    is_multimodal: bool
    #: The number of spectrogram frames that the model requires, as Whisper does.
    frames: int | None


def modalities_of(processing_class: Any, model: Model | None) -> Modalities:
    tokenizer, model = text_tokenizer(processing_class), unwrap(model)
    parts = [getattr(processing_class, part, None) for part in _PROCESSOR_PARTS]
    returned = {name for part in parts for name in getattr(part, "model_input_names", ())}
    known_by = returned.union(*map(dir, parts))
    texts = [
        getattr(owner, name, None)
        for owner in (processing_class, tokenizer)
        for name in _MEDIA_TOKENS
    ]
    named = set(as_ids(id_of(tokenizer, str(text)) for text in texts if text is not None))
    # Where the model's config names a token, the config decides whether the model writes it.
    limits = limits_of(model)
    placeholders = limits.media_tokens | (named - limits.placeholders)
    frames = None
    if model is not None and is_transformers_model(model):
        known_by |= {*inspect.signature(model.forward).parameters, *vars(model.config)}
        if model.config.model_type == "whisper":
            frames = 2 * model.config.max_source_positions  # Its convolution has a stride of 2.
    names = frozenset({*MEDIA_COLUMNS, *returned} - set(PER_TOKEN_COLUMNS))
    return Modalities(
        names=names,
        optional=names | {name for name, column in PER_TOKEN_COLUMNS.items() if column.optional},
        families=frozenset(known_by.intersection(FAMILIES)),
        placeholders=placeholders,
        is_multimodal=processing_class is not tokenizer or bool(placeholders),
        frames=frames,
    )
