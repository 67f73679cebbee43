"""Faulty set-ups. Each gives the one finding that names its cause."""

import json

import pytest
import torch
import transformers as hf
from datasets import Dataset, concatenate_datasets
from peft import LoraConfig, get_peft_model

import kit
import safepad
from kit import audit, faults, finding, lm_collator
from safepad import SafePadCollator

pytestmark = pytest.mark.filterwarnings("ignore::safepad.SafePadWarning")


def with_labels(rows, masked=0):
    return [{**row, "labels": [-100] * masked + row["input_ids"][masked:]} for row in rows]


def classified(tokenizer):
    return [{**tokenizer(text), "label": number % 2} for number, text in enumerate(kit.TEXTS)]


@pytest.mark.downloads
def test_openai_gpt_has_neither_pad_nor_eos():
    tokenizer = kit.real_tokenizer(kit.OPENAI_GPT)
    model, rows = kit.make_model(tokenizer, "openai-gpt"), [dict(tokenizer(t)) for t in kit.TEXTS]
    report = audit(tokenizer, model, rows, lm_collator(tokenizer))
    assert faults(report) == {"pad-missing": "error", "eos-missing": "warning"}
    assert "only sets None" in finding(report, "pad-missing").message


def test_a_missing_pad_is_a_note_where_nothing_needs_it():
    tokenizer = kit.make_tokenizer("llama2")
    report = audit(tokenizer, kit.make_model(tokenizer), kit.ended(tokenizer))
    assert [(one.code, one.severity) for one in report.findings] == [("pad-missing", "info")]


@pytest.mark.downloads
def test_an_unknown_pad_resolves_to_gpt2s_eos():
    tokenizer = kit.real_tokenizer(kit.GPT2, pad_token="[PAD]")
    report = audit(tokenizer, kit.make_model(tokenizer), kit.ended(tokenizer))
    assert faults(report) == {"pad-not-in-vocab": "warning"}
    assert "'<|endoftext|>' (50256)" in finding(report, "pad-not-in-vocab").message


@pytest.mark.downloads
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("width", [None, 32])
def test_stop_masked_by_id(side, width):
    tokenizer = kit.real_tokenizer(kit.GPT2, pad_token="<|endoftext|>", padding_side=side)
    rows = kit.ended(tokenizer, padding="max_length" if width else False, max_length=width)
    report = audit(tokenizer, kit.make_model(tokenizer), rows, lm_collator(tokenizer))
    assert faults(report) == {"stop-masked": "error"}
    found = finding(report, "stop-masked")
    assert "32 of 32 rows" in found.message
    assert "DataCollatorForLanguageModeling" in found.message
    assert (found.split, found.rows) == ("train", [0, 1, 2, 3, 4])


def test_stop_masked_by_a_collator_that_hides_it_too():
    tokenizer = kit.make_tokenizer(pad_token="</s>")

    def collator(rows):
        ids = tokenizer.pad([{"input_ids": row["input_ids"]} for row in rows], return_tensors="pt")
        mask = ids["input_ids"] != tokenizer.pad_token_id
        labels = ids["input_ids"].masked_fill(~mask, -100)
        return {"input_ids": ids["input_ids"], "attention_mask": mask, "labels": labels}

    report = audit(tokenizer, kit.make_model(tokenizer), kit.ended(tokenizer), collator)
    assert faults(report) == {"stop-masked": "error"}


def test_each_span_is_judged():
    tokenizer = kit.make_tokenizer("qwen")
    rows = kit.chat_rows(tokenizer, [chat * 2 for chat in kit.CHATS], masks=True)
    assert faults(audit(tokenizer, kit.make_model(tokenizer), rows)) == {}
    for row in rows:
        first_end = next(
            place
            for place, token in enumerate(row["input_ids"])
            if token == tokenizer.eos_token_id and row["assistant_masks"][place]
        )
        row["assistant_masks"][first_end : first_end + 2] = [0, 0]
    assert faults(audit(tokenizer, kit.make_model(tokenizer), rows)) == {"stop-masked": "error"}


@pytest.mark.downloads
def test_stop_masked_in_seq2seq_targets():
    tokenizer = kit.real_tokenizer(kit.T5)
    model = kit.make_model(tokenizer, "t5")

    def collator(rows):
        batch = hf.DataCollatorForSeq2Seq(tokenizer)(rows)
        batch["labels"][batch["labels"] == tokenizer.eos_token_id] = -100
        return batch

    assert faults(audit(tokenizer, model, kit.seq2seq_rows(tokenizer), collator)) == {
        "stop-masked": "error"
    }


