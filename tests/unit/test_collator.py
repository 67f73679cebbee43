import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf

import kit
from safepad import SafePadCollator, SafePadWarning

BOS, EOS, PAD, X = 1, 2, 3, -100


def lists(batch):
    return {name: values.tolist() for name, values in batch.items()}


def collate(tokenizer, rows, **options):
    return lists(SafePadCollator(tokenizer, **options)(rows))


@pytest.fixture
def pad_is_eos():
    return kit.make_tokenizer(pad_token="</s>")


def test_the_real_eos_keeps_its_label_when_pad_is_eos(pad_is_eos):
    assert collate(pad_is_eos, [{"input_ids": [7, 8, 9, EOS]}, {"input_ids": [7, EOS]}]) == {
        "input_ids": [[7, 8, 9, EOS], [7, EOS, EOS, EOS]],
        "attention_mask": [[1, 1, 1, 1], [1, 1, 0, 0]],
        "labels": [[7, 8, 9, EOS], [7, EOS, X, X]],
    }


def test_on_the_left_a_padded_rows_first_token_is_not_a_target(tokenizer):
    batch = collate(tokenizer, [[7, 8, EOS], [9, EOS]], padding_side="left")
    assert batch["input_ids"] == [[7, 8, EOS], [PAD, 9, EOS]]
    assert batch["labels"] == [[7, 8, EOS], [X, X, EOS]]


def test_loss_masks_combine_and_leave_the_batch(tokenizer):
    row = {
        "input_ids": [7, 8, 9, EOS],
        "completion_mask": [0, 1, 1, 1],
        "assistant_masks": [1, 0, 1, 1],
    }
    batch = collate(tokenizer, [row], label_pad_token_id=-7)
    assert batch["labels"] == [[-7, -7, 9, EOS]]
    assert set(batch) == {"input_ids", "attention_mask", "labels"}


def test_a_rows_own_labels_outrank_its_mask(tokenizer):
    row = {"input_ids": [7, 8, EOS], "labels": [7, 8, EOS], "completion_mask": [0, 0, 1]}
    assert collate(tokenizer, [row])["labels"] == [[7, 8, EOS]]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("with_mask", [True, False])
def test_rows_that_arrive_padded_are_padded_anew(tokenizer, side, with_mask):
    tokenizer.padding_side = side
    rows = kit.ended(
        tokenizer, padding="max_length", max_length=40, return_attention_mask=with_mask
    )
    rows = [{**row, "labels": row["input_ids"]} for row in rows]
    assert collate(tokenizer, rows) == collate(tokenizer, kit.ended(tokenizer))


def test_with_no_mask_the_first_trailing_pad_is_the_stop(pad_is_eos):
    batch = collate(pad_is_eos, [[7, EOS, 8, EOS, EOS, EOS], [7, 8, 9, 7, 8, EOS]])
    assert batch["labels"][0] == [7, EOS, 8, EOS, X, X]


def test_a_row_that_ends_on_another_stop_gets_no_pad_back():
    tokenizer = kit.make_tokenizer("qwen")
    ids = tokenizer("The sky<|im_end|>\n")["input_ids"]
    assert collate(tokenizer, [ids + [tokenizer.pad_token_id] * 3])["labels"] == [ids]


def test_a_bos_that_is_also_pad_stays():
    tokenizer = kit.make_tokenizer("gpt2", pad_token="<|endoftext|>")
    assert collate(tokenizer, [[0, 0, 0, 7, 8, 0]])["input_ids"] == [[0, 7, 8, 0]]


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [7, EOS, 8, EOS, EOS], "attention_mask": [1, 0, 1, 0, 0]},
        {"input_ids": [7, EOS, 8, EOS], "labels": [7, X, 8, X]},
    ],
)
def test_stops_lost_by_id_come_back_with_one_warning(pad_is_eos, row):
    collator = SafePadCollator(pad_is_eos)
    with pytest.warns(SafePadWarning, match="put those stops back") as caught:
        batches = [lists(collator([row])) for _ in range(2)]
    assert len(caught) == 1
    assert batches[1]["labels"] == [[7, EOS, 8, EOS]]
    assert batches[1]["attention_mask"] == [[1, 1, 1, 1]]


