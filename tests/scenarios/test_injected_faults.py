"""Whatever goes wrong, the run goes on unchanged, or stops with a finding that says why."""

import copy
import dataclasses
import pickle
import threading

import pytest
import torch
import transformers as hf
from kit_loops import hooks_on

import kit
import safepad
from safepad import SafePadCallback, SafePadError, SafePadWarning
from safepad.checks import registry


def build(callbacks=(), rows=list, collator=None, **settings):
    tokenizer = kit.make_tokenizer()
    model, data = kit.make_model(tokenizer, "gpt2"), rows(kit.ended(tokenizer))
    collator = collator and collator(tokenizer)
    return kit.make_trainer(tokenizer, model, data, collator, callbacks=callbacks, **settings)


def assert_trained_as_usual(trainer):
    plain = build()
    plain.train()
    assert kit.same_weights(trainer.model, plain.model)


def assert_nothing_is_left(trainer):
    assert hooks_on(trainer.model) == 0
    assert b"safepad" not in pickle.dumps(copy.deepcopy(trainer.model))


def explode(*args, **kwargs):
    raise ZeroDivisionError("injected")


def train_with_one_warning(trainer):
    with pytest.warns(SafePadWarning, match="injected") as caught:
        trainer.train()
    assert sum(one.category is SafePadWarning for one in caught) == 1


@pytest.mark.parametrize("code", ["pad-missing", "stop-masked", "not-learning"])
def test_a_check_that_throws(monkeypatch, code):
    rules = [
        dataclasses.replace(rule, function=explode) if rule.code == code else rule
        for rule in registry.rules_that_read(*registry.Reads)
    ]
    monkeypatch.setattr(registry, "_RULES", rules)
    callback = SafePadCallback()
    trainer = build([callback])
    train_with_one_warning(trainer)
    assert [entry.partition(":")[0] for entry in callback.report.skipped] == [code]
    assert_trained_as_usual(trainer)


@pytest.mark.parametrize(
    "target",
    [
        "read.gather.unread_evidence",
        "checks.summary.judge_run",
        "read.gather.scan",
        "read.gather.take_sample",
        "live.events.run_of_callback",
        "live.watcher.parts_of",
        "live.watcher.head_of",
        "live.steps.TargetReader",
        "live.metrics.Sums.add_call",
        "live.metrics.Sums.add_pass",
        "live.metrics.Sums.take",
        "live.monitor.Monitor.metrics",
        "read.upstream.loop.place_callback",
        "live.announcer.report_text",
        "live.checkpoints.read_checkpoint",
        "live.trainer_logs.closing_line",
    ],
)
def test_a_defect_anywhere(monkeypatch, target):
    monkeypatch.setattr(f"safepad.{target}", explode)
    callback = SafePadCallback()
    trainer = build([callback], save_strategy="steps")
    train_with_one_warning(trainer)
    assert any("injected" in entry for entry in callback.report.skipped)
    assert_trained_as_usual(trainer)


class Locked:
    def __init__(self, tokenizer):
        self.lock, self.inner = threading.Lock(), safepad.SafePadCollator(tokenizer)

    def __call__(self, rows):
        return self.inner(rows)


def test_a_collator_that_cannot_be_copied_is_still_read():
    callback = SafePadCallback()
    trainer = build([callback], collator=Locked)
    trainer.train()
    assert callback.report.summary.startswith("32 rows checked")
    assert_trained_as_usual(trainer)


def test_a_dataset_that_throws_on_one_row():
    class Rows(tuple):
        def __getitem__(self, index):
            return explode() if index == 17 else super().__getitem__(index)

    with pytest.raises(SafePadError, match="row 17 raises ZeroDivisionError: injected"):
        build([SafePadCallback()], Rows).train()


def test_one_callback_for_two_trainers():
    callback = SafePadCallback(fail_on=None)
    healthy = build([callback])
    faulty = build(
        [callback], lambda rows: [{"input_ids": r["input_ids"][:-1]} for r in rows], kit.lm_collator
    )
    with pytest.warns(SafePadWarning, match="stop-absent"):
        faulty.train()
    first = callback.report
    healthy.train()
    assert (kit.faults(first), callback.report.findings) == ({"stop-absent": "warning"}, [])
    assert len(kit.logged(healthy, "safepad/stop_prob")) == 3


def test_two_calls_of_train():
    watched, plain = build([SafePadCallback()]), build()
    for trainer in (watched, plain):
        hf.set_seed(1)
        trainer.train()
        trainer.train()
    assert kit.same_weights(watched.model, plain.model)
    assert len(kit.logged(watched, "safepad/stop_prob")) == 3
    assert_nothing_is_left(watched)


@pytest.mark.parametrize(
    "event", ["on_step_begin", "on_substep_end", "on_step_end", "on_log", "forward"]
)
def test_an_interrupt_leaves_nothing_behind(event):
    def interrupt(*_, **__):
        if trainer.state.global_step == 2:
            raise KeyboardInterrupt

    other = hf.TrainerCallback()
    trainer = build([SafePadCallback(), other], gradient_accumulation_steps=2)
    handle = trainer.model.lm_head.register_forward_pre_hook(
        interrupt if event == "forward" else lambda *_: None
    )
    setattr(other, event, interrupt)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    handle.remove()
    assert hooks_on(trainer.model) > 0
    with torch.no_grad():  # Trainer has no event for an exception, so the hooks leave at any call.
        trainer.model(torch.tensor([[1, 9, 2]]))
    assert_nothing_is_left(trainer)
    delattr(other, event)
    trainer.train()
    assert len(kit.logged(trainer, "safepad/stop_prob")) == 3


def test_a_users_own_training_step_is_kept():
    trainer, losses = build([SafePadCallback()]), []
    inherited = trainer.training_step

    def own(*args):
        losses.append(inherited(*args))
        return losses[-1]

    trainer.training_step = own
    trainer.train()
    assert (trainer.training_step, len(losses)) == (own, 3)
    assert isinstance(losses[0], torch.Tensor)


def test_a_trainer_that_is_not_found_is_a_listed_skip(monkeypatch):
    monkeypatch.setattr("safepad.read.upstream.loop.calling_trainer", lambda callback: None)
    callback = SafePadCallback()
    trainer = build([callback])
    trainer.train()
    assert callback.report.summary.startswith("32 rows checked")
    assert any("the trainer was not found" in entry for entry in callback.report.skipped)
    assert_trained_as_usual(trainer)


def test_a_setting_that_moved_is_a_listed_skip(tokenizer, model):
    trainer = kit.trl_trainer("SFT", tokenizer, model)
    del trainer.completion_only_loss
    assert any("completion_only_loss" in entry for entry in safepad.audit(trainer).skipped)
