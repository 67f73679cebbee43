"""The speech and vision examples run on the real processors, with tiny models of their configs."""

import runpy
import sys
from pathlib import Path

import pytest
import transformers as hf

EXAMPLES = Path(__file__).parents[2] / "examples"


def tiny_whisper(name):
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    sides = {
        f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()
    }
    return hf.WhisperForConditionalGeneration(
        hf.AutoConfig.from_pretrained(name, d_model=8, **sides)
    )


def tiny_smolvlm(name):
    config = hf.AutoConfig.from_pretrained(name)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config.vision_config.update({**sizes, "num_attention_heads": 1})
    config.text_config.update({**sizes, "num_attention_heads": 1, "num_key_value_heads": 1})
    return hf.Idefics3ForConditionalGeneration(config)


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("example", "name", "make_model"),
    [
        ("speech.py", "openai/whisper-tiny", tiny_whisper),
        ("vision.py", "HuggingFaceTB/SmolVLM-256M-Instruct", tiny_smolvlm),
    ],
)
def test_an_example_trains_with_no_warning(example, name, make_model, tmp_path, monkeypatch):
    model = make_model(name)
    model.generation_config = hf.GenerationConfig.from_pretrained(name)
    model.save_pretrained(tmp_path / "tiny")
    hf.AutoProcessor.from_pretrained(name).save_pretrained(tmp_path / "tiny")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [example, "tiny"])
    names = runpy.run_path(str(EXAMPLES / example), run_name="__main__")
    report = names["callback"].report
    assert [one.code for one in report.findings if one.severity != "info"] == []
    assert "4 rows checked" in report.summary
    assert names["trainer"].state.global_step == 4
