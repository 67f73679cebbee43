"""Where `compute_loss` is overridden, what the loss trains is read from its gradient."""

import pytest
import torch
import transformers as hf
import trl

import kit
import safepad
from kit import faults
from safepad import SafePadCallback, SafePadCollator, SafePadError

pytestmark = pytest.mark.filterwarnings("ignore::safepad.SafePadWarning")


def by_position(inputs):
    return inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)


def passes_on(loss, model, inputs):
    return loss(inputs)


def counts_tokens(loss, model, inputs):
    return loss(inputs) + 0 * int(inputs["attention_mask"].sum())


def scales_in_place(loss, model, inputs):
    return model(**inputs).loss.mul_(2)


def relabels(loss, model, inputs):
    return loss({**inputs, "labels": by_position(inputs)})


def relabels_in_place(loss, model, inputs):
    inputs["labels"].copy_(by_position(inputs))
    return loss(inputs)


def relabels_if_needed(loss, model, inputs):
    is_needed = (inputs["labels"] != by_position(inputs)).any()
    return (relabels if is_needed else passes_on)(loss, model, inputs)


def reads_logits(loss, model, inputs):
    logits = model(**inputs).logits[:, :-1].transpose(1, 2)
    return torch.nn.functional.cross_entropy(logits, by_position(inputs)[:, 1:])


def adds_a_loss_for_stops(loss, model, inputs):
    output = model(**inputs)
    return output.loss - output.logits[:, :-1, 2][by_position(inputs)[:, 1:] == 2].mean()


def masks_by_id(loss, model, inputs):
    return loss({**inputs, "labels": inputs["labels"].masked_fill(inputs["labels"] == 2, -100)})


def build(own, data=list, collator=kit.lm_collator, callback=None, kind="llama", **settings):
    """By default, pad is EOS and the collator masks it."""

    class Own(hf.Trainer):
        def compute_loss(self, model, inputs, **options):
            stock = super().compute_loss
            return own(lambda batch: stock(model, batch, **options), model, inputs)

        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    tokenizer = kit.make_tokenizer(pad_token="</s>")
    model, rows = kit.make_model(tokenizer, kind), data(kit.ended(tokenizer))
    callbacks, extra = [callback] if callback else [], {"cls": Own}
    return kit.make_trainer(
        tokenizer, model, rows, collator(tokenizer), callbacks=callbacks, extra=extra, **settings
    )


def assert_stopped_untrained(trainer, code):
    untrained = kit.make_model(trainer.processing_class)
    with pytest.raises(SafePadError) as caught:
        trainer.train()
    assert faults(caught.value.report) == {code: "error"}
    assert not any("safepad failed" in entry for entry in caught.value.report.skipped)
    assert kit.same_weights(trainer.model, untrained)
    assert all(weight.grad is None for weight in trainer.model.parameters())
    return kit.finding(caught.value.report, code)


@pytest.mark.parametrize("own", [passes_on, counts_tokens, scales_in_place])
@pytest.mark.parametrize("data", [list, kit.Stream])
def test_a_loss_that_passes_its_labels_on_keeps_the_error(own, data):
    trainer = build(own, data, callback=SafePadCallback(), gradient_accumulation_steps=2)
    assert_stopped_untrained(trainer, "stop-masked")


@pytest.mark.parametrize("own", [relabels, relabels_in_place, relabels_if_needed])
@pytest.mark.parametrize("data", [list, kit.Stream])
def test_a_loss_that_corrects_its_batch_is_silent_and_unchanged(own, data):
    callback, options = SafePadCallback(fail_on="warning"), {"gradient_accumulation_steps": 2}
    watched, plain = build(own, data, callback=callback, **options), build(own, data, **options)
    watched.train(), plain.train()
    assert faults(callback.report) == {}
    assert "the first 24 rows checked, all end on a supervised" in callback.report.summary
    assert kit.same_weights(watched.model, plain.model)


