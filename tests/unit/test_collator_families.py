"""More multimodal families: the processor's own tensors, and the same loss from a tiny model."""

import kit_media
import pytest
import torch
import transformers as hf
from kit_media import LAYERS, image_processor, text_config

import kit
from safepad import SafePadCollator

pytestmark = pytest.mark.skipif(
    hf.__version__ < "5", reason="these processors take only their own tokenizer class"
)
VISION = {**LAYERS, "image_size": 28, "patch_size": 14}
SIZE = {"size": {"height": 28, "width": 28}}
TEXTS = [text + "</s>" for text in kit.TEXTS[:3]]


def tokenizer_with(**tokens):
    tokenizer = kit.make_tokenizer()
    tokenizer.add_tokens(list(tokens.values()), special_tokens=True)
    for name, token in tokens.items():
        vars(tokenizer)[f"{name}_token"] = token
        vars(tokenizer)[f"{name}_token_id"] = tokenizer.convert_tokens_to_ids(token)
    return tokenizer


def with_images(marker, counts):
    pictures = iter(kit_media.images(sum(counts)))
    return {
        "text": [marker * count + text for count, text in zip(counts, TEXTS, strict=True)],
        "images": [[next(pictures) for _ in range(count)] for count in counts],
    }


def gemma3():
    tokenizer = tokenizer_with(image="<image>", boi="<boi>", eoi="<eoi>")
    processor = hf.Gemma3Processor(image_processor("Gemma3", **SIZE), tokenizer, image_seq_length=4)
    config = hf.Gemma3Config(
        text_config=text_config(tokenizer, head_dim=16),
        vision_config=VISION,
        mm_tokens_per_image=4,
        image_token_index=tokenizer.image_token_id,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
    )
    return processor, hf.Gemma3ForConditionalGeneration(config), with_images("<boi>", (1, 2, 1))


def paligemma():
    pictures = image_processor("Siglip", **SIZE)
    pictures.image_seq_length = 4
    processor = hf.PaliGemmaProcessor(pictures, tokenizer_with(image="<image>"))
    config = hf.PaliGemmaConfig(
        text_config=text_config(processor.tokenizer, head_dim=16),
        vision_config=VISION,
        projection_dim=32,
        image_token_index=processor.image_token_id,
    )
    inputs = {**with_images("<image>", (1, 1, 1)), "suffix": ["red", "dark blue", "green"]}
    return processor, hf.PaliGemmaForConditionalGeneration(config), inputs


def mllama():
    tokenizer = tokenizer_with(image="<image>")
    processor = hf.MllamaProcessor(image_processor("Mllama", **SIZE), tokenizer, chat_template="")
    vision = {"attention_heads": 2, "num_global_layers": 1, "intermediate_layers_indices": [0]}
    config = hf.MllamaConfig(
        # As in the real model, the image token has an input embedding and no output row.
        text_config=text_config(
            tokenizer,
            vocab_size=len(tokenizer) - 1,
            num_hidden_layers=2,
            cross_attention_layers=[1],
        ),
        vision_config={**VISION, **vision, "vision_output_dim": 64},
        image_token_index=tokenizer.image_token_id,
    )
    model = hf.MllamaForConditionalGeneration(config)
    for name, parameter in model.named_parameters():
        if name.endswith("_gate"):  # They start closed, and would hide the images.
            torch.nn.init.ones_(parameter)
    return processor, model, with_images("<image>", (1, 2, 1))


def qwen2_audio():
    tokenizer = tokenizer_with(audio="<audio>", audio_bos="<start>", audio_eos="<end>")
    processor = hf.Qwen2AudioProcessor(hf.WhisperFeatureExtractor(chunk_length=1), tokenizer)
    sizes = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 8}
    config = hf.Qwen2AudioConfig(
        audio_config={**sizes, "num_mel_bins": 80, "max_source_positions": 50},
        text_config=text_config(tokenizer),
        audio_token_index=tokenizer.audio_token_id,
    )
    inputs = {"text": ["<audio>" + text for text in TEXTS], "audio": kit_media.clips(3)}
    return processor, hf.Qwen2AudioForConditionalGeneration(config), inputs


@pytest.mark.parametrize("family", [gemma3, paligemma, mllama, qwen2_audio])
@pytest.mark.parametrize("squeezed", [False, True])
def test_the_batch_is_the_processors_own(family, squeezed):
    hf.set_seed(0)
    processor, model, inputs = family()
    theirs = dict(processor(**inputs, padding=True, return_tensors="pt"))
    ids = theirs["input_ids"]
    placeholder = getattr(model.config, "image_token_id", None) or model.config.audio_token_id
    theirs["labels"] = theirs.get("labels", ids).masked_fill(
        (theirs["attention_mask"] == 0) | (ids == placeholder), -100
    )
    rows = [
        processor(**{name: one[n : n + 1] for name, one in inputs.items()}, return_tensors="pt")
        for n in range(3)
    ]
    if squeezed:
        rows = [{name: one.squeeze(0) for name, one in row.items()} for row in rows]
    ours = SafePadCollator(processor, model)(rows)
    assert {name: one.shape for name, one in ours.items()} == {
        name: one.shape for name, one in theirs.items()
    }
    # Llama 3.2 Vision's processor has ones in parts of the padding of these, which are never read.
    for name in set(theirs) - {"cross_attention_mask", "aspect_ratio_mask"}:
        torch.testing.assert_close(ours[name], theirs[name], check_dtype=False, msg=name)
    torch.testing.assert_close(model.eval()(**ours).loss, model(**theirs).loss)
