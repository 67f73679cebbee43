"""Rows with images give the tensors that their processor gives for the whole batch."""

import copy
import functools
import pickle

import kit_media
import numpy as np
import pytest
import torch
import transformers as hf
from datasets import Dataset
from kit_media import assert_same_values, vision_batch, vision_examples, vision_rows

import kit
import safepad
from safepad import SafePadCollator

FAMILIES = ["llava", "llava_next", "smolvlm", "qwen2_vl"]


@functools.cache
def family(name):
    return getattr(kit_media, name)()


def expected_batch(processor, examples):
    batch = vision_batch(processor, examples)
    image = processor.tokenizer.convert_tokens_to_ids("<image>")
    ignored = (batch["attention_mask"] == 0) | (batch["input_ids"] == image)
    return {**batch, "labels": batch["input_ids"].masked_fill(ignored, -100)}


def through_a_dataset(rows, kind):
    """A dataset stores None where a row lacks a column."""
    names = {name for row in rows for name in row}
    table = {name: [row[name].tolist() if name in row else None for row in rows] for name in names}
    return list(Dataset.from_dict(table).with_format(kind))


def each(change):
    return lambda rows: [{name: change(name, one) for name, one in row.items()} for row in rows]


FORMS = {
    "as returned": lambda rows: rows,
    "squeezed": each(lambda _, one: one.squeeze()),
    "first axis squeezed": each(lambda _, one: one.squeeze(0)),
    "flat text": each(lambda name, one: one[0].tolist() if name == "input_ids" else one),
    "dataset": lambda rows: through_a_dataset(rows, None),
    "dataset of tensors": lambda rows: through_a_dataset(rows, "torch"),
}


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("counts", [(1, 1, 1), (1,), (0, 2, 1, 0)], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_the_tensors_are_the_processors_own(name, counts, form):
    processor, model = family(name)
    examples = vision_examples(counts)
    rows = FORMS[form](vision_rows(processor, examples, return_tensors="pt"))
    for first in (processor, processor.tokenizer):
        assert_same_values(SafePadCollator(first, model)(rows), expected_batch(processor, examples))


@pytest.mark.parametrize("name", FAMILIES[:3])
def test_a_processor_needs_no_model_and_no_return_tensors(name):
    processor, examples = family(name)[0], vision_examples((2, 0, 1))
    rows = vision_rows(processor, examples)
    before = copy.deepcopy(rows)
    collator = pickle.loads(pickle.dumps(SafePadCollator(processor)))
    assert_same_values(collator(rows), expected_batch(processor, examples))
    np.testing.assert_equal(rows, before)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_batchs_loss_is_that_of_its_rows_alone(name):
    processor, model = family(name)
    collator = SafePadCollator(processor, model, pad_to_multiple_of=8)
    rows = vision_rows(processor, vision_examples((1, 0, 2)), return_tensors="pt")
    alone = [collator([row]) for row in rows]
    counts = [int((batch["labels"][:, 1:] != -100).sum()) for batch in alone]
    losses = [model.eval()(**batch).loss.item() for batch in alone]
    expected = np.average(losses, weights=counts)
    assert model(**collator(rows)).loss.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", FAMILIES)
def test_it_trains_with_no_warning(name):
    processor, model = getattr(kit_media, name)()
    rows = vision_rows(processor, vision_examples((1, 2, 0, 1) * 2), return_tensors="pt")
    report, before, after = kit_media.train_with_callback(processor, model, tuple(rows))
    assert kit.faults(report) == {}
    assert "8 rows" in report.summary
    assert after < before


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("Pixtral", {"size": {"longest_edge": 128}}),
        ("Siglip2", {"max_num_patches": 16}),
        ("Idefics2", {"size": {"shortest_edge": 30, "longest_edge": 90}}),
        ("GotOcr2", {"size": {"height": 16, "width": 16}}),
    ],
)
@pytest.mark.parametrize("batch_axis", [True, False])
def test_other_image_processors(name, config, batch_axis):
    pictures = kit_media.image_processor(name, **config)
    processor = kit_media.Processor(
        family("llava")[0].tokenizer, image_processor=pictures, image_token="<image>"
    )
    groups = [[image] if name == "Idefics2" else image for image in kit_media.images(3)]
    expected = pictures(groups, return_tensors="pt")
    expected.pop("num_patches", None)  # The whole processor removes it.
    rows = [pictures([group], return_tensors="pt") for group in groups]
    rows = [{key: row[key] if batch_axis else row[key][0] for key in expected} for row in rows]
    batch = SafePadCollator(processor)([{**row, "input_ids": [7, 2]} for row in rows])
    for key in expected:
        torch.testing.assert_close(batch[key], expected[key], check_dtype=False)


