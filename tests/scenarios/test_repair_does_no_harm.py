"""What `repair(trainer)` must not do to a run that it cures."""

import pickle

import numpy as np
import pytest
import torch
import transformers as hf

import kit
import safepad
from safepad import SafePadCollator, repair

BOS, EOS = 1, 2
STORIES = [" ".join(kit.TEXTS[start : start + 1 + start % 4]) for start in range(28)]


def trainer_of(tokenizer, rows, collator=None, **settings):
    model, collator = kit.make_model(tokenizer), collator or kit.lm_collator(tokenizer)
    return kit.make_trainer(tokenizer, model, rows, collator, max_steps=1, **settings)


def masked_run():
    tokenizer = kit.make_tokenizer(pad_token="</s>")
    return trainer_of(tokenizer, kit.ended(tokenizer)[:8])


def doubled_bos(tokenizer, **options):
    return kit.ended(tokenizer, ["<s>" + text for text in kit.TEXTS[:8]], **options)


def test_an_ignored_finding_is_neither_cured_nor_printed(capsys, tokenizer):
    assert repair(masked_run(), ignore="stop-masked") == []
    assert "stop-masked" not in capsys.readouterr().out
    with pytest.raises(ValueError, match="Unknown finding code"):
        repair(masked_run(), ignore=["stop-maskd"])
    with pytest.raises(TypeError, match="ignore= is for repair"):
        repair(tokenizer, ignore=["pad-is-unk"])


def test_the_collator_may_be_set_up_wrapped_or_replaced_afterwards():
    trainer = masked_run()
    own, _ = trainer.data_collator, repair(trainer)
    repaired, rows = trainer.data_collator, list(trainer.train_dataset)
    repaired.pad_to_multiple_of = 64
    assert repaired(rows, return_tensors="np")["input_ids"].shape == (8, 64)
    trainer.data_collator = lambda rows: repaired(rows)
    trainer.train()
    trainer.data_collator = own
    with pytest.warns(safepad.SafePadWarning, match="cure is lost, and this run has stop-masked"):
        trainer.train()


def test_a_cure_that_brings_a_fault_is_taken_back(tokenizer, capsys):
    """GPT-2 counts positions from the first pad, so left padding changes what it is trained on."""
    rows, model = kit.ended(tokenizer)[:8], kit.make_model(tokenizer, "gpt2")
    settings = {"predict_with_generate": True, "eval_strategy": "epoch"}
    extra = {"eval_dataset": rows, "compute_metrics": lambda _: {}}
    trainer = kit.make_trainer(tokenizer, model, rows, extra=extra, **settings)
    assert repair(trainer) == []
    assert tokenizer.padding_side == "right"
    assert (
        "padding-side is left, since its cure would bring padding-leaks" in capsys.readouterr().out
    )


@pytest.mark.parametrize("stream", [False, True])
def test_of_rows_cut_at_two_lengths_only_the_whole_ones_get_a_stop(tokenizer, stream):
    uncut = [tokenizer(text)["input_ids"] for text in STORIES]
    rows = [{"input_ids": ids[: (19, 33)[number % 2]]} for number, ids in enumerate(uncut)]
    trainer = trainer_of(tokenizer, kit.Stream(rows) if stream else rows)
    assert repair(trainer)
    collator = pickle.loads(pickle.dumps(trainer.data_collator))
    stops = (collator(rows)["labels"] == EOS).any(1).tolist()
    assert stops == [row["input_ids"] == ids for row, ids in zip(rows, uncut, strict=True)]


def test_what_the_collator_works_out_from_the_rows_stays_right(tokenizer):
    def collator(rows):
        batch = hf.DataCollatorWithFlattening()(rows)
        weights = np.concatenate([row["weights"] for row in rows])
        return {**batch, "lengths": [row["length"] for row in rows], "weights": weights}

    rows = [{"input_ids": ids} for ids in tokenizer(["<s>" + t for t in kit.TEXTS])["input_ids"]]
    for row in rows:
        row |= {"length": len(row["input_ids"]), "weights": [id / 2 for id in row["input_ids"]]}
    trainer = trainer_of(tokenizer, rows, collator, remove_unused_columns=False)
    trainer.model.config.use_cache = False
    assert len(repair(trainer)) == 2
    batch, good = trainer.data_collator(rows), [row["input_ids"] for row in kit.ended(tokenizer)]
    assert batch["input_ids"][0].tolist() == [token for ids in good for token in ids]
    assert batch["lengths"] == list(map(len, good))
    assert batch["weights"].tolist() == [id / 2 for ids in good for id in (*ids[:-1], ids[-2])]


