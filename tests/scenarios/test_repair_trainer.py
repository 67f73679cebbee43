"""`repair(trainer)`: each row of its table, and its promises."""

import copy
import pickle

import datasets
import kit_media
import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model

import kit
import safepad
from kit import faults
from safepad import SafePadCallback, SafePadCollator, repair

EOS, BOS = 2, 1


def batches(trainer):
    hf.set_seed(0)
    return [dict(batch) for batch in trainer.get_train_dataloader()]


def trained_tokens(trainer):
    """The labels of each row or packed document, in sorted order."""
    rows = []
    for batch in batches(trainer):
        labels = batch["labels"]
        if "attention_mask" in batch or "position_ids" not in batch:
            rows += labels.tolist()
        else:
            starts = (batch["position_ids"].flatten() == 0).nonzero().flatten()[1:]
            rows += [one.tolist() for one in labels.flatten().tensor_split(starts)]
    return sorted(filter(None, ([label for label in row if label != -100] for row in rows)))


def cure_and_train(trainer, *codes):
    assert set(faults(safepad.audit(trainer))) >= set(codes)
    changes = repair(trainer)
    assert changes
    assert repair(trainer) == []
    trainer.add_callback(SafePadCallback(fail_on="warning"))
    trainer.train()
    return changes


def offers_repair(trainer, code):
    return kit.finding(safepad.audit(trainer), code).fix.startswith("safepad.repair(trainer)")


def masked_run(rows=list, **settings):
    tokenizer = kit.make_tokenizer(pad_token="</s>")
    data, collator = rows(kit.ended(tokenizer)), kit.lm_collator(tokenizer)
    return kit.make_trainer(tokenizer, kit.make_model(tokenizer), data, collator, **settings)


def state_of(trainer):
    tokenizer, model = trainer.processing_class, trainer.model
    return (
        trainer.data_collator,
        (tokenizer.pad_token, tokenizer.eos_token, tokenizer.chat_template, len(tokenizer)),
        model.config.to_dict(),
        model.generation_config.to_dict(),
        {name: weight.tolist() for name, weight in model.state_dict().items()},
    )


def one_shot(rows):
    return kit.Stream(rows * 4)


def hub_stream(rows):
    return datasets.Dataset.from_list(rows).to_iterable_dataset()


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (list, {}),
        (tuple, {}),
        (list, {"dataloader_num_workers": 1}),
        (hub_stream, {}),
        (one_shot, {}),
    ],
)
def test_a_masked_stop_is_trained_as_safepads_collator_would(rows, settings):
    repaired, good = masked_run(rows, **settings), masked_run(rows, **settings)
    good.data_collator = SafePadCollator(good.processing_class)
    assert repair(repaired)
    assert repair(repaired) == []
    repaired.add_callback(SafePadCallback(fail_on="warning"))
    for trainer in (repaired, good):
        trainer.train()
    assert kit.same_weights(repaired.model, good.model)


def test_a_healthy_run_is_not_touched(tokenizer, model, capsys):
    trainer = kit.make_trainer(tokenizer, model, kit.ended(tokenizer))
    before = state_of(trainer)
    assert repair(trainer=trainer) == []
    assert state_of(trainer) == before
    assert "changed nothing" in capsys.readouterr().out


def without_eos():
    """Its repair adds a token and an embedding row, which are the hardest changes to undo."""
    tokenizer = kit.make_tokenizer("llama2", eos_token=None)
    model = kit.make_model(tokenizer)
    rows = [dict(tokenizer(text)) for text in kit.TEXTS]
    return kit.make_trainer(tokenizer, model, rows, kit.lm_collator(tokenizer))


@pytest.mark.parametrize("build", [masked_run, without_eos])
def test_a_dry_run_lists_the_same_changes_and_makes_none(build, capsys):
    trainer = build()
    before = state_of(trainer)
    planned = repair(trainer, dry_run=True)
    assert state_of(trainer) == before
    assert "would make" in capsys.readouterr().out
    assert planned == repair(trainer) != []
    assert faults(safepad.audit(trainer)) == {}


