import copy
import io
import json
import pickle
import sys
from pathlib import Path

import pytest
import transformers as hf

import kit
import safepad
from kit import faults
from safepad import SafePadCallback, SafePadError, SafePadWarning


def masked_run(callback, container=list, **settings):
    """The common recipe: pad is EOS, and the collator masks by id."""
    tokenizer = kit.make_tokenizer(pad_token="</s>")
    rows, collator = container(kit.ended(tokenizer) * 8), kit.lm_collator(tokenizer)
    model = kit.make_model(tokenizer)
    return kit.make_trainer(tokenizer, model, rows, collator, callbacks=[callback], **settings)


def our_lines(capsys):
    return [line for line in capsys.readouterr().out.splitlines() if line.startswith("safepad")]


def test_a_healthy_run_prints_one_line(tokenizer, model, capsys):
    callback = SafePadCallback(monitor=False)
    trainer = kit.make_trainer(tokenizer, model, kit.ended(tokenizer), callbacks=[callback])
    assert callback.report is None
    trainer.train()
    assert our_lines(capsys) == [
        "safepad: 32 rows checked, all end on a supervised '</s>'; padding is masked."
    ]
    assert callback.report.ok
    assert not kit.logged(trainer, "safepad/stop_prob")


@pytest.mark.parametrize("container", [list, tuple, kit.Stream])
def test_an_error_stops_the_run_before_any_weight_changes(container, capsys):
    trainer = masked_run(SafePadCallback(), container, gradient_accumulation_steps=2)
    before = copy.deepcopy(trainer.model)
    with pytest.raises(SafePadError, match="stop-masked") as caught:
        trainer.train()
    assert faults(caught.value.report) == {"stop-masked": "error"}
    assert kit.same_weights(trainer.model, before)
    assert len(our_lines(capsys)) == 1
    assert pickle.loads(pickle.dumps(caught.value)).report == caught.value.report


def test_a_finding_reads_like_this():
    report = safepad.audit(masked_run(SafePadCallback()))
    assert f"{report}\n" == Path(__file__).with_name("stop_masked.txt").read_text("utf-8")
    as_json = json.loads(json.dumps(report.to_dict()))
    assert (as_json["schema"], as_json["findings"][0]["code"]) == (1, "stop-masked")


def test_fail_on_none_warns_once_and_goes_on():
    trainer = masked_run(SafePadCallback(fail_on=None))
    with pytest.warns(SafePadWarning, match="stop-masked") as caught:
        trainer.train()
    assert sum(one.category is SafePadWarning for one in caught) == 1
    assert trainer.state.global_step == 3


def test_fail_on_warning(tokenizer, model):
    rows, callback = [dict(tokenizer(t)) for t in kit.TEXTS], SafePadCallback(fail_on="warning")
    with pytest.raises(SafePadError, match="stop-absent"):
        kit.make_trainer(tokenizer, model, rows, callbacks=[callback]).train()


