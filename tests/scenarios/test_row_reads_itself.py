"""A row reads only itself, and all of itself: each way to break that, beside its sound twin."""

import copy

import kit_media
import pytest
import torch
import transformers as hf
from kit_architectures import tiny
from peft import PromptTuningConfig, get_peft_model

import kit
import safepad
from kit import audit, faults, finding
from safepad.experiments import harness

FUTURE, LEAKS = {"attention-leak": "warning"}, {"padding-leaks": "warning"}
PRECISIONS = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def few_rows(tokenizer):
    return kit.ended(tokenizer, kit.TEXTS[1:4])


def with_attention(tokenizer, name, sees, **settings):
    """A Llama whose attention is `sees(module, the given mask or None, a causal mask)`."""

    def attend(module, query, key, value, attention_mask, **_):
        causal = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril()
        allowed = sees(module, attention_mask, causal)
        states = torch.nn.functional.scaled_dot_product_attention(query, key, value, allowed)
        return states.transpose(1, 2), None

    hf.AttentionInterface.register(name, attend)
    hf.AttentionMaskInterface.register(name, hf.masking_utils.sdpa_mask)
    return kit.make_model(tokenizer, attn_implementation=name, initializer_range=0.1, **settings)


ATTENTIONS = {
    "sound": lambda module, mask, causal: causal if mask is None else mask,
    "both_ways": lambda module, mask, causal: causal | True,
    "one_ahead": lambda module, mask, causal: (causal | True).tril(1),
    "only_with_no_padding": lambda module, mask, causal: mask,
    "only_in_training": lambda module, mask, causal: causal | module.training,
}


@PRECISIONS
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_that_sees_later_tokens(tokenizer, name, dtype):
    model = with_attention(tokenizer, name, ATTENTIONS[name]).to(dtype)
    report = audit(tokenizer, model, few_rows(tokenizer))
    assert (faults(report), report.skipped) == ({} if name == "sound" else FUTURE, [])
    if name == "only_with_no_padding":
        assert "needs no padding" in finding(report, "attention-leak").message


@pytest.mark.parametrize(("name", "expected"), [("sound", {}), ("only_with_no_padding", FUTURE)])
def test_where_rows_are_long_the_shortest_is_tried_with_no_padding(tokenizer, name, expected):
    model = with_attention(tokenizer, name, ATTENTIONS[name], max_position_embeddings=1024)
    words = tokenizer(" ".join(kit.TEXTS * 20)).input_ids
    rows = [{"input_ids": [*words[:length], tokenizer.eos_token_id]} for length in (140, 200)]
    shapes = set()
    model.model.norm.register_forward_hook(lambda _, __, states: shapes.add(states.shape[:2]))
    assert faults(audit(tokenizer, model, rows)) == expected
    assert (1, 141) in shapes and (1, 201) not in shapes


def test_a_row_that_two_experiments_take_alone_is_run_once(tokenizer):
    model, calls = kit.make_model(tokenizer, max_position_embeddings=1024), []
    words = tokenizer(" ".join(kit.TEXTS * 20)).input_ids
    rows = [{"input_ids": [*words[:length], tokenizer.eos_token_id]} for length in (140, 200)]
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: calls.append(ids[0]))
    collator = safepad.SafePadCollator(tokenizer, padding_side="left")
    safepad.audit(tokenizer=tokenizer, model=model, dataset=rows, collator=collator)
    assert [ids.tolist() for ids in calls].count([rows[0]["input_ids"]]) == 1


@pytest.mark.parametrize(("masked", "expected"), [(6, {}), (0, FUTURE)])
def test_a_prefix_may_be_read_both_ways_unless_it_is_trained(tokenizer, masked, expected):
    def prefix_lm(module, mask, causal):
        return causal | (torch.arange(len(causal)) < (6 if masked else 64))

    rows = few_rows(tokenizer)
    rows = [{**row, "labels": [-100] * masked + row["input_ids"][masked:]} for row in rows]
    model = with_attention(tokenizer, f"prefix_{masked}", prefix_lm)
    assert faults(audit(tokenizer, model, rows)) == expected


