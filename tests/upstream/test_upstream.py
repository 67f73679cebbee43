"""Each internal of transformers, TRL, PEFT and datasets that safepad leans on. If one of these
fails, that internal has moved: fix read/upstream/, saved/checkpoint.py or read/scan.py.
"""

import pytest
import transformers as hf
from datasets import Dataset
from peft import LoraConfig, get_peft_model

import kit
from safepad.model.objective import Objective
from safepad.read.trainer import source_of_loader
from safepad.read.upstream import kinds, loop


class Recorder(hf.TrainerCallback):
    def __init__(self):
        self.seen = {}

    def on_train_begin(self, args, state, control, **kwargs):
        self.seen.update(kwargs, trainer=loop.calling_trainer(self))

    def on_log(self, args, state, control, logs, **kwargs):
        self.seen["history is a copy"] = state.log_history[-1] == {
            **logs,
            "step": state.global_step,
        }
        self.seen.setdefault("first log", dict(logs))
        self.seen["last log"] = dict(logs)


@pytest.fixture
def recorded(tokenizer, model):
    recorder = Recorder()
    trainer = kit.make_trainer(tokenizer, model, kit.ended(tokenizer), callbacks=[recorder])
    trainer.train()
    return trainer, recorder.seen


def test_the_trainer_is_on_a_callbacks_stack(recorded):
    assert recorded[1]["trainer"] is recorded[0]


def test_the_dataloader_shows_its_rows_collator_and_batch_size(recorded):
    trainer, seen = recorded
    source = source_of_loader("train", seen["train_dataloader"])
    assert (len(source.dataset), source.collator, source.batch_size) == (
        32,
        trainer.data_collator,
        4,
    )
    assert not source.may_skip_rows


def test_on_log_follows_the_history_and_logs_can_be_told_apart(recorded):
    seen = recorded[1]
    assert seen["history is a copy"]
    assert {"loss", "grad_norm", "learning_rate"} <= set(seen["first log"])
    assert "train_runtime" in seen["last log"]
    found = [loop.kind_of_log(seen[name]) for name in ("first log", "last log")]
    assert found == [loop.LogKind.TRAINING, loop.LogKind.FINAL]


def test_the_handler_reads_its_list_anew_for_each_event(tokenizer, model):
    order = []

    class Named(hf.TrainerCallback):
        def on_step_end(self, *_, **__):
            order.append(self)
            loop.place_callback(trainer, second, 0)

    first, second = Named(), Named()
    trainer = kit.make_trainer(tokenizer, model, kit.ended(tokenizer), callbacks=[first, second])
    trainer.train()
    assert order[:4] == [first, second, second, first]


def test_train_copies_the_tokenizers_ids_to_the_configs(tokenizer):
    model = kit.make_model(tokenizer, pad_token_id=0, eos_token_id=1)
    trainer = kit.make_trainer(tokenizer, model, kit.ended(tokenizer))
    assert model.config.pad_token_id == 0
    trainer.train()
    assert (model.config.pad_token_id, set(model.generation_config.eos_token_id)) == (3, {1, 2})


def test_a_plain_trainers_settings(recorded):
    settings = kinds.settings_of(recorded[0])
    assert not (settings.own_loss or settings.sharded or settings.objective.compares_answers)


def test_a_loader_passes_over_a_generation_config_beside_an_adapter(model, tmp_path):
    model.save_pretrained(tmp_path / "base")
    base = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    get_peft_model(base, LoraConfig(task_type="CAUSAL_LM")).save_pretrained(tmp_path / "adapter")
    hf.GenerationConfig(eos_token_id=9).save_pretrained(tmp_path / "adapter")
    reloaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert reloaded.generation_config.eos_token_id == 2


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("SFT", {"max_length": 40}, {"max_length": 40, "ignores_completion_mask": True}),
        ("SFT", {"packing": True, "packing_strategy": "wrapped"}, {"splits_documents": True}),
        ("SFT", {"completion_only_loss": True}, {"asks_for_mask": "completion_only_loss"}),
        ("SFT", {"packing": True}, {"splits_documents": False}),
        ("DPO", {"max_length": 600}, {"max_length": 600, "objective": Objective.PREFERENCE}),
        ("KTO", {}, {"objective": Objective.PREFERENCE}),
        ("GRPO", {}, {"objective": Objective.ONLINE_RL, "rollout_stops": (2,)}),
        ("RLOO", {}, {"objective": Objective.ONLINE_RL, "rollout_stops": (2,)}),
    ],
)
def test_trls_settings(tokenizer, model, kind, options, expected):
    settings = kinds.settings_of(kit.trl_trainer(kind, tokenizer, model, **options))
    assert {name: getattr(settings, name) for name in expected} == expected
    assert not settings.own_loss


def test_a_temperature_does_not_make_dpo_online(tokenizer, model):
    trainer = kit.trl_trainer("DPO", tokenizer, model)
    trainer.args.temperature = 1.0
    assert kinds.settings_of(trainer).objective is Objective.PREFERENCE


def test_grpo_logs_the_share_of_clipped_completions(tokenizer, model):
    trainer = kit.trl_trainer("GRPO", tokenizer, model, max_steps=1)
    trainer.train()
    assert 0 <= loop.rollout_stop_rate(trainer.state.log_history[0]) <= 1


def test_a_selection_keeps_the_table_and_maps_into_it():
    selection = Dataset.from_dict({"place": range(5)}).select([4, 0, 2]).select([2, 0])
    assert selection._indices.column(0).to_pylist() == [2, 4]
    assert selection.data.table["place"].to_pylist() == list(range(5))
