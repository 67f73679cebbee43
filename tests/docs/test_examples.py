import runpy
import sys
from pathlib import Path

import pytest

import kit

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    tokenizer = kit.make_tokenizer("qwen")
    kit.make_model(tokenizer).save_pretrained(tmp_path / "tiny")
    tokenizer.save_pretrained(tmp_path / "tiny")
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    "name",
    [
        "trainer_with_collator.py",
        "sft_with_callback.py",
        "grpo_with_callback.py",
    ],
)
def test_an_example_is_audited_and_monitored(run, name):
    printed = run(name, "tiny")
    assert "safepad: 64 rows checked" in printed
    assert "does this model stop?" in printed


def test_the_plain_loop(run):
    printed = run("plain_loop.py", "tiny")
    assert "safepad: the first 8 rows checked, all end on a supervised" in printed
    assert printed.count("safepad/stop_prob") == 8


def test_the_demo(run):
    printed = run("demo.py", "--model", "tiny", "--steps", "3")
    assert "error  stop-masked" in printed
    assert "stopped the run after 0 steps" in printed
    assert printed.count("generations that stop") == 2
    assert Path("out/demo.png").read_bytes().startswith(b"\x89PNG")


def test_base_model_to_chat(run):
    tokenizer = kit.make_tokenizer("qwen", eos_token="<|endoftext|>", family_stops=None)
    kit.make_model(tokenizer).save_pretrained("base")
    tokenizer.save_pretrained("base")
    printed = run("base_model_to_chat.py", "--model", "base", "--steps", "2", "--repair")
    assert "end of turn: '<|im_end|>' -> '<|endoftext|>'" in printed
    assert printed.count("of 32 stop") == 2
