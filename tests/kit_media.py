"""Processors, tiny models and made-up examples for speech and vision. Nothing is downloaded."""

import json
import string
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from PIL import Image

import kit
import safepad

RATE = 16_000
LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def _seeded(cls, config):
    hf.set_seed(0)
    return cls(config)


def clips(count=8):
    """Noise of unequal lengths, from 0.1 s up."""
    rng = np.random.default_rng(0)
    return [rng.normal(0, 0.1, 1600 + 480 * (n % 5)).astype(np.float32) for n in range(count)]


def transcripts(count=8):
    return [answer.strip(" .").lower() for _, answer in kit.PAIRS[:count]]


class Processor:
    """Holds the parts, for pairs of them that no processor class of transformers accepts."""

    def __init__(self, tokenizer, **parts):
        self.tokenizer = tokenizer
        vars(self).update(parts)


def ctc_tokenizer():
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_lowercase]
    path = Path(tempfile.mkdtemp(dir=kit.SCRATCH.name), "vocab.json")
    path.write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    return hf.Wav2Vec2CTCTokenizer(str(path))


def wav2vec2(**extractor_options):
    tokenizer = ctc_tokenizer()
    processor = hf.Wav2Vec2Processor(hf.Wav2Vec2FeatureExtractor(**extractor_options), tokenizer)
    config = hf.Wav2Vec2Config(
        **LAYERS,
        vocab_size=len(tokenizer),
        conv_dim=(8, 8),
        conv_stride=(5, 4),
        conv_kernel=(10, 4),
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        mask_time_prob=0.0,
    )
    return processor, _seeded(hf.Wav2Vec2ForCTC, config)


def whisper():
    """As in Whisper, pad is EOS and the tokenizer writes the decoder's start. Clips last 1 s."""
    tokenizer = kit.make_tokenizer(pad_token="</s>")
    processor = Processor(tokenizer, feature_extractor=hf.WhisperFeatureExtractor(chunk_length=1))
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = hf.WhisperConfig(
        **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()},
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], tokenizer.eos_token_id),
        vocab_size=len(tokenizer),
        d_model=16,
        max_source_positions=50,
        decoder_start_token_id=tokenizer.bos_token_id,
        begin_suppress_tokens=None,
    )
    return processor, _seeded(hf.WhisperForConditionalGeneration, config)


def speech_rows(processor, end="", count=8, **options):
    """Each row's audio is as the feature extractor returns it, with a batch axis."""
    return [
        {
            **processor.feature_extractor(clip, sampling_rate=RATE, **options),
            "labels": processor.tokenizer(text + end)["input_ids"],
        }
        for clip, text in zip(clips(count), transcripts(count), strict=True)
    ]


def images(count):
    rng, sizes = np.random.default_rng(0), [(56, 84), (112, 56), (60, 60)]
    return [
        Image.fromarray(rng.integers(0, 256, (*sizes[n % 3], 3), np.uint8)) for n in range(count)
    ]


def image_processor(family, **options):
    """The one that needs no torchvision."""
    name = f"{family}ImageProcessor"
    return (getattr(hf, f"{name}Pil", None) or getattr(hf, name))(**options)


def _tokenizer_with(*tokens):
    tokenizer = kit.make_tokenizer(pad_token="</s>")
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    return tokenizer


def text_config(tokenizer, **settings):
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    return {**LAYERS, **ids, "num_key_value_heads": 2, "vocab_size": len(tokenizer), **settings}


def _llava_like(family, pictures, **settings):
    tokenizer = _tokenizer_with("<image>")
    processor = getattr(hf, f"{family}Processor")(
        pictures,
        tokenizer,
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    )
    config = getattr(hf, f"{family}Config")(
        vision_config=hf.CLIPVisionConfig(**LAYERS, image_size=28, patch_size=14),
        text_config=hf.LlamaConfig(**text_config(tokenizer)),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        vision_feature_layer=-1,
        **settings,
    )
    return processor, _seeded(getattr(hf, f"{family}ForConditionalGeneration"), config)


def llava():
    """Each image is one entry of `pixel_values`."""
    return _llava_like("Llava", image_processor("CLIP", size=28, crop_size=28))


def llava_next():
    """Each image is one entry, with a number of tiles that depends on its shape."""
    grid = {"image_grid_pinpoints": [[56, 56], [56, 84], [112, 56]]}
    pictures = image_processor("LlavaNext", size={"shortest_edge": 28}, crop_size=28, **grid)
    return _llava_like("LlavaNext", pictures, **grid)


