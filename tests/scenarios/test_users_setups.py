"""Set-ups as tutorials and public repositories write them."""

import random

import pytest
import torch
import transformers as hf

import kit
import safepad
from kit import audit, faults, finding, lm_collator

pytestmark = pytest.mark.filterwarnings("ignore::safepad.SafePadWarning")


def trained(tokenizer, model, rows, collator=None, **settings):
    callback = safepad.SafePadCallback()
    trainer = kit.make_trainer(tokenizer, model, rows, collator, callbacks=[callback], **settings)
    trainer.train()
    return trainer, callback.report


def blocks(ids, size):
    return [ids[start : start + size] for start in range(0, len(ids) - size, size)]


def test_a_model_with_its_own_loss_is_not_stopped(tokenizer):
    class Recurrent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(len(tokenizer), len(tokenizer))

        def forward(self, input_ids, labels, attention_mask=None):
            logits = self.table(input_ids)[:, :-1].transpose(1, 2)
            return {
                "loss": torch.nn.functional.cross_entropy(logits, labels[:, 1:], ignore_index=3)
            }

    collator = safepad.SafePadCollator(tokenizer, label_pad_token_id=3)
    assert trained(tokenizer, Recurrent(), kit.ended(tokenizer), collator)[1].ok


def test_a_wrapped_model_is_not_said_to_lose_its_stop(tokenizer, model, capsys):
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = model

        def forward(self, input_ids, labels, attention_mask):
            return self.inner(input_ids, attention_mask, labels=labels)

    trained(tokenizer, Wrapper(), kit.ended(tokenizer), max_steps=60, learning_rate=1e-2)
    assert "does this model stop? Yes" in capsys.readouterr().out


@pytest.mark.parametrize("masks_padding", [True, False])
def test_labels_made_in_an_overridden_training_step(tokenizer, model, masks_padding):
    class Own(hf.Trainer):
        def training_step(self, model, inputs, *args):
            padding = (inputs["attention_mask"] == 0) & masks_padding
            labels = inputs["input_ids"].masked_fill(padding, -100)
            return super().training_step(model, {**inputs, "labels": labels}, *args)

    parts = tokenizer, model, kit.ended(tokenizer), hf.DataCollatorWithPadding(tokenizer)
    if masks_padding:
        assert faults(trained(*parts, extra={"cls": Own})[1]) == {}
    else:
        with pytest.raises(safepad.SafePadError, match="pad-in-loss"):
            trained(*parts, extra={"cls": Own})


def test_barts_causal_head_wants_shifted_labels(tokenizer):
    sizes = {"d_model": 16, "decoder_layers": 1, "decoder_ffn_dim": 8, "encoder_layers": 1}
    model = hf.BartForCausalLM(hf.BartConfig(vocab_size=len(tokenizer), pad_token_id=3, **sizes))
    rows = [row["input_ids"] for row in kit.ended(tokenizer)]
    rows = [{"input_ids": ids[:-1], "labels": ids[1:]} for ids in rows]
    report = trained(tokenizer, model, rows)[1]
    assert faults(report) == {}
    assert any(entry.startswith("labels-shifted") for entry in report.skipped)


def test_a_sampler_that_leaves_out_the_long_row(tokenizer):
    class Own(hf.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SubsetRandomSampler(range(32))

    rows = kit.ended(tokenizer, [*kit.TEXTS, kit.TEXTS[0] * 20])
    report = trained(tokenizer, kit.make_model(tokenizer, "gpt2"), rows, extra={"cls": Own})[1]
    assert faults(report) == {"too-long": "warning"}


def test_a_dataset_that_is_indexed_by_whole_batches(tokenizer, model):
    rows, collator = kit.ended(tokenizer), safepad.SafePadCollator(tokenizer)

    class Batches(tuple):
        def __getitem__(self, indices):
            return collator([rows[index] for index in indices])

    class Own(hf.Trainer):
        def get_train_dataloader(self):
            sampler = torch.utils.data.BatchSampler(range(32), 4, drop_last=False)
            return torch.utils.data.DataLoader(Batches(rows), batch_size=None, sampler=sampler)

    report = trained(tokenizer, model, rows, extra={"cls": Own})[1]
    assert (faults(report), report.summary[:17]) == ({}, "the first 12 rows")


def test_group_texts_where_bos_eos_and_pad_are_one_token():
    tokenizer = kit.make_tokenizer("gpt2", pad_token="<|endoftext|>")
    ids = tokenizer("".join(f"<|endoftext|>{text}<|endoftext|>" for text in kit.TEXTS * 8))
    rows = [{"input_ids": one, "labels": one} for one in blocks(ids["input_ids"], 17)]
    assert faults(audit(tokenizer, kit.make_model(tokenizer), rows, hf.default_data_collator)) == {}


@pytest.mark.parametrize("how", ["masked prompts", "sliding window"])
def test_blocks_with_masked_parts(tokenizer, model, how):
    rows = [row["input_ids"] for row in kit.ended(tokenizer) * 4]
    ids = blocks([token for row in rows for token in row], 41)
    labels = blocks([label for row in rows for label in [-100] * 6 + row[6:]], 41)
    if how == "sliding window":
        labels = [[-100] * 20 + block[20:] for block in ids]
    rows = [{"input_ids": one, "labels": other} for one, other in zip(ids, labels, strict=True)]
    assert faults(audit(tokenizer, model, rows, hf.default_data_collator)) == {}


def test_answers_that_are_all_cut_are_no_blocks(tokenizer, model):
    rows = kit.ended(tokenizer, truncation=True, max_length=9)
    rows = [{**row, "labels": [-100] * 4 + row["input_ids"][4:]} for row in rows]
    assert faults(audit(tokenizer, model, rows)) == {"stop-truncated": "warning"}


def test_the_peft_tutorial_is_told_of_both_steps():
    tokenizer = kit.make_tokenizer(pad_token="</s>")
    rows = [dict(tokenizer(text)) for text in kit.TEXTS]
    report = audit(tokenizer, kit.make_model(tokenizer), rows, lm_collator(tokenizer))
    assert "SafePadCollator" in finding(report, "stop-absent").fix


@pytest.mark.downloads
def test_mlm_left_at_its_default_on_a_causal_model():
    tokenizer = kit.real_tokenizer(kit.ROBERTA)
    rows, collator = list(map(tokenizer, kit.TEXTS)), hf.DataCollatorForLanguageModeling(tokenizer)
    report = audit(tokenizer, kit.make_model(tokenizer), list(map(dict, rows)), collator)
    assert faults(report) == {"labels-shifted": "error"}
    assert "mlm is True" in finding(report, "labels-shifted").message


def test_gptjs_fixed_position_table(tokenizer):
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "rotary_dim": 4, "n_positions": 16}
    model = hf.GPTJForCausalLM(hf.GPTJConfig(vocab_size=len(tokenizer), eos_token_id=2, **sizes))
    assert faults(audit(tokenizer, model, kit.ended(tokenizer))) == {"too-long": "error"}