@pytest.mark.parametrize("pad", ["<pad>", "</s>"])
def test_stop_absent_names_its_cause(pad):
    tokenizer = kit.make_tokenizer(pad_token=pad)
    rows = [dict(tokenizer(text)) for text in kit.TEXTS]
    report = audit(tokenizer, kit.make_model(tokenizer), rows, lm_collator(tokenizer))
    assert faults(report) == {"stop-absent": "warning"}
    assert "32 of 32 rows" in finding(report, "stop-absent").message
    assert "adds no EOS" in finding(report, "stop-absent").message


def test_a_template_whose_marker_is_no_token():
    tokenizer = kit.make_tokenizer("gpt2", chat_template=kit.CHATML)
    report = audit(tokenizer, kit.make_model(tokenizer), kit.chat_rows(tokenizer))
    assert faults(report) == {"stop-absent": "warning"}
    assert "safepad.repair" in finding(report, "stop-absent").fix


@pytest.mark.parametrize(("long_rows", "level"), [(1, "info"), (8, "warning")])
def test_stop_truncated_from_five_percent(tokenizer, model, long_rows, level):
    texts = [text * 4 for text in kit.TEXTS[:long_rows]] + kit.TEXTS[long_rows:]
    report = audit(tokenizer, model, kit.ended(tokenizer, texts, truncation=True, max_length=30))
    found = [(one.code, one.severity) for one in report.findings]
    assert found == [("stop-truncated", level), ("padding-waste", "info")]
    assert report.findings[0].rows == list(range(min(long_rows, 5)))