@pytest.mark.parametrize(("is_causal", "expected"), [(True, {}), (False, FUTURE)])
def test_the_decoder_of_an_encoder_decoder(tokenizer, is_causal, expected):
    model = tiny("bart", "Seq2SeqLM", tokenizer, init_std=0.2)
    if not is_causal:
        layer = model.model.decoder.layers[0]
        layer.fc1.register_forward_hook(lambda _, inputs, states: states + states.roll(-1, 1))
    rows = [{**row, "labels": row["input_ids"][1:]} for row in few_rows(tokenizer)]
    assert faults(audit(tokenizer, model, rows)) == expected


def test_dropout_and_prompt_tuning_are_no_leak():
    tokenizer = kit.make_tokenizer(padding_side="left")
    model = kit.make_model(tokenizer, attention_dropout=0.5)
    tuning = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    for side, one in (("left", model), ("right", get_peft_model(copy.deepcopy(model), tuning))):
        tokenizer.padding_side = side
        report = audit(tokenizer, one, few_rows(tokenizer))
        assert (faults(report), report.skipped) == ({}, [])


def backbone(tokenizer, kind):
    return kit.make_model(tokenizer, kind, "TokenClassification", initializer_range=0.1).base_model


class Pooling(torch.nn.Module):
    def __init__(self, backbone, pool):
        super().__init__()
        self.backbone, self.pool, self.head = backbone, pool, torch.nn.Linear(32, 3)

    def forward(self, input_ids, attention_mask, labels):
        states = self.backbone(input_ids, attention_mask).last_hidden_state
        logits = self.head(self.pool(states, attention_mask[..., None].to(states.dtype)))
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def last_token(states, mask):
    return states[range(len(states)), mask.sum(1)[:, 0].long() - 1]


POOLS = {
    "the mean of the real tokens": ("bert", lambda s, m: (s * m).sum(1) / m.sum(1), {}),
    "the last real token": ("llama", last_token, {}),
    "the mean of the padding too": ("bert", lambda s, m: s.mean(1), LEAKS),
    "the last position": ("llama", lambda s, m: s[:, -1], LEAKS),
    "a decoder's first token": ("llama", lambda s, m: s[:, 0], {"pooling-pad-mismatch": "warning"}),
    "over the wrong axis": ("llama", lambda s, m: last_token(s, m) + s[:, 4].mean(0), LEAKS),
}


@PRECISIONS
@pytest.mark.parametrize("name", POOLS)
def test_pooling_of_the_users_own(tokenizer, name, dtype):
    kind, pool, expected = POOLS[name]
    model = Pooling(backbone(tokenizer, kind), pool).to(dtype)
    rows = [{**row, "label": 1} for row in few_rows(tokenizer)]
    assert faults(audit(tokenizer, model, rows, hf.DataCollatorWithPadding(tokenizer))) == expected


@pytest.mark.parametrize(("side", "expected"), [("left", LEAKS), ("right", {})])
def test_a_model_that_is_called_as_sentence_transformers_does(side, expected):
    class Embedder(torch.nn.Sequential):
        def forward(self, input, **_):
            states = self[0](input["input_ids"], input["attention_mask"]).last_hidden_state
            return {**input, "token_embeddings": states, "sentence_embedding": states[:, 0]}

    def collate(rows):
        sides = {
            n: tokenizer([r[n] for r in rows], padding=True, return_tensors="pt") for n in "ab"
        }
        return {f"{n}_{key}": value for n, one in sides.items() for key, value in one.items()}

    tokenizer = kit.make_tokenizer(padding_side=side)
    model = Embedder(backbone(tokenizer, "bert"))
    report = audit(tokenizer, model, [{"a": a, "b": b} for a, b in kit.PAIRS], collate)
    assert faults(report) == expected and report.summary.startswith("32 rows")


@pytest.mark.parametrize(("with_mask", "expected"), [(True, LEAKS), (False, {})])
def test_a_mask_of_ones_joins_packed_documents(tokenizer, model, with_mask, expected):
    def collate(rows):
        batch = hf.DataCollatorWithFlattening()(rows)
        return (
            {**batch, "attention_mask": torch.ones_like(batch["input_ids"])} if with_mask else batch
        )

    model.config.use_cache = False
    report = audit(tokenizer, model, few_rows(tokenizer), collate)
    assert faults(report) == expected
    assert not with_mask or "leave attention_mask out" in finding(report, "padding-leaks").fix


