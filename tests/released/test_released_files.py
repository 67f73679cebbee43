"""Files that 0.1.0 (commit 7a3a7de) wrote still open. Never write them again."""

import json
import pickle
from dataclasses import asdict
from pathlib import Path

import pytest
import transformers as hf
import yaml

import kit
import safepad

WRITTEN = Path(__file__).with_name("written_by_0_1_0")
needs_transformers_5 = pytest.mark.skipif(
    hf.__version__ < "5", reason="it holds a tokenizer that transformers 5 saved"
)


def test_a_json_report():
    written = json.loads((WRITTEN / "report.json").read_text("utf-8"))
    findings = [safepad.Finding(**finding) for finding in written["findings"]]
    report = safepad.Report(findings, written["skipped"], written["summary"], written["coverage"])
    again = report.to_dict()
    for old, new in zip(written.pop("findings"), again["findings"], strict=True):
        assert old.items() <= new.items()
    assert written.items() <= again.items()
    assert "error  stop-masked" in str(report)
    assert "no model was given" in str(report)


@needs_transformers_5
def test_a_folder_written_by_fix(tmp_path):
    folder = WRITTEN / "fixed"
    assert kit.run("check", folder, "--fail-on", "warning")[0] == 0
    assert kit.run("fix", folder, "--out", tmp_path / "again")[0] == 0
    before, after = map(hf.AutoModelForCausalLM.from_pretrained, (folder, tmp_path / "again"))
    assert kit.same_weights(before, after)
    assert set(after.generation_config.eos_token_id) == {1, 6}


@needs_transformers_5
def test_a_pickled_collator():
    collator = pickle.loads((WRITTEN / "collator.pickle").read_bytes())
    assert type(collator) is safepad.SafePadCollator
    for one in (collator, pickle.loads(pickle.dumps(collator))):
        batch = one([{"input_ids": [9, 10, 11]}, {"input_ids": [12, 13, 14, 15, 16, 3]}])
        assert batch["labels"].tolist() == [
            [9, 10, 11, 0, -100, -100, -100, -100],
            [12, 13, 14, 15, 16, 3, -100, -100],
        ]


def test_a_pickled_report():
    report = pickle.loads((WRITTEN / "report.pickle").read_bytes())
    assert (report.to_dict()["measures"], report.complete, report.ok) == ({}, True, False)


def test_a_report_holds_only_plain_values(tokenizer):
    report = safepad.audit(tokenizer=tokenizer)
    assert report.skipped and yaml.safe_load(yaml.safe_dump(asdict(report))) == asdict(report)
    assert "checks (no data was given)" in str(pickle.loads(pickle.dumps(report)))
