import sys
import types

import pytest
import transformers as hf

import kit
import safepad
from safepad import show


def shown(capsys, *args, **parts):
    show(*args, **parts)
    return capsys.readouterr().out.splitlines()


def test_the_looks_differ_without_colour(tokenizer, model, capsys):
    rows = [
        {**row, "labels": [-100] * 6 + row["input_ids"][6:]} for row in kit.ended(tokenizer)[:2]
    ]
    assert shown(capsys, kit.make_trainer(tokenizer, model, rows), rows=1) == [
        "trained   ‹ignored›   ⟦trained stop⟧   ⟨ignored stop⟩   ░ padding   ▓ padding in the loss",
        "",
        "row 0: 11 tokens, 5 trained, 2 padding",
        "‹<s> What colour is the apple?› The apple is red. ⟦</s>⟧ ░ ░",
    ]


def test_a_masked_stop_and_trained_padding_stand_out(capsys):
    tokenizer = kit.make_tokenizer(pad_token="</s>")
    parts = {"dataset": kit.ended(tokenizer)[:2], "tokenizer": tokenizer}
    assert shown(capsys, collator=kit.lm_collator(tokenizer), **parts)[3].endswith("‹⟨</s>⟩› ░ ░")
    parts["dataset"] = [{**row, "labels": row["input_ids"]} for row in parts["dataset"]]
    collator = hf.DataCollatorForSeq2Seq(tokenizer, label_pad_token_id=2)
    assert shown(capsys, collator=collator, **parts)[3].endswith("red. ⟦</s>⟧ ▓ ▓")


def test_only_ignored_tokens_are_folded_and_characters_stay_whole(capsys):
    tokenizer = kit.make_tokenizer("gpt2")
    rows = kit.ended(tokenizer, ["What" + "🍌語" * 200 + " red"])
    assert shown(capsys, tokenizer=tokenizer, dataset=rows)[3].count("🍌 語") == 200
    ids = rows[0]["input_ids"]
    labels = [-100] * 701 + ids[701:715] + [-100] * (len(ids) - 716) + ids[-1:]
    line = shown(capsys, tokenizer=tokenizer, dataset=[{"input_ids": ids, "labels": labels}])[3]
    assert line.startswith("‹What 🍌 語 🍌")
    assert line.endswith("語 red› ⟦<|endoftext|>⟧")
    assert "› 🍌 語 🍌 語 ‹" in line
    assert "… 605 more ignored tokens …" in line
    assert "\ufffd" not in line


def test_a_row_that_is_served_otherwise_shows_the_difference(capsys):
    tokenizer = kit.make_tokenizer("qwen")
    text = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>%s\nThe sky."
    rows = kit.ended(tokenizer, [text % "assistant", text % "bot"])
    lines = shown(capsys, tokenizer=tokenizer, dataset=rows)
    assert [line.split()[0] for line in lines if "»" in line] == ["trained", "served"]
    assert "»bot«" in lines[-2] and "»assistant«" in lines[-1]


@pytest.mark.downloads
def test_an_encoder_decoder_shows_both_sides(capsys):
    tokenizer = kit.real_tokenizer(kit.T5)
    trainer = kit.make_trainer(
        tokenizer, kit.make_model(tokenizer, "t5"), kit.seq2seq_rows(tokenizer)
    )
    lines = shown(capsys, trainer, rows=1)
    assert [line.partition(":")[0] for line in lines[2::3]] == ["row 0 input", "row 0 target"]
    assert lines[6].startswith("The apple is red . ⟦</s>⟧ ░")


@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_trl_trainers(tokenizer, model, kind, capsys):
    assert "What colour is the" in shown(capsys, kit.trl_trainer(kind, tokenizer, model))[3]


def test_a_stream_is_not_used_up(tokenizer, model):
    with pytest.raises(ValueError, match="dataset=list"):
        show(kit.make_trainer(tokenizer, model, kit.Stream(kit.ended(tokenizer))))


HOSTILE = "\x1b[2J[bold]x[/bold]<script>\u202e"


def test_text_stays_text_in_a_terminal(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    tokenizer = kit.make_tokenizer("gpt2")
    tokenizer.add_tokens(HOSTILE)
    line = shown(capsys, tokenizer=tokenizer, dataset=kit.ended(tokenizer, [HOSTILE]))[3]
    assert "\x1b[32m\\x1b[2J[bold]x[/bold]<script>\\u202e\x1b[0m" in line


def test_a_notebook_gets_html_in_which_text_stays_text(monkeypatch):
    pages = []
    ipython = types.SimpleNamespace(
        get_ipython=lambda: types.SimpleNamespace(kernel=None),
        display=types.SimpleNamespace(display=lambda data, raw: pages.append(data["text/html"])),
    )
    tokenizer = kit.make_tokenizer("gpt2")
    tokenizer.add_tokens(HOSTILE)
    rows = [dict(tokenizer(text + HOSTILE)) for text in kit.TEXTS]
    pages.append(safepad.audit(tokenizer=tokenizer, dataset=rows)._repr_html_())
    monkeypatch.setitem(sys.modules, "IPython", ipython)
    show(tokenizer=tokenizer, dataset=rows)
    assert len(pages) == 2
    for page in pages:
        assert "&lt;script&gt;" in page
        assert "<script" not in page
