"""Each fault is found in every layout of a batch, anywhere in a row, and in every model."""

import copy
import importlib

import kit_rows
import pytest
import torch
import transformers as hf
from datasets import Dataset, Sequence, Value
from kit_rows import collator_of, levels, row_of, trained_whole

import kit
import safepad
from kit import audit, faults, finding


def packer(mask_kind):
    """Two documents a line, kept apart by a mask of this kind."""

    def collate(rows):
        lines = list(zip(rows[::2], rows[1::2], strict=True))
        ids, labels = torch.full((len(lines), 56), 3), torch.full((len(lines), 56), -100)
        numbers = torch.zeros_like(ids)
        for line, documents in enumerate(lines):
            at = 0
            for number, row in enumerate(documents, 1):
                own = slice(at, at := at + len(row["input_ids"]))
                ids[line, own], labels[line, own] = map(torch.tensor, row.values())
                numbers[line, own] = number
        sees = ((numbers[:, :, None] == numbers[:, None]) & (numbers[:, None] > 0)).tril()[:, None]
        masks = {"numbers": numbers, "bool": sees, "bfloat16": (sees.bfloat16() - 1) * 1e30}
        return {"input_ids": ids, "labels": labels, "attention_mask": masks[mask_kind]}

    return collate


@pytest.mark.parametrize("mask_kind", ["numbers", "bool", "bfloat16"])
def test_each_document_under_a_packing_mask_is_judged(tokenizer, model, mask_kind):
    rows = trained_whole(row["input_ids"] for row in kit.ended(tokenizer))
    report = audit(tokenizer, model, rows, packer(mask_kind))
    assert faults(report) == {}
    assert "all end on a supervised '</s>'" in report.summary

    def first_documents_lose_their_stop(rows):
        rows = [dict(row) for row in rows]
        for row in rows[::2]:
            row["input_ids"] = row["labels"] = row["labels"][:-1]
        return packer(mask_kind)(rows)

    report = audit(tokenizer, model, rows, first_documents_lose_their_stop)
    assert faults(report) == {"stop-absent": "warning"}


def test_repair_edits_rows_before_they_are_packed(tokenizer, model):
    good = trained_whole(row["input_ids"] for row in kit.ended(tokenizer))
    rows = trained_whole([1, *row["input_ids"]] for row in good)
    trainer = kit.make_trainer(tokenizer, model, rows, packer("bool"))
    assert safepad.repair(trainer)
    ours, expected = trainer.data_collator(rows[:4]), packer("bool")(good[:4])
    assert all(ours[name].tolist() == expected[name].tolist() for name in expected)


@pytest.mark.parametrize("kind", ["CPO", "ORPO"])
@pytest.mark.filterwarnings("ignore")
def test_preference_targets_of_an_encoder_decoder(tokenizer, kind):
    module = importlib.import_module(
        "trl" if kit.TRL < (0, 26) else f"trl.experimental.{kind.lower()}"
    )

    def report_with(end):
        rows = [
            {"prompt": row["prompt"], **{side: row[side] + end for side in ("chosen", "rejected")}}
            for row in kit.PREFERENCES
        ]
        trainer = getattr(module, f"{kind}Trainer")(
            model=kit.make_model(tokenizer, "t5"),
            args=kit.arguments(getattr(module, f"{kind}Config"), max_completion_length=32),
            train_dataset=Dataset.from_list(rows),
            processing_class=tokenizer,
        )
        return safepad.audit(trainer)

    assert faults(report_with("")) == {"stop-absent": "warning"}
    report = report_with("</s>")
    assert faults(report) == {}
    assert report.summary.startswith("32 rows checked, all end on a supervised '</s>'")


@pytest.mark.parametrize("dtype", ["uint16", "uint64"])
def test_unsigned_ids_beside_a_loss_mask(tokenizer, model, dtype):
    ids = [row["input_ids"] for row in kit.ended(tokenizer)]
    masks = [[0] * 4 + [1] * (len(row) - 5) + [0] for row in ids]
    rows = Dataset.from_dict({"input_ids": ids, "completion_mask": masks})
    rows = rows.cast_column("input_ids", Sequence(Value(dtype)))
    report = safepad.audit(tokenizer=tokenizer, model=model, dataset=rows)
    assert faults(report) == {"stop-masked": "error"}
    assert report.coverage[0]["scanned"] == 32


def test_ctc_labels_that_are_padded_with_the_blank():
    tokenizer = kit_rows.ctc_tokenizer()
    run = tokenizer, kit_rows.ctc_model(tokenizer), kit_rows.ctc_rows(tokenizer)
    assert faults(audit(*run, collator_of("input_values", 0))) == {"pad-in-loss": "error"}
    report = audit(*run, collator_of("input_values"))
    assert (report.findings, report.summary) == ([], "32 rows checked; padding is masked.")


