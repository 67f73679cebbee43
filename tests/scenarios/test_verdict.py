"""A report says what it covers, and hides nothing that is not explained."""

import pickle

import datasets
import pytest
import torch
import transformers as hf
from torch.utils.data import DataLoader

import kit
import safepad
from kit import audit, faults, finding
from safepad.read import budget, gather


@pytest.fixture
def masked():
    """The parts of a run whose collator masks the stop token."""
    tokenizer = kit.make_tokenizer(pad_token="</s>")
    rows = kit.as_dataset(kit.ended(tokenizer))
    return tokenizer, kit.make_model(tokenizer), rows, kit.lm_collator(tokenizer)


def labelled(tokenizer):
    return [{**row, "labels": list(row["input_ids"])} for row in kit.ended(tokenizer)]


@pytest.mark.parametrize(
    ("rows", "collator"),
    [([{"odd": 1}] * 8, hf.default_data_collator), ((), None), (kit.Stream([]), None)],
    ids=["an unknown layout", "no rows", "a stream"],
)
def test_a_report_that_read_no_row_is_not_complete(tokenizer, model, rows, collator):
    report = audit(tokenizer, model, rows, collator)
    assert (report.ok, report.complete, report.to_dict()["complete"]) == (True, False, False)
    assert str(report).startswith("safepad: incomplete, because the training set was not read; ")


def test_batches_with_no_rows_do_not_count_as_read(tokenizer, model):
    nothing = dict.fromkeys(["input_ids", "labels"], torch.zeros(0, 4, dtype=torch.long))
    assert not audit(tokenizer, model, kit.ended(tokenizer), lambda _: nothing).complete


def test_the_error_passes_through_the_search_for_a_batch_size_and_pickles(masked):
    options = {"callbacks": [safepad.SafePadCallback()], "auto_find_batch_size": True}
    with pytest.raises(safepad.SafePadError, match="stop-masked") as caught:
        kit.make_trainer(*masked, **options).train()
    copied = pickle.loads(pickle.dumps(caught.value))
    assert (str(copied), copied.report) == (str(caught.value), caught.value.report)


def test_a_report_is_complete_with_rows_read_or_with_no_data_given(tokenizer, model):
    assert audit(tokenizer, model, kit.ended(tokenizer)).complete
    assert safepad.audit(tokenizer=tokenizer, model=model).complete


def test_rows_with_no_tokenizer_are_not_read(tokenizer):
    assert not safepad.audit(dataset=kit.ended(tokenizer)).complete


def test_evaluation_rows_do_not_stand_in_for_the_training_set(tokenizer, model):
    class Broken(hf.Trainer):
        def get_train_dataloader(self):
            raise RuntimeError("only under the launcher")

    rows = kit.as_dataset(kit.ended(tokenizer))
    assert not audit(tokenizer, model, {"train": kit.Stream([]), "test": rows}).complete
    assert not audit(tokenizer, model, {"test": rows}).complete
    extra = {"cls": Broken, "eval_dataset": rows}
    report = safepad.audit(kit.make_trainer(tokenizer, model, rows, extra=extra))
    assert not report.complete and "32 eval rows checked" in report.summary


def test_a_defect_in_safepad_makes_the_report_incomplete(tokenizer, model, monkeypatch):
    monkeypatch.setattr(gather, "scan", None)
    with pytest.warns(safepad.SafePadWarning, match="defect in safepad"):
        report = audit(tokenizer, model, kit.ended(tokenizer))
    assert not report.complete
    assert report.summary.startswith("incomplete, because safepad itself failed; 32 rows checked")


def test_check_exits_3_when_the_audit_throws(tmp_path, monkeypatch):
    monkeypatch.setattr(gather, "limits_of", None)
    assert kit.run("check", kit.save(tmp_path, "plain"))[0] == 3


def test_a_sample_that_missed_what_the_scan_found_claims_only_itself(tokenizer, model, monkeypatch):
    monkeypatch.setattr(budget, "SECONDS", -1)
    rows = labelled(tokenizer)
    rows[9]["labels"][-1] = -100
    assert audit(tokenizer, model, rows).summary.startswith("1 of 32 rows checked")


