"""`safepad run` around the commands of LLaMA-Factory and ms-swift."""

import pytest
import yaml
from kit_check import report_in, write
from kit_frameworks import SETTINGS, as_options, run, write_model_and_data

import kit


@pytest.fixture
def folder(tmp_path):
    write_model_and_data(tmp_path)
    return tmp_path


def safepad_run(framework, folder, *arguments):
    result = run(framework, ["safepad", "run", "--json", "report.json", *arguments], folder)
    print(result.stdout[-3000:], result.stderr[-3000:])
    return result, report_in((folder / "report.json").read_text("utf-8"))


def test_a_dry_run_of_llamafactory_finds_cut_rows_and_trains_nothing(folder):
    settings = {**SETTINGS["llamafactory"], "cutoff_len": 26}
    write(folder / "sft.yaml", yaml.safe_dump(settings))
    command = ["llamafactory-cli", "train", "sft.yaml"]
    options = ["--dry-run", "--fail-on", "warning"]
    result, report = safepad_run("llamafactory", folder, *options, "--", *command)
    assert (result.returncode, report.coverage[0]["rows"]) == (1, 32)
    assert "stop-truncated" in kit.faults(report)
    assert not list(folder.glob("out/**/*.safetensors"))


def test_a_healthy_run_of_swift_trains_to_its_end(folder):
    command = ["swift", "sft", *as_options(SETTINGS["swift"])]
    result, report = safepad_run("swift", folder, "--repair", "--", *command)
    assert (result.returncode, report.complete, kit.faults(report)) == (0, True, {})
    assert "repair changed nothing" in result.stdout
    assert result.stdout.count("does this model stop?") == 1