@pytest.mark.parametrize(("samples", "is_finite"), [(20, True), (16, False)])
def test_a_transcript_needs_a_frame_for_each_label(samples, is_finite):
    tokenizer = kit_rows.ctc_tokenizer()
    model = kit_rows.ctc_model(tokenizer).eval()
    rows = [{"input_values": [0.5, -0.5] * 20, "labels": tokenizer("tree").input_ids}] * 2

    def collator(rows):
        mask = (torch.arange(40) < samples).long().expand(len(rows), -1)
        return {**collator_of("input_values")(rows), "attention_mask": mask}

    assert model(**collator(rows)).loss.isfinite() == is_finite
    expected = {} if is_finite else {"too-long": "error"}
    assert faults(audit(tokenizer, model, rows, collator)) == expected


def test_a_ctc_blank_that_is_not_the_tokenizers_pad():
    tokenizer = kit_rows.ctc_tokenizer()
    model = kit_rows.ctc_model(tokenizer, pad_token_id=1)
    report = safepad.audit(tokenizer=tokenizer, model=model)
    assert faults(report) == {"tokenizer-mismatch": "warning"}
    exec(finding(report, "tokenizer-mismatch").fix, {"model": model, "tokenizer": tokenizer})
    assert faults(safepad.audit(tokenizer=tokenizer, model=model)) == {}


def test_two_tokens_that_share_an_id():
    tokenizer = kit_rows.ctc_tokenizer(b=5)
    report = safepad.audit(tokenizer=tokenizer, model=kit_rows.ctc_model(tokenizer))
    assert faults(report) == {"tokenizer-mismatch": "warning"}
    assert "'a' and 'b' the same id, 5" in finding(report, "tokenizer-mismatch").message


def test_a_post_processor_that_adds_an_old_id(tokenizer, model):
    processor = type(tokenizer.backend_tokenizer.post_processor)
    tokenizer.backend_tokenizer.post_processor = processor("<s> $A", special_tokens=[("<s>", 40)])
    report = audit(tokenizer, model, kit.ended(tokenizer))
    assert faults(report) == {"tokenizer-mismatch": "warning"}
    assert "'<s>' to each text as id 40" in finding(report, "tokenizer-mismatch").message


@pytest.mark.parametrize("collator", [hf.DataCollatorForSeq2Seq, hf.DataCollatorWithFlattening])
def test_a_bos_before_each_answer(tokenizer, collator):
    model = kit.make_model(tokenizer, use_cache=False)
    collator = collator(tokenizer) if collator is hf.DataCollatorForSeq2Seq else collator()

    def report_with(bos):
        rows = [
            row_of(tokenizer, ("<s>" + q, False), (f"{bos}{a}</s>", True)) for q, a in kit.PAIRS
        ]
        return audit(tokenizer, model, rows, collator)

    assert faults(report_with("<s>")) == {"special-doubled": "warning"}
    assert "each part of a row" in finding(report_with("<s>"), "special-doubled").fix
    assert faults(report_with("")) == {}


def test_bos_between_joined_documents_is_not_doubled(tokenizer, model):
    ended = [row["input_ids"] for row in kit.ended(tokenizer)]
    rows = [ids + ids[:6] + ids for ids in ended]  # The middle document was cut.
    assert "special-doubled" not in levels(audit(tokenizer, model, trained_whole(rows)))
    rows = [[*ids, 1, *ids] for ids in ended]
    assert faults(audit(tokenizer, model, trained_whole(rows))) == {"special-doubled": "warning"}


def test_a_stop_that_is_doubled_in_an_earlier_turn(tokenizer, model):
    rows = kit.ended(tokenizer, [f"{text}</s></s>{text}" for text in kit.TEXTS])
    assert faults(audit(tokenizer, model, rows)) == {"special-doubled": "warning"}


def test_a_stop_after_the_templates_newline_is_a_note_only_where_trl_adds_it():
    tokenizer = kit.make_tokenizer("qwen")
    model, texts = (
        kit.make_model(tokenizer),
        tokenizer.apply_chat_template(kit.CHATS, tokenize=False),
    )
    assert faults(audit(tokenizer, model, kit.ended(tokenizer, texts))) == {
        "special-doubled": "warning"
    }
    trainer = kit.trl_trainer("SFT", tokenizer, model, [{"text": text} for text in texts])
    assert levels(safepad.audit(trainer)) == {"special-doubled": "info"}


