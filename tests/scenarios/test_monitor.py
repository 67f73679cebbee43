import math

import pytest
import torch
import transformers as hf
from kit_loops import hooks_on
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import kit
from kit import faults, logged
from safepad import SafePadCallback, SafePadCollator, SafePadWarning
from safepad.checks.history import History, Log
from safepad.live.closing import closing_line
from safepad.read.gather import unread_evidence
from safepad.read.run import Run

PROB, PADS, RATE = "safepad/stop_prob", "safepad/pad_fraction", "safepad/stop_rate"
QUESTIONS = [question for question, _ in kit.PAIRS[:4]]
LONG = {"max_steps": 80, "learning_rate": 1e-2, "logging_steps": 4}
SMALL_MAMBA = {"mamba_d_ssm": 16, "mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 8}


def expected_stop_prob(model, rows, stops):
    chances = []
    for row in rows:
        logits = model(input_ids=torch.tensor([row["input_ids"]])).logits[0, -2]
        chances.append(logits.softmax(-1)[stops].sum().item())
    return sum(chances) / len(chances)


@pytest.mark.parametrize(
    "how",
    ["plain", "left", "smoothing", "own loss", "accumulation", "prompt tuning", "SFT", "packed"],
)
def test_stop_prob_is_the_models_own(tokenizer, how):
    model, rows = kit.make_model(tokenizer, initializer_range=0.3), kit.ended(tokenizer)[:4]
    if how == "prompt tuning":
        model = get_peft_model(
            model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        )
    expected = expected_stop_prob(model, rows, [2])
    options = {"callbacks": [SafePadCallback()], "max_steps": 1}
    options |= {
        "smoothing": {"label_smoothing_factor": 0.1},
        "own loss": {"extra": {"compute_loss_func": lambda out, *_, **__: out.logits.mean()}},
        "accumulation": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4},
        "packed": {"padding_free": True, "max_length": None},
    }.get(how, {})
    if how in ("SFT", "packed"):
        trainer = kit.trl_trainer("SFT", tokenizer, model, rows, **options)
    else:
        collator = SafePadCollator(tokenizer, padding_side="left" if how == "left" else "right")
        trainer = kit.make_trainer(tokenizer, model, rows, collator, **options)
    trainer.train()
    assert logged(trainer, PROB) == [pytest.approx(expected, rel=1e-3)]
    lengths = [len(row["input_ids"]) for row in rows]
    padding = 0 if how in ("accumulation", "packed") else 1 - sum(lengths) / 4 / max(lengths)
    assert logged(trainer, PADS) == [pytest.approx(padding)]


def without_logits(model):
    """As TRL's chunked loss and Liger's leave a model."""
    model.register_forward_hook(lambda _, __, out: out if out.loss is None else {"loss": out.loss})
    return model


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("gemma2", {"final_logit_softcapping": 1.0, "num_key_value_heads": 2}),
        ("cohere", {"logit_scale": 0.25}),
        ("granite", {"logits_scaling": 4.0}),
        ("hyperclovax", {"logits_scaling": 4.0}),
        ("falcon_h1", {"lm_head_multiplier": 0.25, "num_key_value_heads": 2, **SMALL_MAMBA}),
    ],
)
@pytest.mark.parametrize("bf16", [False, True])
def test_stop_prob_where_the_loss_makes_no_logits(tokenizer, kind, settings, bf16, monkeypatch):
    if kind not in hf.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    monkeypatch.setitem(kit._CONFIGS, kind, kit._CONFIGS["llama"])
    rows, runs = kit.ended(tokenizer)[:4], []
    for callbacks in ([], [SafePadCallback()]):
        model = kit.make_model(tokenizer, kind, initializer_range=0.3, **settings)
        expected = expected_stop_prob(model, rows, [2])
        options = {"callbacks": callbacks, "max_steps": 3, "bf16": bf16}
        runs.append(kit.make_trainer(tokenizer, without_logits(model), rows, **options))
        runs[-1].train()
    assert len(logged(runs[1], PROB)) == 3
    assert logged(runs[1], PROB)[0] == pytest.approx(expected, rel=0.1 if bf16 else 1e-3)
    assert kit.same_weights(runs[0].model, runs[1].model)
    assert hooks_on(model) == 0


