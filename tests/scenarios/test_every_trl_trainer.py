"""The TRL trainers beyond the common six, experimental ones too, and renamed copies of them."""

import copy
import importlib
import inspect
import types

import pytest
import trl

import kit
import safepad
from safepad.model.objective import Objective
from safepad.read.upstream import kinds

PROMPTS = [{"prompt": chat[:1]} for chat in kit.CHATS]
HINTED = [{**row, "privileged_context": "It is red."} for row in PROMPTS]
MESSAGES = [{"messages": chat} for chat in kit.CHATS]
UNPAIRED = [{**row, "label": bool(number % 2)} for number, row in enumerate(kit.COMPLETIONS)]
SHORT, GROUPS = {"max_completion_length": 4}, {"max_completion_length": 4, "num_generations": 2}
ONLINE = {"max_new_tokens": 4}
RL, PREFERENCE, LABELS = Objective.ONLINE_RL, Objective.PREFERENCE, Objective.LABELS
#: For each trainer: its experimental module, objective, rows, settings and other models.
TRAINERS = {
    "BCO": ("bco", PREFERENCE, UNPAIRED, {}, ["ref_model"]),
    "CPO": ("cpo", PREFERENCE, kit.PREFERENCES, {}, []),
    "ORPO": ("orpo", PREFERENCE, kit.PREFERENCES, {}, []),
    "Distillation": ("distillation", RL, PROMPTS, SHORT, ["teacher_model"]),
    "GKD": ("gkd", LABELS, MESSAGES, ONLINE, ["teacher_model"]),
    "GOLD": ("gold", LABELS, MESSAGES, SHORT, ["teacher_model"]),
    "IWOPD": ("iw_opd", RL, MESSAGES, SHORT, ["teacher_model"]),
    "GMPO": ("gmpo", RL, PROMPTS, GROUPS, ["reward_funcs"]),
    "GFPO": ("gfpo", RL, PROMPTS, GROUPS, ["reward_funcs"]),
    "OnlineDPO": ("online_dpo", RL, PROMPTS, ONLINE, ["ref_model", "reward_funcs"]),
    "NashMD": ("nash_md", RL, PROMPTS, ONLINE, ["ref_model", "reward_funcs"]),
    "XPO": ("xpo", RL, PROMPTS, ONLINE, ["ref_model", "reward_funcs"]),
    "SDFT": ("sdft", RL, HINTED, GROUPS, []),
    "SDPO": ("sdpo", RL, HINTED, GROUPS, ["reward_funcs"]),
}


def module_with(kind):
    for name in ("trl", f"trl.experimental.{TRAINERS[kind][0]}"):
        try:
            module = importlib.import_module(name)
        except ImportError:
            continue
        if hasattr(module, f"{kind}Trainer"):
            return module
    pytest.skip(f"this TRL has no {kind}Trainer")


def build(kind, folder, callbacks=()):
    module, (_, _, rows, settings, helpers) = module_with(kind), TRAINERS[kind]
    tokenizer = kit.make_tokenizer("qwen")
    model = kit.make_model(tokenizer)
    model.config.name_or_path = str(folder)  # Some trainers load a teacher or a tokenizer by it.
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    others = {name: copy.deepcopy(model) for name in helpers}
    if "reward_funcs" in others:
        others["reward_funcs"] = kit.make_model(
            tokenizer, head="SequenceClassification", num_labels=1
        )
        if kind != "NashMD":
            others["reward_processing_classes"] = [copy.deepcopy(tokenizer)]
    return getattr(module, f"{kind}Trainer")(
        model=model,
        args=kit.arguments(getattr(module, f"{kind}Config"), max_steps=2, **settings),
        train_dataset=kit.as_dataset(rows),
        processing_class=tokenizer,
        callbacks=list(callbacks),
        **others,
    )


@pytest.mark.parametrize("kind", TRAINERS)
def test_a_healthy_run_is_read_silent_and_unchanged(kind, tmp_path, capsys):
    plain = build(kind, tmp_path)
    plain.train()
    callback = safepad.SafePadCallback()
    watched = build(kind, tmp_path, [callback])
    watched.train()
    assert kinds.settings_of(watched).objective is TRAINERS[kind][1]
    assert len(kinds.other_models(watched)) >= len(TRAINERS[kind][4])
    assert kit.faults(callback.report) == {}
    assert callback.report.complete and callback.report.coverage[0]["sampled"] > 0
    assert kit.same_weights(watched.model, plain.model)
    assert "safepad/pad_fraction" in watched.state.log_history[0]
    closing = capsys.readouterr().out.splitlines()[-1]
    assert "does this model stop?" in closing and "generations" not in closing


def test_a_teacher_with_a_tokenizer_of_its_own_may_have_a_smaller_vocabulary(tmp_path):
    trainer, smaller = build("GOLD", tmp_path), kit.make_tokenizer()
    trainer.teacher_model = kit.make_model(smaller)
    expected = {"id-out-of-range": "error", "tokenizer-mismatch": "warning"}
    assert kit.faults(safepad.audit(trainer)) == expected
    trainer.teacher_tokenizer = smaller
    assert kit.faults(safepad.audit(trainer)) == {}


@pytest.mark.parametrize(("positions", "expected"), [(16, {"too-long": "error"}), (64, {})])
def test_a_teacher_with_too_few_positions(tmp_path, positions, expected):
    trainer = build("GKD", tmp_path)
    trainer.teacher_model = kit.make_model(trainer.processing_class, "gpt2", n_positions=positions)
    assert kit.faults(safepad.audit(trainer)) == expected


def renamed_copy(cls):
    """As Unsloth makes its trainers: the same source, under another name in a top-level module."""
    module = types.ModuleType(f"Unsloth{cls.__name__}")
    names = vars(inspect.getmodule(cls))
    vars(module).update({name: names[name] for name in names if not name.startswith("__")})
    exec(inspect.getsource(cls).replace(f"class {cls.__name__}", "class _Copy", 1), vars(module))
    return module._Copy


@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_a_renamed_copy_is_read_as_the_original(tokenizer, kind, monkeypatch):
    original = kit.trl_trainer(kind, tokenizer, kit.make_model(tokenizer))
    monkeypatch.setattr(trl, f"{kind}Trainer", renamed_copy(type(original)))
    renamed = kit.trl_trainer(kind, tokenizer, kit.make_model(tokenizer))
    assert type(renamed).__module__.startswith("Unsloth")
    assert kinds.settings_of(renamed) == kinds.settings_of(original)
