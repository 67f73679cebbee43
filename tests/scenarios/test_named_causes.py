"""Rows that look alike have different causes, and each gets its own level and remedy."""

import random

import kit_media
import kit_rows
import pytest
import transformers as hf
from datasets import Dataset
from kit_rows import PATCHES, levels, row_of, trained_whole

import kit
import safepad
from kit import audit, faults, finding, lm_collator

pytestmark = pytest.mark.filterwarnings("ignore::safepad.SafePadWarning")
LONG_TEXTS = [text * (3 + number % 5) for number, text in enumerate(kit.TEXTS)]


@pytest.mark.parametrize("pad", ["<|endoftext|>", "<|im_end|>"])
@pytest.mark.parametrize(("cut", "level"), [(1, "info"), (8, "warning")])
def test_a_cut_row_before_padding_that_is_a_stop_token(pad, cut, level):
    tokenizer = kit.make_tokenizer("qwen", pad_token=pad)
    ended = [row["input_ids"][:24] for row in kit.ended(tokenizer, LONG_TEXTS[:cut] + kit.TEXTS)]
    rows = [
        {
            "input_ids": (ids + [tokenizer.pad_token_id] * 26)[:26],
            "labels": (ids + [-100] * 26)[:26],
        }
        for ids in ended
    ]
    report = audit(tokenizer, kit.make_model(tokenizer), rows, hf.default_data_collator)
    assert "stop-masked" not in levels(report)
    assert finding(report, "stop-truncated").severity == level
    assert "cut at 24 tokens" in finding(report, "stop-truncated").message


@pytest.mark.parametrize("family", ["plain", "qwen"])
def test_documents_that_go_on_in_another_row_are_not_cut(family):
    tokenizer = kit.make_tokenizer(family)
    model = kit.make_model(tokenizer)
    documents = [row["input_ids"] for row in kit.ended(tokenizer, LONG_TEXTS)]
    pieces = [ids[at : at + 24] for ids in documents for at in range(0, len(ids), 24)]
    random.Random(0).shuffle(pieces)
    assert faults(audit(tokenizer, model, trained_whole(pieces))) == {}
    cut = trained_whole(ids[:60] for ids in documents)
    assert faults(audit(tokenizer, model, cut)) == {"stop-truncated": "warning"}


def test_cut_rows_that_all_start_on_a_small_letter_are_still_cut(tokenizer, model):
    texts = ["the sky. " + text for text in LONG_TEXTS]
    rows = kit.ended(tokenizer, texts, truncation=True, max_length=48)
    assert faults(audit(tokenizer, model, rows)) == {"stop-truncated": "warning"}


@pytest.mark.parametrize("labels_left", [True, False])
def test_one_cut_row_in_a_small_evaluation_set(tokenizer, model, labels_left):
    rows = kit.ended(tokenizer, [*kit.TEXTS[:7], LONG_TEXTS[4]], truncation=True, max_length=30)
    rows = trained_whole(row["input_ids"] for row in rows)
    if not labels_left:
        rows[-1]["labels"] = [-100] * 30
    extra = {"eval_dataset": Dataset.from_list(rows)}
    report = safepad.audit(kit.make_trainer(tokenizer, model, kit.ended(tokenizer), extra=extra))
    assert levels(report) == {"stop-truncated" if labels_left else "no-labels": "info"}


@pytest.mark.parametrize(("strategy", "level"), [("no", "info"), ("steps", "warning")])
def test_padding_side_warns_only_if_training_generates(tokenizer, model, strategy, level):
    rows = Dataset.from_list(kit.ended(tokenizer))
    extra = {"eval_dataset": rows, "compute_metrics": lambda _: {}}
    options = {"extra": extra, "predict_with_generate": True, "eval_strategy": strategy}
    report = safepad.audit(kit.make_trainer(tokenizer, model, rows, **options))
    assert levels(report) == {"padding-side": level}


