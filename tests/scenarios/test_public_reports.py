"""Faults that people reported in public threads, each rebuilt beside its fixed twin.

The threads were chosen by their symptoms. Each function builds the run with or without the fault.
"""

import copy
import string

import kit_rows
import pytest
import torch
import transformers as hf
from kit_rows import ANSWERS, PATCHES, collator_of

import kit
import safepad
from kit import faults, finding

REPORTS = []


def reported(thread, code, says):
    """The finding `code` must be the only fault, and its message or its remedy must hold `says`."""

    def register(build):
        REPORTS.append(pytest.param(build, code, says, id=thread))
        return build

    return register


def audited(tokenizer, model, rows, collator):
    trainer = kit.make_trainer(tokenizer, model, rows, collator, remove_unused_columns=False)
    return safepad.audit(trainer)


@reported("jonatasgrosman/huggingsound#20", "unk-heavy", "text.upper()")
def word_error_rate_stays_at_one(fixed):
    tokenizer = kit_rows.ctc_tokenizer(string.ascii_uppercase)
    rows = kit_rows.ctc_rows(tokenizer, [text.upper() if fixed else text for text in ANSWERS])
    return audited(tokenizer, kit_rows.ctc_model(tokenizer), rows, collator_of("input_values"))


@reported("huggingface/transformers#12270", "id-out-of-range", "vocab_size=len(tokenizer)")
def ctc_labels_past_the_head(fixed):
    tokenizer = kit_rows.ctc_tokenizer()
    model = kit_rows.ctc_model(tokenizer, vocab_size=len(tokenizer) if fixed else 24)
    return audited(tokenizer, model, kit_rows.ctc_rows(tokenizer), collator_of("input_values"))


def whisper_run(texts):
    tokenizer, model = kit_rows.whisper()
    rows = kit_rows.whisper_rows(tokenizer, texts)
    return audited(tokenizer, model, rows, collator_of("input_features"))


@reported("huggingface/datasets#5391", "too-long", "64")
def whisper_crashes_on_one_long_transcript(fixed):
    texts = kit.TEXTS if fixed else [*kit.TEXTS, kit.TEXTS[0] * 9]
    return whisper_run([text + "<|endoftext|>" for text in texts])


@reported("huggingface/transformers#29973", "special-doubled", "<|startoftranscript|>")
def whispers_collator_looks_for_bos_and_keeps_the_start_token(fixed):
    start = "" if fixed else "<|startoftranscript|>"
    return whisper_run([f"{start}{text}<|endoftext|>" for text in kit.TEXTS])


@reported("huggingface/blog#641", "stop-absent", "eos_token")
def whisper_forgets_when_to_stop(fixed):
    return whisper_run([text + "<|endoftext|>" if fixed else text for text in kit.TEXTS])


def llava_run(texts, **options):
    tokenizer, model = kit_rows.llava()
    rows = [{"text": text} for text in texts]
    return audited(tokenizer, model, rows, kit_rows.picture_collator(tokenizer, **options))


@reported("huggingface/trl#5927", "placeholder-missing", "max_length=None")
def image_tokens_are_cut_by_max_length(fixed):
    texts = [question + "<image>" * PATCHES + answer for question, answer in kit.PAIRS]
    return llava_run(texts, **{} if fixed else {"truncation": True, "max_length": 20})


@reported("2U1/Qwen-VL-Series-Finetune#181", "placeholder-missing", "no '<image>'")
def the_text_has_no_image_token(fixed):
    return llava_run(["<image>" * PATCHES + text if fixed else text for text in kit.TEXTS])


@reported("MakazhanAlpamys/Soup#302", "placeholder-in-loss", "of the labels")
def most_labels_are_image_tokens(fixed):
    return llava_run(["<image>" * PATCHES + text for text in kit.TEXTS], masks_images=fixed)


def caption_run(texts, decoder_start):
    tokenizer = kit.make_tokenizer()
    model = kit_rows.captioner(tokenizer, tokenizer.convert_tokens_to_ids(decoder_start))
    rows = kit_rows.caption_rows(tokenizer(texts, add_special_tokens=False).input_ids)
    return audited(tokenizer, model, rows, collator_of("pixel_values"))


