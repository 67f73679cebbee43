"""What the audit counts over a whole table."""

import pytest

import kit
from safepad.read import scan


def relabelled(tokenizer, masks):
    """Chats that read `<|im_end|>` at the end of an answer, and are trained to write EOS there."""
    end, eos = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])
    chats = [[chat[0], {"role": "assistant", "content": "The"}] for chat in kit.CHATS]
    for row in kit.chat_rows(tokenizer, chats, masks=True):
        ids, labels = row["input_ids"], []
        for token, is_answer in zip(ids, row["assistant_masks"], strict=True):
            swapped = eos if is_answer and token == end else token
            labels.append(swapped if is_answer or not masks else -100)
        yield {"input_ids": ids, "labels": labels}


@pytest.mark.parametrize("masks", [True, False])
def test_one_stop_token_may_be_the_label_of_another(masks):
    tokenizer = kit.make_tokenizer("qwen", eos_token="<|endoftext|>")
    model = kit.make_model(tokenizer)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    report = kit.audit(tokenizer, model, list(relabelled(tokenizer, masks)))
    assert kit.faults(report) == ({} if masks else {"stop-not-configured": "warning"})
    assert not masks or "all end on a supervised '<|endoftext|>'" in report.summary


def test_a_finding_has_every_row(tokenizer, model, monkeypatch):
    monkeypatch.setattr(scan, "_ROWS_A_READ", 100)
    rows = [{**row, "labels": row["input_ids"]} for row in kit.ended(tokenizer) * 40]
    for row in rows[::7]:
        row["labels"] = [-100] * len(row["labels"])
    dataset = kit.as_dataset(rows).shuffle(seed=0)
    empty = [index for index, labels in enumerate(dataset["labels"]) if max(labels) < 0]
    (found,) = [one for one in kit.audit(tokenizer, model, dataset).findings if one.all_rows]
    assert (found.all_rows, found.rows, found.count) == (empty, empty[:5], 183)


def test_the_texts_of_an_embedding_model_are_read(tokenizer):
    def collate(rows):
        texts = {name: [row[name] for row in rows] for name in ("anchor", "positive")}
        made = {name: tokenizer(texts[name], padding=True, return_tensors="pt") for name in texts}
        return {f"{name}_{key}": made[name][key] for name in made for key in made[name]}

    rows = [{"anchor": question, "positive": answer} for question, answer in kit.PAIRS]
    report = kit.audit(tokenizer, None, rows, collate)
    assert report.complete and report.summary.startswith("32 rows checked")


def test_long_conversations_get_a_larger_sample_than_plain_text():
    tokenizer, answer = kit.make_tokenizer("qwen"), " The sky is red." * 50
    chat = [kit.CHATS[0][0], {"role": "assistant", "content": answer}]
    chats, texts = (
        kit.audit(tokenizer, None, rows * 400).coverage[0]["sampled"]
        for rows in (kit.chat_rows(tokenizer, [chat]), kit.ended(tokenizer, [answer]))
    )
    assert texts < 300 <= chats