def test_label_smoothing_is_no_loss_of_the_users_own():
    smoothed = {"label_smoothing_factor": 0.1}
    trainer = build(passes_on, callback=SafePadCallback(), **smoothed)
    assert_stopped_untrained(trainer, "stop-masked")
    callback = SafePadCallback()
    watched, plain = build(relabels, callback=callback, **smoothed), build(relabels, **smoothed)
    watched.train(), plain.train()
    assert faults(callback.report) == {}
    assert kit.same_weights(watched.model, plain.model)


@pytest.mark.parametrize("own", [reads_logits, adds_a_loss_for_stops])
def test_a_loss_that_trains_the_stop_from_the_logits_clears_the_fault(own):
    callback = SafePadCallback(fail_on="warning")
    build(own, callback=callback).train()
    assert (faults(callback.report), callback.report.complete) == ({}, True)


def test_a_loss_that_reads_the_logits_and_the_masked_labels_is_stopped():
    def own(_, model, inputs):
        logits = model(inputs["input_ids"], inputs["attention_mask"]).logits[:, :-1]
        return torch.nn.functional.cross_entropy(logits.transpose(1, 2), inputs["labels"][:, 1:])

    found = assert_stopped_untrained(build(own, callback=SafePadCallback()), "stop-masked")
    assert "32 of 32" in found.message and "repair" in found.fix


@pytest.mark.parametrize("module", ["unsloth_compiled_module_llama", "another_library"])
def test_a_model_class_from_another_library_keeps_the_error(module):
    tokenizer = kit.make_tokenizer(pad_token="</s>")
    model, forward = kit.make_model(tokenizer), hf.LlamaForCausalLM.forward
    model.__class__ = type("Fast", (type(model),), {"forward": forward, "__module__": module})
    parts = tokenizer, model, kit.ended(tokenizer), kit.lm_collator(tokenizer)
    assert kit.audit(*parts).ok == (module == "another_library")
    assert_stopped_untrained(kit.make_trainer(*parts, callbacks=[SafePadCallback()]), "stop-masked")


def test_a_stock_model_whose_loss_shifts_twice_is_stopped(tokenizer, model):
    stock = model.loss_function
    model.loss_function = lambda logits, labels, **more: stock(logits, labels.roll(-1, 1), **more)
    rows, callbacks = kit.ended(tokenizer), [SafePadCallback()]
    trainer = kit.make_trainer(tokenizer, model, rows, callbacks=callbacks)
    assert_stopped_untrained(trainer, "labels-shifted")


def test_a_loss_that_spoils_a_healthy_batch_is_stopped():
    trainer = build(masks_by_id, collator=SafePadCollator, callback=SafePadCallback())
    assert "repair" not in assert_stopped_untrained(trainer, "stop-masked").fix


def late_fault(rows):
    """The first batches are healthy."""
    masked = [{**row, "labels": [*row["input_ids"][:-1], -100]} for row in rows[16:]]
    return [{**row, "labels": row["input_ids"]} for row in rows[:16]] + masked