@pytest.mark.parametrize("turns", [1, 3])
def test_glms_last_answer_is_open_and_not_cut(turns):
    tokenizer = kit.make_tokenizer("glm")
    tokenizer.chat_template = "{{ '\\n' }}" + tokenizer.chat_template
    rows = [{"messages": chat * turns} for chat in kit.CHATS]
    trainer = kit.trl_trainer("SFT", tokenizer, kit.make_model(tokenizer), rows, max_length=None)
    report = safepad.audit(trainer)
    # With several turns, the model learns to stop from the earlier answers.
    assert levels(report) == ({"stop-absent": "warning"} if turns == 1 else {})
    assert all("'<|user|>'" in one.fix for one in report.findings)


@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize("turns", [1, 2])
def test_a_template_that_ends_no_answer(masks, turns):
    def report_with(end):
        tokenizer = kit.make_tokenizer("glm", chat_template=kit.chat_template("<|%s|>\n", end))
        model = kit.make_model(tokenizer)
        model.generation_config.eos_token_id = tokenizer.eos_token_id
        rows = kit.chat_rows(tokenizer, [chat * turns for chat in kit.CHATS], masks)
        return audit(tokenizer, model, rows)

    report = report_with("")
    assert faults(report) == {"stop-absent": "warning"}
    assert "{{ eos_token }}" in finding(report, "stop-absent").fix
    assert faults(report_with("{{ eos_token }}")) == {}


@pytest.mark.parametrize(
    ("end", "fix"), [("</s>", "split_special_tokens=False"), ("<|im_end|>", "tokenizer.eos_token")]
)
@pytest.mark.parametrize("texts", [kit.TEXTS, kit.TEXTS[:1] * 8])
def test_a_stop_token_that_was_tokenized_as_text(tokenizer, model, texts, end, fix):
    rows = [dict(tokenizer(text + end, split_special_tokens=True)) for text in texts]
    report = safepad.audit(kit.make_trainer(tokenizer, model, rows))
    assert faults(report) == {"stop-absent": "warning"}
    assert repr(end) in finding(report, "stop-absent").message
    assert fix in finding(report, "stop-absent").fix
    assert "repair" not in finding(report, "stop-absent").fix


def test_rows_that_end_on_the_generation_prompt_are_not_cut():
    tokenizer = kit.make_tokenizer("qwen")
    rows = tokenizer.apply_chat_template(kit.CHATS, add_generation_prompt=True, return_dict=False)
    report = audit(tokenizer, kit.make_model(tokenizer), trained_whole(rows))
    assert levels(report) == {"role-mismatch": "warning"}
    assert "without add_generation_prompt" in finding(report, "role-mismatch").fix


@pytest.mark.downloads
def test_targets_that_a_tokenizing_collator_masks_by_id():
    tokenizer = kit.real_tokenizer(kit.T5, pad_token="</s>")

    def collator(rows):
        texts = [row["text"] for row in rows]
        batch = tokenizer(texts, text_target=texts, padding=True, return_tensors="pt")
        return {**batch, "labels": batch["labels"].masked_fill(batch["labels"] == 1, -100)}

    rows = [{"text": text} for text in kit.TEXTS]
    found = finding(
        audit(tokenizer, kit.make_model(tokenizer, "t5"), rows, collator), "stop-absent"
    )
    assert found.fix.startswith("mask the labels where attention_mask is 0")


def test_a_setting_asks_for_a_mask_that_the_rows_cannot_give(tokenizer, model):
    report = safepad.audit(kit.trl_trainer("SFT", tokenizer, model, completion_only_loss=True))
    assert faults(report) == {"mask-lost": "error"}
    assert "completion_only_loss is set" in finding(report, "mask-lost").message
    trainer = kit.trl_trainer("SFT", tokenizer, model, kit.COMPLETIONS, completion_only_loss=True)
    assert faults(safepad.audit(trainer)) == {}


def test_content_parts_that_a_template_prints_as_a_list():
    tokenizer = kit.make_tokenizer("qwen")
    system = {"role": "system", "content": kit.TEXTS[0] * 30}
    chats = [
        [system, question, {**answer, "content": [{"type": "text", "text": answer["content"]}]}]
        for question, answer in kit.CHATS[:8]
    ]
    report = audit(tokenizer, kit.make_model(tokenizer), kit.chat_rows(tokenizer, chats))
    assert faults(report) == {"raw-conversation": "warning"}
    assert "content parts" in finding(report, "raw-conversation").message