@pytest.mark.downloads
def test_stop_prob_of_an_encoder_decoder():
    tokenizer = kit.real_tokenizer(kit.T5)
    model, rows = kit.make_model(tokenizer, "t5", dropout_rate=0), kit.seq2seq_rows(tokenizer)[:1]
    batch = SafePadCollator(tokenizer, model)(rows)
    expected = model(**batch).logits[0, -1].softmax(-1)[tokenizer.eos_token_id].item()
    trainer = kit.make_trainer(tokenizer, model, rows, callbacks=[SafePadCallback()], max_steps=1)
    trainer.train()
    assert logged(trainer, PROB) == [pytest.approx(expected, rel=1e-3)]


@pytest.mark.parametrize("kind", ["Trainer", "SFT", "GRPO"])
def test_metrics_reach_tensorboard(tokenizer, model, kind, tmp_path):
    options = {"callbacks": [SafePadCallback(prompts=QUESTIONS)], "report_to": ["tensorboard"]}
    options["output_dir"] = str(tmp_path)
    if kind == "Trainer":
        trainer = kit.make_trainer(tokenizer, model, kit.ended(tokenizer), **options)
    else:
        trainer = kit.trl_trainer(kind, tokenizer, model, **options)
    trainer.train()
    events = EventAccumulator(str(next(tmp_path.rglob("events.*")).parent)).Reload()
    for name in ("loss", PROB, PADS, RATE):
        values = [event.value for event in events.Scalars(f"train/{name}")]
        assert values == pytest.approx(logged(trainer, name))


def test_a_healthy_run_learns_to_stop_and_says_so(tokenizer, model, capsys):
    callback, rows = SafePadCallback(prompts=QUESTIONS), kit.ended(tokenizer)
    options = {"extra": {"eval_dataset": rows[:4]}, "eval_strategy": "steps", "eval_steps": 40}
    trainer = kit.make_trainer(
        tokenizer, model, rows, callbacks=[callback], eval_on_start=True, **options, **LONG
    )
    trainer.train()
    assert logged(trainer, PROB)[0] < 0.1 < 0.9 < logged(trainer, PROB)[-1]
    rates = [(entry["step"], entry[RATE]) for entry in trainer.state.log_history if RATE in entry]
    assert [step for step, _ in rates] == [0, 40, 80, 80]
    assert rates[0][1] < rates[-1][1] == 1
    assert "does this model stop? Yes: 100% of 8 generations ended" in capsys.readouterr().out


def test_the_closing_line_is_about_the_best_model_once_it_is_loaded(tokenizer, model, capsys):
    callback, rows = SafePadCallback(prompts=QUESTIONS), kit.ended(tokenizer)
    options = {"extra": {"eval_dataset": rows[:4]}, "eval_strategy": "steps", "eval_steps": 80}
    options |= {"save_strategy": "steps", "save_steps": 80, "load_best_model_at_end": True}
    trainer = kit.make_trainer(tokenizer, model, rows, callbacks=[callback], **options, **LONG)
    trainer._load_best_model = lambda: model.load_state_dict(kit.make_model(tokenizer).state_dict())
    trainer.train()
    assert logged(trainer, RATE)[0] == 1 > callback.report.measures["stop_rate"]
    assert "does this model stop? Yes" not in capsys.readouterr().out


def test_a_masked_stop_shows_its_flat_curve_early(capsys):
    tokenizer = kit.make_tokenizer(pad_token="</s>")
    callback = SafePadCallback(prompts=QUESTIONS, ignore=["stop-masked"])
    rows, collator = kit.ended(tokenizer), kit.lm_collator(tokenizer)
    model = kit.make_model(tokenizer)
    trainer = kit.make_trainer(tokenizer, model, rows, collator, callbacks=[callback], **LONG)
    with pytest.warns(SafePadWarning, match=r"not-stopping: By step (8|12|16) "):
        trainer.train()
    assert len(logged(trainer, PROB)) == 20
    assert max(logged(trainer, PROB)) < 0.05
    assert logged(trainer, RATE) == [0]
    closing = capsys.readouterr().out.splitlines()[-1]
    assert "does this model stop? No: 0% of 8 generations ended" in closing
    assert "Fix: end each row" in closing and "not-stopping" not in closing


