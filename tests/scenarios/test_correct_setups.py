"""Correct set-ups. None may raise a warning or an error."""

import pytest
import torch
import transformers as hf
from datasets import Dataset
from peft import LoraConfig, get_peft_model

import kit
import safepad
from kit import audit, faults


def assert_clean(report):
    assert faults(report) == {}
    assert report.skipped == []
    assert len(str(report).splitlines()) == 1


@pytest.mark.downloads
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("bos", [True, False])
def test_gpt2s_pad_bos_eos_and_unk_are_one_token(side, bos):
    tokenizer = kit.real_tokenizer(kit.GPT2, pad_token="<|endoftext|>", padding_side=side)
    rows = kit.ended(tokenizer, [tokenizer.bos_token * bos + text for text in kit.TEXTS])
    assert_clean(audit(tokenizer, kit.make_model(tokenizer), rows))


@pytest.mark.parametrize("family", kit.CHAT_FAMILIES[:-1])
@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize("turns", [1, 3])
def test_each_familys_conversations(family, masks, turns):
    tokenizer = kit.make_tokenizer(family)
    rows = kit.chat_rows(tokenizer, [chat * turns for chat in kit.CHATS], masks)
    assert_clean(audit(tokenizer, kit.make_model(tokenizer), rows))


def test_glm_stops_at_the_next_roles_marker():
    tokenizer = kit.make_tokenizer("glm")
    texts = tokenizer.apply_chat_template(kit.CHATS, tokenize=False)
    rows = [dict(tokenizer(text + "<|user|>")) for text in texts]
    assert_clean(audit(tokenizer, kit.make_model(tokenizer), rows))


def test_qwen_has_spare_rows_and_a_bos_only_in_its_config():
    tokenizer = kit.make_tokenizer("qwen")
    settings = {"vocab_size": len(tokenizer) + 50, "bos_token_id": 0, "pad_token_id": None}
    model = kit.make_model(tokenizer, **settings)
    collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    assert_clean(audit(tokenizer, model, kit.chat_rows(tokenizer), collator))


@pytest.mark.parametrize("separator", ["", "</s>"])
def test_pretraining_blocks(tokenizer, model, separator):
    ids = tokenizer(separator.join(kit.TEXTS * 2))["input_ids"]
    rows = [{"input_ids": ids[start : start + 32]} for start in range(0, len(ids) - 32, 32)]
    collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    assert_clean(audit(tokenizer, model, rows, collator))


def test_padding_free_batches(tokenizer):
    model = kit.make_model(tokenizer, use_cache=False)
    assert_clean(audit(tokenizer, model, kit.ended(tokenizer), hf.DataCollatorWithFlattening()))


def test_right_padding_needs_no_mask_under_a_causal_model(tokenizer, model):
    def collator(rows):
        batch = safepad.SafePadCollator(tokenizer)(rows)
        return {"input_ids": batch["input_ids"], "labels": batch["labels"]}

    assert_clean(audit(tokenizer, model, kit.ended(tokenizer), collator))


def test_loss_on_the_prompt_beside_an_unused_mask(tokenizer, model):
    rows = [
        {**row, "labels": row["input_ids"], "completion_mask": [0] * 4 + row["attention_mask"][4:]}
        for row in kit.ended(tokenizer)
    ]
    assert_clean(safepad.audit(kit.make_trainer(tokenizer, model, rows)))


def test_masked_image_placeholders_past_the_embedding(tokenizer):
    model = kit.make_model(tokenizer, image_token_index=9000)
    rows = [row["input_ids"] for row in kit.ended(tokenizer)]
    rows = [
        {"input_ids": [1, 9000, 9000, *ids[1:]], "labels": [-100] * 3 + ids[1:]} for ids in rows
    ]
    assert_clean(audit(tokenizer, model, rows))