def test_a_masked_turns_stop_stays_masked(pad_is_eos):
    row = {"input_ids": [7, EOS, 8, EOS], "labels": [X, X, 8, EOS]}
    assert collate(pad_is_eos, [row])["labels"] == [[X, X, 8, EOS]]


def test_with_no_pad_it_fills_with_eos_and_leaves_the_tokenizer_alone():
    tokenizer = kit.make_tokenizer("llama2")
    assert collate(tokenizer, [[7, 8, EOS], [EOS]])["input_ids"][1] == [EOS, EOS, EOS]
    assert tokenizer.pad_token is None
    tokenizer.eos_token = None
    assert collate(tokenizer, [[7, 8], [9]])["input_ids"][1] == [9, 0]
    with pytest.raises(ValueError, match=r"safepad\.repair"):
        collate(tokenizer, [{"input_ids": [7], "label": 1}])


def test_append_eos_leaves_ended_and_cut_rows_alone(tokenizer):
    newline = tokenizer.convert_tokens_to_ids("\n")
    rows = [[7, 8], [7, EOS], [7, EOS, newline], [7, 8, 9, 7]]
    assert collate(tokenizer, rows, append_eos=True, max_length=4)["labels"] == [
        [7, 8, EOS, X],
        [7, EOS, X, X],
        [7, EOS, newline, X],
        [7, 8, 9, 7],
    ]


def test_append_eos_extends_every_per_token_column(tokenizer):
    row = {"input_ids": [7, 8], "labels": [X, 8], "attention_mask": [1, 1], "position_ids": [0, 1]}
    assert collate(tokenizer, [row], append_eos=True, max_length=9) == {
        "input_ids": [[7, 8, EOS]],
        "attention_mask": [[1, 1, 1]],
        "labels": [[X, 8, EOS]],
        "position_ids": [[0, 1, 2]],
    }


def test_seq2seq_labels_lose_their_own_trailing_pads(tokenizer):
    rows = [
        {"input_ids": [7], "labels": [8, EOS, PAD, PAD]},
        {"input_ids": [7], "labels": [8, 9, EOS]},
    ]
    assert collate(tokenizer, rows, task="seq2seq")["labels"] == [[8, EOS, X], [8, 9, EOS]]


def test_answer_positions_follow_their_row(tokenizer):
    rows = [
        {"input_ids": [7, 8, 9], "start_positions": 1, "end_positions": 2},
        {"input_ids": [7, 8], "start_positions": 0, "end_positions": 1},
    ]
    batch = collate(tokenizer, rows, padding_side="left")
    assert (batch["start_positions"], batch["end_positions"]) == ([1, 1], [2, 2])
    assert "labels" not in batch


def test_other_columns_are_padded_or_stacked(tokenizer):
    rows = [
        {"input_ids": [7, 8, EOS], "weights": [1.0, 0.5, 1.0], "score": 0.5, "text": "a"},
        {"input_ids": [7, EOS], "weights": [1.0, 0.25], "score": 1.5, "text": "b"},
    ]
    batch = collate(tokenizer, rows)
    assert (batch["weights"][1], batch["score"]) == ([1.0, 0.25, 0.0], [0.5, 1.5])
    assert "text" not in batch


@pytest.mark.parametrize("container", [list, tuple, np.array, torch.tensor, np.uint16])
@pytest.mark.parametrize("kind", ["pt", "np"])
def test_any_container_gives_the_same_batch(tokenizer, container, kind):
    rows = kit.ended(tokenizer)[:4]
    wrapped = [{name: container(values) for name, values in row.items()} for row in rows]
    batch = SafePadCollator(tokenizer, return_tensors=kind)(wrapped)
    assert lists(batch) == collate(tokenizer, rows)
    assert {str(values.dtype).removeprefix("torch.") for values in batch.values()} == {"int64"}