class LikeUnsloth(hf.LlamaForCausalLM):
    """It tells documents apart by their lengths alone, and ignores the mask in training."""

    def forward(self, input_ids, attention_mask=None, packed_seq_lengths=None, **others):
        mask = None if self.training else attention_mask
        if packed_seq_lengths is not None:
            documents = torch.repeat_interleave(packed_seq_lengths.long())
            mask = (documents[:, None] == documents).tril()[None, None]
        others.pop("position_ids", None)
        return super().forward(input_ids, mask, **others)


@pytest.mark.parametrize(("has_lengths", "expected"), [(True, {}), (False, LEAKS)])
def test_a_packed_batch_keeps_its_own_columns(tokenizer, model, has_lengths, expected):
    def collate(rows):
        lengths = torch.tensor([len(row["input_ids"]) for row in rows], dtype=torch.int32)
        batch = hf.DataCollatorWithFlattening()(rows)
        return {**batch, "packed_seq_lengths": lengths if has_lengths else None}

    report = audit(tokenizer, LikeUnsloth(model.config), few_rows(tokenizer), collate)
    assert (faults(report), report.skipped) == (expected, [])


@pytest.mark.parametrize(("side", "expected"), [("left", LEAKS), ("right", {})])
def test_a_mask_that_is_ignored_only_in_training(tokenizer, model, side, expected):
    collator = safepad.SafePadCollator(tokenizer, padding_side=side)
    model = LikeUnsloth(model.config).eval()
    assert faults(audit(tokenizer, model, few_rows(tokenizer), collator)) == expected
    assert not model.training