def test_a_cross_attention_mask_is_padded_over_tokens_and_images(tokenizer):
    def row(length, count):
        return {
            "input_ids": [[7] * (length - 1) + [2]],
            "pixel_values": np.ones((1, count, 4, 3, 2, 2)),
            "aspect_ratio_ids": [[1] * count],
            "cross_attention_mask": np.ones((1, length, count, 4), int),
        }

    rows = [row(2, 2), row(3, 1), {"input_ids": [[7, 2]]}]
    batch = SafePadCollator(tokenizer, padding_side="left")(rows)
    assert batch["pixel_values"].shape == (3, 2, 4, 3, 2, 2)
    assert batch["aspect_ratio_ids"].tolist() == [[1, 1], [1, 0], [0, 0]]
    assert batch["cross_attention_mask"][..., 0].tolist() == [
        [[0, 0], [1, 1], [1, 1]],
        [[1, 0], [1, 0], [1, 0]],
        [[0, 0], [0, 0], [0, 0]],
    ]


def test_placeholders_leave_a_rows_own_labels_and_token_types_follow_the_ids():
    processor, model = family("qwen2_vl")
    image = model.config.image_token_id
    pixels = {"pixel_values": np.ones((1, 4, 6)), "image_grid_thw": [[[1, 2, 2]]]}
    rows = [
        {"input_ids": [7, 8, 9, 2], "labels": [-100, 8, 9, 2]},
        {"input_ids": [8, image], "labels": [8, image], "mm_token_type_ids": [0, 1], **pixels},
    ]
    batch = SafePadCollator(processor, model, append_eos=True, max_length=9)(rows)
    assert batch["labels"].tolist() == [[-100, 8, 9, 2], [8, -100, 2, -100]]
    assert batch["mm_token_type_ids"].tolist() == [[0, 0, 0, 0], [0, 1, 0, 0]]
    assert (batch["pixel_values"].shape, batch["image_grid_thw"].shape) == ((4, 6), (1, 3))


def test_a_batch_of_plain_text_has_no_image_columns():
    processor, model = family("smolvlm")
    rows = [
        {"input_ids": [[7, 2]], "pixel_values": empty, "images": raw}
        for empty, raw in [(None, []), ([], kit_media.images(1))]
    ]
    assert set(SafePadCollator(processor, model)(rows)) == {"input_ids", "attention_mask", "labels"}


def test_with_no_placeholders_each_row_keeps_its_own_entry(tokenizer, model):
    """The frames of a video, or a vector that only shares its name with audio features."""
    row = {"input_ids": [7, 2], "pixel_values": np.ones((5, 3, 4, 4)), "input_features": [0.5] * 6}
    batch = SafePadCollator(tokenizer, model)([row, row])
    assert (batch["pixel_values"].shape, batch["input_features"].shape) == ((2, 5, 3, 4, 4), (2, 6))


def test_a_text_models_per_token_column_may_have_the_name_of_an_audio_column(tokenizer, model):
    rows = [{"input_ids": ids, "padding_mask": [1] * len(ids)} for ids in ([7, 2], [2])]
    assert SafePadCollator(tokenizer, model)(rows)["padding_mask"].tolist() == [[1, 1], [1, 0]]