def test_a_batch_shares_no_memory(tokenizer):
    collator, rows = SafePadCollator(tokenizer), kit.ended(tokenizer)[:4]
    first = collator(rows)
    expected = lists(first)
    for name in first:
        first[name].fill_(-1)
        assert all(lists(first)[other] in (expected[other], lists(first)[name]) for other in first)
    assert lists(collator(rows)) == expected


def test_it_pickles_and_keeps_its_tokenizer(tokenizer):
    collator, rows = SafePadCollator(tokenizer), kit.ended(tokenizer)
    assert collator.tokenizer is tokenizer
    assert lists(pickle.loads(pickle.dumps(collator))(rows)) == lists(collator(rows))


def test_it_follows_a_pad_token_that_is_set_later():
    tokenizer = kit.make_tokenizer(pad_token=None)
    collator = SafePadCollator(tokenizer)
    tokenizer.pad_token = "<pad>"
    assert lists(collator([[7, EOS], [EOS]]))["input_ids"][1] == [EOS, PAD]


@pytest.mark.parametrize(("pad", "code"), [("[PAD]", "pad-not-in-vocab"), ("<unk>", "pad-is-unk")])
def test_a_bad_pad_warns_at_construction(pad, code):
    with pytest.warns(SafePadWarning, match=code) as caught:
        SafePadCollator(kit.make_tokenizer(pad_token=pad))
    assert len(caught) == 1


def test_first_batches_with_no_stop_warn_once(tokenizer):
    collator, rows = SafePadCollator(tokenizer), [tokenizer(text) for text in kit.TEXTS]
    with pytest.warns(SafePadWarning, match="stop-absent") as caught:
        for _ in range(9):
            collator(rows[:4])
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "batch is empty"),
        ([{"text": "a"}], {}, "Row 0 has no 'input_ids'.*Tokenize"),
        ([{"input_ids": [7]}, {"input_ids": "text"}], {}, "Row 1, column 'input_ids' holds text"),
        ([{"input_ids": [7]}, {"input_ids": None}], {}, "Row 1, column 'input_ids' is None"),
        ([{"input_ids": [7]}, {"input_ids": [7, 1.5]}], {}, "Row 1, column 'input_ids' holds 1.5"),
        ([{"input_ids": [[7, 8]]}], {}, "Row 0, column 'input_ids' is nested"),
        ([{"input_ids": [7]}, {"input_ids": [7], "a": 1}], {}, "Row 1 and row 0 differ"),
        ([{"input_ids": [7, 8], "attention_mask": [1]}], {}, "Row 0 has 2 'input_ids' but 1"),
        ([{"input_ids": [7], "seq_lengths": [1]}], {}, "packed.*TRL"),
        ([{"input_ids": [7, 8], "labels": [9]}], {}, "task='seq2seq'"),
        ([{"input_ids": [7, 8], "labels": [0, 1]}], {}, "label 0 on id 7.*task="),
        ([{"input_ids": [7], "label": "yes"}], {}, "Row 0, column 'labels' holds"),
        ([[7], [7, 8, 9]], {"padding": "max_length", "max_length": 2}, "Row 1 has 3.*max_length=2"),
        ([[7], [7, 8]], {"padding": False}, "padding=True"),
        ([[7]], {"append_eos": True}, "needs max_length"),
        ([[7]], {"mlm_probability": 0.2}, "mlm=True"),
        ([[7]], {"task": "chat"}, "task must be one of"),
        ([[7]], {"padding_side": "top"}, "padding_side must be one of"),
    ],
)
def test_bad_input_names_its_cause(tokenizer, rows, options, message):
    with pytest.raises(ValueError, match=message):
        collate(tokenizer, rows, **options)


@pytest.mark.downloads
def test_an_encoders_rows_need_mlm_stated():
    tokenizer = kit.real_tokenizer(kit.BERT)
    with pytest.raises(ValueError, match="mlm=True"):
        collate(tokenizer, [tokenizer("a b")])
    assert "labels" in collate(tokenizer, [tokenizer("a b")], mlm=False)