@pytest.mark.parametrize("build", [masked_run, without_eos])
def test_a_repair_that_fails_has_changed_nothing(build, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    trainer = build()
    before = state_of(trainer)
    monkeypatch.setattr("safepad.repairing.rounds.report_on", interrupt)
    with pytest.raises(KeyboardInterrupt):
        repair(trainer)
    assert state_of(trainer) == before


def test_the_result_pickles_and_keeps_the_users_collator():
    trainer = masked_run()
    own, changes = trainer.data_collator, repair(trainer)
    assert trainer.data_collator.data_collator is own
    assert trainer.data_collator.tokenizer is own.tokenizer
    rows = kit.ended(own.tokenizer)[:4]
    for twin in (
        pickle.loads(pickle.dumps(trainer.data_collator)),
        copy.deepcopy(trainer.data_collator),
    ):
        assert (twin(rows)["labels"] == EOS).sum() == 4
    assert pickle.loads(pickle.dumps(changes)) == changes


def test_what_needs_a_choice_is_left_and_printed(capsys):
    tokenizer = kit.make_tokenizer(pad_token="</s>")
    rows = kit.ended(tokenizer, truncation=True, max_length=13)
    trainer = kit.make_trainer(
        tokenizer, kit.make_model(tokenizer), rows, kit.lm_collator(tokenizer)
    )
    arguments = trainer.args.to_dict()
    repair(trainer)
    assert faults(safepad.audit(trainer)) == {"stop-truncated": "warning"}
    assert trained_tokens(trainer) == sorted(row["input_ids"] for row in rows)
    assert trainer.args.to_dict() == arguments
    assert "warning  stop-truncated" in capsys.readouterr().out


def test_batches_that_bypass_the_data_collator_are_left(capsys):
    class OwnLoader(hf.Trainer):
        def get_train_dataloader(self):
            collator = kit.lm_collator(self.processing_class)
            return torch.utils.data.DataLoader(self.train_dataset, 4, collate_fn=collator)

    trainer = masked_run(extra={"cls": OwnLoader})
    before = state_of(trainer)
    assert not offers_repair(trainer, "stop-masked")
    assert repair(trainer) == []
    assert state_of(trainer) == before
    assert "fix: data_collator=SafePadCollator" in capsys.readouterr().out


@pytest.mark.parametrize("family", ["llama2", "llama3", "gpt2"])
def test_a_missing_pad_costs_no_embedding_row(family):
    tokenizer = kit.make_tokenizer(family)
    model, rows = kit.make_model(tokenizer), kit.ended(tokenizer)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))
    trainer = kit.make_trainer(tokenizer, model, rows, kit.lm_collator(tokenizer))
    cure_and_train(trainer, "pad-missing")
    assert (
        len(tokenizer)
        == len(model.get_input_embeddings().weight)
        == len(kit.make_tokenizer(family))
    )
    assert trained_tokens(trainer) == sorted(row["input_ids"] for row in rows)


def test_rows_padded_with_a_token_that_has_no_embedding_row():
    tokenizer = kit.make_tokenizer("llama2")
    model, size = kit.make_model(tokenizer), len(tokenizer)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    rows = kit.ended(tokenizer, padding="max_length", max_length=24)
    trainer = kit.make_trainer(tokenizer, model, rows, kit.lm_collator(tokenizer))
    cure_and_train(trainer, "id-out-of-range")
    assert len(model.get_input_embeddings().weight) == size
    assert trained_tokens(trainer) == sorted(row["input_ids"] for row in kit.ended(tokenizer))


@pytest.mark.parametrize("container", [list, tuple])
def test_a_loss_mask_that_trainer_would_drop(tokenizer, model, container):
    rows = kit.ended(tokenizer)
    masked = [
        {**row, "completion_mask": [0] * 4 + [1] * (len(row["input_ids"]) - 4)} for row in rows
    ]
    trainer = kit.make_trainer(tokenizer, model, container(masked), kit.lm_collator(tokenizer))
    cure_and_train(trainer, "mask-lost")
    assert trained_tokens(trainer) == sorted(row["input_ids"][4:] for row in rows)


