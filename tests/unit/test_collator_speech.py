"""Rows of audio give the tensors that their feature extractor gives for the whole batch."""

import pickle

import kit_media
import numpy as np
import pytest
import torch
import transformers as hf
from kit_media import RATE, assert_same_values, clips, speech_rows, transcripts

import kit
from safepad import SafePadCollator, SafePadWarning

START, EOS, X = 1, 2, -100


def padded_labels(tokenizer, texts):
    encoded = tokenizer(texts, padding=True, return_tensors="pt")
    return encoded["input_ids"].masked_fill(encoded["attention_mask"] == 0, X)


def without_batch_axis(rows):
    return [
        {name: one if name == "labels" else one[0] for name, one in row.items()} for row in rows
    ]


def as_lists(rows):
    return [{name: np.asarray(one).tolist() for name, one in row.items()} for row in rows]


FORMS = [list, without_batch_axis, as_lists]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("with_mask", [False, True])
def test_whisper_keeps_eos_and_drops_the_start_token(form, with_mask):
    processor, model = kit_media.whisper()
    options = {"return_attention_mask": with_mask}
    rows = form(speech_rows(processor, "</s>", **options))
    audio = processor.feature_extractor(clips(), sampling_rate=RATE, return_tensors="pt", **options)
    labels = padded_labels(processor.tokenizer, [text + "</s>" for text in transcripts()])
    assert (labels[:, 0] == START).all()
    for first in (processor, processor.tokenizer):
        assert_same_values(SafePadCollator(first, model)(rows), {**audio, "labels": labels[:, 1:]})


def test_whispers_short_features_are_padded_with_silence():
    processor, model = kit_media.whisper()
    rows = speech_rows(processor, "</s>", padding="longest", return_attention_mask=True)
    batch = SafePadCollator(processor, model)(rows)
    whole = processor.feature_extractor(
        clips(), sampling_rate=RATE, return_tensors="pt", return_attention_mask=True
    )
    assert batch["attention_mask"].tolist() == whole["attention_mask"].tolist()
    for row, ours, theirs in zip(
        rows, batch["input_features"], whole["input_features"], strict=True
    ):
        end = row["input_features"].shape[-1]
        assert end < ours.shape[-1]
        # The frames around the end of the clip overlap both the sound and the silence.
        away = [*range(end - 2), *range(end + 2, ours.shape[-1])]
        torch.testing.assert_close(ours[:, away], theirs[:, away], atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([START, 7, EOS, EOS, EOS], [7, EOS]),
        ([START, 7, EOS, X, X], [7, EOS]),
        ([[START, 7, EOS]], [7, EOS]),
        ([7, EOS], [7, EOS]),
        ([START, EOS], [EOS]),
    ],
)
def test_each_rows_labels_are_judged_by_themselves(labels, expected):
    processor, model = kit_media.whisper()
    features = np.zeros((80, 100))
    rows = [{"input_features": features, "labels": one} for one in (labels, [START, 8, 9, EOS])]
    batch = SafePadCollator(processor, model)(rows)
    assert batch["labels"].tolist() == [expected + [X] * (3 - len(expected)), [8, 9, EOS]]


def test_labels_stay_aligned_with_a_rows_own_decoder_inputs():
    row = {"labels": [START, 7, EOS], "decoder_input_ids": [9, START, 7]}
    batch = SafePadCollator(*kit_media.whisper())([{**row, "input_features": np.zeros((80, 100))}])
    assert {name: batch[name][0].tolist() for name in row} == row


def test_transcripts_with_no_eos_warn_and_append_eos_cures_them():
    processor, model = kit_media.whisper()
    rows, collator = speech_rows(processor), SafePadCollator(processor, model)
    with pytest.warns(SafePadWarning, match="stop-absent"):
        for _ in range(4):
            collator(rows)
    cured = SafePadCollator(processor, model, append_eos=True, max_length=99)(rows)
    assert_same_values(cured, collator(speech_rows(processor, "</s>")))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "options",
    [{}, {"return_attention_mask": True}, {"padding_side": "left", "padding_value": -7.0}],
    ids=str,
)
def test_ctc_pads_the_audio_and_the_labels(form, options):
    processor, model = kit_media.wav2vec2(do_normalize=False, **options)
    audio = processor.feature_extractor(
        clips(), sampling_rate=RATE, padding=True, return_tensors="pt"
    )
    expected = {**audio, "labels": padded_labels(processor.tokenizer, transcripts())}
    rows = form(speech_rows(processor, return_attention_mask=False))
    for collator in (SafePadCollator(processor, model), SafePadCollator(processor)):
        assert_same_values(pickle.loads(pickle.dumps(collator))(rows), expected)


