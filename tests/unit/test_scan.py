"""Reading a table in stored order gives the rows that `datasets` gives."""

import datasets
import numpy as np
import pyarrow as pa
import pytest

import kit
from safepad.read import scan

VIEWS = {
    "as stored": lambda rows: rows,
    "a range": lambda rows: rows.select(range(13, 170)),
    "shuffled": lambda rows: rows.shuffle(seed=0),
    "filtered": lambda rows: rows.filter(lambda row: row["fixed"][0] % 3),
    "split": lambda rows: rows.train_test_split(0.1, seed=0)["train"],
    "a few, with repeats": lambda rows: rows.select([199, 3, 3, 5, 120]),
    "joined": lambda rows: datasets.concatenate_datasets([rows.shuffle(seed=1), rows]),
}


def table_in_uneven_chunks():
    rng = np.random.default_rng(0)
    ids = [rng.integers(9, size=rng.integers(12)).tolist() for _ in range(200)]
    columns = {
        "input_ids": pa.array(ids, pa.list_(pa.int32())),
        "large": pa.array(ids, pa.large_list(pa.int64())),
        "holes": [None if row == 40 else [*one, None] for row, one in enumerate(ids)],
        "fixed": pa.array([[row, 1] for row in range(200)], pa.list_(pa.int64(), 2)),
        "attention_mask": pa.array([[1] * len(one) for one in ids], pa.list_(pa.int8())),
        "mask": pa.array([[int(token > 0) for token in one] for one in ids], pa.list_(pa.int8())),
        "labels": pa.array([[-100, *one] for one in ids], pa.list_(pa.int64())),
        "flags": [[token > 4 for token in one] for one in ids],
        "scalar": range(200),
    }
    table = pa.table(columns)
    return pa.concat_tables([table[:1], table[1:4], table[4:150], table[150:]])


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_every_row_is_read_once_under_its_own_index(view, monkeypatch):
    monkeypatch.setattr(scan, "_TOKENS_A_SLICE", 200)
    dataset = view(datasets.Dataset(table_in_uneven_chunks()))
    table, middle = scan.StoredTable(dataset, dataset.column_names), len(dataset) // 2
    read, expected = [], list(dataset)
    for index, columns, malformed in (
        *table.slices(0, middle),
        *table.slices(middle, len(dataset)),
    ):
        assert set(columns) == set(dataset.column_names) - {"scalar", "attention_mask"}
        assert malformed.all()  # Each row has a null in "holes".
        read += index.tolist()
        for name, column in columns.items():
            rows = [row.tolist() for row in np.split(column.values, column.offsets[1:-1])]
            assert rows == [[value or 0 for value in expected[one][name] or []] for one in index]
    assert sorted(read) == list(range(len(dataset)))


def test_only_rows_with_a_null_or_an_uneven_mask_are_malformed():
    ids = [[5, 6], None, [5, None], [5], [5, 6], []]
    masks = [[1, 1], [], [1, 1], [1, 1], [1, 0], []]
    dataset = datasets.Dataset.from_dict({"input_ids": ids, "attention_mask": masks})
    ((_, columns, malformed),) = scan.StoredTable(dataset, dataset.column_names).slices(0, 6)
    assert malformed.tolist() == [False, True, True, True, False, False]
    assert columns["attention_mask"].values.tolist() == [1, 1, 1, 1, 1, 1, 1, 0]


@pytest.mark.parametrize("view", ["as stored", "split"])
def test_a_label_that_needs_more_than_32_bits_is_found(tokenizer, model, view):
    rows = [{**row, "labels": row["input_ids"]} for row in kit.ended(tokenizer) * 100]
    for row in rows[1501:1504]:
        row["labels"] = [1, 2**32 - 100, *row["labels"][2:]]
    dataset = VIEWS[view](datasets.Dataset.from_list(rows))
    assert dataset.data.schema.field("input_ids").type.value_type == pa.int32()
    assert "id-out-of-range" in kit.faults(kit.audit(tokenizer, model, dataset))