@pytest.mark.downloads
def test_only_words_count_as_fragmented():
    tokenizer = kit.real_tokenizer(kit.SMOL_INSTRUCT)
    model = kit.make_model(tokenizer)
    sums = [f"{number * 137}+{number * 59}={number * 196}" for number in range(16)]
    for texts in (sums, [f"Add up: {text}" for text in sums], ["Hi!\n\nYes.\n\n"] * 8):
        assert "fragmented" not in levels(audit(tokenizer, model, kit.ended(tokenizer, texts)))
    rows = kit.ended(tokenizer, ["வணக்கம் நண்பரே எப்படி இருக்கிறீர்கள்?"] * 8)
    assert levels(audit(tokenizer, model, rows))["fragmented"] == "info"


def test_a_loss_of_ones_own_with_no_labels_breaks_no_check():
    tokenizer = kit.make_tokenizer("gemma")
    model = kit.make_model(tokenizer)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    extra = {"compute_loss_func": lambda outputs, labels, **_: outputs.logits.sum()}
    collator = hf.DataCollatorWithPadding(tokenizer)
    report = safepad.audit(
        kit.make_trainer(tokenizer, model, kit.chat_rows(tokenizer), collator, extra=extra)
    )
    assert report.complete
    assert [skip for skip in report.skipped if "Error" in skip] == []


@pytest.mark.parametrize(("length", "level"), [(1, "warning"), (5, "info")])
def test_placeholders_in_the_loss_and_their_cure(length, level):
    tokenizer, model = kit_rows.llava()
    rows = [{"text": "<image>" * PATCHES + text * length} for text in kit.TEXTS]
    collator = kit_rows.picture_collator(tokenizer, masks_images=False)
    trainer = kit.make_trainer(tokenizer, model, rows, collator, remove_unused_columns=False)
    found = finding(safepad.audit(trainer), "placeholder-in-loss")
    assert found.severity == level
    assert "SafePadCollator" not in found.fix  # It takes no text.
    safepad.repair(trainer)
    assert ("placeholder-in-loss" in levels(safepad.audit(trainer))) == (level == "info")


def test_safepads_collator_is_named_only_for_rows_that_it_takes():
    tokenizer = kit.make_tokenizer(pad_token="</s>")
    model, texts = kit.make_model(tokenizer), [{"text": text} for text in kit.TEXTS]

    def tokenizing(rows):
        return lm_collator(tokenizer)(kit.ended(tokenizer, [row["text"] for row in rows]))

    fix = finding(audit(tokenizer, model, texts, tokenizing), "stop-masked").fix
    assert fix.startswith("mask the labels where attention_mask is 0")
    assert "SafePadCollator" not in fix


def test_the_collator_that_is_named_for_speech_takes_the_rows():
    tokenizer, model = kit_rows.whisper()
    processor = kit_media.Processor(tokenizer, feature_extractor=hf.WhisperFeatureExtractor(4))
    rows = kit_rows.whisper_rows(tokenizer, [text + tokenizer.eos_token for text in kit.TEXTS])

    def by_id(rows):
        batch = kit_rows.collator_of("input_features")(rows)
        return {**batch, "labels": batch["labels"].masked_fill(batch["labels"] == 0, -100)}

    names = {"SafePadCollator": safepad.SafePadCollator, "processor": processor, "model": model}
    exec(finding(audit(tokenizer, model, rows, by_id), "stop-masked").fix, names)
    assert faults(audit(tokenizer, model, rows, names["data_collator"])) == {}


def test_no_remedy_names_the_collator_that_is_in_use(tokenizer, model):
    rows = [row_of(tokenizer, ("<s>" + q, False), (a + "</s>", True)) for q, a in kit.PAIRS]
    for row in rows:
        row["completion_mask"] = [int(label != -100) for label in row.pop("labels")]
    fix = finding(safepad.audit(kit.make_trainer(tokenizer, model, rows)), "mask-lost").fix
    assert fix.endswith("or TrainingArguments(remove_unused_columns=False)")