@pytest.mark.parametrize("stated", [{"mlm": False}, {"task": "causal"}])
def test_a_leftover_class_column_does_not_change_a_stated_task(tokenizer, stated):
    assert collate(tokenizer, [{"input_ids": [7, EOS], "label": 0}], **stated)["labels"] == [
        [7, EOS]
    ]


def test_seq2seq_labels_that_were_padded_on_the_left(tokenizer):
    tokenizer.padding_side = "left"
    rows = [{"input_ids": [7], "labels": [PAD, PAD, 8, EOS]}]
    assert collate(tokenizer, rows, task="seq2seq")["labels"] == [[8, EOS]]


def test_a_picture_is_no_per_token_column(tokenizer):
    rows = [
        {"input_ids": torch.tensor([7, 8, EOS], dtype=torch.int16), "pixels": np.ones((3, 4, 4))}
    ]
    assert SafePadCollator(tokenizer, pad_to_multiple_of=8)(rows)["pixels"].shape == (1, 3, 4, 4)


def test_an_appended_eos_is_no_class(tokenizer):
    options = {"task": "token-classification", "append_eos": True, "max_length": 9}
    assert collate(tokenizer, [{"input_ids": [7], "labels": [7]}], **options)["labels"] == [[7, X]]


def test_trls_completion_only_loss_keeps_its_meaning(tokenizer):
    rows = [{"input_ids": [7, 8, EOS], "completion_mask": [0, 0, 1]}]
    assert collate(tokenizer, rows, completion_only_loss=False)["labels"] == [[7, 8, EOS]]


@pytest.mark.parametrize("first", [list, np.array, torch.tensor])
@pytest.mark.parametrize("second", [tuple, torch.tensor, lambda ids: list(torch.tensor(ids))])
def test_each_row_may_have_a_container_of_its_own(pad_is_eos, first, second):
    rows = [{"input_ids": first([5, EOS])}, {"input_ids": second([5, EOS, EOS, EOS])}]
    options = {"append_eos": True, "max_length": 9}
    assert collate(pad_is_eos, rows, **options)["labels"] == [[5, EOS], [5, EOS]]
    rows = [{"input_ids": [7], "labels": row["input_ids"]} for row in rows]
    assert collate(pad_is_eos, rows, task="seq2seq", **options)["labels"] == [[5, EOS], [5, EOS]]


@pytest.mark.parametrize("other", [1, 0.5, torch.tensor(0.5)])
def test_a_columns_dtype_does_not_depend_on_the_order_of_the_rows(tokenizer, other):
    rows = [{"input_ids": [7], "label": label} for label in (np.float32(0.5), other)]
    for batch in (rows, rows[::-1]):
        assert SafePadCollator(tokenizer)(batch)["labels"].dtype == torch.float32


def padded_rows(name, values):
    rows = [
        {"input_ids": [5, EOS, PAD, PAD], "attention_mask": [1, 1, 0, 0]},
        {"input_ids": [5, 6, EOS, PAD], "attention_mask": [1, 1, 1, 0]},
    ]
    return [{**row, name: values} for row in rows]


@pytest.mark.parametrize("task", ["causal", "token-classification"])
@pytest.mark.parametrize("name", ["bbox", "a_name_that_is_not_known"])
@pytest.mark.parametrize("options", [{}, {"padding_side": "left"}, {"pad_to_multiple_of": 8}])
@pytest.mark.parametrize("values", [[1, 2, 3, 4], [[1, 1], [2, 2], [3, 3], [4, 4]]])
def test_a_column_of_padded_rows_stays_in_line_with_its_tokens(
    tokenizer, task, name, options, values
):
    batch = SafePadCollator(tokenizer, task=task, **options)(padded_rows(name, values))
    assert batch[name][batch["attention_mask"].bool()].tolist() == values[:2] + values[:3]