@pytest.mark.filterwarnings("ignore::safepad.SafePadWarning")
@pytest.mark.parametrize(("is_causal", "expected"), [(True, {}), (False, FUTURE)])
def test_a_plain_module_in_a_loop_of_the_users_own(tokenizer, is_causal, expected):
    class Small(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = torch.nn.Embedding(len(tokenizer), 32)
            self.head = torch.nn.Linear(32, len(tokenizer), bias=False)

        def forward(self, idx):
            states = self.embedding(idx)[:, None]
            attend = torch.nn.functional.scaled_dot_product_attention
            return self.head(attend(states / 9, states, states, is_causal=is_causal)[:, 0])

    model, ids = Small(), torch.tensor([few_rows(tokenizer)[0]["input_ids"]] * 2)
    with safepad.watch(model, tokenizer) as watcher:
        torch.nn.functional.cross_entropy(model(ids)[:, :-1].mT, ids[:, 1:]).backward()
    assert faults(watcher.report) == expected
    assert not [entry for entry in watcher.report.skipped if "leak" in entry]


@pytest.mark.filterwarnings("ignore::safepad.SafePadWarning")
def test_a_mask_that_numbers_documents_is_judged_by_the_real_call(tokenizer, model):
    def collate(rows):
        batch = hf.DataCollatorWithFlattening()(rows)
        return {**batch, "attention_mask": (batch.pop("position_ids") == 0).cumsum(1)}

    callback, rows = safepad.SafePadCallback(), few_rows(tokenizer)
    kit.make_trainer(tokenizer, model, rows, collate, callbacks=[callback], max_steps=1).train()
    assert faults(callback.report) == LEAKS


def test_as_many_images_as_rows_by_chance():
    processor, model = kit_media.llava()
    rows = kit_media.vision_rows(processor, kit_media.vision_examples([2, 0, 1, 1]))
    report = audit(processor, model, rows)
    assert faults(report) == {}
    assert [entry for entry in report.skipped if "leak" in entry] == [
        "padding-leaks: padding is tried in text only, and not in pixel_values"
    ]


HIDDEN = {"attention-mismatch": "warning"}


@PRECISIONS
@pytest.mark.parametrize(("window", "expected"), [(4, HIDDEN), (4096, {})])
def test_a_sliding_window_that_hides_the_question(tokenizer, window, expected, dtype):
    model = tiny("mistral", "CausalLM", tokenizer, sliding_window=window).to(dtype)
    report = audit(tokenizer, model, few_rows(tokenizer))
    assert (faults(report), report.skipped) == (expected, [])


@pytest.mark.parametrize(("is_hidden", "expected"), [(True, HIDDEN), (False, {})])
def test_a_decoder_that_does_not_read_its_source(tokenizer, is_hidden, expected):
    model = tiny("bart", "Seq2SeqLM", tokenizer)
    if is_hidden:
        model.model.decoder.layers[0].encoder_attn.v_proj.register_forward_hook(lambda *a: a[2] * 0)
    rows = [{**row, "labels": row["input_ids"][1:]} for row in few_rows(tokenizer)]
    assert faults(audit(tokenizer, model, rows)) == expected


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_decoder_with_a_layer_that_mixes_rows(tokenizer, model, side):
    model.model.norm.register_forward_hook(lambda _, inputs, states: states + states.mean(0))
    rows = kit.ended(tokenizer, ["The old boat is red.", kit.TEXTS[3]])
    collator = safepad.SafePadCollator(tokenizer, padding_side=side)
    assert faults(audit(tokenizer, model, rows, collator)) == LEAKS


@PRECISIONS
def test_sharp_attention_hides_nothing(tokenizer, dtype):
    model = kit.make_model(tokenizer, "granite", initializer_range=0.3).to(dtype)
    for start in (0, 7, 14):
        rows = kit.ended(tokenizer, kit.TEXTS[start : start + 4])
        assert faults(audit(tokenizer, model, rows)) == {}


def test_words_that_are_all_alike_are_not_hidden(tokenizer, model):
    report = audit(tokenizer, model, [{"input_ids": [1, *[9] * size, 2]} for size in (4, 7)])
    assert (faults(report), report.skipped) == ({}, [])
    embedding = model.get_input_embeddings().weight.data
    embedding[9:13] = embedding.mean(0)
    report = audit(tokenizer, model, [{"input_ids": [1, 9, 10, 11, 12, 2]}] * 2)
    assert faults(report) == {} and "first words apart" in report.skipped[0]


def test_a_layer_that_starts_at_zero_hides_nothing(tokenizer, model):
    torch.nn.init.zeros_(model.model.layers[0].self_attn.o_proj.weight)
    report = audit(tokenizer, model, few_rows(tokenizer))
    assert faults(report) == {} and "starts at zero" in report.skipped[0]


class Normalised(torch.nn.Sequential):
    def __init__(self, size):
        super().__init__(torch.nn.BatchNorm1d(size))

    def forward(self, states):
        return super().forward(states.mT).mT


def test_batch_statistics_let_a_decoder_read_later_tokens(tokenizer, model):
    model.model.norm = Normalised(32)
    before = copy.deepcopy(model)
    assert faults(audit(tokenizer, model, few_rows(tokenizer))) == FUTURE
    assert kit.same_weights(model, before)


@pytest.mark.parametrize(("is_pooled_first", "expected"), [(True, {}), (False, LEAKS)])
def test_batch_statistics_are_sound_only_after_pooling(tokenizer, is_pooled_first, expected):
    model = Pooling(backbone(tokenizer, "llama"), last_token)
    if is_pooled_first:
        model.head = torch.nn.Sequential(torch.nn.BatchNorm1d(32), model.head)
    else:
        model.backbone.norm = Normalised(32)
    rows = [{**row, "label": 1} for row in few_rows(tokenizer)]
    assert faults(audit(tokenizer, model, rows, hf.DataCollatorWithPadding(tokenizer))) == expected


def test_experiments_that_run_out_of_time_are_listed(tokenizer, monkeypatch):
    monkeypatch.setattr(harness, "_SECONDS", -1)
    rows = [{**row, "label": 1} for row in few_rows(tokenizer)]
    model = Pooling(backbone(tokenizer, "llama"), last_token)
    report = audit(tokenizer, model, rows, hf.DataCollatorWithPadding(tokenizer))
    late = {entry.split(":")[0] for entry in report.skipped if "took over" in entry}
    assert late == {"padding-leaks", "attention-mismatch", "pooling-pad-mismatch"}
