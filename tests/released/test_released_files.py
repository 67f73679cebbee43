"""Files that 0.1.0 (7a3a7de) and 0.2.0 (b802c70) wrote still open. Never write them again."""

import io
import json
import pickle
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import kit_media
import pytest
import transformers as hf
import yaml

import kit
import safepad

WRITTEN = Path(__file__).with_name("written_by_0_1_0")
WRITTEN_LATER = Path(__file__).with_name("written_by_0_2_0")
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


def loaded_twice(name):
    """What the release pickled, and the same after this release has pickled it again."""
    first = pickle.loads((WRITTEN_LATER / f"{name}.pickle").read_bytes())
    return first, pickle.loads(pickle.dumps(first))


@needs_transformers_5
def test_a_pickled_collator_keeps_its_options_and_its_models_stop_ids():
    rows = [
        {"input_ids": [9, 10, 11], "completion_mask": [0, 1, 1]},
        {"input_ids": [12, 13, 14, 15, 6], "completion_mask": [0, 0, 1, 1, 1]},
    ]
    for collator in loaded_twice("text_collator"):
        assert collator(rows)["labels"].tolist() == [
            [9, 10, 11, 1, -100, -100, -100, -100],
            [12, 13, 14, 15, 6, -100, -100, -100],
        ]


@needs_transformers_5
def test_a_pickled_collator_masks_the_tokens_that_its_seed_chose():
    for collator in loaded_twice("mlm_collator"):
        batch = collator([{"input_ids": list(range(10, 18))}, {"input_ids": [20, 21, 22]}])
        assert batch["labels"][batch["labels"] != -100].tolist() == [10, 11, 12, 13, 14, 15, 22]


@needs_transformers_5
def test_a_pickled_collator_knows_its_models_images():
    processor, model = kit_media.llava_next()
    rows = kit_media.vision_rows(processor, kit_media.vision_examples([1, 0, 2]))
    for collator in loaded_twice("vision_collator"):
        batch = collator(rows)
        assert batch["pixel_values"].shape == (3, 9, 3, 28, 28)
        assert model.config.image_token_index in batch["input_ids"]
        assert model.config.image_token_index not in batch["labels"]


@pytest.mark.parametrize("name", ["audit_report", "verify_report", "check_report"])
def test_a_report_opens_whole(name):
    written = json.loads((WRITTEN_LATER / f"{name}.json").read_text("utf-8"))
    findings = written.pop("findings")
    for report in (
        *loaded_twice(name),
        safepad.Report.from_dict({**written, "findings": findings}),
    ):
        now = report.to_dict()
        assert written.items() <= now.items()
        for before, after in zip(findings, now["findings"], strict=True):
            assert before.items() <= after.items()
        assert written["summary"] in str(report)


def test_a_pickled_report_opens_before_safepad_is_imported():
    script = "import pickle, sys; print(len(pickle.load(open(sys.argv[1], 'rb')).samples))"
    command = [sys.executable, "-c", script, WRITTEN_LATER / "verify_report.pickle"]
    assert subprocess.check_output(command, text=True).strip() == "2"


def test_new_pickles_name_only_public_classes(tokenizer, model):
    named = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            named.update([name] if module.startswith("safepad") else [])
            return super().find_class(module, name)

    stored = [
        safepad.SafePadCollator(*kit_media.llava()),
        safepad.SafePadCollator(kit.make_tokenizer("qwen")),
        safepad.audit(tokenizer=kit.make_tokenizer("llama2")),
        safepad.verify(model, tokenizer, prompts=["What"], samples=1, max_new_tokens=2),
    ]
    Noting(io.BytesIO(pickle.dumps(stored))).load()
    assert named == {"SafePadCollator", "Report", "Finding"}