@pytest.mark.parametrize("task", ["classification", "causal", "seq2seq"])
@pytest.mark.parametrize("options", [{}, {"padding": "max_length", "max_length": 4}])
def test_a_feature_vector_as_long_as_the_padded_rows_is_kept(tokenizer, task, options):
    batch = collate(tokenizer, padded_rows("features", [1, 2, 3, 4]), task=task, **options)
    assert batch["features"] == [[1, 2, 3, 4]] * 2


def test_a_classifiers_doubtful_column_is_not_moved_on_a_guess(tokenizer):
    rows = padded_rows("features", [1, 2, 3, 4])
    options = {"task": "classification", "padding_side": "left"}
    with pytest.raises(ValueError, match=r"'features'.*Tokenize without padding"):
        collate(tokenizer, rows, **options)
    rows = [{"input_ids": ids, "features": [1, 2, 3, 4]} for ids in ([5, EOS], [5, 6, EOS])]
    assert collate(tokenizer, rows, **options)["features"] == [[1, 2, 3, 4]] * 2


def test_mistrals_own_tokenizer():
    mistral_common = pytest.importorskip("mistral_common")
    cls = getattr(hf, "MistralCommonBackend", None) or hf.MistralCommonTokenizer
    tokenizer = cls(Path(mistral_common.__file__).parent / "data" / "tekken_240911.json")
    batch = collate(tokenizer, [[BOS, 1500, EOS], [BOS, EOS]], padding_side="right")
    assert batch["labels"] == [[BOS, 1500, EOS], [BOS, EOS, X]]
    assert batch["input_ids"][1] == [BOS, EOS, tokenizer.pad_token_id]


def test_text_in_place_of_ids_is_named_also_when_eos_is_appended(tokenizer):
    with pytest.raises(ValueError, match="holds text in place of ids"):
        SafePadCollator(tokenizer, append_eos=True, max_length=30)([{"input_ids": ["a", "b"]}])


@pytest.mark.parametrize(
    ("family", "pad", "rows"),
    [
        ("qwen", "<|endoftext|>", [[9, 8, 2, 0], [9, 2, 0], [0, 9, 8, 7, 0]]),
        ("qwen", "<|endoftext|>", [[9, 8, 0], [7, 8, 0]]),
        ("qwen", "<|endoftext|>", [[9, 8, 0]]),
        ("phi3", "<|endoftext|>", [[9, 8, 3, 0], [9, 3, 0]]),
        ("plain", "<s>", [[1, 9, 2], [1, 9, 8, 2, 1]]),
        ("plain", "!", [[1, 9, 2, "!"], ["!", 9, 2, "!", "!"]]),
    ],
)
def test_rows_that_were_never_padded_keep_tokens_that_equal_pad(family, pad, rows):
    tokenizer = kit.make_tokenizer(family, pad_token=pad)
    rows = [[tokenizer.pad_token_id if one == "!" else one for one in row] for row in rows]
    as_inputs = [{"input_ids": row} for row in rows]
    as_targets = [{"input_ids": [9], "labels": row} for row in rows]
    for batch in (collate(tokenizer, as_inputs), collate(tokenizer, as_targets, task="seq2seq")):
        assert [[label for label in row if label != X] for row in batch["labels"]] == rows


def test_a_document_keeps_the_pad_token_that_ends_it_and_loses_the_rest():
    rows = [{"input_ids": [9, 8, 0, 0, 0]}, {"input_ids": [9, 8, 7, 2, 0]}]
    assert collate(kit.make_tokenizer("qwen"), rows)["labels"] == [[9, 8, 0, X], [9, 8, 7, 2]]


def test_one_stop_token_may_be_the_label_of_another():
    rows = [{"input_ids": [9, 8, 2], "labels": [X, 8, 0]}]
    assert collate(kit.make_tokenizer("qwen"), rows)["labels"] == [[X, 8, 0]]


def test_placeholders_that_nothing_names_are_not_trained():
    rows = [{"input_ids": [9, 3, 3, 3, 8, 2], "pixel_values": np.ones((3, 4, 4))}]
    assert collate(kit.make_tokenizer("qwen"), rows)["labels"] == [[9, X, X, X, 8, 2]]
