"""Each finding's bad example raises it, and its good example trains with no finding of the kind."""

from pathlib import Path

import peft
import pytest
import transformers

import kit
import safepad
from safepad.checks.registry import all_checks
from safepad.render.reference import markdown

pytestmark = pytest.mark.filterwarnings("ignore::safepad.SafePadWarning")

MODELS = {
    "too-long": {"kind": "gpt2"},
    "padding-leaks": {"kind": "gpt2"},
    "pooling-pad-mismatch": {"head": "SequenceClassification"},
}
LONGER = {
    "not-stopping": {"max_steps": 60, "learning_rate": 1e-2},
    "not-learning": {"max_steps": 6},
}


def report_of(code, example):
    tokenizer = kit.make_tokenizer()
    model = kit.make_model(tokenizer, **MODELS.get(code, {}))
    rows = kit.ended(tokenizer)
    if code == "pooling-pad-mismatch":
        rows = [{**row, "label": 1} for row in rows]
    names = {
        "safepad": safepad,
        "SafePadCollator": safepad.SafePadCollator,
        "LoraConfig": peft.LoraConfig,
        "get_peft_model": peft.get_peft_model,
        **{name: getattr(transformers, name) for name in dir(transformers) if "ollator" in name},
        **{"tokenizer": tokenizer, "model": model, "texts": kit.TEXTS, "rows": rows},
        **{"collator": None, "args": dict(LONGER.get(code, {}))},
    }
    exec(example, names)
    if "report" in names:  # The example made its own, with `verify` or `audit`.
        return names["report"]
    rows, args = [dict(row) for row in names["rows"]], names["args"]
    # Given to the trainer, the tokenizer would overwrite the ids in the model's config.
    extra = {"processing_class": None, "eval_dataset": rows if code == "padding-side" else None}
    callback = safepad.SafePadCallback(tokenizer, fail_on=None if code in LONGER else "error")
    trainer = names.get("trainer") or kit.make_trainer(
        tokenizer,
        names["model"],
        rows,
        names["collator"],
        extra=extra,
        **{"remove_unused_columns": False, **args},
    )
    trainer.add_callback(callback)
    try:
        trainer.train()
    except safepad.SafePadError as error:
        assert error.report is callback.report
    return callback.report


@pytest.mark.parametrize("check", all_checks().values(), ids=all_checks())
def test_the_bad_example_fires_and_the_good_one_does_not(check):
    bad = report_of(check.code, check.bad)
    found = kit.finding(bad, check.code)
    assert found.message and found.fix
    assert check.level.startswith(found.severity)
    assert set(kit.faults(bad)) <= {check.code, *["stop-masked"] * (check.code == "not-stopping")}
    good = report_of(check.code, check.good)
    assert kit.faults(good) == {}
    assert check.code not in [one.code for one in good.findings]


def test_the_page_of_findings_is_current():
    page = Path(__file__).parents[2] / "docs" / "findings.md"
    assert page.read_text(encoding="utf-8") == markdown(), "Run `make docs`."