def test_a_collator_that_is_given_the_mask_is_blamed_for_losing_it(tokenizer, model):
    def collator(rows):
        return lm_collator(tokenizer)([{"input_ids": row["input_ids"]} for row in rows])

    rows = [row_of(tokenizer, ("<s>" + q, False), (a + "</s>", True)) for q, a in kit.PAIRS]
    for row in rows:
        row["completion_mask"] = [int(label != -100) for label in row.pop("labels")]
    trainer = kit.make_trainer(tokenizer, model, [{**row, "id": 0} for row in rows], collator)
    trainer._signature_columns = ["input_ids", "completion_mask"]  # As SFTTrainer sets them.
    assert "does not apply the mask" in finding(safepad.audit(trainer), "mask-lost").message


def test_a_tables_columns_of_the_type_text_are_no_content_parts():
    tokenizer = kit.make_tokenizer("qwen")
    table = [{"name": "title", "type": "text"}, {"name": "year", "type": "real"}]
    chats = [[{**q, "content": f"{table} {q['content']}"}, a] for q, a in kit.CHATS[:8]]
    rows = kit.chat_rows(tokenizer, chats)
    assert faults(audit(tokenizer, kit.make_model(tokenizer), rows)) == {}


def test_plain_text_may_evaluate_a_run_that_masks_its_prompts(tokenizer, model):
    extra = {"eval_dataset": Dataset.from_dict({"text": kit.TEXTS})}
    trainer = kit.trl_trainer(
        "SFT", tokenizer, model, kit.COMPLETIONS, extra=extra, completion_only_loss=True
    )
    report = safepad.audit(trainer)
    assert len(report.coverage) == 2
    assert faults(report) == {}


def test_a_chat_about_messages_under_a_template_whose_only_markers_are_bos_and_eos(
    tokenizer, model
):
    tokenizer.chat_template = kit.chat_template("<s>%s\n", "</s>")
    code = {"role": "assistant", "content": "return {'role': 'user', 'content': text}"}
    rows = kit.chat_rows(tokenizer, [[question, code] for question, _ in kit.CHATS[:8]])
    assert faults(audit(tokenizer, model, rows)) == {}


@pytest.mark.downloads
@pytest.mark.parametrize(
    "words", ["这|是|一个|问题|答案|天气|，|。", "هذا| سؤال| جيد| كتاب| مدرسة"]
)
def test_split_documents_are_told_from_cut_ones_in_a_script_with_no_capitals(words):
    tokenizer, words, rng = kit.real_tokenizer(kit.SMOL), words.split("|"), random.Random(0)
    model = kit.make_model(tokenizer, hidden_size=8)
    texts = ["".join([words[0], *rng.choices(words, k=rng.randint(5, 90))]) for _ in range(60)]
    whole = [row["input_ids"] for row in kit.ended(tokenizer, texts)]
    pieces = [ids[at : at + 64] for ids in whole for at in range(0, len(ids), 64)]
    assert faults(audit(tokenizer, model, trained_whole(pieces))) == {}
    cut = trained_whole(ids[:64] for ids in whole)
    assert faults(audit(tokenizer, model, cut)) == {"stop-truncated": "warning"}


def test_a_split_document_may_leave_only_an_eos_that_is_also_bos_for_its_last_row():
    tokenizer = kit.make_tokenizer("gpt2")
    whole = [row["input_ids"] for row in kit.ended(tokenizer)]
    pieces = [ids[at : at + 12] for ids in whole for at in range(0, len(ids), 12)]
    pieces = [ids for ids in pieces if len(ids) > 1] + [[tokenizer.eos_token_id]]
    assert faults(audit(tokenizer, kit.make_model(tokenizer), trained_whole(pieces))) == {}


def test_one_longest_row_with_no_stop_is_not_said_to_be_cut(tokenizer, model):
    rows = [*kit.ended(tokenizer)[:7], dict(tokenizer(kit.TEXTS[0] * 2))]
    found = kit.finding(kit.audit(tokenizer, model, rows), "stop-truncated")
    assert "may have been cut" in found.message and "if they are whole" in found.fix