def smolvlm():
    """Each row is one entry, and holds the tiles of all its images. SmolVLM is an Idefics3."""
    places = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = _tokenizer_with("<global-img>", *places)
    sizes = {"size": {"longest_edge": 84}, "max_image_size": {"longest_edge": 28}}
    processor = hf.Idefics3Processor(image_processor("Idefics3", **sizes), tokenizer, 1)
    config = hf.Idefics3Config(
        vision_config={**LAYERS, "image_size": 28, "patch_size": 14},
        text_config=text_config(tokenizer, model_type="llama"),
        image_token_id=processor.image_token_id,
        scale_factor=2,
        pad_token_id=2,
    )
    return processor, _seeded(hf.Idefics3ForConditionalGeneration, config)


class QwenProcessor(Processor):
    """Qwen2VLProcessor needs torchvision for videos. This has its real image processor."""

    def __call__(self, text, images=None, return_tensors=None, **options):
        pixels = self.image_processor(images, return_tensors=return_tensors) if images else {}
        counts = (int(grid.prod()) // 4 for grid in pixels.get("image_grid_thw", ()))
        texts = [
            "".join(
                piece if n == 0 else f"<start>{'<image>' * next(counts)}<end>{piece}"
                for n, piece in enumerate(one.split("<image>"))
            )
            for one in text
        ]
        encoded = self.tokenizer(texts, **options)
        if hf.__version__ >= "5":
            image = self.tokenizer.convert_tokens_to_ids("<image>")
            types = [[int(token == image) for token in ids] for ids in encoded["input_ids"]]
            encoded["mm_token_type_ids"] = types
        return hf.BatchFeature({**encoded, **pixels}, tensor_type=return_tensors)


def qwen2_vl():
    """The patches of all images are one matrix, and a grid says where each image ends."""
    tokenizer = _tokenizer_with("<image>", "<video>", "<start>", "<end>")
    image, video, start, end = range(len(tokenizer) - 4, len(tokenizer))
    rope = {"type": "mrope", "mrope_section": [2, 3, 3]}
    config = hf.Qwen2VLConfig(
        text_config=text_config(tokenizer, rope_scaling=rope),
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2},
        image_token_id=image,
        video_token_id=video,
        vision_start_token_id=start,
        vision_end_token_id=end,
    )
    processor = QwenProcessor(tokenizer, image_processor=image_processor("Qwen2VL"))
    return processor, _seeded(hf.Qwen2VLForConditionalGeneration, config)


def vision_examples(image_counts):
    """A text and its images for each count."""
    pictures = iter(images(sum(image_counts)))
    return [
        ("<image>" * count + text + "</s>", [next(pictures) for _ in range(count)])
        for count, text in zip(image_counts, kit.TEXTS, strict=False)
    ]


def vision_rows(processor, examples, **options):
    return [
        dict(processor(text=[text], images=[pictures] if pictures else None, **options))
        for text, pictures in examples
    ]


def vision_batch(processor, examples):
    """The processor's own batching."""
    pictures = [pictures for _, pictures in examples]
    if not isinstance(processor, hf.Idefics3Processor):
        pictures = [picture for row in pictures for picture in row]
    texts = [text for text, _ in examples]
    return dict(processor(text=texts, images=pictures, padding=True, return_tensors="pt"))


def assert_same_values(ours, theirs):
    assert set(ours) == set(theirs)
    for name, tensor in theirs.items():
        assert ours[name].dtype == (torch.float32 if tensor.is_floating_point() else torch.int64)
        torch.testing.assert_close(ours[name], tensor, check_dtype=False, msg=name)


def train_with_callback(processor, model, rows):
    """Train for some steps, and return the callback's report and the loss before and after."""
    collator, callback = safepad.SafePadCollator(processor, model), safepad.SafePadCallback()
    trainer = kit.make_trainer(
        processor.tokenizer, model, rows, collator, callbacks=[callback], max_steps=4
    )
    before = model.eval()(**collator(rows)).loss.item()
    trainer.train()
    return callback.report, before, model.eval()(**collator(rows)).loss.item()


def blip(cls=hf.BlipForConditionalGeneration):
    """It keeps BLIP's default ids, in which EOS is a word of BERT's that nothing uses."""
    tokenizer = kit.real_tokenizer(kit.BERT, model_input_names=["input_ids", "attention_mask"])
    pictures = image_processor("Blip", size={"height": 28, "width": 28})
    config = hf.BlipConfig(
        text_config={**LAYERS, "encoder_hidden_size": 32},
        vision_config={**LAYERS, "image_size": 28, "patch_size": 14},
    )
    return hf.BlipProcessor(pictures, tokenizer), _seeded(cls, config)