def test_a_frozen_twin_row_is_not_stopping(tokenizer):
    model = kit.make_model(tokenizer, initializer_range=0.2)
    model.lm_head.weight.data[-40:] = model.lm_head.weight.data[2]
    model.lm_head.weight.requires_grad = False
    rows = [{"input_ids": [1, 10 + n % 3, *range(20, 45), 2]} for n in range(32)]
    callback = SafePadCallback(ignore=["token-untrained"])
    with pytest.warns(SafePadWarning, match="not-stopping.*frozen"):
        kit.make_trainer(tokenizer, model, rows, callbacks=[callback], **LONG).train()


@pytest.mark.parametrize(
    "settings",
    [
        {"max_steps": 2},
        {"max_steps": 30, "warmup_steps": 25},
        {"max_steps": 30, "learning_rate": 1e-6},
        {"max_steps": 60, "learning_rate": 3e-3, "per_device_train_batch_size": 1},
        {"max_steps": 60, "learning_rate": 3e-2, "lr_scheduler_type": "cosine"},
    ],
)
@pytest.mark.parametrize("repeats", [1, 6])
def test_healthy_runs_raise_nothing(tokenizer, model, settings, repeats):
    texts = [" ".join((kit.TEXTS * 2)[n : n + 1 + n % repeats]) for n in range(32)]
    callback = SafePadCallback(ignore=["padding-waste"])
    rows = kit.ended(tokenizer, texts)
    kit.make_trainer(tokenizer, model, rows, callbacks=[callback], **settings).train()
    assert callback.report.findings == []


def test_a_nan_loss_is_seen_although_trainer_logs_zero(tokenizer, model):
    model.model.norm.weight.data[0] = math.nan
    callback = SafePadCallback(prompts=QUESTIONS)
    trainer = kit.make_trainer(tokenizer, model, kit.ended(tokenizer), callbacks=[callback])
    with pytest.warns(SafePadWarning, match="not-learning: The loss is NaN"):
        trainer.train()
    skipped = dict(entry.split(": ", 1) for entry in callback.report.skipped)
    assert "not finite" in skipped[PROB] and "not finite" in skipped[RATE]
    assert logged(trainer, "loss")[-1] == 0


def test_a_gradient_that_stays_zero(tokenizer, model):
    extra = {"compute_loss_func": lambda out, *_, **__: 0 * out.logits.sum()}
    rows, callbacks = kit.ended(tokenizer), [SafePadCallback()]
    with pytest.warns(SafePadWarning, match="not-learning: The gradient has been 0"):
        kit.make_trainer(tokenizer, model, rows, callbacks=callbacks, extra=extra).train()


@pytest.mark.parametrize("kind", ["Trainer", "SFT"])
def test_a_first_loss_that_is_far_too_high(tokenizer, model, kind):
    kit.make_trainer(tokenizer, model, kit.ended(tokenizer), **{**LONG, "max_steps": 30}).train()
    # One token scores far above the rest in any text, as a random new row does in GPT-2.
    model.lm_head.bias = torch.nn.Parameter(60.0 * (torch.arange(len(tokenizer)) == 3))
    options = {"callbacks": [SafePadCallback()], "max_steps": 1, "logging_steps": 500}
    if kind == "SFT":
        trainer = kit.trl_trainer("SFT", tokenizer, model, **options)
    else:
        trainer = kit.make_trainer(tokenizer, model, kit.ended(tokenizer), **options)
    with pytest.warns(SafePadWarning, match="loss-too-high: .* mostly predicts '<pad>'"):
        trainer.train()


@pytest.mark.parametrize("tied", [False, True])
def test_a_random_initialisation_is_not_too_high(tokenizer, tied):
    model = kit.make_model(
        tokenizer, initializer_range=1.0, hidden_size=128, tie_word_embeddings=tied
    )
    callback = SafePadCallback()
    trainer = kit.make_trainer(tokenizer, model, kit.ended(tokenizer), max_steps=1)
    trainer.add_callback(callback)
    trainer.train()
    assert logged(trainer, "loss")[0] > 4 * math.log(len(tokenizer))
    assert faults(callback.report) == {}


