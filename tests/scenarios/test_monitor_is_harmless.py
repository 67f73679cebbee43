"""The monitor leaves no trace on the model, on what `evaluate` returns, or on the terminal."""

import copy
import io
import pickle
import sys
import types
import warnings

import pytest
import torch
import transformers as hf

import kit
from kit import faults, logged
from safepad import SafePadCallback, SafePadWarning
from safepad.read.upstream import kinds

PROB, RATE = "safepad/stop_prob", "safepad/stop_rate"


def evaluated(tokenizer, model, callbacks, **settings):
    rows = kit.ended(tokenizer)
    settings |= {"extra": {"eval_dataset": rows[:4]}, "eval_strategy": "steps", "eval_steps": 1}
    return kit.make_trainer(tokenizer, model, rows, callbacks=callbacks, max_steps=2, **settings)


def test_evaluate_returns_what_it_would_without_the_callback(tokenizer, model):
    trainer, returned = evaluated(tokenizer, model, [SafePadCallback(prompts="What")]), []
    evaluate = trainer.evaluate
    trainer.evaluate = lambda **options: returned.append(evaluate(**options)) or returned[-1]
    trainer.train()
    objectives = [hf.trainer_utils.default_compute_objective(metrics) for metrics in returned]
    assert objectives == logged(trainer, "eval_loss")
    assert len(logged(trainer, RATE)) == 3


def test_the_report_keeps_the_last_measures(tokenizer, model):
    callback = SafePadCallback(prompts="What")
    trainer = kit.make_trainer(tokenizer, model, kit.Stream(kit.ended(tokenizer)))
    trainer.add_callback(callback)
    trainer.train()
    last = {"stop_prob": logged(trainer, PROB)[-1], "stop_rate": logged(trainer, RATE)[-1]}
    assert callback.report.to_dict()["measures"] == last


def test_counting_tokens_does_not_make_every_log_the_last(tokenizer, model):
    options = {"callbacks": [SafePadCallback(prompts="What")]}
    options["include_num_input_tokens_seen"] = "all"
    trainer = kit.make_trainer(tokenizer, model, kit.ended(tokenizer), **options)
    trainer.train()
    assert (len(logged(trainer, PROB)), len(logged(trainer, RATE))) == (3, 1)


@pytest.mark.parametrize("evaluates", [True, False])
def test_a_notebooks_table_names_both_measures(tokenizer, model, evaluates):
    notebook = pytest.importorskip("transformers.utils.notebook", exc_type=ImportError)

    class Table(notebook.NotebookProgressCallback):
        def on_train_end(self, *_, **__):
            self.lines = self.training_tracker.inner_table

    table = Table()
    callbacks = [table, SafePadCallback(prompts="What")]
    trainer = evaluated(tokenizer, model, callbacks)
    trainer.args.eval_strategy = hf.IntervalStrategy("steps" if evaluates else "no")
    trainer.train()
    shown = {name: list(values) for name, *values in zip(*table.lines, strict=True)}
    more = {"Validation Loss", "Stop Rate"} if evaluates else set()
    assert set(shown) == {"Step", "Training Loss", "Stop Prob", *more}
    assert shown["Stop Prob"] == logged(trainer, PROB)
    assert shown["Training Loss"] == logged(trainer, "loss")


def test_a_warning_is_printed_once_and_still_reaches_the_filters(tokenizer, model, capsys):
    rows = [dict(tokenizer(text)) for text in kit.TEXTS]
    callbacks, collator, shown = [SafePadCallback()], kit.lm_collator(tokenizer), []

    def show(message, category, *_, **__):  # As Python's own does. pytest replaces that.
        if category is SafePadWarning:
            shown.append(str(message))
            print(message, file=sys.stderr)

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = show
        kit.make_trainer(tokenizer, model, rows, collator, callbacks=callbacks).train()
    assert [message.partition(":")[0] for message in shown] == ["stop-absent"]
    printed = capsys.readouterr()
    assert printed.out.count("warning  stop-absent") == 1 and "stop-absent" not in printed.err


def test_the_callback_and_the_model_are_copied_inside_a_step(tokenizer, model):
    callback, copies = SafePadCallback(prompts="What"), []

    class Copying(hf.Trainer):
        def compute_loss(self, model, *args, **kwargs):
            copies.append((pickle.dumps(callback), copy.deepcopy(model), pickle.dumps(model)))
            return super().compute_loss(model, *args, **kwargs)

    options = {"callbacks": [callback], "extra": {"cls": Copying}}
    kit.make_trainer(tokenizer, model, kit.ended(tokenizer), **options).train()
    for pickled_callback, twin, pickled_model in copies:
        torch.save(twin, saved := io.BytesIO())
        assert b"safepad" not in saved.getvalue() + pickled_model
        assert "32 rows checked" in pickle.loads(pickled_callback).report.summary
    again = pickle.loads(copies[-1][0])
    kit.make_trainer(tokenizer, twin, kit.ended(tokenizer)[:8], callbacks=[again]).train()
    assert again.report.summary.startswith("8 rows checked")


@pytest.mark.parametrize("stop", [2, 100])
def test_hidden_states_under_the_name_of_logits_are_not_indexed(stop):
    """Unsloth returns these under GRPO. The id of one stop lies within their width."""
    tokenizer = kit.make_tokenizer(eos_token_id=stop)
    model, rows = kit.make_model(tokenizer), [{"input_ids": [1, 9, 8, stop]}] * 8

    def hide_logits(_, __, output):
        return type(output)(loss=output.loss, logits=output.logits[..., :32])

    model.register_forward_hook(hide_logits)
    expected = model.lm_head(model.model(torch.tensor([[1, 9, 8]]))[0][0, -1]).softmax(-1)
    callback = SafePadCallback()
    trainer = kit.make_trainer(tokenizer, model, rows, callbacks=[callback])
    trainer.train()
    assert logged(trainer, PROB)[0] == pytest.approx(expected[stop].item(), 1e-3)
    assert callback.report.complete


def test_an_optimizer_that_steps_in_the_backward_pass_is_learning(tokenizer, model):
    """As layerwise GaLore does."""

    def step(weight):
        weight.data -= 0.01 * weight.grad
        weight.grad = None

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(step)
    callback = SafePadCallback()
    trainer = kit.make_trainer(tokenizer, model, kit.ended(tokenizer), max_steps=6)
    trainer.add_callback(callback)
    trainer.train()
    assert set(logged(trainer, "grad_norm")) == {0}
    assert faults(callback.report) == {}


@pytest.mark.parametrize(
    ("config", "is_sharded"),
    [
        ({}, False),
        ({"zero_optimization": {"stage": 2}}, False),
        ({"zero_optimization": {"stage": 3}}, True),
        ({"zero_optimization": {"stage": 1}, "tensor_parallel": {"autotp_size": 2}}, True),
    ],
)
def test_only_zero_3_shards_the_weights(config, is_sharded):
    """DeepSpeed does not run without a GPU, so this reads its configuration alone."""
    plugin = types.SimpleNamespace(deepspeed_config=config)
    accelerator = types.SimpleNamespace(state=types.SimpleNamespace(deepspeed_plugin=plugin))
    flags = {"is_fsdp_enabled": False, "is_deepspeed_enabled": True}
    assert kinds.is_sharded(types.SimpleNamespace(accelerator=accelerator, **flags)) is is_sharded