@reported("huggingface/transformers#22903", "stop-absent", "eos_token")
def a_captioner_repeats_its_sentence(fixed):
    return caption_run([text + "</s>" if fixed else text for text in kit.TEXTS], "<pad>")


@reported("huggingface/transformers#22768", "special-doubled", "'<s>'")
def trocr_writes_its_start_token_twice(fixed):
    return caption_run([f"{'' if fixed else '<s>'}{text}</s>" for text in kit.TEXTS], "<s>")


@reported("allenai/open-instruct#355", "id-out-of-range", "reference model")
def only_the_policy_is_resized(fixed):
    tokenizer = kit.make_tokenizer("qwen")
    model = kit.make_model(tokenizer)
    reference = copy.deepcopy(model)
    tokenizer.add_tokens("<answer>")
    for resized in (model, reference) if fixed else (model,):
        resized.resize_token_embeddings(len(tokenizer))
    rows = [{**row, "chosen": "<answer>" + row["chosen"]} for row in kit.PREFERENCES]
    trainer = kit.trl_trainer("DPO", tokenizer, model, rows)
    trainer.ref_model = reference
    return safepad.audit(trainer)


@reported("natolambert/rlhf-book#503", "stop-truncated", "chosen and rejected are the same")
def a_reward_models_pairs_are_cut_alike(fixed):
    tokenizer = kit.make_tokenizer()
    names = "{}_input_ids" if kit.TRL < (0, 29) else "{}_ids"
    rows = [
        {
            names.format(side): tokenizer(row["prompt"] + row[side]).input_ids[: 99 if fixed else 8]
            for side in ("chosen", "rejected")
        }
        for row in kit.PREFERENCES
    ]
    model = kit.make_model(tokenizer, head="SequenceClassification", num_labels=1)
    return safepad.audit(kit.trl_trainer("Reward", tokenizer, model, rows))


@reported("meta-llama/llama-cookbook#101", "labels-shifted", "Only -100 leaves a token out")
def the_prompts_labels_are_zero(fixed):
    tokenizer = kit.make_tokenizer()
    rows = [
        kit_rows.row_of(tokenizer, ("<s>" + q, False), (a + "</s>", True)) for q, a in kit.PAIRS
    ]
    for row in () if fixed else rows:
        row["labels"] = [max(label, 0) for label in row["labels"]]
    return audited(tokenizer, kit.make_model(tokenizer), rows, hf.DataCollatorForSeq2Seq(tokenizer))


@reported("huggingface/transformers#11977", "labels-shifted", "decoder_input_ids")
def t5_is_given_its_labels_and_writes_gibberish(fixed):
    tokenizer = kit.make_tokenizer()
    model, rows = kit_rows.t5(tokenizer)

    def collator(rows):
        batch = hf.DataCollatorForSeq2Seq(tokenizer, model)(rows)
        if not fixed:
            labels = batch["labels"]
            batch["decoder_input_ids"] = torch.where(labels < 0, tokenizer.pad_token_id, labels)
        return batch

    return audited(tokenizer, model, rows, collator)


@reported("verl-project/verl#3287", "labels-shifted", "second token")
def the_first_token_of_each_answer_is_wrong(fixed):
    tokenizer = kit.make_tokenizer("qwen")
    rows = kit.chat_rows(tokenizer, masks=True)
    for row in () if fixed else rows:
        row["assistant_masks"][row["assistant_masks"].index(1)] = 0
    return audited(tokenizer, kit.make_model(tokenizer), rows, None)


@pytest.mark.parametrize(("build", "code", "says"), REPORTS)
def test_the_reported_fault_is_named(build, code, says):
    report = build(fixed=False)
    assert list(faults(report)) == [code]
    assert says in finding(report, code).message + finding(report, code).fix


@pytest.mark.parametrize("build", [pytest.param(one.values[0], id=one.id) for one in REPORTS])
def test_its_fixed_twin_is_read_and_gets_no_alarm(build):
    report = build(fixed=True)
    assert faults(report) == {}
    assert report.coverage[0]["sampled"] > 0
