"""Tiny speech and vision runs, and rows with hand-made labels, for the tests of findings."""

import json
import string
import tempfile
from pathlib import Path

import torch
import transformers as hf

import kit

ANSWERS = [answer.strip(" .").lower() for _, answer in kit.PAIRS]
PATCHES = 16


def levels(report):
    return {one.code: one.severity for one in report.findings}


def row_of(tokenizer, *parts):
    """One row from pairs of a text and whether it is trained. No special token is added."""
    ids, labels = [], []
    for text, is_trained in parts:
        part = tokenizer(text, add_special_tokens=False)["input_ids"]
        ids += part
        labels += part if is_trained else [-100] * len(part)
    return {"input_ids": ids, "labels": labels}


def trained_whole(rows):
    return [{"input_ids": ids, "labels": ids} for ids in rows]


def padded_labels(rows, value=-100):
    labels = [torch.tensor(row["labels"]) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=value)


def ctc_tokenizer(letters=string.ascii_lowercase, **ids):
    names = ["<pad>", "<s>", "</s>", "<unk>", "|", *letters]
    path = Path(tempfile.mkdtemp(dir=kit.SCRATCH.name), "vocab.json")
    path.write_text(json.dumps({name: number for number, name in enumerate(names)} | ids))
    return hf.Wav2Vec2CTCTokenizer(str(path))


def ctc_model(tokenizer, **settings):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    convolutions = {"conv_dim": (8,), "conv_stride": (4,), "conv_kernel": (4,)}
    ids = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    config = hf.Wav2Vec2Config(num_hidden_layers=1, **sizes, **convolutions, **ids | settings)
    return hf.Wav2Vec2ForCTC(config)


def ctc_rows(tokenizer, texts=ANSWERS):
    return [{"input_values": [0.5, -0.5] * 200, "labels": tokenizer(t).input_ids} for t in texts]


def collator_of(name, label_pad=-100):
    """Stacks the column `name` and pads the labels, as hand-written speech collators do."""

    def collate(rows):
        features = torch.tensor([row[name] for row in rows])
        return {name: features, "labels": padded_labels(rows, label_pad)}

    return collate


def whisper(positions=64):
    """A tokenizer laid out as Whisper's, whose pad and BOS are its EOS, and a model for it."""
    tokenizer = kit.make_tokenizer("gpt2", pad_token="<|endoftext|>")
    tokenizer.add_tokens("<|startoftranscript|>", special_tokens=True)
    parts = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    config = hf.WhisperConfig(
        vocab_size=len(tokenizer),
        d_model=8,
        num_mel_bins=4,
        max_source_positions=2,
        max_target_positions=positions,
        decoder_start_token_id=len(tokenizer) - 1,
        begin_suppress_tokens=None,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
        **{f"{side}_{name}": parts[name] for side in ("encoder", "decoder") for name in parts},
    )
    return tokenizer, hf.WhisperForConditionalGeneration(config)


def whisper_rows(tokenizer, texts):
    return [{"input_features": [[0.0] * 4] * 4, "labels": tokenizer(t).input_ids} for t in texts]


_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
_VISION |= {"num_hidden_layers": 1, "image_size": 8, "patch_size": 2}


def llava():
    """Each image takes `PATCHES` placeholders."""
    tokenizer = kit.make_tokenizer()
    tokenizer.add_tokens("<image>", special_tokens=True)
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**_VISION),
        text_config=kit.make_model(tokenizer).config,
        image_token_index=len(tokenizer) - 1,
        vision_feature_layer=-1,
    )
    return tokenizer, hf.LlavaForConditionalGeneration(config)


def picture_collator(tokenizer, masks_images=True, **options):
    """Tokenizes each row's text and adds an image, as hand-written vision collators do."""

    def collate(rows):
        texts = [row["text"] + tokenizer.eos_token for row in rows]
        batch = dict(tokenizer(texts, padding=True, return_tensors="pt", **options))
        ids = batch["input_ids"]
        is_image = ids == tokenizer.convert_tokens_to_ids("<image>")
        labels = ids.masked_fill((batch["attention_mask"] == 0) | (is_image & masks_images), -100)
        return {**batch, "labels": labels, "pixel_values": torch.zeros(len(rows), 3, 8, 8)}

    return collate


def captioner(tokenizer, decoder_start):
    """An image encoder with a text decoder, as TrOCR is."""
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 1, "decoder_ffn_dim": 8}
    decoder = hf.TrOCRConfig(vocab_size=len(tokenizer), d_model=8, **sizes)
    encoder = hf.ViTConfig(**_VISION)
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    config.decoder_start_token_id, config.pad_token_id = decoder_start, tokenizer.pad_token_id
    config.eos_token_id = tokenizer.eos_token_id
    return hf.VisionEncoderDecoderModel(config)


def caption_rows(labels):
    return [{"pixel_values": [[[0.0] * 8] * 8] * 3, "labels": one} for one in labels]


def t5(tokenizer):
    """For a tokenizer of the kit, which has to be told to end each text."""
    rows = [
        {
            "input_ids": tokenizer(q + "</s>").input_ids,
            "labels": tokenizer(a + "</s>").input_ids[1:],
        }
        for q, a in kit.PAIRS
    ]
    return kit.make_model(tokenizer, "t5"), rows
