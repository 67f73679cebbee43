"""Generation starts and ends as the labels do."""

import pytest
import torch
import transformers as hf
from kit_architectures import tiny

import kit
import safepad
from kit import audit, faults, finding

MISMATCH = {"generation-mismatch": "warning"}
PAIRS = kit.PAIRS[1:4]


def answers(tokenizer):
    pairs = [(tokenizer(q).input_ids, tokenizer(a + "</s>").input_ids[1:]) for q, a in PAIRS]
    return [{"input_ids": q + a, "labels": [-100] * len(q) + a} for q, a in pairs]


def translations(tokenizer, first=()):
    labels = [[*first, *tokenizer(a + "</s>").input_ids[1:]] for _, a in PAIRS]
    return [{**tokenizer(q), "labels": a} for (q, _), a in zip(PAIRS, labels, strict=True)]


def word(tokenizer, text):
    return tokenizer(text).input_ids[-1]


FAULTY = {
    "suppress_tokens": lambda tokenizer: [word(tokenizer, "is")],
    "begin_suppress_tokens": lambda tokenizer: [word(tokenizer, "The")],
    "bad_words_ids": lambda tokenizer: [tokenizer("The").input_ids[1:]],
    "sequence_bias": lambda tokenizer: [[[2], -100.0]],
    "min_new_tokens": lambda tokenizer: 40,
    "min_length": lambda tokenizer: 56,
    "no_repeat_ngram_size": lambda tokenizer: 1,
    "stop_strings": lambda tokenizer: [" is"],
}


@pytest.mark.parametrize("name", FAULTY)
def test_a_setting_is_named_and_its_remedy_works(tokenizer, model, name):
    setattr(model.generation_config, name, FAULTY[name](tokenizer))
    report = audit(tokenizer, model, answers(tokenizer))
    assert faults(report) == MISMATCH
    assert f"{name}=" in finding(report, "generation-mismatch").message
    exec(finding(report, "generation-mismatch").fix, {"model": model})
    assert faults(audit(tokenizer, model, answers(tokenizer))) == {}


def test_settings_that_only_choose_among_tokens_are_sound(tokenizer, model):
    sampling = {"do_sample": True, "temperature": 0.1, "top_k": 1, "repetition_penalty": 1.3}
    limits = {"max_new_tokens": 64, "min_new_tokens": 2, "num_beams": 4, "stop_strings": ["."]}
    vars(model.generation_config).update(sampling, **limits, suppress_tokens=[0, 1])
    for rows in (answers(tokenizer), kit.ended(tokenizer, kit.TEXTS[:3])):
        report = audit(tokenizer, model, rows)
        assert "generation-mismatch" not in [one.code for one in report.findings]
        assert report.skipped == []


def test_generate_is_called_once_where_it_has_no_rule_but_its_stop_ids(
    tokenizer, model, monkeypatch
):
    calls, generate = [], type(model).generate
    monkeypatch.setattr(
        type(model), "generate", lambda *args, **given: calls.append(1) or generate(*args, **given)
    )
    assert (faults(audit(tokenizer, model, answers(tokenizer))), len(calls)) == ({}, 1)
    model.generation_config.eos_token_id = [2, word(tokenizer, "is")]
    found = finding(audit(tokenizer, model, answers(tokenizer)), "generation-mismatch")
    assert found.message.startswith("In 3 of 3 rows")


def test_an_ordinary_token_among_the_stop_ids_and_a_short_limit(tokenizer, model):
    model.generation_config.eos_token_id = [2, word(tokenizer, "is")]
    found = finding(audit(tokenizer, model, answers(tokenizer)), "generation-mismatch")
    assert "it ends after" in found.message and "eos_token_id" in found.fix
    vars(model.generation_config).update(eos_token_id=2, max_new_tokens=3)
    found = finding(audit(tokenizer, model, answers(tokenizer)), "generation-mismatch")
    assert "raise model.generation_config.max_new_tokens" in found.fix
    vars(model.generation_config).update(max_new_tokens=None, max_length=12)
    found = finding(audit(tokenizer, model, answers(tokenizer)), "generation-mismatch")
    assert "raise model.generation_config.max_length" in found.fix


@pytest.mark.parametrize("name", ["forced_bos_token_id", "decoder_start_token_id"])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_an_encoder_decoder_starts_otherwise(tokenizer, name, device):
    model, rows = tiny("bart", "Seq2SeqLM", tokenizer).to(device), translations(tokenizer, [1])
    setattr(model.generation_config, name, 0)
    found = finding(audit(tokenizer, model, rows), "generation-mismatch")
    assert found.severity == "warning" and f"{name}=0" in found.message
    exec(found.fix, {"model": model})
    assert faults(audit(tokenizer, model, rows)) == {}


@pytest.mark.parametrize(("length", "expected"), [(4, MISMATCH), (32, {})])
def test_the_length_to_which_a_run_evaluates(tokenizer, length, expected):
    rows = kit.as_dataset(translations(tokenizer))
    trainer = kit.make_trainer(
        *(tokenizer, tiny("bart", "Seq2SeqLM", tokenizer), rows),
        extra={"eval_dataset": rows, "compute_metrics": lambda _: {}},
        **{"predict_with_generate": True, "eval_strategy": "epoch"},
        generation_max_length=length,
    )
    report = safepad.audit(trainer)
    assert faults(report) == expected
    assert not expected or "generation_max_length" in finding(report, "generation-mismatch").fix


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("trained", "generated", "cause"),
    [
        ({"language": "de", "task": "transcribe"}, {"language": "de"}, None),
        ({"language": "de", "task": "transcribe"}, {"task": "transcribe"}, None),
        ({"language": "de", "task": "transcribe"}, {"language": "fr"}, "language='fr'"),
        ({"language": "de", "task": "translate"}, {"language": "de"}, "<|transcribe|>"),
    ],
)
def test_a_speech_models_prefix(trained, generated, cause):
    name = "openai/whisper-tiny"
    tokenizer = kit.real_tokenizer(name)
    tokenizer.set_prefix_tokens(**trained)
    with torch.device("meta"):
        model = hf.WhisperForConditionalGeneration(hf.AutoConfig.from_pretrained(name))
    model.generation_config = hf.GenerationConfig.from_pretrained(name, forced_decoder_ids=None)
    model.config.forced_decoder_ids = None
    vars(model.generation_config).update(generated)
    rows = [{"labels": tokenizer(kit.TEXTS[0]).input_ids[1:]}] * 2

    def collate(rows):
        labels = torch.tensor([row["labels"] for row in rows])
        return {"input_features": torch.ones(len(rows), 80, 10), "labels": labels}

    report = audit(tokenizer, model, rows, collate)
    assert faults(report) == (MISMATCH if cause else {})
    assert not cause or cause in finding(report, "generation-mismatch").message
    assert not [entry for entry in report.skipped if entry.startswith("generation")]
