"""The reader behind `--data`, on files as people keep them."""

import bz2
import gzip
import json
from functools import partial

import datasets
import pandas as pd
import pytest
from kit_check import lines, write

from safepad.files.data.reading import DataFiles, read_data
from safepad.report.errors import BadInput

ROWS = [
    {"prompt": 'Say "café", twice;', "completion": " café\ncafé"},
    {"prompt": "2024-01-02", "completion": "None"},
    {"prompt": "007", "completion": "a\tb"},
]
FRAME = pd.DataFrame(ROWS)
CSV = FRAME.to_csv(index=False)
USER, ASSISTANT = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}


@pytest.fixture
def read(tmp_path, tmp_path_factory):
    def read(*names, as_chat=True, **options):
        files = DataFiles(tuple(str(tmp_path / name) for name in names), **options)
        return read_data(files, tmp_path_factory.mktemp("scratch"), as_chat=as_chat)

    return read


SAME_ROWS = {
    "a.jsonl.gz": gzip.compress(lines(ROWS).encode()),
    "a.CSV.bz2": bz2.compress(CSV.encode()),
    "pretty.jsonl": "".join(json.dumps(row, indent=2) + "\n" for row in ROWS),
    "joined.json": "".join(map(json.dumps, ROWS)),
    "wrapped.json": json.dumps({"version": 2, "data": ROWS}, indent=1),
    "capitals.jsonl": lines([{key.title(): row[key] for key in row} for row in ROWS]),
    "capitals.csv": CSV.replace("prompt,completion", "PROMPT ,Completion "),
    "semicolons.csv": FRAME.to_csv(index=False, sep=";"),
    "tabs.csv": FRAME.to_csv(index=False, sep="\t"),
    "quoted.tsv": FRAME.to_csv(index=False, sep="\t"),
    "excel.csv": "\ufeff,\r\n" + FRAME.to_csv(index=False, lineterminator="\r\n") + ",\r\n,\r\n",
    "one spaced name.csv": FRAME.assign(**{" note": "a"}).to_csv(index=False),
    "index.csv": FRAME.to_csv(),
    "empty column.csv": FRAME.assign(**{"": ""}).to_csv(index=False),
    "spaced.csv": 'prompt, completion\n"Say ""café"", twice;", " café\ncafé"\n'
    "2024-01-02, None\n007, a\tb\n",
    "[1].parquet": FRAME.to_parquet(),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_the_same_rows_in_another_form(read, tmp_path, name):
    write(tmp_path / name, SAME_ROWS[name])
    assert read(name).rows.to_list() == ROWS


@pytest.mark.parametrize("names", [["shards"], ["shards/*.jsonl"], ["shards/0.jsonl", "rest.csv"]])
def test_rows_in_several_files(read, tmp_path, names):
    write(tmp_path / "shards/0.jsonl", lines(ROWS[:1]))
    write(tmp_path / "shards/1.jsonl", lines(ROWS[1:]))
    write(tmp_path / "shards/README.md", "Some rows.")
    write(tmp_path / "rest.csv", FRAME[1:].to_csv(index=False))
    assert read(*names).rows.to_list() == ROWS


def test_files_of_two_kinds_are_not_mixed(read, tmp_path):
    write(tmp_path / "a.csv", CSV)
    write(tmp_path / "b.txt", "Some text.")
    with pytest.raises(BadInput, match=r"b\.txt holds text, but the data before it holds prompts"):
        read("a.csv", "b.txt")


@pytest.mark.parametrize("name", ["folder", "saved", "splits.json"])
def test_a_split_is_chosen_by_name(read, tmp_path, name):
    splits = {"validation": ROWS[:1], "test": ROWS[1:]}
    for split, rows in splits.items():
        write(tmp_path / "folder" / f"{split}.jsonl", lines(rows))
    tables = {split: datasets.Dataset.from_list(rows) for split, rows in splits.items()}
    datasets.DatasetDict(tables).save_to_disk(tmp_path / "saved")
    write(tmp_path / "splits.json", json.dumps(splits))
    with pytest.raises(BadInput, match=r"no split 'train', only \['validation', 'test'\].*--split"):
        read(name)
    assert read(name, split="test").rows.to_list() == ROWS[1:]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(("name", "content"), [("a.csv", CSV), ("a.jsonl", lines(ROWS))])
def test_another_encoding_is_refused_until_it_is_named(read, tmp_path, name, content, encoding):
    write(tmp_path / name, content.encode(encoding))
    with pytest.raises(BadInput, match=r"line \d is not UTF-8.*--encoding"):
        read(name)
    assert read(name, encoding=encoding).rows.to_list() == ROWS


@pytest.mark.parametrize(
    "texts", [['"Hello', 'she said"', "end"], ['"Hello," she said', "b", "c"], ['"a', "b", "c"]]
)
def test_quotes_in_a_tsv_that_a_script_wrote_are_text(read, tmp_path, texts):
    for content in (
        "prompt\tcompletion\n" + "".join(f"{text}\tx\n" for text in texts),
        "completion\tprompt\n" + "".join(f"x\t{text}\n" for text in texts),
    ):
        write(tmp_path / "a.tsv", content)
        assert [row["prompt"] for row in read("a.tsv").rows] == texts


def test_columns_are_renamed(read, tmp_path):
    rows = [{"Q": row["prompt"], "prompt": row["completion"], "id": 1} for row in ROWS]
    write(tmp_path / "a.jsonl", lines(rows))
    assert read("a.jsonl", renamed={"prompt": "q", "completion": "prompt"}).rows.to_list() == ROWS
    with pytest.raises(BadInput, match="no column 'A', only"):
        read("a.jsonl", renamed={"completion": "A"})


def test_alpaca_rows(read, tmp_path):
    rows = [
        {"instruction": "Hi", "input": "", "output": "Hello"},
        {"instruction": "Add.", "input": "1, 2", "output": "3"},
    ]
    write(tmp_path / "a.csv", pd.DataFrame(rows).to_csv(index=False))
    data = read("a.csv")
    assert data.form.read_as.startswith("Alpaca rows")
    assert data.rows[0] == {"prompt": [USER], "completion": [ASSISTANT]}
    plain = read("a.csv", as_chat=False)
    assert plain.rows[1] == {"prompt": "Add.\n\n1, 2\n\n", "completion": "3"}


def test_openai_rows(read, tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    chats = [{"messages": [USER, {**ASSISTANT, "weight": 1}]}, {"messages": [USER, call]}]
    write(tmp_path / "chats.jsonl", lines(chats))
    data = read("chats.jsonl")
    assert (data.lost_column, list(data.rows)) == (None, chats)
    pair = {
        "preferred_output": [ASSISTANT],
        "non_preferred_output": [{**ASSISTANT, "content": "?"}],
    }
    write(tmp_path / "pairs.jsonl", lines([{"input": {"messages": [USER]}, **pair}]))
    data = read("pairs.jsonl")
    assert data.form.read_as.startswith("OpenAI preference")
    assert (data.rows[0]["prompt"], data.rows[0]["chosen"]) == ([USER], [ASSISTANT])


def test_a_key_that_comes_late_is_kept(read, tmp_path):
    early = {"messages": [USER, {**ASSISTANT, "content": "a" * 400_000}]}
    late = {"messages": [{**USER, "name": "Ann"}, ASSISTANT], "tools": [{"type": "function"}]}
    write(tmp_path / "a.jsonl", lines([early] * 3 + [late]))
    rows = read("a.jsonl").rows
    assert (rows[0], rows[3]) == ({**early, "tools": None}, late)


@pytest.mark.parametrize(("label", "last"), [("TRUE", "label"), ("maths", "completion")])
def test_only_a_true_or_false_label_makes_kto_rows(read, tmp_path, label, last):
    write(tmp_path / "a.csv", f"prompt,completion,label\na,b,{label}\n")
    assert read("a.csv").form.columns[-1] == last


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n' * 7000 + b'{"text": "\xe9"}', "line 7001 is not UTF-8"),
        ("a.csv", "My rows\nprompt,completion\na,b\n", "If that line is a title, delete it"),
        ("a.csv", "My rows,\n,\nprompt,completion\na,b\n", "Delete the lines above them"),
        ("a.csv", 'prompt,completion\n"a,b\nc,d\n', "the row on line 2 cannot be read"),
        ("a.csv", "prompt,response\na,b\n", "--column completion=NAME"),
        ("a.json", '[\n{"text": "a"},\n]', "Delete the comma"),
        ("a.jsonl", '```json\n{"text": "a"}\n```', "no comments or code fences"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b"\n{"text": "c"}\n', "line 2 is not valid JSON"),
        ("a.jsonl", '{"completion": "a"}\n' + lines(ROWS), "row 0 has a null or empty 'prompt'"),
        ("a.jsonl", '{"instruction": "a", "output": null}', "row 0 has a null or empty 'output'"),
        ("a.jsonl.gz", "not gzip", "Not a gzipped file"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_a_refusal_names_the_cause(read, tmp_path, name, content, message):
    write(tmp_path / name, content)
    with pytest.raises(BadInput, match=message):
        read(name)


def test_a_pattern_that_matches_nothing(read):
    with pytest.raises(BadInput, match="No file matches"):
        read("*.jsonl")


def test_every_broken_line_is_named_at_once(read, tmp_path):
    content = ['{"text": "a"}'] * 9
    content[0], content[4], content[7] = "{'text': 'a'}", '{"text": "a', ""
    write(tmp_path / "a.jsonl", "\n".join([*content, '{"text": }']))
    with pytest.raises(
        BadInput, match=r"line 1 is not valid.*3 lines are broken: 1, 5, 10"
    ) as seen:
        read("a.jsonl")
    assert seen.value.rows == [0, 4, 8]


@pytest.mark.parametrize(("empty", "may_drop"), [([1, 7, 8], True), (list(range(1, 9)), False)])
def test_unfit_rows_are_counted_and_dropping_most_is_not_advised(read, tmp_path, empty, may_drop):
    write(tmp_path / "a.jsonl", lines({"text": None if n in empty else "a"} for n in range(10)))
    with pytest.raises(BadInput, match=f"{len(empty)} of 10 rows") as seen:
        read("a.jsonl")
    assert (seen.value.rows, "drop" in str(seen.value)) == (empty, may_drop)


SYSTEM, WORSE = {"role": "system", "content": "Be kind"}, {**ASSISTANT, "content": "Go away"}
HUMAN, GPT = {"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}
CHAT = {"messages": [SYSTEM, USER, ASSISTANT]}
ANSWERED = {"prompt": [SYSTEM, USER], "completion": [ASSISTANT]}
PAIR = {"prompt": [USER], "chosen": [ASSISTANT], "rejected": [WORSE]}
LABELLED = {"prompt": [USER], "completion": [ASSISTANT], "label": False}


def in_parts(role, text, key):
    return {"role": role, key: [{"text": text}]}


FORMATS = {
    "Dolly": (
        {"instruction": "Hi", "context": "A note", "response": "Hello"},
        {"prompt": [{**USER, "content": "Hi\n\nA note"}], "completion": [ASSISTANT]},
    ),
    "OpenOrca": ({"system_prompt": "Be kind", "question": "Hi", "response": "Hello"}, ANSWERED),
    "ms-swift": ({"system": "Be kind", "query": "Hi", "response": "Hello"}, ANSWERED),
    "ms-swift pairs": ({"messages": [USER, ASSISTANT], "rejected_response": "Go away"}, PAIR),
    "Orca pairs": (
        {"system": "", "question": "Hi", "chosen": "Hello", "rejected": "Go away"},
        PAIR,
    ),
    "Alpaca pairs": ({"instruction": "Hi", "chosen": "Hello", "rejected": "Go away"}, PAIR),
    "ShareGPT pairs": (
        {"conversations": [HUMAN], "chosen": GPT, "rejected": {**GPT, "value": "Go away"}},
        PAIR,
    ),
    "axolotl pairs": ({"messages": [USER], "chosen": ASSISTANT, "rejected": WORSE}, PAIR),
    "labelled turns": ({"messages": [USER, ASSISTANT], "label": False}, LABELLED),
    "labelled ShareGPT": ({"conversations": [HUMAN, GPT], "kto_tag": False}, LABELLED),
    "labelled Alpaca": ({"instruction": "Hi", "output": "Hello", "kto_tag": False}, LABELLED),
    "a list of turns": (CHAT["messages"], CHAT),
    "xtuner": ({"conversation": [{"output": "Hello", "input": "Hi", "system": "Be kind"}]}, CHAT),
    "Bedrock": (
        {
            "system": [{"text": "Be kind"}],
            "messages": [in_parts(*turn.values(), "content") for turn in (USER, ASSISTANT)],
        },
        CHAT,
    ),
    "Vertex AI": (
        {
            "systemInstruction": in_parts("user", "Be kind", "parts"),
            "contents": [in_parts("user", "Hi", "parts"), in_parts("model", "Hello", "parts")],
        },
        CHAT,
    ),
    "pairs that hold their question": (
        {"question": "Hi", "chosen": [USER, ASSISTANT], "rejected": [USER, WORSE]},
        {"chosen": [USER, ASSISTANT], "rejected": [USER, WORSE]},
    ),
    "Alpaca beside its own text": (
        {"instruction": "Hi", "output": "Hello", "text": "### Hi ### Hello"},
        {"text": "### Hi ### Hello"},
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_the_formats_of_other_tools_lose_nothing(read, tmp_path, name):
    row, expected = FORMATS[name]
    write(tmp_path / "a.jsonl", lines([row, row]))
    data = read("a.jsonl")
    assert (list(data.rows), data.unread_columns) == ([expected] * 2, [])


def test_a_part_that_is_not_text_is_refused_and_not_left_out(read, tmp_path):
    call = {"role": "model", "parts": [{"functionCall": {"name": "f"}}]}
    write(tmp_path / "a.jsonl", lines([{"contents": [in_parts("user", "Hi", "parts"), call]}]))
    with pytest.raises(BadInput, match=r"functionCall.* where text belongs"):
        read("a.jsonl")


@pytest.mark.parametrize(
    ("row", "unread", "levels"),
    [
        ({"text": "Hi", "id": 7, "source": "forum"}, ["source"], []),
        ({"text": "Hi", "ground_truth": "Hello"}, ["ground_truth"], ["warning"]),
        ({"text": "Hi Hello", "answer": "Hello"}, [], []),
        ({"messages": [USER, ASSISTANT], "label": 0}, ["label"], []),
        ({"messages": [USER, ASSISTANT], "system": "Be kind"}, ["system"], ["warning"]),
        ({"messages": [USER, {**ASSISTANT, "weight": 0}, USER, ASSISTANT]}, [], ["warning"]),
        ({"question": "Why?", "chosen": "Yes", "rejected": "No"}, [], ["warning"]),
        ({"instruction": "Hi", "output": "Hello"}, [], ["info"]),
    ],
)
def test_what_trl_would_not_read_is_named(read, tmp_path, row, unread, levels):
    write(tmp_path / "a.jsonl", lines([row]))
    data = read("a.jsonl")
    found = filter(None, [*data.misreadings, data.lost_column])
    assert (data.unread_columns, [one.severity for one in found]) == (unread, levels)


OWLS = [{"prompt": "Who?", "completion": "Owls, é"}]
PLAIN_CALL = {
    "same.csv": (pd.DataFrame(OWLS).to_csv(index=False), None),
    "same.jsonl": ("\n" + lines(OWLS).replace("\n", "\r\n"), None),
    "semicolons.csv": (pd.DataFrame(OWLS).to_csv(index=False, sep=";"), "info"),
    "wrapped.json": (json.dumps({"data": OWLS}), "info"),
    "bom.txt": ("\ufeffa\n", "info"),
    "quotes.tsv": ('prompt\tcompletion\n"Hi," I said\tx\n', "warning"),
    "nulls.csv": ("prompt,completion\na,None\nb,N/A\nc,d\n", "warning"),
    "numbers.csv": ("prompt;completion\na;007\nb;1.50\n", "warning"),
    "blank rows.csv": ("prompt,completion\na,b\n,\nc,d\n", "warning"),
    "blank lines.txt": ("a\n\nb\n", "warning"),
    "late key.jsonl": (lines([{"text": "a" * 10**4}] * 1100 + [{"text": "b", "id": 1}]), "warning"),
}


@pytest.mark.parametrize("name", PLAIN_CALL)
def test_where_load_dataset_differs_the_call_that_is_given_reads_the_rows(read, tmp_path, name):
    content, level = PLAIN_CALL[name]
    write(tmp_path / name, content)
    data = read(name)
    assert [one.severity for one in data.misreadings] == ([level] if level else [])
    for misreading in data.misreadings:
        load = partial(datasets.load_dataset, cache_dir=str(tmp_path))
        loaded = eval(misreading.fix.removeprefix("use "), {"load_dataset": load})
        assert loaded.select_columns(data.rows.column_names).to_list() == data.rows.to_list()


def test_an_empty_row_of_ids_is_left_for_the_checks_to_name(read, tmp_path):
    rows = [{"input_ids": []}, {"input_ids": [7, 8]}]
    write(tmp_path / "a.jsonl", lines(rows))
    assert read("a.jsonl").rows.data.to_pylist() == rows
