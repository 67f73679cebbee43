"""Runs that take a path of their own through the audit or the repair."""

import kit_chat
import pytest
import torch
import transformers as hf

import kit
import safepad
from kit import faults, finding

pytestmark = pytest.mark.filterwarnings("ignore::safepad.SafePadWarning")


def rows_of_texts(tokenizer, texts):
    return [dict(tokenizer(text, add_special_tokens=False)) for text in texts]


def audit_of(tokenizer, rows):
    return kit.audit(tokenizer, kit.make_model(tokenizer), rows)


def test_whitespace_that_the_template_strips_when_it_serves():
    tokenizer = kit.make_tokenizer("qwen")
    spaced = [[{**asked, "content": asked["content"] + " "}, answer] for asked, answer in kit.CHATS]
    by_hand = rows_of_texts(tokenizer, tokenizer.apply_chat_template(spaced, tokenize=False))
    assert faults(audit_of(tokenizer, by_hand)) == {}
    tokenizer.chat_template = kit.CHATML.replace("m.content", "m.content | trim")
    assert "strips" in finding(audit_of(tokenizer, by_hand), "prompt-mismatch").message
    assert faults(audit_of(tokenizer, kit.chat_rows(tokenizer, spaced))) == {}


@pytest.mark.parametrize("content", [None, ""])
def test_a_content_that_the_template_prints_as_none(content):
    """Recent transformers leaves such a key out, and then nothing is wrong."""
    calls = "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    template = kit.CHATML.replace("{{ m.content }}", "{{ m.content }}" + calls)
    tokenizer = kit.make_tokenizer("qwen", chat_template=template)
    chats = [[asked, {**kit_chat.CALLING, "content": content}] for asked, _ in kit.CHATS]
    ids = tokenizer.apply_chat_template(chats, return_dict=False)
    rows = [{"messages": chat, "input_ids": own} for chat, own in zip(chats, ids, strict=True)]
    expected = {"raw-conversation": "warning"} if "None" in tokenizer.decode(ids[0]) else {}
    assert faults(safepad.audit(tokenizer=tokenizer, dataset=rows)) == expected


def test_a_row_for_each_answer_beside_the_whole_conversation_is_sound():
    tokenizer, rows = kit.make_tokenizer("qwen"), []
    for first, second in zip(kit.CHATS[:16], kit.CHATS[16:], strict=True):
        for row in kit.chat_rows(tokenizer, [first, first + second]):
            rows.append({**row, "messages": first + second})
    assert faults(audit_of(tokenizer, rows)) == {}


def test_a_difference_beside_letters_beyond_ascii_is_readable():
    tokenizer = kit.make_tokenizer("qwen")
    chats = [[{**asked, "content": "Где дом"}, answer] for asked, answer in kit.CHATS]
    texts = tokenizer.apply_chat_template(chats, tokenize=False)
    rows = rows_of_texts(tokenizer, [text.replace("assistant", "bot") for text in texts])
    trained, served = finding(audit_of(tokenizer, rows), "prompt-mismatch").excerpts
    assert "дом" in trained and "»bot«" in trained and "»assistant«" in served


def test_repair_shows_the_model_a_prompt_that_the_attention_mask_hid(tokenizer, model):
    rows = kit.ended(tokenizer)
    for row in rows:
        row["attention_mask"][:4] = [0] * 4
        row["labels"] = [-100] * 4 + row["input_ids"][4:]
    trainer = kit.make_trainer(tokenizer, model, rows, hf.DataCollatorForSeq2Seq(tokenizer))
    assert faults(safepad.audit(trainer)) == {"attention-mismatch": "error"}
    safepad.repair(trainer)
    batch = trainer.data_collator(rows[:4])
    assert torch.equal(batch["attention_mask"] == 1, batch["input_ids"] != tokenizer.pad_token_id)


def test_repair_makes_rollouts_end_on_a_turn_end_that_they_ran_past():
    tokenizer = kit.make_tokenizer("gemma", family_stops=None)
    end, model = tokenizer.convert_tokens_to_ids("<end_of_turn>"), kit.make_model(tokenizer)
    forced = {"sequence_bias": [[[end], 30.0]], "eos_token_id": tokenizer.eos_token_id}
    rows = [{"prompt": chat[:1]} for chat in kit.CHATS]
    trainer = kit.trl_trainer("GRPO", tokenizer, model, rows, generation_kwargs=forced, max_steps=1)
    assert faults(safepad.audit(trainer)) == {"stop-not-configured": "warning"}
    assert "completions end on" in [change.what for change in safepad.repair(trainer)]
    trainer.train()
    assert kit.logged(trainer, "completions/clipped_ratio") == [0]


def test_an_evaluation_set_that_cannot_be_tried_hides_no_leak_in_the_training_set(tokenizer):
    model, collator = kit.make_model(tokenizer, "gpt2"), safepad.SafePadCollator(tokenizer)
    collator.padding_side, rows = "left", kit.ended(tokenizer)
    unknown = [{"input_ids": [1, 9999, 2], "token_type_ids": [0, 0, 0]}] * 4
    splits = {"train": rows, "eval": unknown}
    report = safepad.audit(tokenizer=tokenizer, model=model, dataset=splits, collator=collator)
    assert finding(report, "padding-leaks").split == "train"