@pytest.mark.downloads
@pytest.mark.parametrize("collator", [hf.DataCollatorForSeq2Seq, safepad.SafePadCollator])
def test_t5_starts_its_decoder_on_pad(collator):
    tokenizer = kit.real_tokenizer(kit.T5)
    model = kit.make_model(tokenizer, "t5")
    rows = Dataset.from_list(kit.seq2seq_rows(tokenizer))
    options = {"extra": {"eval_dataset": rows}, "predict_with_generate": True}
    trainer = kit.make_trainer(tokenizer, model, rows, collator(tokenizer, model), **options)
    assert_clean(safepad.audit(trainer))


@pytest.mark.downloads
@pytest.mark.parametrize("name", [kit.BERT, kit.ROBERTA])
def test_masked_language_modelling(name):
    tokenizer = kit.real_tokenizer(name)
    model = kit.make_model(tokenizer, "bert" if name == kit.BERT else "roberta", "MaskedLM")
    rows = [dict(tokenizer(text)) for text in kit.TEXTS]
    assert_clean(audit(tokenizer, model, rows, hf.DataCollatorForLanguageModeling(tokenizer)))


@pytest.mark.downloads
@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_classifiers_need_no_eos(kind):
    tokenizer = kit.real_tokenizer(kit.BERT)
    model = kit.make_model(tokenizer, kind, "SequenceClassification")
    rows = [{**tokenizer(text), "label": 1} for text in kit.TEXTS]
    assert_clean(audit(tokenizer, model, rows, hf.DataCollatorWithPadding(tokenizer)))


def test_lora_on_a_random_model_with_an_untrained_row_that_only_pads(tokenizer, model):
    with torch.no_grad():
        model.lm_head.weight[tokenizer.pad_token_id] = 0
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))
    assert_clean(audit(tokenizer, model, kit.ended(tokenizer)))


@pytest.mark.downloads
@pytest.mark.parametrize("name", [kit.GPT2, kit.PYTHIA, kit.SMOL])
def test_lora_on_a_base_model_that_ends_on_its_own_eos(name):
    tokenizer, model = kit.real_tokenizer(name), hf.AutoModelForCausalLM.from_pretrained(name)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))
    assert_clean(audit(tokenizer, model, kit.ended(tokenizer)))


def test_a_collator_that_tokenizes(tokenizer, model):
    def collator(rows):
        return safepad.SafePadCollator(tokenizer)(kit.ended(tokenizer, [r["text"] for r in rows]))

    report = audit(tokenizer, model, [{"text": text} for text in kit.TEXTS], collator)
    assert_clean(report)
    assert report.summary == "32 rows checked, all end on a supervised '</s>'; padding is masked."


def test_a_transform_is_what_is_judged_and_not_its_table(tokenizer, model):
    table = Dataset.from_list([{"input_ids": tokenizer(text)["input_ids"]} for text in kit.TEXTS])
    rows = table.with_transform(
        lambda rows: {"input_ids": [[*ids, 2] for ids in rows["input_ids"]]}
    )
    assert_clean(audit(tokenizer, model, rows))


def test_a_collator_that_truncates_and_ends_rows_mends_what_is_stored(tokenizer):
    def collator(rows):
        return safepad.SafePadCollator(tokenizer)([[*row["input_ids"][:20], 2] for row in rows])

    rows = [dict(tokenizer(text * number)) for number, text in enumerate(kit.TEXTS, 1)]
    assert_clean(audit(tokenizer, kit.make_model(tokenizer, "gpt2"), rows, collator))


def test_a_large_map_style_dataset_is_sampled_and_says_so(tokenizer, model):
    report = audit(tokenizer, model, tuple(kit.ended(tokenizer) * 100))
    assert_clean(report)
    assert report.summary.startswith("512 of 3,200 rows checked")


def test_a_head_that_is_tied_again_after_the_embedding_grew(tokenizer):
    model = kit.make_model(tokenizer)
    stale = model.lm_head.out_features
    tokenizer.add_tokens(["<new>"])
    model.resize_token_embeddings(len(tokenizer))
    model.lm_head = torch.nn.Linear(model.config.hidden_size, stale, bias=False)
    model.lm_head.weight = model.get_input_embeddings().weight
    assert_clean(audit(tokenizer, model, kit.ended(tokenizer, [f"{t}<new>" for t in kit.TEXTS])))