def test_an_override_that_only_calls_super_keeps_an_error_that_no_step_shows(tokenizer, model):
    class Own(hf.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            return super().compute_loss(model, inputs, *args, **kwargs)

    rows, collator = late_fault(kit.ended(tokenizer)), hf.DataCollatorForSeq2Seq(tokenizer)
    trainer = kit.make_trainer(tokenizer, model, rows, collator, extra={"cls": Own})
    assert faults(safepad.audit(trainer)) == {"stop-masked": "error"}


def from_its_labels(_, model, inputs):
    labels = inputs.pop("labels")
    logits = model(**inputs).logits[:, :-1].transpose(1, 2)
    return torch.nn.functional.cross_entropy(logits, labels[:, 1:])


def counts_first(loss, model, inputs):
    return 0 * int(inputs["attention_mask"].sum()) + loss(inputs)


@pytest.mark.parametrize("own", [passes_on, counts_first, from_its_labels])
def test_a_loss_that_may_correct_a_later_batch_is_stopped_by_the_first_that_it_does_not(own):
    trainer = build(own, late_fault, hf.DataCollatorForSeq2Seq, SafePadCallback())
    trainer.args.max_steps = 8
    with (
        pytest.warns(safepad.SafePadWarning, match="stop-masked.*may intend that"),
        pytest.raises(SafePadError, match="stopped this run after step 4") as caught,
    ):
        trainer.train()
    assert (faults(caught.value.report), trainer.state.global_step) == ({"stop-masked": "error"}, 4)


@pytest.mark.parametrize("own", [relabels, relabels_if_needed])
def test_a_correction_that_the_first_batch_does_not_need_is_not_stopped(own):
    callback = SafePadCallback()
    build(own, late_fault, hf.DataCollatorForSeq2Seq, callback).train()
    assert callback.report.ok


def test_a_loss_that_makes_the_missing_attention_mask_is_not_stopped():
    def without_mask(tokenizer):
        collator = SafePadCollator(tokenizer, padding_side="left")
        return lambda rows: {name: collator(rows)[name] for name in ("input_ids", "labels")}

    def makes_mask(loss, model, inputs):
        return loss({**inputs, "attention_mask": ((inputs["input_ids"] == 1).cumsum(1) > 0).long()})

    callback = SafePadCallback()
    build(makes_mask, collator=without_mask, callback=callback).train()
    assert faults(callback.report) == {}
    trainer = build(passes_on, collator=without_mask, callback=SafePadCallback())
    assert_stopped_untrained(trainer, "attention-mismatch")


@pytest.mark.parametrize("is_late", [False, True])
def test_a_subclass_of_sft_that_passes_the_call_on(monkeypatch, is_late):
    class Own(trl.SFTTrainer):
        def compute_loss(self, *args, **kwargs):
            return 2 * super().compute_loss(*args, **kwargs)

        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    monkeypatch.setattr(trl, "SFTTrainer", Own)
    tokenizer = kit.make_tokenizer(pad_token="</s>")
    rows, collator = kit.ended(tokenizer), kit.lm_collator(tokenizer)
    if is_late:
        rows, collator = late_fault(rows), hf.DataCollatorForSeq2Seq(tokenizer)
    trainer = kit.trl_trainer(
        *("SFT", tokenizer, kit.make_model(tokenizer), rows),
        callbacks=[SafePadCallback()],
        extra={"data_collator": collator},
        dataset_kwargs={"skip_prepare_dataset": True},
    )
    assert_stopped_untrained(trainer, "stop-masked")


def dpo_subclass(monkeypatch, own, callbacks, masks_answers=False, family="qwen"):
    stock = trl.DPOTrainer

    class Own(stock):
        def compute_loss(self, model, inputs, **options):
            return own(lambda one: stock.compute_loss(self, model, one, **options), model, inputs)

        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    tokenizer = kit.make_tokenizer(family)
    with monkeypatch.context() as patch:
        patch.setattr(trl, "DPOTrainer", Own)
        trainer = kit.trl_trainer("DPO", tokenizer, kit.make_model(tokenizer), callbacks=callbacks)
    if masks_answers:
        collate = trainer.data_collator
        trainer.data_collator = lambda rows: with_answer_masks(collate(rows), 0)
    return trainer


def with_answer_masks(batch, value):
    names = {"completion_mask", "chosen_attention_mask", "rejected_attention_mask"} & set(batch)
    return {**batch, **{name: torch.full_like(batch[name], value) for name in names}}


def test_a_subclass_of_dpo_that_passes_the_call_on(monkeypatch):
    callback = SafePadCallback(ignore=["stop-truncated"])
    faulty = dpo_subclass(monkeypatch, passes_on, [callback], masks_answers=True)
    assert_stopped_untrained(faulty, "no-labels")
    callback = SafePadCallback()
    watched, plain = (dpo_subclass(monkeypatch, passes_on, one) for one in ([callback], []))
    watched.train(), plain.train()
    assert callback.report.complete and faults(callback.report) == {}
    assert kit.same_weights(watched.model, plain.model)


def test_a_subclass_of_dpo_that_changes_its_pairs_is_judged_by_them(monkeypatch):
    def unmasks(loss, model, inputs):
        return loss(with_answer_masks(inputs, 1))

    callback = SafePadCallback(ignore=["stop-truncated", "bos-missing"])  # TRL 0.24 adds those.
    trainer = dpo_subclass(monkeypatch, unmasks, [callback], masks_answers=True, family="plain")
    assert_stopped_untrained(trainer, "pad-in-loss")


def cuts(loss, model, inputs):
    return loss({name: column[:, :64] for name, column in inputs.items()})


def cuts_if_needed(loss, model, inputs):
    return (cuts if inputs["input_ids"].shape[1] > 64 else passes_on)(loss, model, inputs)


def replaces_ids(loss, model, inputs):
    return loss({name: column.masked_fill(column == 999, 5) for name, column in inputs.items()})


#: The ids that bring each fault into a row.
CRASHES = {"too-long": [5] * 64, "id-out-of-range": [999]}


def crashing(code, row, own, callback=None, data=list, collator=SafePadCollator, **settings):
    def spoilt(rows):
        rows = [{"input_ids": one["input_ids"]} for one in rows]
        rows[row]["input_ids"][1:1] = CRASHES[code]
        return data(rows)

    return build(own, spoilt, collator, callback, "gpt2", **{"max_steps": 8, **settings})


def in_halves(loss, model, inputs):
    return sum(loss({name: one[at : at + 2] for name, one in inputs.items()}) for at in (0, 2))


def skips_failed_batches(loss, model, inputs):
    try:
        return loss(inputs)
    except RuntimeError:
        return 0 * sum(weight.sum() for weight in model.parameters())


TWO_BATCHES_A_STEP = {"gradient_accumulation_steps": 2, "max_steps": 4}


@pytest.mark.parametrize("code", CRASHES)
@pytest.mark.parametrize(
    ("own", "row", "data"),
    [
        (passes_on, 0, list),
        (passes_on, 0, kit.Stream),
        (passes_on, 31, list),
        (reads_logits, 31, list),
        (counts_first, 31, list),
        (relabels, 0, list),
        (in_halves, 3, list),
        (skips_failed_batches, 31, list),
    ],
)
def test_rows_that_would_crash_the_model_stop_the_run_before_it_gets_them(code, own, row, data):
    with pytest.raises(SafePadError) as caught:
        crashing(code, row, own, SafePadCallback(), data).train()
    assert faults(caught.value.report) == {code: "error"}


@pytest.mark.parametrize(
    ("code", "own"),
    [("too-long", cuts), ("too-long", cuts_if_needed), ("id-out-of-range", replaces_ids)],
)
@pytest.mark.parametrize("row", [0, 31])
def test_a_loss_that_corrects_such_rows_is_not_stopped(code, own, row):
    callback = SafePadCallback(ignore=["stop-absent", "stop-truncated"])
    (watched := crashing(code, row, own, callback)).train()
    (plain := crashing(code, row, own)).train()
    # One row among 32 may simply not have come yet, so its finding is not cleared.
    assert faults(callback.report) == {code: "warning"}
    assert kit.same_weights(watched.model, plain.model)


@pytest.mark.parametrize("code", CRASHES)
@pytest.mark.parametrize("data", [list, kit.Stream])
def test_such_a_row_in_a_later_batch_of_step_1_stops_the_run(code, data):
    trainer = crashing(code, 5, counts_first, SafePadCallback(), data, **TWO_BATCHES_A_STEP)
    with pytest.raises(SafePadError) as caught:
        trainer.train()
    assert faults(caught.value.report) == {code: "error"}


@pytest.mark.parametrize("row", [5, 20])
def test_a_loss_that_corrects_later_rows_of_a_stream_is_not_stopped(row):
    def own(_, model, inputs):
        return replaces_ids(lambda batch: reads_logits(None, model, batch), model, inputs)

    callback = SafePadCallback()
    crashing("id-out-of-range", row, own, callback, kit.Stream, **TWO_BATCHES_A_STEP).train()
    assert faults(callback.report) == {}


def test_a_loss_that_relabels_and_would_cut_a_later_row_is_not_stopped():
    def own(loss, model, inputs):
        return cuts(loss, model, {**inputs, "labels": by_position(inputs)})

    callback = SafePadCallback(ignore=["stop-absent", "stop-truncated"])
    crashing("too-long", 31, own, callback, collator=kit.lm_collator).train()
    assert faults(callback.report) == {"too-long": "warning"}


def test_a_loss_that_changes_other_ids_does_not_clear_such_a_row():
    def drops_a_word(loss, model, inputs):
        inputs["input_ids"][:, 1] = 5
        return loss(inputs)

    callback = SafePadCallback()
    crashing("too-long", 31, drops_a_word, callback, max_steps=2).train()
    assert faults(callback.report) == {"too-long": "warning"}
    with pytest.raises(SafePadError) as caught:
        crashing("too-long", 5, drops_a_word, SafePadCallback(), **TWO_BATCHES_A_STEP).train()
    assert faults(caught.value.report) == {"too-long": "error"}


def test_a_row_that_reaches_the_model_as_embeddings_is_not_taken_for_corrected(capsys):
    def embeds(loss, model, inputs):
        vectors = model.get_input_embeddings()(inputs.pop("input_ids"))
        return model(inputs_embeds=vectors, **inputs).loss

    callback = SafePadCallback()
    with pytest.raises((IndexError, SafePadError)):
        crashing("too-long", 3, embeds, callback).train()
    assert faults(callback.report) == {"too-long": "error"}
    assert "too-long" in capsys.readouterr().out


def test_a_row_that_only_the_reference_model_cannot_take_stops_the_run(monkeypatch):
    class Own(trl.DPOTrainer):
        def compute_loss(self, model, inputs, **options):
            self.tokens = sum(int(one.sum()) for name, one in inputs.items() if "mask" in name)
            return super().compute_loss(model, inputs, **options)

    monkeypatch.setattr(trl, "DPOTrainer", Own)
    tokenizer = kit.make_tokenizer("qwen")
    rows = [{**row, "chosen": row["chosen"] + " red" * 80} for row in kit.PREFERENCES]
    trainer = kit.trl_trainer(
        *("DPO", tokenizer, kit.make_model(tokenizer), rows),
        callbacks=[SafePadCallback()],
        extra={"ref_model": kit.make_model(tokenizer, "gpt2")},
    )
    with pytest.raises(SafePadError) as caught:
        trainer.train()
    assert faults(caught.value.report) == {"too-long": "error"}


def test_a_step_that_catches_errors_does_not_swallow_the_stop():
    trainer = build(passes_on, callback=SafePadCallback())
    step = trainer.training_step

    def forgiving_step(*args, **kwargs):
        try:
            return step(*args, **kwargs)
        except RuntimeError:
            return torch.zeros(())

    trainer.training_step = forgiving_step
    assert_stopped_untrained(trainer, "stop-masked")


def test_compute_loss_func_cannot_correct_such_rows(tokenizer, model):
    extra = {"compute_loss_func": lambda output, *_, **__: output.logits.square().mean()}
    rows = [*kit.ended(tokenizer), {"input_ids": [1, 999, 2], "attention_mask": [1, 1, 1]}]
    trainer = kit.make_trainer(tokenizer, model, rows, extra=extra, callbacks=[SafePadCallback()])
    assert_stopped_untrained(trainer, "id-out-of-range")


def test_the_report_is_printed_when_the_first_step_fails(capsys):
    trainer = build(passes_on, callback=SafePadCallback())
    trainer.model.lm_head.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert "stop-masked" in capsys.readouterr().out


def test_a_loss_function_for_rows_without_labels(tokenizer, model):
    callback, collator = SafePadCallback(), hf.DataCollatorWithPadding(tokenizer)
    extra = {"compute_loss_func": lambda output, *_, **__: output.logits.square().mean()}
    rows, options = kit.ended(tokenizer), {"callbacks": [callback], "save_strategy": "steps"}
    kit.make_trainer(tokenizer, model, rows, collator, extra=extra, **options).train()
    assert faults(callback.report) == {}
    assert not [entry for entry in callback.report.skipped if "Error" in entry]