@pytest.mark.parametrize("pad", ["<pad>", "</s>"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("with_mask", [True, False])
def test_labels_copied_after_padding(pad, side, with_mask):
    tokenizer = kit.make_tokenizer(pad_token=pad, padding_side=side)
    options = {"padding": "max_length", "max_length": 32, "return_attention_mask": with_mask}
    rows, model = with_labels(kit.ended(tokenizer, **options)), kit.make_model(tokenizer)
    assert faults(audit(tokenizer, model, rows, hf.default_data_collator)) == {
        "pad-in-loss": "error"
    }
    assert faults(audit(tokenizer, model, rows)) == {}


@pytest.mark.downloads
def test_t5_targets_padded_with_id_zero():
    tokenizer = kit.real_tokenizer(kit.T5)
    model = kit.make_model(tokenizer, "t5")
    rows = kit.seq2seq_rows(tokenizer, padding="max_length", max_length=24)
    stock = hf.DataCollatorForSeq2Seq(tokenizer, model)
    assert faults(audit(tokenizer, model, rows, stock)) == {"pad-in-loss": "error"}
    assert faults(audit(tokenizer, model, rows)) == {}


def test_targets_closed_with_pad(tokenizer, model):
    rows = with_labels([dict(tokenizer(text + "<pad>")) for text in kit.TEXTS])
    report = audit(tokenizer, model, rows, hf.DataCollatorForSeq2Seq(tokenizer))
    assert faults(report) == {"pad-in-loss": "error"}
    assert "eos_token_id" in finding(report, "pad-in-loss").fix


@pytest.mark.downloads
def test_padding_in_token_classification_labels():
    tokenizer = kit.real_tokenizer(kit.BERT)
    model = kit.make_model(tokenizer, "bert", "TokenClassification")
    rows = [{**row, "labels": [1] * len(row["input_ids"])} for row in map(tokenizer, kit.TEXTS)]
    stock = hf.DataCollatorForTokenClassification
    assert faults(audit(tokenizer, model, rows, stock(tokenizer))) == {}
    wrong = stock(tokenizer, label_pad_token_id=0)
    assert faults(audit(tokenizer, model, rows, wrong)) == {"pad-in-loss": "error"}


@pytest.mark.parametrize(("empty", "level"), [(1, "info"), (4, "warning"), (16, "error")])
def test_no_labels_by_share(tokenizer, model, empty, level):
    rows = kit.ended(tokenizer)
    rows = with_labels(rows[:empty], masked=99) + with_labels(rows[empty:])
    rows = [{**row, "labels": row["labels"][: len(row["input_ids"])]} for row in rows]
    report = audit(tokenizer, model, rows)
    assert [(one.code, one.severity) for one in report.findings] == [("no-labels", level)]


@pytest.mark.parametrize("collator", [hf.DataCollatorWithPadding, hf.DataCollatorForSeq2Seq])
def test_batches_with_no_labels_at_all(tokenizer, model, collator):
    report = audit(tokenizer, model, kit.ended(tokenizer), collator(tokenizer))
    assert faults(report) == {"no-labels": "error"}


@pytest.mark.parametrize("container", [Dataset.from_list, tuple])
def test_trainer_drops_the_completion_mask(tokenizer, model, container):
    rows = kit.ended(tokenizer)
    rows = container(
        [{**row, "completion_mask": [0] * 4 + [1] * (len(row["input_ids"]) - 4)} for row in rows]
    )
    report = safepad.audit(kit.make_trainer(tokenizer, model, rows))
    assert faults(report) == {"mask-lost": "error"}
    assert "remove_unused_columns=False" in finding(report, "mask-lost").fix
    kept = kit.make_trainer(tokenizer, model, rows, remove_unused_columns=False)
    assert faults(safepad.audit(kept)) == {}


def test_labels_shifted_by_hand(tokenizer, model):
    rows = [row["input_ids"] for row in kit.ended(tokenizer)]
    rows = [{"input_ids": ids[:-1], "labels": ids[1:]} for ids in rows]
    assert faults(audit(tokenizer, model, rows)) == {"labels-shifted": "error"}

    def own_loss(outputs, labels, num_items_in_batch=None):
        return outputs.logits.sum()

    trainer = kit.make_trainer(tokenizer, model, rows, extra={"compute_loss_func": own_loss})
    assert faults(safepad.audit(trainer)) == {"labels-shifted": "warning"}


def test_an_answer_as_a_causal_models_labels(tokenizer, model):
    collator = hf.DataCollatorForSeq2Seq(tokenizer)
    assert faults(audit(tokenizer, model, kit.seq2seq_rows(tokenizer), collator)) == {
        "labels-shifted": "error"
    }


@pytest.mark.downloads
def test_an_encoder_needs_a_mask_on_the_right_too():
    tokenizer = kit.real_tokenizer(kit.BERT)
    model = kit.make_model(tokenizer, "bert", "SequenceClassification")
    options = {"padding": "max_length", "max_length": 24, "return_attention_mask": False}
    rows = [{**tokenizer(text, **options), "label": 0} for text in kit.TEXTS]
    report = audit(tokenizer, model, rows, hf.default_data_collator)
    assert faults(report) == {"attention-mismatch": "error"}
    assert faults(audit(tokenizer, model, rows)) == {}


def test_a_loss_mask_given_as_the_attention_mask(tokenizer, model):
    rows = with_labels(kit.ended(tokenizer), masked=5)
    rows = [{**row, "attention_mask": [int(one != -100) for one in row["labels"]]} for row in rows]
    report = audit(tokenizer, model, rows, hf.DataCollatorForSeq2Seq(tokenizer))
    assert faults(report) == {"attention-mismatch": "error"}


def test_template_and_tokenizer_both_add_bos():
    tokenizer = kit.make_tokenizer("llama3")
    texts = tokenizer.apply_chat_template(kit.CHATS, tokenize=False)
    rows = [dict(tokenizer(text)) for text in texts]
    assert faults(audit(tokenizer, kit.make_model(tokenizer), rows)) == {
        "special-doubled": "warning"
    }


@pytest.mark.downloads
def test_eos_and_the_decoder_start_doubled():
    tokenizer = kit.real_tokenizer(kit.T5)
    model, rows = kit.make_model(tokenizer, "t5"), kit.seq2seq_rows(tokenizer)
    for change in (lambda labels: [*labels, 1], lambda labels: [0, *labels]):
        doubled = [{**row, "labels": change(row["labels"])} for row in rows]
        assert faults(audit(tokenizer, model, doubled)) == {"special-doubled": "warning"}


def test_bos_missing_from_a_template():
    tokenizer = kit.make_tokenizer("gemma")
    rows = [{"input_ids": row["input_ids"][1:]} for row in kit.chat_rows(tokenizer)]
    assert faults(audit(tokenizer, kit.make_model(tokenizer), rows)) == {"bos-missing": "warning"}


VIEWS = {
    "plain": lambda rows: rows,
    "torch": lambda rows: rows.with_format("torch"),
    "shuffled": lambda rows: rows.shuffle(seed=1),
    "filtered": lambda rows: rows.filter(lambda place: place % 3, input_columns="place"),
    "repeated": lambda rows: rows.select([*range(49_999, 20, -1), 7, 7, 7, 40_000]),
    "joined": lambda rows: concatenate_datasets(
        [rows.select(range(31_337)), rows.select([]), rows.select(range(31_337, 50_000))]
    ).train_test_split(100, seed=1)["train"],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("bad", [10**6, -100])
def test_one_bad_id_in_fifty_thousand_rows(tokenizer, model, view, bad):
    ids = [[1, 10 + row % 50, 11, 12, 2][: 5 - row % 2] + [2] * (row % 2) for row in range(50_000)]
    ids[31_337][2] = bad
    dataset = VIEWS[view](Dataset.from_dict({"input_ids": ids, "place": range(50_000)}))
    report = audit(tokenizer, model, dataset)
    assert faults(report) == {"id-out-of-range": "error"}
    (row,) = finding(report, "id-out-of-range").rows
    assert dataset[row]["place"] == 31_337
    assert f"1 of {len(dataset):,} rows" in finding(report, "id-out-of-range").message
    assert report.coverage[0]["scanned"] == len(dataset)


def test_a_bad_row_that_was_filtered_out_is_not_read(tokenizer, model):
    ids = [[1, 10**6 if row % 7 == 3 else 10, 11, 2] for row in range(100)]
    dataset = Dataset.from_dict({"input_ids": ids}).filter(lambda row: 10 in row["input_ids"])
    assert faults(audit(tokenizer, model, dataset)) == {}


@pytest.mark.downloads
@pytest.mark.parametrize(("length", "expected"), [(32, {}), (33, {"too-long": "error"})])
def test_roberta_reserves_two_positions(length, expected):
    tokenizer = kit.real_tokenizer(kit.ROBERTA)
    model = kit.make_model(tokenizer, "roberta", "SequenceClassification")
    rows = [*classified(tokenizer), {**tokenizer("a" + " a" * (length - 3)), "label": 0}]
    assert faults(audit(tokenizer, model, rows)) == expected
    if not expected:
        model(**SafePadCollator(tokenizer, model)(rows))


@pytest.mark.downloads
def test_another_models_tokenizer_is_seen_although_trainer_hides_it():
    tokenizer = kit.real_tokenizer(kit.SMOL, pad_token="<|endoftext|>")
    model = hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=16, n_layer=1, n_head=2))
    callback = safepad.SafePadCallback()
    kit.make_trainer(
        tokenizer, model, kit.ended(tokenizer), callbacks=[callback], max_steps=1
    ).train()
    assert faults(callback.report) == {"tokenizer-mismatch": "warning"}


def test_a_classifier_pools_by_another_id_than_pads(tokenizer):
    model = kit.make_model(tokenizer, head="SequenceClassification", pad_token_id=2)
    assert faults(audit(tokenizer, model, classified(tokenizer))) == {
        "pooling-pad-mismatch": "error"
    }
    # Given the tokenizer, Trainer corrects the config before it trains.
    assert faults(safepad.audit(kit.make_trainer(tokenizer, model, classified(tokenizer)))) == {}


@pytest.mark.downloads
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("name", "leaks"), [(kit.GPT2, True), (kit.PYTHIA, False), (kit.SMOL, False)]
)
def test_left_padding_leaks_only_with_learned_positions(name, leaks, dtype):
    tokenizer = kit.real_tokenizer(name, pad_token="<|endoftext|>", padding_side="left")
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    # Half precision is slow on a CPU, so the rows are short.
    report = audit(tokenizer, model, kit.ended(tokenizer, ["The old boat is red.", "Yes it is"]))
    assert faults(report) == ({"padding-leaks": "warning"} if leaks else {})
    assert report.skipped == []