@pytest.mark.parametrize("passes_it_on", [False, True])
def test_tokens_do_not_move_under_a_column_of_positions(tokenizer, passes_it_on):
    def collator(rows):
        batch = SafePadCollator(tokenizer)(rows)
        for labels, start in zip(batch["labels"], batch["answer_start"], strict=True):
            labels[:start] = -100
        return batch if passes_it_on else {k: v for k, v in batch.items() if k != "answer_start"}

    rows = [{**row, "answer_start": 6} for row in doubled_bos(tokenizer)]
    trainer = trainer_of(tokenizer, rows, collator, remove_unused_columns=False)
    assert bool(repair(trainer)) is not passes_it_on
    labels = trainer.data_collator(rows)["labels"]
    assert [one[one != -100].tolist() for one in labels] == [row["input_ids"][6:] for row in rows]


@pytest.mark.parametrize("pad", ["<pad>", "</s>"])
def test_rows_of_one_width_keep_it_for_a_collator_that_does_not_pad(pad):
    tokenizer = kit.make_tokenizer(pad_token=pad)
    padding = {"padding": "max_length", "max_length": 24, "return_tensors": "pt"}

    def labelled(texts):
        batch = tokenizer(texts, **padding)
        return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}

    bad, good = (labelled([form % text for text in kit.TEXTS]) for form in ("<s>%s", "%s</s>"))
    rows = tuple({name: values[row] for name, values in bad.items()} for row in range(32))
    trainer = trainer_of(tokenizer, rows, hf.default_data_collator)
    repair(trainer)
    batch = trainer.data_collator(list(rows))
    assert all(torch.equal(batch[name], good[name]) for name in good)
    assert rows[0]["input_ids"][:2].tolist() == [BOS, BOS]


def test_a_packed_row_is_read_once_however_many_stops_it_holds(monkeypatch):
    trainer, passes = masked_run(), []
    repair(trainer)
    mark = safepad.repairing.block.mark
    monkeypatch.setattr("safepad.repairing.block.mark", lambda *a: passes.append(1) or mark(*a))
    packed = [token for row in trainer.train_dataset for token in row["input_ids"]] * 50
    assert (trainer.data_collator([{"input_ids": packed}])["labels"] == EOS).sum() == 400
    assert len(passes) == 1


def test_no_length_past_a_rotary_models_positions_is_advised_or_passed(tokenizer):
    def audit(length, **config):
        model = kit.make_model(tokenizer, **{"max_position_embeddings": 32, **config})
        rows = [{"text": text} for text in STORIES]
        return safepad.audit(kit.trl_trainer("SFT", tokenizer, model, rows, max_length=length))

    assert kit.finding(audit(24), "stop-truncated").fix.startswith("drop or split the long rows")
    assert kit.faults(audit(None)) == {"too-long": "warning"}
    assert kit.faults(audit(None, max_position_embeddings=128)) == {}


def test_pad_as_eos_is_not_called_safe_under_the_fault_that_it_caused():
    tokenizer = kit.make_tokenizer("gpt2", pad_token="<|endoftext|>")
    rows = kit.ended(tokenizer)
    masked, sound = (
        kit.audit(tokenizer, None, rows, one) for one in (kit.lm_collator(tokenizer), None)
    )
    assert [one.code for one in masked.findings] == ["stop-masked"]
    assert "attention_mask is 0" in kit.finding(sound, "pad-is-unk").fix


def test_text_that_was_all_cut_is_offered_no_stop_token(tokenizer):
    rows = [dict(tokenizer(f"{text} The sky is")) for text in kit.TEXTS]
    trainer = trainer_of(tokenizer, rows)
    fix = kit.finding(safepad.audit(trainer), "stop-absent").fix
    assert fix == "tokenize text + tokenizer.eos_token, and do so before any text is cut"
    assert repair(trainer) == []


@pytest.mark.parametrize(
    ("form", "column"),
    [
        ("<s>%s</s>", lambda ids: {"start": 4}),
        ("<s>%s</s>", lambda ids: [{"start": 4, "kind": "colour"}]),
        ("%s", lambda ids: len(ids) - 1),
    ],
    ids=["a dict", "a list of dicts", "the last position"],
)
def test_positions_in_other_forms_stay_in_step(tokenizer, form, column):
    def collator(rows):
        batch = SafePadCollator(tokenizer)([{"input_ids": row["input_ids"]} for row in rows])
        return {**batch, "places": [row["places"] for row in rows]}

    encoded = tokenizer([form % text for text in kit.TEXTS[:8]])["input_ids"]
    for places, is_cured in ((column, False), (lambda ids: {"weight": 0.5}, True)):
        rows = tuple({"input_ids": ids, "places": places(ids)} for ids in encoded)
        trainer = trainer_of(tokenizer, rows, collator, remove_unused_columns=False)
        assert bool(repair(trainer)) is is_cured