def test_a_dataloader_brings_its_collator_and_tokenizer(masked):
    tokenizer, model, rows, collator = masked
    loader = DataLoader(rows, 4, shuffle=True, collate_fn=collator)
    assert faults(safepad.audit(model=model, dataset=loader)) == {"stop-masked": "error"}
    healthy = DataLoader(rows, 4, collate_fn=safepad.SafePadCollator(tokenizer))
    report = safepad.audit(model=model, dataset={"valid": loader, "train": healthy})
    assert (finding(report, "stop-masked").split, report.ok) == ("valid", True)


def test_a_loop_may_make_the_labels_of_its_loader(tokenizer, model):
    collator = hf.DataCollatorWithPadding(tokenizer)
    loader = DataLoader(kit.ended(tokenizer), 4, collate_fn=collator)
    report = safepad.audit(model=model, dataset=loader)
    assert faults(report) == {} and any("stop-masked" in entry for entry in report.skipped)
    trainer = kit.make_trainer(tokenizer, model, kit.ended(tokenizer), collator)
    assert faults(safepad.audit(trainer)) == {"no-labels": "error"}


@pytest.mark.parametrize(
    ("names", "trained"),
    [(["test_sft", "train_sft"], "train_sft"), (["validation", "english"], "english")],
)
def test_the_training_split_may_have_another_name(masked, names, trained):
    tokenizer, model, rows, collator = masked
    report = audit(tokenizer, model, datasets.DatasetDict(dict.fromkeys(names, rows)), collator)
    found = finding(report, "stop-masked")
    assert (found.severity, found.split, report.complete) == ("error", trained, True)


def test_a_loader_with_no_dataset_is_read_live(masked):
    class Batches:
        def __init__(self, loader):
            self.loader = loader

        def __iter__(self):
            return iter(self.loader)

    class Own(hf.Trainer):
        def get_train_dataloader(self):
            return Batches(super().get_train_dataloader())

    trainer = kit.make_trainer(*masked, callbacks=[safepad.SafePadCallback()], extra={"cls": Own})
    with pytest.raises(safepad.SafePadError, match="stop-masked"):
        trainer.train()


@pytest.mark.parametrize("count", [32, 2000])
def test_the_summary_names_each_token_that_rows_end_on(count):
    tokenizer = kit.make_tokenizer("qwen")
    rows = [dict(tokenizer(kit.TEXTS[row % 32] + "<|im_end|>")) for row in range(count)]
    unsampled = set(range(9, count)) - set(budget.choose_rows(count, []))
    rows[max(unsampled, default=0)]["input_ids"][-1] = tokenizer.pad_token_id
    report = audit(tokenizer, kit.make_model(tokenizer), rows)
    assert "all end on a supervised '<|im_end|>' or '<|endoftext|>'" in report.summary


def test_a_warning_does_not_hide_an_error(tokenizer, model):
    rows = [{**row, "labels": [*row["labels"][:-1], -100]} for row in labelled(tokenizer)]
    for row in rows[:2]:
        row["labels"] = [20] * len(row["labels"])
    expected = {"stop-masked": "error", "labels-shifted": "warning"}
    assert faults(audit(tokenizer, model, rows)) == expected


def test_a_fault_does_not_hide_one_in_other_rows(tokenizer, model):
    rows = labelled(tokenizer)
    for row in rows[:20]:
        row["labels"][-1] = -100
    for row in rows[20:]:
        for column in row.values():
            column.pop()
    assert faults(audit(tokenizer, model, rows)) == {
        "stop-masked": "error",
        "stop-absent": "warning",
    }


def test_a_fault_in_the_training_set_does_not_hide_one_in_the_evaluation_set(masked):
    tokenizer, model, rows, collator = masked
    unended = kit.as_dataset([dict(tokenizer(text)) for text in kit.TEXTS])
    report = audit(tokenizer, model, {"train": rows, "test": unended}, collator)
    assert finding(report, "stop-absent").split == "test"


def test_splits_that_there_is_no_time_for_are_listed(tokenizer, model, monkeypatch):
    monkeypatch.setattr(gather, "_SECONDS_FOR_SAMPLES", 0)
    report = audit(tokenizer, model, kit.ended(tokenizer))
    assert not report.complete
    assert "stop-masked: the other splits used up the time for sampling (train)" in report.skipped