def test_packed_documents_leak_on_bloom(tokenizer):
    model = kit.make_model(tokenizer, "bloom")
    report = audit(tokenizer, model, kit.ended(tokenizer), hf.DataCollatorWithFlattening())
    assert faults(report) == {"padding-leaks": "warning"}


def test_gemmas_end_of_turn_is_not_configured():
    tokenizer = kit.make_tokenizer("gemma")
    model, rows = kit.make_model(tokenizer), kit.chat_rows(tokenizer)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    report = audit(tokenizer, model, rows)
    assert faults(report) == {"stop-not-configured": "warning"}
    exec(finding(report, "stop-not-configured").fix, {"model": model})
    assert faults(audit(tokenizer, model, rows)) == {}


def test_rows_that_end_on_a_marker_that_nothing_names(tokenizer):
    tokenizer.add_tokens("<|done|>", special_tokens=True)
    rows = [dict(tokenizer(text + "<|done|>")) for text in kit.TEXTS]
    assert faults(audit(tokenizer, kit.make_model(tokenizer), rows)) == {
        "stop-not-configured": "warning"
    }


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("name", "lora", "untrained"),
    [
        (kit.SMOL, {}, True),
        (kit.SMOL, {"modules_to_save": ["lm_head"]}, False),
        (kit.SMOL, {"trainable_token_indices": [1, 2]}, False),
        (kit.SMOL, None, False),
        (kit.SMOL_INSTRUCT, {}, False),
    ],
)
def test_chatml_on_smollm2(name, lora, untrained):
    tokenizer = kit.real_tokenizer(kit.SMOL_INSTRUCT)
    # Only the embedding matters here, and many CPUs are slow in bfloat16.
    model = hf.AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=1)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    if lora is not None:
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **lora))
    report = audit(tokenizer, model, kit.chat_rows(tokenizer))
    # Whatever it learns, an adapter of the base model stops only on the base model's EOS.
    reloaded = {"stop-not-configured": "warning"} if name == kit.SMOL and lora is not None else {}
    assert faults(report) == ({"token-untrained": "warning"} if untrained else {}) | reloaded


