"""Running the bad and the good example of a check."""

import functools
import json

import kit_check
import kit_verify
import peft
import pytest
import transformers

import kit
import safepad
from safepad.checks.registry import all_checks

MODELS = {
    "too-long": {"kind": "gpt2"},
    "padding-leaks": {"kind": "gpt2"},
    "pooling-pad-mismatch": {"head": "SequenceClassification"},
}
LONGER = {
    "not-stopping": {"max_steps": 60, "learning_rate": 1e-2},
    "not-learning": {"max_steps": 6},
    "loss-too-high": {"max_steps": 1},
}
COLLATORS = {
    name: getattr(transformers, name) for name in transformers.__all__ if "ollator" in name
}
CHECKS = [
    pytest.param(
        check,
        id=code,
        # In one process, the tests of a check share its `bad_report`.
        marks=[pytest.mark.xdist_group(code), *[pytest.mark.downloads] * ("distil" in check.bad)],
    )
    for code, check in all_checks().items()
]


def scope_of(code, example):
    """The names that an example may use, as it leaves them."""
    tokenizer = kit.make_tokenizer()
    model = kit.make_model(tokenizer, **MODELS.get(code, {}))
    rows = kit.ended(tokenizer)
    if code == "pooling-pad-mismatch":
        rows = [{**row, "label": 1} for row in rows]
    scope = {
        "safepad": safepad,
        "kit": kit,
        "train": functools.partial(kit_verify.train, tokenizer),
        "SafePadCollator": safepad.SafePadCollator,
        "LoraConfig": peft.LoraConfig,
        "get_peft_model": peft.get_peft_model,
        **COLLATORS,
        **{"tokenizer": tokenizer, "model": model, "texts": kit.TEXTS, "rows": rows},
        **{"collator": None, "args": dict(LONGER.get(code, {})), "code": code},
    }
    exec(example, scope)
    return scope


def trainer_of(scope):
    """The example's own trainer, or one that is made of its parts, once."""
    if "trainer" not in scope:
        code, rows = scope["code"], [dict(row) for row in scope["rows"]]
        extra = {"eval_dataset": rows if code == "padding-side" else None}
        if code in ("tokenizer-mismatch", "pooling-pad-mismatch"):
            # Given to the trainer, the tokenizer would overwrite the ids in the model's config.
            extra["processing_class"] = None
        settings = {"remove_unused_columns": False, **scope["args"]}
        scope["trainer"] = kit.make_trainer(
            scope["tokenizer"], scope["model"], rows, scope["collator"], extra=extra, **settings
        )
    return scope["trainer"]


def report_of(scope):
    """The example's own report, or else the callback's after training."""
    if "report" in scope:
        return scope["report"]
    if scope["code"] == "weights-mismatch":
        return safepad.Report.from_dict(json.loads(kit.run("check", scope["folder"], "--json")[1]))
    if scope["code"] in ("trainer-fails", "rows-dropped"):  # Only `safepad check` makes these.
        return kit_check.report_of_example(scope)
    fail_on = None if scope["code"] in LONGER else "error"
    callback, trainer = (
        safepad.SafePadCallback(scope["tokenizer"], fail_on=fail_on),
        trainer_of(scope),
    )
    trainer.add_callback(callback)
    try:
        trainer.train()
    except safepad.SafePadError as error:
        assert error.report is callback.report
    return callback.report


@functools.cache
def bad_report(check):
    return report_of(scope_of(check.code, check.bad))
