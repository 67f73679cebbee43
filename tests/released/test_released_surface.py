"""What 0.1.0 offered to programs. Additions pass these tests; removals and renames do not."""

import inspect
import json
import pickle
from importlib.metadata import entry_points

import pytest
import typer

import kit
import safepad

REQUIRED = inspect.Parameter.empty
#: For each name, its positional parameters in order, then its keyword-only ones.
SIGNATURES = {
    "SafePadCallback": (
        {"tokenizer": None},
        {"fail_on": "error", "ignore": (), "monitor": True, "prompts": None},
    ),
    "SafePadCollator": (
        {"tokenizer": REQUIRED, "model": None},
        {
            **dict.fromkeys(["task", "mlm", "max_length", "pad_to_multiple_of", "padding_side"]),
            **{"padding": True, "append_eos": False},
            **{"label_pad_token_id": -100, "return_tensors": "pt"},
        },
    ),
    "SafePadError": ({"report": REQUIRED}, {}),
    "audit": (
        {"trainer": None},
        {**dict.fromkeys(["tokenizer", "model", "dataset", "collator"]), "ignore": ()},
    ),
    "repair": ({"tokenizer": REQUIRED, "model": None}, {"dry_run": False}),
    "show": (
        {"trainer": None, "rows": 3},
        dict.fromkeys(["tokenizer", "model", "dataset", "collator"]),
    ),
}
CODES = """pad-missing pad-not-in-vocab pad-is-unk eos-missing stop-masked stop-absent
    stop-truncated stop-not-configured pad-in-loss no-labels mask-lost labels-shifted
    attention-mismatch special-doubled bos-missing padding-side id-out-of-range too-long
    tokenizer-mismatch pooling-pad-mismatch padding-leaks token-untrained rows-unreadable unk-heavy
    fragmented raw-conversation not-stopping not-learning"""
FLAGS = {
    "check": "--data --max-length --text-column --json --html --fail-on --ignore "
    "--trust-remote-code",
    "show": "--data --rows --max-length --text-column --trust-remote-code",
    "fix": "--out --dry-run --trust-remote-code",
    "explain": "",
}


def masked_report():
    tokenizer = kit.make_tokenizer(pad_token="</s>")
    return kit.audit(tokenizer, None, kit.ended(tokenizer), kit.lm_collator(tokenizer))


def test_names():
    assert {*SIGNATURES, "Finding", "Report", "SafePadWarning"} <= set(safepad.__all__)
    assert all(callable(getattr(safepad, name)) for name in SIGNATURES)
    assert issubclass(safepad.SafePadError, RuntimeError)
    assert issubclass(safepad.SafePadWarning, UserWarning)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    positional, keywords = SIGNATURES[name]
    parameters = inspect.signature(getattr(safepad, name)).parameters
    assert list(parameters)[: len(positional)] == list(positional)
    for parameter, default in {**positional, **keywords}.items():
        assert default is REQUIRED or parameters[parameter].default == default
    for parameter in set(parameters) - {*positional, *keywords}:
        added = parameters[parameter]
        assert added.default is not REQUIRED or added.kind is added.VAR_KEYWORD


def test_findings_and_reports_are_made_by_position():
    finding = safepad.Finding("code", "error", "message", "fix", "train", [1], ["excerpt"])
    report = safepad.Report([finding], ["code: reason"], "summary", [{"split": "train"}])
    assert (finding.split, finding.rows, finding.excerpts) == ("train", [1], ["excerpt"])
    assert (report.skipped, report.summary, report.ok) == (["code: reason"], "summary", False)
    assert finding.reaches("warning") and not finding.reaches(None)
    assert all(text in str(report) for text in ("message", "fix", "excerpt", "reason", "summary"))
    assert "message" in report._repr_html_()
    assert safepad.Report().ok


def test_a_reports_json_keys_and_types():
    report = masked_report()
    written = json.loads(json.dumps(report.to_dict()))
    assert written["schema"] == 1
    assert set(written) >= {"ok", "findings", "skipped", "summary", "coverage"}
    keys = ["code", "severity", "message", "fix", "split", "rows", "excerpts"]
    assert list(written["findings"][0])[: len(keys)] == keys
    assert set(written["coverage"][0]) >= {"split", "rows", "scanned", "sampled"}
    assert isinstance(report.findings[0].fix, str)
    assert "too-long: no model was given" in report.skipped
    assert written["skipped"] == report.skipped
    assert pickle.loads(pickle.dumps(report)) == report


def test_attributes(tokenizer, model):
    callback = safepad.SafePadCallback(tokenizer, ignore=["fragmented"], prompts="What")
    assert (callback.tokenizer, callback.fail_on, callback.monitor) == (tokenizer, "error", True)
    assert (callback.ignore, callback.prompts, callback.report) == ({"fragmented"}, ["What"], None)
    collator = safepad.SafePadCollator(tokenizer, model, completion_only_loss=False)
    expected = {
        **dict.fromkeys(["model", "mlm", "max_length", "pad_to_multiple_of", "padding_side"]),
        **{"tokenizer": tokenizer, "task": "causal", "padding": "longest", "append_eos": False},
        **{"label_pad_token_id": -100, "return_tensors": "pt"},
    }
    assert {name: getattr(collator, name) for name in expected} == expected
    tokenizer.pad_token = tokenizer.eos_token
    change = safepad.repair(tokenizer=tokenizer, model=model, dry_run=True)[0]
    assert (change.what, change.before, change.after) == ("tokenizer.pad_token", "</s>", "<pad>")


def test_finding_codes():
    assert safepad.SafePadCallback(ignore=CODES.split()).ignore == set(CODES.split())


def test_metric_names(tokenizer, model):
    callbacks = [safepad.SafePadCallback(prompts=["What"])]
    trainer = kit.make_trainer(tokenizer, model, kit.ended(tokenizer), callbacks=callbacks)
    trainer.train()
    for name in ("stop_prob", "pad_fraction", "stop_rate"):
        assert kit.logged(trainer, f"safepad/{name}")


@pytest.mark.parametrize("name", FLAGS)
def test_flags(name):
    (script,) = entry_points(group="console_scripts", name="safepad")
    command = typer.main.get_command(script.load()).commands[name]
    assert set(FLAGS[name].split()) <= {flag for one in command.params for flag in one.opts}


def test_exit_statuses(tmp_path):
    sound = kit.save(tmp_path / "sound", "plain")
    broken = kit.save(tmp_path / "broken", "llama2", pad_token="[PAD]")
    assert [kit.run("check", one)[0] for one in (sound, broken, tmp_path / "none")] == [0, 1, 2]
    assert kit.run("check", broken, "--fail-on", "none")[0] == 0