def test_a_dataset_that_counts_more_rows_than_it_has(tokenizer, model):
    class Rows(torch.utils.data.Dataset):
        rows = kit.ended(tokenizer)

        def __len__(self):
            return 36

        def __getitem__(self, index):
            return self.rows[index]

    report = audit(tokenizer, model, Rows())
    assert faults(report) == {"rows-unreadable": "error"}
    assert finding(report, "rows-unreadable").rows == [32, 33, 34, 35]
    assert "__len__" in finding(report, "rows-unreadable").fix


@pytest.mark.downloads
def test_tahitian_under_t5_names_the_characters():
    tokenizer = kit.real_tokenizer(kit.T5)
    answers = [f"ʻIa ora na, māuruuru roa {number}" for number in range(20)]
    rows = [{**tokenizer("Hello", text_target=answer), "answer": answer} for answer in answers]
    report = safepad.audit(kit.make_trainer(tokenizer, kit.make_model(tokenizer, "t5"), rows))
    assert faults(report) == {"unk-heavy": "warning"}
    assert "'ʻ', 'ā'" in finding(report, "unk-heavy").message


@pytest.mark.downloads
def test_sharegpt_dumped_as_json():
    tokenizer = kit.real_tokenizer(kit.GPT2)
    chats = [[{"from": "human", "value": q}, {"from": "gpt", "value": a}] for q, a in kit.PAIRS]
    rows = kit.ended(tokenizer, list(map(json.dumps, chats)))
    assert faults(audit(tokenizer, kit.make_model(tokenizer), rows)) == {
        "raw-conversation": "warning"
    }


def test_a_fault_in_the_evaluation_set_is_a_warning(tokenizer, model):
    rows = kit.ended(tokenizer)
    sets = {
        "good": Dataset.from_list(rows),
        "bad": Dataset.from_list([{"input_ids": [1, 9999, 2]}]),
    }
    report = safepad.audit(kit.make_trainer(tokenizer, model, rows, extra={"eval_dataset": sets}))
    assert faults(report) == {"id-out-of-range": "warning"}
    assert finding(report, "id-out-of-range").split == "eval_bad"


def test_a_fault_that_both_sets_share_is_one_finding():
    tokenizer = kit.make_tokenizer(pad_token="</s>")
    rows, model = kit.ended(tokenizer), kit.make_model(tokenizer)
    extra = {"eval_dataset": Dataset.from_list(rows)}
    report = safepad.audit(
        kit.make_trainer(tokenizer, model, rows, lm_collator(tokenizer), extra=extra)
    )
    assert "The eval set shows it too" in finding(report, "stop-masked").message