def test_every_turn_of_a_conversation_gets_its_stop_back():
    tokenizer = kit.make_tokenizer("qwen", pad_token="<|im_end|>")
    chats = [one + other for one, other in zip(kit.CHATS, kit.CHATS[1:], strict=False)]
    rows = kit.chat_rows(tokenizer, chats, masks=True)

    def by_id(rows):
        batch = SafePadCollator(tokenizer)(rows)
        batch["labels"][batch["input_ids"] == tokenizer.pad_token_id] = -100
        return batch

    trainers = [
        kit.make_trainer(
            tokenizer, kit.make_model(tokenizer), rows, one, remove_unused_columns=False
        )
        for one in (by_id, None)
    ]
    cure_and_train(trainers[0], "stop-masked")
    for ours, good in zip(*map(trained_tokens, trainers), strict=True):
        assert ours.count(tokenizer.eos_token_id) == good.count(tokenizer.eos_token_id) == 2


def test_a_collator_that_tokenizes_and_brings_pictures(tokenizer, model):
    def collator(rows):
        batch = tokenizer(["<s>" + row["text"] for row in rows], padding=True, return_tensors="pt")
        return {
            **batch,
            "labels": batch["input_ids"].clone(),
            "token_type_ids": batch["attention_mask"] * 7,
            "pixel_values": torch.ones(len(rows), 3, 4, 4),
        }

    rows = [{"text": text} for text in kit.TEXTS]
    trainer = kit.make_trainer(tokenizer, model, rows, collator, remove_unused_columns=False)
    repair(trainer)
    assert faults(safepad.audit(trainer)) == {}
    assert trained_tokens(trainer) == sorted(row["input_ids"] for row in kit.ended(tokenizer))
    for batch in batches(trainer):
        assert torch.equal(batch["token_type_ids"], batch["attention_mask"] * 7)
        assert batch["pixel_values"].shape[1:] == (3, 4, 4)


@pytest.mark.downloads
@pytest.mark.parametrize("fault", ["pad-in-loss", "stop-absent"])
def test_an_encoder_decoders_targets(fault):
    tokenizer = kit.real_tokenizer(kit.T5)
    model, good = kit.make_model(tokenizer, "t5"), kit.seq2seq_rows(tokenizer)
    if fault == "pad-in-loss":
        rows = kit.seq2seq_rows(tokenizer, padding="max_length", max_length=24)
    else:
        rows = [{**row, "labels": row["labels"][:-1]} for row in good]
    collator = hf.DataCollatorForSeq2Seq(tokenizer, model)
    trainer = kit.make_trainer(tokenizer, model, rows, collator, predict_with_generate=True)
    cure_and_train(trainer, fault)
    assert trained_tokens(trainer) == sorted(row["labels"] for row in good)
    for batch in batches(trainer):
        expected = model.prepare_decoder_input_ids_from_labels(batch["labels"])
        trained = batch["labels"] != -100
        assert torch.equal(batch["decoder_input_ids"][trained], expected[trained])


@pytest.mark.downloads
def test_whisper_keeps_its_pad_and_gets_its_stop():
    tokenizer = kit.real_tokenizer("openai/whisper-tiny")
    parts = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    sizes = {f"{side}_{name}": parts[name] for side in ("encoder", "decoder") for name in parts}
    config = hf.AutoConfig.from_pretrained(
        "openai/whisper-tiny", d_model=8, max_source_positions=5, forced_decoder_ids=None, **sizes
    )

    def by_id(rows):
        ids = tokenizer.pad([{"input_ids": row["labels"]} for row in rows], return_tensors="pt")
        labels = ids.input_ids.masked_fill(ids.input_ids == tokenizer.pad_token_id, -100)
        return {"input_features": torch.ones(len(rows), 80, 10), "labels": labels}

    rows = [{"labels": tokenizer(text)["input_ids"]} for text in kit.TEXTS]
    model, size = hf.WhisperForConditionalGeneration(config), len(tokenizer)
    trainer = kit.make_trainer(tokenizer, model, rows, by_id)
    cure_and_train(trainer, "stop-masked", "special-doubled")
    assert trained_tokens(trainer) == sorted(row["labels"][1:] for row in rows)
    repair(tokenizer, model)
    assert (len(tokenizer), tokenizer.pad_token) == (size, "<|endoftext|>")