@pytest.mark.downloads
@pytest.mark.parametrize("by_id", [False, True])
def test_whisper(by_id):
    tokenizer = kit.real_tokenizer("openai/whisper-tiny")
    tokenizer.set_prefix_tokens(language="en", task="transcribe")  # As the config forces.
    parts = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    sizes = {f"{side}_{name}": parts[name] for side in ("encoder", "decoder") for name in parts}
    config = hf.AutoConfig.from_pretrained(
        "openai/whisper-tiny", d_model=8, max_source_positions=5, **sizes
    )

    def collator(rows):
        batch = tokenizer.pad([{"input_ids": row["labels"]} for row in rows], return_tensors="pt")
        hidden = batch.input_ids == tokenizer.pad_token_id if by_id else batch.attention_mask == 0
        labels = batch.input_ids.masked_fill(hidden, -100)[:, 1:]
        return {"input_features": torch.ones(len(rows), 80, 10), "labels": labels}

    rows = [{"labels": tokenizer(text)["input_ids"]} for text in kit.TEXTS]
    model = hf.WhisperForConditionalGeneration(config)
    if by_id:
        assert faults(audit(tokenizer, model, rows, collator)) == {"stop-masked": "error"}
    else:
        trainer, report = trained(tokenizer, model, rows, collator)
        assert faults(report) == {}
        assert len(kit.logged(trainer, "safepad/stop_prob")) == 3


def test_texts_whose_end_cannot_be_foreseen(tokenizer, model):
    rng = random.Random(0)
    rows = [[1, *rng.choices(range(10, 14), k=rng.randint(20, 200)), 2] for _ in range(64)]
    rows = [{"input_ids": ids} for ids in rows]
    assert faults(trained(tokenizer, model, rows, max_steps=60, learning_rate=1e-2)[1]) == {}


def test_a_first_parameter_group_that_is_held_still(tokenizer, model):
    first, *rest = model.parameters()
    optimizer = torch.optim.SGD([{"params": [first], "lr": 0.0}, {"params": rest}], lr=0.01)
    settings = {"extra": {"optimizers": (optimizer, None)}, "max_steps": 8}
    assert faults(trained(tokenizer, model, kit.ended(tokenizer), **settings)[1]) == {}


def test_one_unlabelled_row_early_in_a_stream(tokenizer, model):
    rows = [{**row, "labels": row["input_ids"]} for row in kit.ended(tokenizer)]
    rows[0]["labels"] = [-100] * len(rows[0]["labels"])
    settings = {"per_device_train_batch_size": 1, "max_steps": 8}
    assert faults(trained(tokenizer, model, kit.Stream(rows), **settings)[1]) == {}


class Stateful(torch.utils.data.Dataset):
    """Opens its file late, fills a cache and edits its rows as it is read."""

    def __init__(self, rows):
        self.rows, self.cache, self.file = rows, {}, None

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.file = self.cache[index] = "open"
        self.rows[index]["input_ids"].insert(0, 1)
        return {"input_ids": self.rows[index]["input_ids"]}


def test_the_audit_leaves_no_trace_on_a_dataset_inside_a_subset(tokenizer, model):
    inner = Stateful(kit.ended(tokenizer, add_special_tokens=False))
    untouched = kit.ended(tokenizer, add_special_tokens=False)
    subset = torch.utils.data.Subset(torch.utils.data.ConcatDataset([inner]), range(30))
    assert audit(tokenizer, model, subset).summary.startswith("30 rows checked, all end")
    assert vars(inner) == {"rows": untouched, "cache": {}, "file": None}


def test_an_iterator_inside_a_dataset_is_not_used_up(tokenizer, model):
    class Queue(Stateful):
        def __getitem__(self, index):
            return next(self.remaining)

    inner = Queue(kit.ended(tokenizer))
    inner.remaining = iter(inner.rows)
    assert audit(tokenizer, model, inner).summary.startswith("32 rows checked, all end")
    assert len(list(inner.remaining)) == 32


CALLS = 0


def test_a_collators_global_counter_is_put_back(tokenizer, model):
    def collator(rows):
        global CALLS
        CALLS += 1
        return safepad.SafePadCollator(tokenizer)(rows)

    assert audit(tokenizer, model, kit.ended(tokenizer), collator).coverage[0]["sampled"] == 32
    assert CALLS == 0
