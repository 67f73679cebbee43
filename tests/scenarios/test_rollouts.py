"""What is scored is what was sampled, and a group's completions and rewards differ."""

import copy
import importlib
import pickle
from types import SimpleNamespace

import pytest
import torch
import trl

import kit
import safepad
from kit import faults, finding
from safepad.experiments.rollouts import Rollout, Rollouts
from safepad.live.announcer import Announcer
from safepad.live.rollouts import RolloutReader
from safepad.model.tokens import Tokens
from safepad.read.gather import unread_evidence
from safepad.read.run import Run
from safepad.report.exceptions import Guard

pytestmark = pytest.mark.filterwarnings("ignore::safepad.SafePadWarning")
MISMATCH = {"rollout-mismatch": "warning"}


def report_of(tokenizer, model, kind="GRPO", change=None, **settings):
    """`change` edits what the trainer has made of a round of rollouts."""
    callback = safepad.SafePadCallback()
    settings = {"max_steps": 2, "logging_steps": 100, "per_device_train_batch_size": 8, **settings}
    trainer = kit.trl_trainer(kind, tokenizer, model, callbacks=[callback], **settings)
    if change is not None:
        roll_out = trainer._generate_and_score_completions
        trainer._generate_and_score_completions = lambda rows: change(roll_out(rows))
    trainer.train()
    assert "generate" not in vars(model)
    return callback.report


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("GRPO", {"gradient_accumulation_steps": 2, "mask_truncated_completions": True}),
        ("GRPO", {"num_iterations": 2, "max_steps": 3}),
        ("RLOO", {}),
    ],
    ids=str,
)
def test_a_sound_run(tokenizer, model, kind, settings):
    report = report_of(tokenizer, model, kind, **settings)
    assert faults(report) == {}
    assert not [entry for entry in report.skipped if entry.startswith("rollout")]


def loses_a_prompt_token(batch):
    batch["prompt_mask"][:, -1] = 0
    return batch


def changes_a_completion_token(batch):
    batch["completion_ids"][:, 0] = 2
    return batch


def swaps_the_completions(batch):
    return {
        **batch,
        **{name: batch[name].flip(0) for name in ("completion_ids", "completion_mask")},
    }


@pytest.mark.parametrize(
    ("change", "part"),
    [
        (loses_a_prompt_token, "prompt"),
        (changes_a_completion_token, "completion"),
        (swaps_the_completions, "prompt"),
    ],
)
def test_other_tokens_are_scored_than_were_sampled(tokenizer, model, change, part):
    report = report_of(tokenizer, model, change=change, max_steps=1)
    assert faults(report) == MISMATCH
    assert f"scores another {part}" in finding(report, "rollout-mismatch").message


def test_greedy_sampling_is_one_finding(tokenizer, model):
    report = report_of(tokenizer, model, top_k=1)
    assert faults(report) == MISMATCH and "identical" in finding(report, "rollout-mismatch").message


def test_equal_rewards_are_named_before_the_first_log(tokenizer, model):
    extra = {"reward_funcs": lambda completions, **_: [0.1] * len(completions)}
    report = report_of(tokenizer, model, extra=extra)
    assert faults(report) == {"not-learning": "warning"}
    assert "same reward" in finding(report, "not-learning").message


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("reward", "expected"), [(len, {}), (bool, {"not-learning": "warning"})], ids=["sound", "equal"]
)
def test_the_rewards_of_a_trainer_that_keeps_no_rollouts(tokenizer, model, reward, expected):
    home = trl if kit.TRL < (0, 26) else importlib.import_module("trl.experimental.online_dpo")
    callback = safepad.SafePadCallback()
    home.OnlineDPOTrainer(
        *(model, copy.deepcopy(model)),
        reward_funcs=lambda completions, **_: [float(reward(f"{one}.")) for one in completions],
        args=kit.arguments(home.OnlineDPOConfig, max_new_tokens=4, max_steps=2, logging_steps=100),
        train_dataset=kit.as_dataset(kit.PROMPTS),
        processing_class=tokenizer,
        callbacks=[callback],
    ).train()
    assert faults(callback.report) == expected


def test_a_model_that_is_copied_during_a_step_generates_by_itself(tokenizer, model):
    copies = []

    def copy_the_model(batch):
        copies.extend([copy.deepcopy(model), pickle.loads(pickle.dumps(model))])
        return batch

    report_of(tokenizer, model, change=copy_the_model, max_steps=1)
    for one in copies:
        assert one.generate.__self__ is one
        assert one.generate(torch.tensor([[1, 9]]), max_new_tokens=1).shape == (1, 3)


@pytest.mark.parametrize(
    ("scored", "is_sound"),
    [
        ([(1, 9, 10, 2)], True),  # One sample is filtered out.
        ([(1, 9, 10, 2), (1, 9, 11, 2), (1, 9, 12, 2)], True),  # Another model's answer is added.
        ([(1, 9, 10, 2, 12, 13), (1, 9)], True),  # A tool replies, and a cut answer is masked.
        ([(1, 9, 10, 2), (1, 9, 11, 2, 3, 3)], False),  # Padding after the stop is scored.
        ([(1, 9, 10, 2), (1, 9, 11)], False),
    ],
)
def test_what_a_method_may_do_with_its_samples(tokenizer, scored, is_sound):
    sampled = [Rollout((1, 9), (10, 2)), Rollout((1, 9), (11, 2))]
    assert (Rollouts(Tokens(tokenizer), sampled, scored).mismatch() is None) == is_sound


@pytest.mark.parametrize(("skipped", "expected"), [(0, {}), (1, MISMATCH)])
def test_a_generator_that_answers_as_trls_vllm_generator_does(tokenizer, model, skipped, expected):
    class Generator:
        def generate(self, prompts):
            read = [prompt[skipped:] for prompt in prompts]
            return read, [[9 + number, 2] for number in range(len(prompts))], None

    prompts = [[1, 20, 21], [1, 20, 21]]
    trainer = SimpleNamespace(vllm_generation=Generator())
    announcer = Announcer(0, Guard(), frozenset())
    reader = RolloutReader(trainer, unread_evidence(Run(tokenizer, model)), announcer)
    completions = trainer.vllm_generation.generate(prompts=prompts)[1]
    scored = torch.cat([torch.tensor(prompts), torch.tensor(completions)], 1)
    reader.see({"input_ids": scored, "attention_mask": torch.ones_like(scored)})
    reader.end_step()
    assert (faults(announcer.report), announcer.report.skipped) == (expected, [])