def test_an_ignored_finding_does_not_come_back_as_its_consequence():
    callback = SafePadCallback(ignore=["stop-masked"])
    masked_run(callback).train()
    assert callback.report.findings == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ignore": ["stop-maskd"]}, "Unknown finding code 'stop-maskd'"),
        ({"fail_on": "info"}, "fail_on must be"),
        ({"prompts": [3]}, r"prompts\[0\] is 3"),
        ({"prompts": ["a"], "monitor": False}, "monitor=True"),
        ({"tokenizer": "gpt2"}, "must be a tokenizer"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        SafePadCallback(**options)


def test_a_resumed_run_is_never_stopped():
    first = masked_run(hf.TrainerCallback(), save_strategy="steps", save_steps=2)
    first.train()
    callback = SafePadCallback()
    with pytest.warns(SafePadWarning, match="stop-masked"):
        masked_run(callback).train(f"{first.args.output_dir}/checkpoint-2")
    assert not callback.report.ok


@pytest.mark.parametrize("container", [list, tuple])
def test_the_tokenizer_is_found_on_the_collator(container):
    with pytest.raises(SafePadError):
        masked_run(SafePadCallback(), container, extra={"processing_class": None}).train()


def test_with_no_tokenizer_it_says_that_nothing_was_checked(tokenizer, model, capsys):
    rows = [{"input_ids": [1, 9, 2], "labels": [1, 9, 2]}] * 8
    callback, extra = SafePadCallback(), {"processing_class": None}
    collator = hf.default_data_collator
    kit.make_trainer(tokenizer, model, rows, collator, callbacks=[callback], extra=extra).train()
    assert "no tokenizer was found" in our_lines(capsys)[0]


def test_it_can_be_added_after_construction():
    trainer = masked_run(hf.TrainerCallback())
    trainer.add_callback(SafePadCallback)
    with pytest.raises(SafePadError):
        trainer.train()


def test_a_stream_is_reported_as_far_as_it_was_read(tokenizer, model, capsys):
    callback, rows = SafePadCallback(monitor=False), kit.Stream(kit.ended(tokenizer))
    kit.make_trainer(tokenizer, model, rows, callbacks=[callback]).train()
    (line,) = our_lines(capsys)
    assert line.startswith("safepad: the first 4 rows checked, all end on a supervised '</s>'")
    assert callback.report.coverage == [
        {"split": "train", "rows": None, "scanned": 0, "sampled": 12}
    ]


def test_a_stream_is_stopped_before_the_forward_pass_that_would_crash(tokenizer, model):
    rows = kit.Stream([{"input_ids": [1, 9999, 2]}] * 12)
    with pytest.raises(SafePadError, match="id-out-of-range"):
        kit.make_trainer(tokenizer, model, rows, callbacks=[SafePadCallback()]).train()


def test_a_fault_later_in_a_stream_joins_the_report(tokenizer, model):
    rows = [{**row, "labels": row["input_ids"]} for row in kit.ended(tokenizer)]
    rows[9]["labels"] = [*rows[9]["labels"][:-1], -100]
    callback = SafePadCallback()
    with pytest.warns(SafePadWarning, match="stop-masked"):
        kit.make_trainer(tokenizer, model, kit.Stream(rows), callbacks=[callback]).train()
    assert kit.finding(callback.report, "stop-masked").rows == [9]


def test_audit_leaves_a_stream_unread(tokenizer, model):
    rows = kit.Stream(kit.ended(tokenizer))
    report = safepad.audit(kit.make_trainer(tokenizer, model, rows))
    assert "stop-masked: a stream is never read ahead of the run (train)" in report.skipped
    assert len(list(rows)) == 32


def test_an_unknown_layout_is_listed(tokenizer, model):
    report = kit.audit(tokenizer, model, kit.ended(tokenizer), lambda rows: {"tokens": rows})
    assert report.findings == []
    assert "layout that safepad does not know" in str(report)


def test_offloaded_weights_are_not_probed(tokenizer, model):
    collator = safepad.SafePadCollator(tokenizer, padding_side="left")
    report = kit.audit(tokenizer, model.to("meta"), kit.ended(tokenizer), collator)
    assert [entry.partition(":")[0] for entry in report.skipped] == [
        "attention-leak",
        "padding-leaks",
        "token-untrained",
    ]


def test_a_narrow_encoding_does_not_hide_the_finding(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    with pytest.raises(SafePadError):
        masked_run(SafePadCallback()).train()
    assert b"stop-masked" in sys.stdout.buffer.getvalue()


@pytest.mark.parametrize(
    "given", ["tokenizer", "tokenizer model", "tokenizer dataset", "dataset collator"]
)
def test_audit_takes_any_parts(tokenizer, model, given):
    parts = {"tokenizer": tokenizer, "model": model, "collator": kit.lm_collator(tokenizer)}
    parts["dataset"] = [dict(tokenizer(text)) for text in kit.TEXTS]
    report = safepad.audit(**{name: parts[name] for name in given.split()})
    assert faults(report) == ({"stop-absent": "warning"} if "dataset" in given else {})
    assert report.skipped


def test_after_an_interrupt_the_callback_pickles_and_the_trainer_is_as_it_was(tokenizer, model):
    def interrupt(*_):
        raise KeyboardInterrupt

    callback = SafePadCallback()
    trainer = kit.make_trainer(tokenizer, model, kit.ended(tokenizer), callbacks=[callback])
    hook = model.lm_head.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    hook.remove()
    assert pickle.loads(pickle.dumps(callback)).report == callback.report
    assert "training_step" not in vars(trainer)
    trainer.train()
    assert len(kit.logged(trainer, "safepad/stop_prob")) == 3
