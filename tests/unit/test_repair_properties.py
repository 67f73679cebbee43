"""Whatever is wrong with a run, a repair loses no token, trains no prompt and ends no cut row."""

import random

import pytest
import torch

import kit
import safepad

BOS, EOS, CUT_AT = 1, 2, 14
pytestmark = pytest.mark.filterwarnings("ignore::safepad.SafePadWarning")


def random_run(seed):
    """Each row's first word is its number. Prompts use ids below 100, and answers the rest."""
    rng = random.Random(seed)
    tokenizer = kit.make_tokenizer(pad_token=rng.choice(["</s>", "<pad>", "<unk>"]))
    bos, eos = rng.choice([0, 1, 1, 2]), rng.choice([0, 0, 1, 1, 2])
    by_id, labels_padding, drops_prompt_mask = (rng.random() < 0.4 for _ in range(3))
    left, pad, width = rng.random() < 0.3, tokenizer.pad_token_id, rng.choice([None, CUT_AT + 3])
    rows, was_cut = [], []
    for number in range(24):
        prompt = [BOS] * bos + [60 + number, *rng.choices(range(20, 60), k=rng.randint(1, 3))]
        answer = rng.choices(range(110, 200), k=rng.randint(1, 12))
        ids = prompt + answer + [EOS] * eos
        labels = [-100] * len(prompt) + ids[len(prompt) :]
        rows.append({"input_ids": ids[:CUT_AT], "labels": labels[:CUT_AT]})
        was_cut.append(len(prompt + answer) > CUT_AT)

    def collator(rows):
        size = width or max(len(row["input_ids"]) for row in rows)

        def padded(values, padding):
            extra = [padding] * (size - len(values))
            return extra + values if left else values + extra

        ids = torch.tensor([padded(row["input_ids"], pad) for row in rows])
        mask = torch.tensor([padded([1] * len(row["input_ids"]), 0) for row in rows])
        source = "input_ids" if drops_prompt_mask else "labels"
        padding = pad if labels_padding else -100
        labels = torch.tensor([padded(row[source], padding) for row in rows])
        labels = labels.masked_fill(ids == pad, -100) if by_id else labels
        return {"input_ids": ids, "attention_mask": mask, "labels": labels}

    return kit.make_trainer(tokenizer, kit.make_model(tokenizer), rows, collator), rows, was_cut


@pytest.mark.parametrize("seed", [*range(24), 28, 121])
def test_a_repair_keeps_its_promises(seed):
    trainer, rows, was_cut = random_run(seed)
    safepad.repair(trainer)
    seen = []
    for batch in trainer.get_train_dataloader():
        columns = (batch[name].tolist() for name in ("input_ids", "attention_mask", "labels"))
        for ids, mask, labels in zip(*columns, strict=True):
            words = [token for token, real in zip(ids, mask, strict=True) if real and token > 3]
            number, trained = words[0] - 60, [label for label in labels if label != -100]
            seen.append(number)
            assert words == [token for token in rows[number]["input_ids"] if token > 3]
            assert [label for label in trained if label != EOS] == [w for w in words if w >= 100]
            if was_cut[number]:
                assert EOS not in trained
            elif len(rows[number]["input_ids"]) < CUT_AT - 2 and EOS in rows[number]["input_ids"]:
                assert trained.count(EOS) == 1
    # Random words show no sign of being whole, so rows that never had a stop may still lack one.
    left = [] if any(EOS in row["input_ids"] for row in rows) else ["stop-absent"]
    assert sorted(seen) == list(range(24))
    assert set(kit.faults(safepad.audit(trainer))) <= {"stop-truncated", *left}