@pytest.mark.parametrize("stops", [True, False])
def test_grpo_completions_that_hit_the_cap(tokenizer, model, stops):
    options = {"generation_kwargs": {"sequence_bias": [[[2], 5.0 if stops else -20.0]]}}
    callback = SafePadCallback()
    trainer = kit.trl_trainer(
        "GRPO", tokenizer, model, callbacks=[callback], max_steps=10, **options
    )
    if stops:
        trainer.train()
        assert sum(logged(trainer, RATE)) > 5
    else:
        with pytest.warns(SafePadWarning, match="not-stopping"):
            trainer.train()
    assert faults(callback.report) == ({} if stops else {"not-stopping": "warning"})
    clipped = logged(trainer, "completions/clipped_ratio")
    assert logged(trainer, RATE) == [1 - share for share in clipped]


def test_completions_that_were_cut_are_not_scored(tokenizer, model, capsys):
    options = {"generation_kwargs": {"sequence_bias": [[[2], -20.0]]}, "max_steps": 1}
    trainer = kit.trl_trainer("GRPO", tokenizer, model, callbacks=[SafePadCallback()], **options)
    trainer.train()
    assert logged(trainer, PROB) == []
    closing = "It cannot be told: 0% of the last completions ended within max_completion_length=6."
    assert closing in capsys.readouterr().out


@pytest.mark.parametrize(
    ("rate", "chance", "answer"),
    [(1, 0.45, "Yes"), (0.875, 0.2, "Yes"), (0.75, 0.9, "Not reliably"), (None, 0.04, "No")],
)
def test_the_closing_line_has_the_limits_of_verify(tokenizer, model, rate, chance, answer):
    evidence = unread_evidence(Run(tokenizer, model))
    history = History(1, logs=[Log(1, stop_prob=chance)])
    assert f"stop? {answer}: " in closing_line(evidence, history, [], rate, 8)


def test_conversations_as_prompts():
    tokenizer = kit.make_tokenizer("gemma")
    callback = SafePadCallback(prompts=[chat[:1] for chat in kit.CHATS[:4]])
    model, rows = kit.make_model(tokenizer), kit.chat_rows(tokenizer)
    trainer = kit.make_trainer(tokenizer, model, rows, callbacks=[callback], **LONG)
    trainer.train()
    assert logged(trainer, RATE) == [1]


def test_a_run_too_short_to_log_still_gets_its_metrics(tokenizer, model):
    rows, callbacks = kit.ended(tokenizer), [SafePadCallback()]
    trainer = kit.make_trainer(tokenizer, model, rows, callbacks=callbacks, logging_steps=500)
    trainer.train()
    assert len(logged(trainer, PROB)) == 1


class Operations(TorchDispatchMode):
    """Counts the elements that operations write, and the reads that would wait for a device."""

    def __init__(self):
        super().__init__()
        self.elements = self.waits = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.waits += any(
            name in str(operation) for name in ("local_scalar", "nonzero", "masked_sel")
        )
        if isinstance(result, torch.Tensor) and not operation.is_view:
            self.elements += result.numel()
        return result


def cost_of_steps(monitor, logging_steps):
    tokenizer = kit.make_tokenizer()
    rows = kit.ended(tokenizer, [text * 3 for text in kit.TEXTS])
    operations, flops = Operations(), FlopCounterMode(display=False)
    counts = []

    class Snapshots(hf.TrainerCallback):
        def on_step_begin(self, *_, **__):
            counts.append(
                torch.tensor([operations.elements, operations.waits, flops.get_total_flops()])
            )

    model = get_peft_model(kit.make_model(tokenizer), LoraConfig(task_type="CAUSAL_LM"))
    callbacks = [Snapshots(), SafePadCallback(monitor=monitor)]
    with operations, flops:
        kit.make_trainer(
            tokenizer, model, rows, callbacks=callbacks, max_steps=5, logging_steps=logging_steps
        ).train()
    return (counts[-1] - counts[1]).tolist()


def test_the_monitor_costs_under_one_percent_and_waits_only_at_logs():
    (elements, _, flops), (more_elements, _, more_flops) = (
        cost_of_steps(m, 1) for m in (False, True)
    )
    assert elements < more_elements < 1.01 * elements
    assert flops < more_flops < 1.01 * flops
    assert cost_of_steps(True, 100)[1] == cost_of_steps(False, 100)[1]