@pytest.mark.parametrize(
    "settings",
    [{}, {"packing": True, "max_length": 64}, {"padding_free": True, "max_length": None}],
)
def test_sft_with_a_doubled_bos(tokenizer, settings):
    def build(prefix):
        rows = [{"text": prefix + text} for text in kit.TEXTS]
        return kit.trl_trainer("SFT", tokenizer, kit.make_model(tokenizer), rows, **settings)

    trainer = build("<s>")
    cure_and_train(trainer, "special-doubled")
    assert trained_tokens(trainer) == trained_tokens(build(""))
    for batch in batches(trainer):
        if "cu_seq_lens_q" in batch:  # TRL pads it by repeating its last value.
            starts = (batch["position_ids"].flatten() == 0).nonzero().flatten()
            bounds = [*starts.tolist(), batch["input_ids"].numel()]
            assert batch["cu_seq_lens_q"].unique().tolist() == bounds


@pytest.mark.parametrize("kind", ["DPO", "KTO", "Reward"])
def test_preference_trainers_with_a_doubled_bos(tokenizer, kind):
    head = "SequenceClassification" if kind == "Reward" else "CausalLM"
    model = kit.make_model(tokenizer, head=head, num_labels=1)
    rows = kit.PREFERENCES if kind != "KTO" else [{**row, "label": True} for row in kit.COMPLETIONS]
    rows = [{**row, "prompt": "<s><s>" + row["prompt"]} for row in rows]
    trainer = kit.trl_trainer(kind, tokenizer, model, rows)
    cure_and_train(trainer, "special-doubled")
    for batch in batches(trainer):
        ids = next(
            batch[one]
            for one in ("input_ids", "completion_input_ids", "prompt_input_ids")
            if one in batch
        )
        assert ((ids == BOS).sum(1) == 1).all()


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_rollouts_stop_at_the_end_of_turn(kind):
    tokenizer = kit.make_tokenizer("gemma", family_stops=None)
    rows = [{"prompt": chat[:1]} for chat in kit.CHATS]
    end = tokenizer.convert_tokens_to_ids("<end_of_turn>")
    options = {"generation_kwargs": {"sequence_bias": [[[end], 30.0]]}, "max_steps": 1}
    trainer = kit.trl_trainer(kind, tokenizer, kit.make_model(tokenizer), rows, **options)
    repair(trainer)
    assert faults(safepad.audit(trainer)) == {}
    trainer.train()
    assert kit.logged(trainer, "completions/clipped_ratio") == [0]
    assert end in trainer.model.generation_config.eos_token_id


def test_bad_arguments(tokenizer, model):
    trainer = masked_run()
    with pytest.raises(TypeError, match="with a Trainer alone"):
        repair(trainer, model)
    rows, extra = [{"input_ids": [1, 2], "labels": [1, 2]}], {"processing_class": None}
    with pytest.raises(ValueError, match="processing_class=tokenizer"):
        repair(kit.make_trainer(tokenizer, model, rows, hf.default_data_collator, extra=extra))


def test_the_pair_repair_takes_a_compiled_model():
    tokenizer = kit.make_tokenizer("llama2")
    model = kit.make_model(tokenizer)
    repair(tokenizer, torch.compile(model, backend="eager"))
    assert model.config.pad_token_id == len(model.get_input_embeddings().weight) - 1


def test_the_pair_repair_keeps_a_ctc_models_blank(tmp_path):
    (tmp_path / "vocab.json").write_text('{"a": 0, "|": 1, "<unk>": 2, "<pad>": 3}')
    tokenizer = hf.Wav2Vec2CTCTokenizer(str(tmp_path / "vocab.json"))
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "conv_dim": [8] * 7,
    }
    model = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(vocab_size=len(tokenizer), pad_token_id=0, **sizes))
    assert [str(one) for one in repair(tokenizer, model)] == ["config.pad_token_id: 0 -> 3"]