@pytest.mark.parametrize("name", ["SeamlessM4T", "Speech2Text"])
@pytest.mark.parametrize("with_mask", [False, True])
def test_features_whose_first_axis_is_time(name, with_mask):
    extractor = getattr(hf, f"{name}FeatureExtractor")(padding_value=1.0)
    processor = kit_media.Processor(kit_media.ctc_tokenizer(), feature_extractor=extractor)
    rows = without_batch_axis(speech_rows(processor, return_attention_mask=with_mask))
    audio = [{key: one for key, one in row.items() if key != "labels"} for row in rows]
    batch = SafePadCollator(processor)(rows)
    del batch["labels"]
    assert_same_values(batch, extractor.pad(audio, return_tensors="pt"))


def test_a_ctc_label_is_never_the_blank():
    processor, model = kit_media.wav2vec2()
    rows = [{"input_values": [0.5], "labels": labels} for labels in ([7, 0, 0], [7, 8, X], [])]
    assert SafePadCollator(processor, model)(rows)["labels"].tolist() == [[7, X], [7, 8], [X, X]]


def test_parakeets_loss_leaves_out_the_padding():
    """In transformers 4.57 it ignores its pad id, and not -100."""
    tokenizer = kit_media.ctc_tokenizer()
    encoder = {"hidden_size": 16, "num_hidden_layers": 1, "subsampling_conv_channels": 4}
    config = hf.ParakeetCTCConfig(
        vocab_size=len(tokenizer), pad_token_id=0, encoder_config=encoder, ctc_loss_reduction="sum"
    )
    model = hf.ParakeetForCTC(config).eval()
    features = torch.linspace(-1, 1, 64 * 80).reshape(64, 80)
    audio = {"input_features": features, "attention_mask": [1] * 64}
    rows = [{**audio, "labels": labels} for labels in ([7, 8, 9], [7])]
    collator = SafePadCollator(tokenizer, model)
    alone = sum(model(**collator([row])).loss.item() for row in rows)
    assert model(**collator(rows)).loss.item() == pytest.approx(alone, rel=1e-4)


@pytest.mark.parametrize("labels", [{}, {"label": 3}])
def test_audio_with_a_class_or_with_no_labels(labels):
    rows = [{"input_values": [0.5] * length, **labels} for length in (1, 2)]
    batch = SafePadCollator(kit_media.wav2vec2()[0], return_tensors="np")(rows)
    assert batch.pop("input_values").tolist() == [[0.5, 0], [0.5, 0.5]]
    assert [one.tolist() for one in batch.values()] == [[3, 3]] * len(labels)


@pytest.mark.parametrize(("name", "end"), [("whisper", "</s>"), ("wav2vec2", "")])
def test_it_trains_with_no_warning(name, end):
    processor, model = getattr(kit_media, name)()
    rows = as_lists(speech_rows(processor, end))
    report, before, after = kit_media.train_with_callback(processor, model, rows)
    assert kit.faults(report) == {}
    assert "8 rows" in report.summary
    assert after < before


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"audio": {"array": [0.5]}, "text": "a"}, {}, r"only \['audio', 'text'\]. Run the proc"),
        ({"input_values": np.ones((2, 9)), "labels": [7]}, {}, r"Row 0.*shape \(2, 9\)"),
        ({"input_values": [], "labels": [7]}, {}, "Row 0 has no 'input_values'"),
        ({"input_values": [0.5], "labels": "a b"}, {}, "Row 0, column 'labels' holds text"),
        ({"input_values": [0.5], "input_ids": [7]}, {}, "transcript's ids in 'labels'"),
        ({}, {"append_eos": True, "max_length": 9}, "no stop token"),
    ],
)
def test_bad_rows_name_their_cause(row, options, message):
    with pytest.raises(ValueError, match=message):
        SafePadCollator(*kit_media.wav2vec2(), **options)([row])


def test_what_only_the_processor_or_the_model_knows_is_not_guessed(tokenizer):
    processor, model = kit_media.wav2vec2()
    rows = speech_rows(processor)
    without_model = kit_media.Processor(tokenizer, feature_extractor=processor.feature_extractor)
    for collator in (SafePadCollator(processor.tokenizer, model), SafePadCollator(without_model)):
        with pytest.raises(ValueError, match=r"Use SafePadCollator\(processor, model\)"):
            collator(rows)


@pytest.mark.downloads
def test_whispers_own_processor_needs_no_model():
    processor = hf.AutoProcessor.from_pretrained("openai/whisper-tiny", language="en")
    texts = transcripts(2)
    pairs = zip(clips(2), texts, strict=True)
    rows = [processor(audio=clip, text=text, sampling_rate=RATE) for clip, text in pairs]
    audio = processor(audio=clips(2), sampling_rate=RATE, return_tensors="pt")
    labels = padded_labels(processor.tokenizer, texts)[:, 1:]
    assert (labels == processor.tokenizer.pad_token_id).sum() == 2
    assert_same_values(SafePadCollator(processor)(rows), {**audio, "labels": labels})