@pytest.mark.parametrize("token", ["<s>", "</s>", "<unk>", "!"])
def test_rows_that_are_filled_up_with_another_id_than_pad(tokenizer, model, token):
    filler = tokenizer.convert_tokens_to_ids(token)
    ended = [row["input_ids"] for row in kit.ended(tokenizer)]
    rows = trained_whole((ids + [filler] * 24)[:24] for ids in ended)
    report = audit(tokenizer, model, rows, hf.default_data_collator)
    assert faults(report) == {"pad-in-loss": "error"}
    assert f"filled up with {token!r}" in finding(report, "pad-in-loss").message
    for row, ids in zip(rows, ended, strict=True):
        row["labels"] = (ids + [-100] * 24)[:24]
    assert faults(audit(tokenizer, model, rows, hf.default_data_collator)) == {}


def test_text_that_ends_on_a_repeated_character_is_no_padding(tokenizer, model):
    rows = kit.ended(tokenizer, [text + "!!!!!!" for text in kit.TEXTS])
    assert levels(audit(tokenizer, model, rows)) == {}


def test_a_cut_that_leaves_chosen_and_rejected_the_same():
    tokenizer = kit.make_tokenizer("qwen")
    shared = " The sky is blue." * 8
    rows = [
        {**row, "chosen": shared + row["chosen"], "rejected": shared + row["rejected"]}
        for row in kit.PREFERENCES
    ]
    options = {"max_length": 24, "truncation_mode": "keep_start"}
    trainer = kit.trl_trainer("DPO", tokenizer, kit.make_model(tokenizer), rows, **options)
    report = safepad.audit(trainer)
    assert faults(report) == {"stop-truncated": "warning"}
    assert "In 32 of 32 rows, the cut leaves chosen" in finding(report, "stop-truncated").message


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        ({"kind": "gpt2"}, {}),
        ({"kind": "gpt2", "n_positions": 8}, {"too-long": "error"}),
        ({"vocab_size": 2000, "eos_token_id": 1999}, {"tokenizer-mismatch": "warning"}),
    ],
)
def test_the_reference_model(reference, expected):
    tokenizer = kit.make_tokenizer("qwen")
    trainer = kit.trl_trainer("DPO", tokenizer, kit.make_model(tokenizer))
    trainer.ref_model = kit.make_model(tokenizer, **reference)
    report = safepad.audit(trainer)
    assert faults(report) == expected
    assert all("reference model" in finding(report, code).message for code in expected)


def test_a_reward_models_pad_id(tokenizer, model):
    reward = kit.make_model(tokenizer, head="SequenceClassification", num_labels=1)
    own = copy.deepcopy(tokenizer)
    own.add_special_tokens({"pad_token": "[PAD]"})
    extra = {"reward_funcs": reward, "reward_processing_classes": own}
    trainer = kit.trl_trainer("GRPO", tokenizer, model, extra=extra)
    report = safepad.audit(trainer)
    assert faults(report) == {"id-out-of-range": "error"}
    assert f"resize_token_embeddings({len(own)})" in finding(report, "id-out-of-range").fix
    reward.resize_token_embeddings(len(own))
    assert faults(safepad.audit(trainer)) == {}
    reward.config.pad_token_id = None
    assert faults(safepad.audit(trainer)) == {"pooling-pad-mismatch": "warning"}


@pytest.mark.parametrize("has_model", [True, False])
def test_an_image_before_bos_is_no_padding(has_model):
    tokenizer, model = kit_rows.llava()
    image = "<image>" * kit_rows.PATCHES
    rows = [row_of(tokenizer, (image, False), (f"<s>{text}</s>", True)) for text in kit.TEXTS]
    collator = hf.DataCollatorForSeq2Seq(tokenizer)
    assert faults(audit(tokenizer, model if has_model else None, rows, collator)) == {}


def test_rows_that_are_filled_up_on_the_left_with_another_id_than_pad(tokenizer, model):
    rows = [
        ([tokenizer.eos_token_id] * 24 + row["input_ids"])[-24:] for row in kit.ended(tokenizer)
    ]
    assert "pad-in-loss" in faults(
        audit(tokenizer, model, trained_whole(rows), hf.default_data_collator)
    )


def test_a_classifiers_second_text_may_start_with_bos(tokenizer):
    model = kit.make_model(tokenizer, head="SequenceClassification")
    rows = [{**tokenizer(f"{q}<s>{a}</s>"), "label": 1} for q, a in kit.PAIRS]
    assert faults(audit(tokenizer, model, rows)) == {}