def test_a_decoder_that_generates_from_its_rows_gets_no_stop_after_a_prompt(tokenizer, model):
    tokenizer.padding_side, rows = "left", [dict(tokenizer(text)) for text in kit.TEXTS]
    settings = {"predict_with_generate": True, "eval_strategy": "epoch"}
    collator, extra = kit.lm_collator(tokenizer), {"eval_dataset": rows}
    trainer = kit.make_trainer(tokenizer, model, rows, collator, extra=extra, **settings)
    assert repair(trainer) == []
    assert not any((batch["input_ids"] == EOS).any() for batch in trainer.get_eval_dataloader())


@pytest.mark.parametrize("cut", ["train", "eval"])
def test_one_splits_missing_stops_put_none_on_the_other_splits_cut_rows(tokenizer, model, cut):
    whole = [dict(tokenizer(text)) for text in kit.TEXTS]
    short = kit.ended(tokenizer, truncation=True, max_length=13)
    rows, extra = (
        (short, {"eval_dataset": whole}) if cut == "train" else (whole, {"eval_dataset": short})
    )
    trainer = kit.make_trainer(tokenizer, model, rows, kit.lm_collator(tokenizer), extra=extra)
    assert repair(trainer)
    stops = (trainer.data_collator(short)["labels"] == EOS).sum(1).tolist()
    assert stops == [row["input_ids"].count(EOS) for row in short]
    assert (trainer.data_collator(whole)["labels"] == EOS).any()


def vision_run(build, start="", positions=False):
    """Its collator masks by id where pad is EOS, and leaves the placeholders in the labels."""
    processor, model = build()
    examples = [(start + text, images) for text, images in kit_media.vision_examples([1] * 8)]

    def collator(rows):
        batch = kit_media.vision_batch(processor, [examples[row["number"]] for row in rows])
        ids = batch["input_ids"]
        if positions:
            batch["position_ids"] = torch.arange(ids.shape[1]).expand(3, *ids.shape)
        return {**batch, "labels": ids.masked_fill(ids == EOS, -100)}

    rows, settings = [{"number": number} for number in range(8)], {"remove_unused_columns": False}
    return kit.make_trainer(processor.tokenizer, model, rows, collator, max_steps=1, **settings)


def test_a_vision_run_whose_second_fault_the_first_cure_makes_an_info():
    trainer = vision_run(kit_media.llava)
    cure_and_train(trainer, "stop-masked", "placeholder-in-loss")
    assert safepad.audit(trainer).findings == []


@pytest.mark.parametrize("positions", [False, True])
def test_no_token_moves_under_positions_that_have_three_axes(positions):
    trainer = vision_run(kit_media.qwen2_vl, "<s>", positions)
    assert offers_repair(trainer, "special-doubled") is not positions
    repair(trainer)
    assert list(faults(safepad.audit(trainer))) == (["special-doubled"] if positions else [])
    trainer.train()


def test_a_ctc_run_whose_labels_are_padded_with_the_blank():
    processor, model = kit_media.wav2vec2()
    rows = kit_media.speech_rows(processor)

    def collator(rows):
        batch = safepad.SafePadCollator(processor, model)(rows)
        return {**batch, "labels": batch["labels"].clamp(min=0)}

    trainer = kit.make_trainer(processor, model, rows, collator, max_steps=1)
    cure_and_train(trainer, "pad-in-loss")
    assert trained_tokens(trainer) == sorted(row["labels"] for row in rows)


def test_no_cure_is_claimed_for_a_model_that_train_makes_again():
    tokenizer = kit.make_tokenizer("gemma", family_stops=None)
    rows, extra = kit.chat_rows(tokenizer), {"model_init": lambda: kit.make_model(tokenizer)}
    trainer = kit.make_trainer(tokenizer, None, rows, kit.lm_collator(tokenizer), extra=extra)
    assert repair(trainer) == []
    assert "stop-not-configured" in faults(safepad.audit(trainer))
    assert not offers_repair(trainer, "stop-not-configured")


