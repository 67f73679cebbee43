"""The reader behind `--data`, on files as people keep them."""

import bz2
import gzip
import json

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
    "excel.csv": f"\ufeff,\n{CSV},\n,\n".replace("\n", "\r\n"),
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
    assert data.read_as.startswith("Alpaca rows")
    assert data.rows[0] == {"prompt": [USER], "completion": [ASSISTANT]}
    plain = read("a.csv", as_chat=False)
    assert plain.rows[1] == {"prompt": "Add.\n\n1, 2\n\n", "completion": "3"}


def test_openai_rows(read, tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    chats = [{"messages": [USER, {**ASSISTANT, "weight": 1}]}, {"messages": [USER, call]}]
    write(tmp_path / "chats.jsonl", lines(chats))
    data = read("chats.jsonl")
    assert (data.read_as[:11], list(data.rows)) == ("OpenAI chat", chats)
    pair = {
        "preferred_output": [ASSISTANT],
        "non_preferred_output": [{**ASSISTANT, "content": "?"}],
    }
    write(tmp_path / "pairs.jsonl", lines([{"input": {"messages": [USER]}, **pair}]))
    data = read("pairs.jsonl")
    assert data.read_as.startswith("OpenAI preference")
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
    assert read("a.csv").columns[-1] == last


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
