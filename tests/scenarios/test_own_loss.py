"""Where `compute_loss` is overridden, the labels that reach the model are judged."""

import pytest
import torch
import transformers as hf

import kit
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


def build(own, data=list, collator=kit.lm_collator, callback=None, **settings):
    """By default, pad is EOS and the collator masks it."""

    class Own(hf.Trainer):
        def compute_loss(self, model, inputs, **options):
            stock = super().compute_loss
            return own(lambda batch: stock(model, batch, **options), model, inputs)

        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    tokenizer = kit.make_tokenizer(pad_token="</s>")
    model, rows = kit.make_model(tokenizer), data(kit.ended(tokenizer))
    callbacks, extra = [callback] if callback else [], {"cls": Own}
    return kit.make_trainer(
        tokenizer, model, rows, collator(tokenizer), callbacks=callbacks, extra=extra, **settings
    )


def assert_stopped_untrained(trainer, code):
    untrained = kit.make_model(trainer.processing_class)
    with pytest.raises(SafePadError) as caught:
        trainer.train()
    assert faults(caught.value.report) == {code: "error"}
    assert kit.same_weights(trainer.model, untrained)
    assert all(weight.grad is None for weight in trainer.model.parameters())
    assert "backward" not in vars(trainer.accelerator)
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


@pytest.mark.parametrize("own", [reads_logits, adds_a_loss_for_stops])
def test_a_loss_that_reads_the_logits_gets_a_warning(own):
    callback = SafePadCallback()
    build(own, callback=callback).train()
    assert faults(callback.report) == {"stop-masked": "warning"}
    strict = build(own, callback=SafePadCallback(fail_on="warning"))
    with pytest.raises(SafePadError):
        strict.train()
    assert strict.state.global_step == 0


def test_a_loss_that_spoils_a_healthy_batch_is_stopped():
    trainer = build(masks_by_id, collator=SafePadCollator, callback=SafePadCallback())
    assert "repair" not in assert_stopped_untrained(trainer, "stop-masked").fix


def late_fault(rows):
    """The first batches are healthy."""
    masked = [{**row, "labels": [*row["input_ids"][:-1], -100]} for row in rows[16:]]
    return [{**row, "labels": row["input_ids"]} for row in rows[:16]] + masked


def test_a_pass_through_keeps_an_error_that_the_first_batch_does_not_show():
    trainer = build(passes_on, late_fault, hf.DataCollatorForSeq2Seq, SafePadCallback())
    assert_stopped_untrained(trainer, "stop-masked")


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


def test_a_subclass_of_sft_that_passes_the_call_on(monkeypatch):
    import trl

    class Own(trl.SFTTrainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs)

    monkeypatch.setattr(trl, "SFTTrainer", Own)
    tokenizer = kit.make_tokenizer(pad_token="</s>")
    trainer = kit.trl_trainer(
        *("SFT", tokenizer, kit.make_model(tokenizer), kit.ended(tokenizer)),
        callbacks=[SafePadCallback()],
        extra={"data_collator": kit.lm_collator(tokenizer)},
        dataset_kwargs={"skip_prepare_dataset": True},
    )
    assert_stopped_untrained(trainer, "stop-masked")


def test_the_report_is_printed_when_the_first_step_fails(capsys):
    with pytest.raises(ZeroDivisionError):
        build(lambda *_: 1 / 0, callback=SafePadCallback()).train()
    assert "stop-masked" in capsys.readouterr().out


def test_a_loss_function_for_rows_without_labels(tokenizer, model):
    callback, collator = SafePadCallback(), hf.DataCollatorWithPadding(tokenizer)
    extra = {"compute_loss_func": lambda output, *_, **__: output.logits.square().mean()}
    rows, options = kit.ended(tokenizer), {"callbacks": [callback], "save_strategy": "steps"}
    kit.make_trainer(tokenizer, model, rows, collator, extra=extra, **options).train()
    assert faults(callback.report) == {}
    assert not [entry for entry in callback.report.skipped if "Error" in entry]