def test_an_image_encoder_with_a_text_decoder(tokenizer):
    encoder = hf.ViTConfig(hidden_size=12, num_hidden_layers=1, image_size=4, patch_size=2)
    decoder = kit.make_model(tokenizer, "gpt2").config
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    config.decoder_start_token_id, config.pad_token_id = 1, 3
    model = hf.VisionEncoderDecoderModel(config)
    rows = [
        {"pixel_values": np.ones((1, 3, 4, 4)), "labels": [1, 7, 8, 2]},
        {"pixel_values": np.ones((3, 4, 4)), "labels": [1, 7, 2, 3, 3]},
    ]
    batch = SafePadCollator(tokenizer, model)(rows)
    assert batch["labels"].tolist() == [[7, 8, 2], [7, 2, -100]]
    assert batch["decoder_input_ids"].tolist() == [[1, 7, 8], [1, 7, 2]]
    assert model(**batch).loss.isfinite()


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("llava", {"text": "a"}, "only \\['text'\\]. Run the processor"),
        (
            "llava",
            {"pixel_values": np.ones((3, 2, 2)), "labels": [7]},
            "processor on the row's text",
        ),
        ("llava", {"input_ids": [7], "pixel_values": [[1.0], [1.0, 2.0]]}, "several shapes"),
        ("llava", {"input_ids": [[7], [8]]}, "nested"),
        ("qwen2_vl", {"input_ids": [7], "pixel_values": np.ones(6)}, r"shape \(6,\)"),
        ("smolvlm", {"input_ids": [7], "pixel_values": np.ones((2, 1, 3, 2, 2))}, "one example"),
    ],
)
def test_bad_rows_name_their_cause(name, row, message):
    with pytest.raises(ValueError, match=message):
        SafePadCollator(*family(name))([row])


def test_with_only_a_tokenizer_uneven_images_ask_for_the_processor(tokenizer):
    rows = [{"input_ids": [7, 2], "pixel_values": np.ones((n, 3, 2, 2))} for n in (1, 2)]
    for batch in (rows, [rows[0], {"input_ids": [7, 2]}]):
        with pytest.raises(ValueError, match=r"Row 1.*SafePadCollator\(processor, model\)"):
            SafePadCollator(tokenizer)(batch)


@pytest.mark.downloads
def test_blip_trains_and_its_saved_folder_stops_at_sep(tmp_path, capsys):
    processor, model = kit_media.blip()
    # In transformers 4.57, Trainer would pass BLIP an argument that its decoder refuses.
    model.accepts_loss_kwargs = False
    pairs = zip(kit_media.images(8), kit_media.transcripts(), strict=True)
    kit_media.train_with_callback(processor, model, [processor(*pair) for pair in pairs])
    assert "will not stop" not in capsys.readouterr().out
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    status, out, _ = kit.run("check", tmp_path, "--fail-on", "warning")
    assert status == 0 and "transformers  '[SEP]' (102)" in out


@pytest.mark.downloads
@pytest.mark.parametrize("names", [["labels"], ["labels", "decoder_input_ids"]])
def test_labels_that_blip_reads_in_its_own_way_are_not_judged(names):
    processor, model = kit_media.blip(hf.BlipForQuestionAnswering)

    def collator(rows):
        batch = processor(kit_media.images(len(rows)), ["what?"] * len(rows), return_tensors="pt")
        answers = processor.tokenizer([row["text"] for row in rows], padding=True)
        return {**batch, **dict.fromkeys(names, torch.tensor(answers["input_ids"]))}

    rows = [{"text": text} for text in kit_media.transcripts()]
    report = safepad.audit(tokenizer=processor, model=model, dataset=rows, collator=collator)
    assert kit.faults(report) == {} and "padding is masked" not in report.summary
    assert any(entry.startswith("pad-in-loss") for entry in report.skipped)


def test_videos_are_joined_and_their_frames_are_never_padded():
    tokenizer = kit.make_tokenizer()
    tokenizer.add_tokens(["<image>", "<video>"], special_tokens=True)
    config = hf.LlavaNextVideoConfig(
        vision_config=hf.CLIPVisionConfig(**kit_media.LAYERS, image_size=28, patch_size=14),
        text_config=hf.LlamaConfig(**kit_media.text_config(tokenizer)),
        image_token_index=len(tokenizer) - 2,
        video_token_index=len(tokenizer) - 1,
        vision_feature_layer=-1,
    )
    model = hf.LlavaNextVideoForConditionalGeneration(config)

    def row(frames):
        (text,) = kit.ended(tokenizer, ["<video>" * frames + "The sky"])
        return {**text, "pixel_values_videos": np.ones((1, frames, 3, 28, 28))}

    collator = safepad.SafePadCollator(tokenizer, model)
    assert model(**collator([row(2), row(2)])).loss.isfinite()
    with pytest.raises(ValueError, match=r"Row 1.*same number of frames"):
        collator([row(2), row(3)])