def test_repair_is_not_offered_for_prompts_that_the_trainer_encodes_itself(tokenizer, model):
    rows = [{"prompt": "<s>" + row["prompt"]} for row in kit.PROMPTS]
    report = safepad.audit(kit.trl_trainer("GRPO", tokenizer, model, rows))
    assert "repair" not in kit.finding(report, "special-doubled").fix


def with_own_loader(wrap):
    class OwnLoader(hf.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset, 4, collate_fn=wrap(self))

    return masked_run(extra={"cls": OwnLoader})


def with_doubled_bos(change):
    tokenizer = kit.make_tokenizer()
    rows = kit.ended(tokenizer, ["<s>" + text for text in kit.TEXTS])

    def collator(rows):
        batch = SafePadCollator(tokenizer)(rows)
        return {**batch, **change(batch)}

    return kit.make_trainer(tokenizer, kit.make_model(tokenizer), rows, collator)


def square_mask(batch):
    mask = batch["attention_mask"]
    return {"attention_mask": (mask[:, None, :, None] * mask[:, None, None, :]).tril().bool()}


def with_new_word(wrap):
    tokenizer = kit.make_tokenizer()
    model = wrap(kit.make_model(tokenizer))
    tokenizer.add_tokens("<tool>", special_tokens=True)
    rows = kit.ended(tokenizer, ["<tool>" + text for text in kit.TEXTS])
    return kit.make_trainer(tokenizer, model, rows)


def with_new_word_and_optimizer(_):
    trainer = with_new_word(lambda model: model)
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters())
    return trainer


def with_no_eos(wrap):
    trainer = without_eos()
    tokenizer, rows = trainer.processing_class, trainer.train_dataset
    return kit.make_trainer(tokenizer, wrap(trainer.model), rows)


def scored_in_advance(precompute):
    tokenizer = kit.make_tokenizer()
    rows = [{**row, "prompt": "<s><s>" + row["prompt"]} for row in kit.PREFERENCES]
    model = kit.make_model(tokenizer)
    return kit.trl_trainer("DPO", tokenizer, model, rows, precompute_ref_log_probs=precompute)


def as_adapter(model):
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))


@pytest.mark.parametrize(
    ("build", "setting", "code", "is_curable"),
    [
        (with_own_loader, lambda own: own.data_collator, "stop-masked", True),
        (with_own_loader, lambda own: kit.lm_collator(own.processing_class), "stop-masked", False),
        (with_doubled_bos, lambda batch: {}, "special-doubled", True),
        (with_doubled_bos, square_mask, "special-doubled", True),
        (with_new_word, lambda model: model, "id-out-of-range", True),
        (with_new_word, as_adapter, "id-out-of-range", False),
        (with_new_word_and_optimizer, None, "id-out-of-range", False),
        (with_no_eos, lambda model: model, "eos-missing", True),
        (with_no_eos, as_adapter, "eos-missing", False),
        (scored_in_advance, False, "special-doubled", True),
        (scored_in_advance, True, "special-doubled", False),
    ],
)
def test_repair_is_offered_just_where_it_cures(build, setting, code, is_curable):
    trainer = build(setting)
    assert offers_repair(trainer, code) is is_curable
    repair(trainer)
    assert (code not in faults(safepad.audit(trainer))) is is_curable


def test_a_cure_that_did_not_work_is_taken_back():
    def undoing(trainer):
        def collator(rows):
            batch = trainer.data_collator(rows)
            return {**batch, "labels": batch["labels"].masked_fill(batch["labels"] == EOS, -100)}

        return collator

    trainer = with_own_loader(undoing)
    before = state_of(trainer)
    assert repair(trainer) == []
    assert state_of(trainer) == before


def test_a_loader_that_only_seems_to_bypass_the_collator_is_still_cured():
    cure_and_train(with_own_loader(lambda own: copy.copy(own.data_collator)), "stop-masked")


def test_a_loader_that_wraps_the_trainers_collator_is_cured_although_that_was_not_promised():
    trainer = with_own_loader(lambda own: lambda rows: own.data_collator(rows))
    assert not offers_repair(trainer, "stop-masked")
    assert safepad.repair(trainer) and kit.faults(safepad.audit(trainer)) == {}
