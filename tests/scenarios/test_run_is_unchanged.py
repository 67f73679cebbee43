"""The same weights and the same logs, with and without the callback."""

import random

import datasets
import numpy as np
import pytest
import torch
import transformers as hf
from peft import LoraConfig, PromptTuningConfig, get_peft_model

import kit
import safepad

pytestmark = pytest.mark.filterwarnings("ignore::safepad.SafePadWarning")


def causal(rows=list, collator=None, peft=None, family="plain", side="right", **settings):
    def build(callbacks):
        tokenizer = kit.make_tokenizer(family, padding_side=side)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        model = kit.make_model(tokenizer, "gpt2", n_positions=128)  # It has dropout.
        model.generation_config.do_sample = True
        model = get_peft_model(model, peft()) if peft else model
        data, chosen = rows(kit.ended(tokenizer)), collator and collator(tokenizer)
        extra = {"eval_dataset": kit.as_dataset(kit.ended(tokenizer)[:4])}
        options = {"max_steps": 10, "eval_strategy": "steps", "eval_steps": 5, **settings}
        return kit.make_trainer(
            tokenizer, model, data, chosen, callbacks=callbacks, extra=extra, **options
        )

    return build


def seeded_mlm(callbacks):
    tokenizer = kit.real_tokenizer(kit.BERT)
    model, rows = (
        kit.make_model(tokenizer, "bert", "MaskedLM"),
        [dict(tokenizer(t)) for t in kit.TEXTS],
    )
    collator = hf.DataCollatorForLanguageModeling(tokenizer, seed=3, mlm_probability=0.4)
    return kit.make_trainer(tokenizer, model, rows, collator, callbacks=callbacks)


def seq2seq(callbacks):
    tokenizer = kit.real_tokenizer(kit.T5)
    model, rows = kit.make_model(tokenizer, "t5"), kit.seq2seq_rows(tokenizer)
    return kit.make_trainer(tokenizer, model, rows, callbacks=callbacks, predict_with_generate=True)


MODULES_GENERATOR = random.Random()


class Augmented(torch.utils.data.Dataset):
    """Draws on every random generator there is, and counts its reads in an array."""

    def __init__(self, rows):
        self.rows, self.own, self.reads = rows, np.random.default_rng(1), np.zeros(1, int)
        MODULES_GENERATOR.seed(0)

    def draw(self):
        return MODULES_GENERATOR.randrange(9)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.reads += 1
        draws = [random.randrange(9), np.random.randint(9), int(torch.randint(9, ())), self.draw()]
        noise = [10 + int(draw) for draw in (*draws, self.own.integers(9), self.reads[0] % 9)]
        return {"input_ids": [1, *noise, *self.rows[index]["input_ids"][1:]]}


class Greedy:
    """Edits the rows that it is given, and counts its calls."""

    def __init__(self, tokenizer):
        self.inner, self.calls = safepad.SafePadCollator(tokenizer), 0

    def __call__(self, rows):
        self.calls += 1
        for row in rows:
            row["input_ids"].insert(1, 10 + self.calls % 9)
            row["attention_mask"].append(1)
        return self.inner(rows)


def one_shot(rows):
    remaining = iter(rows * 2)
    return datasets.IterableDataset.from_generator(lambda: remaining)


RUNS = {
    "shuffling and dropout": causal(),
    "accumulation": causal(gradient_accumulation_steps=3),
    "left padding, which is probed": causal(side="left"),
    "a masked stop, which is probed": causal(collator=kit.lm_collator, family="gpt2"),
    "checkpointing": causal(gradient_checkpointing=True),
    "label smoothing": causal(label_smoothing_factor=0.1),
    "NEFTune": causal(neftune_noise_alpha=5, side="left"),
    "bf16": causal(bf16=True, side="left"),
    "torch.compile": causal(torch_compile=True, torch_compile_backend="eager", max_steps=3),
    "workers": causal(dataloader_num_workers=1),
    "LoRA": causal(peft=lambda: LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1)),
    "prompt tuning": causal(
        peft=lambda: PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    ),
    "a random dataset": causal(Augmented),
    "a collator that edits rows": causal(tuple, Greedy),
    "a one-shot stream": causal(lambda rows: kit.Stream(rows * 2)),
    "a one-shot datasets stream": causal(one_shot),
    "a seeded MLM collator": seeded_mlm,
    "seq2seq": seq2seq,
}


def own_logs(trainer):
    def is_own(name):
        return not name.startswith("safepad/") and not name.endswith(("runtime", "second"))

    return [{k: v for k, v in entry.items() if is_own(k)} for entry in trainer.state.log_history]


@pytest.mark.downloads
@pytest.mark.parametrize("build", RUNS.values(), ids=RUNS)
def test_the_callback_changes_nothing(build):
    plain = build([])
    plain.train()
    after_plain = torch.get_rng_state()
    callback = safepad.SafePadCallback(fail_on=None, prompts=["What colour is the sky?"])
    watched = build([callback])
    order = list(watched.callback_handler.callbacks)
    safepad.audit(watched)
    watched.train()
    assert torch.equal(torch.get_rng_state(), after_plain)
    assert kit.same_weights(watched.model, plain.model)
    assert own_logs(watched) == own_logs(plain)
    assert watched.callback_handler.callbacks == order
    assert not [entry for entry in callback.report.skipped if "failed" in entry]
    if build is not seeded_mlm:
        assert kit.logged(watched, "safepad/stop_prob")
        assert kit.logged(watched, "safepad/stop_rate")
