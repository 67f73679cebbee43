"""The reader behind `--data`, on files as people keep them."""

import bz2
import gzip
import json
from contextlib import nullcontext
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
    "commas first.json": "[" + "\n,".join(map(json.dumps, ROWS)) + "\n]",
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
    assert data.form.read_as.endswith("'input' as the context, 'output' as the answer)")
    assert data.rows[0] == {"prompt": [USER], "completion": [ASSISTANT]}
    plain = read("a.csv", as_chat=False)
    assert plain.rows[1] == {"prompt": "Add.\n\n1, 2\n\n", "completion": "3"}


def test_openai_rows(read, tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    chats = [{"messages": [USER, {**ASSISTANT, "weight": 1}]}, {"messages": [USER, call]}]
    write(tmp_path / "chats.jsonl", lines(chats))
    data = read("chats.jsonl")
    assert (data.misreadings, list(data.rows)) == ((), chats)
    pair = {
        "preferred_output": [ASSISTANT],
        "non_preferred_output": [{**ASSISTANT, "content": "?"}],
    }
    write(tmp_path / "pairs.jsonl", lines([{"input": {"messages": [USER]}, **pair}]))
    data = read("pairs.jsonl")
    assert "'preferred_output' as the answer" in data.form.read_as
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
        ("a.json", '[\n{"text": "a"},\n]', "line [23] is not valid JSON.* trailing commas"),
        ("a.jsonl", '```json\n{"text": "a"}\n```', "no comments, code fences"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b"\n{"text": "c"}\n', "line 2 is not valid JSON"),
        ("a.jsonl", '{"completion": "a"}\n' + lines(ROWS), "row 0 has a null or empty 'prompt'"),
        ("a.jsonl", '{"instruction": "a", "output": null}', "row 0 has a null or empty 'output'"),
        ("a.jsonl.gz", "not gzip", "Not a gzipped file"),
        ("a.json", FRAME.to_json(), "a whole table as one object"),
        ("b.json", FRAME.to_json(orient="split"), "a whole table as one object"),
        ("c.json", json.dumps(FRAME.to_dict("list")), "a whole table as one object"),
        ("a.csv", "Who?,Owls\nWhy?,Mice\n", "add a first line that names the columns"),
        ("a.jsonl", '{"text": "a"},\n' * 3, "3 of 3 rows .* trailing commas"),
        ("a.jsonl", '{"text": "a"}\nnull\n' * 2, "row 1 is None. 2 of 4 rows"),
        ("a.csv", "instruction,output,history\na,b,[]\n", "where turns belong"),
        ("a.jsonl", '{"instruction": "a", "output": ["b", "c"]}', "several texts"),
        ("a.jsonl", lines([{**ROWS[0], "label": "false"}]), "true or false, and not as text"),
        (
            "a.jsonl",
            lines([{"messages": [USER, ASSISTANT], "label": one} for one in (None, True)]),
            "row 0 has a null or empty 'label'",
        ),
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
    with pytest.raises(BadInput, match=r"3 of 9 rows .*: line 1, line 5, line 10") as seen:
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
    "bare texts by turns": ({"conversations": ["Hi", "Hello"]}, {"messages": [USER, ASSISTANT]}),
    "an answer beside its turns": ({"messages": [SYSTEM, USER], "output": "Hello"}, ANSWERED),
    "a part in capitals": ({"System": "Be kind", "query": "Hi", "response": "Hello"}, ANSWERED),
    **{
        f"history as {kind}": (
            {"instruction": "Hi", "output": "Hello", "history": history},
            {"prompt": [USER, WORSE, USER], "completion": [ASSISTANT]},
        )
        for kind, history in {"pairs": [["Hi", "Go away"]], "turns": [USER, WORSE]}.items()
    },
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
        ({"text": "Hi", "image": None}, ["image"], []),
        ({"text": "Hi Hello", "answer": "Hello"}, [], []),
        ({"messages": [USER, ASSISTANT], "label": 0}, ["label"], []),
        ({"messages": [USER, ASSISTANT], "system": "Be kind"}, ["system"], ["warning"]),
        ({"messages": [USER, {**ASSISTANT, "weight": 0}, USER, ASSISTANT]}, [], ["warning"]),
        ({"conversations": [HUMAN, {**GPT, "weight": 0}, HUMAN, GPT]}, [], ["warning"]),
        ({"conversations": [{**HUMAN, "weight": 0}, {**GPT, "weight": 1}]}, [], []),
        ({"messages": [USER, ASSISTANT], "output": "Hello"}, [], []),
        ({"question": "Why?", "chosen": "Yes", "rejected": "No"}, [], ["warning"]),
        ({"instruction": "Hi", "output": "Hello"}, [], ["info"]),
    ],
)
def test_what_trl_would_not_read_is_named(read, tmp_path, row, unread, levels):
    write(tmp_path / "a.jsonl", lines([row]))
    data = read("a.jsonl")
    assert (data.unread_columns, [one.severity for one in data.misreadings]) == (unread, levels)


OWLS = [{"prompt": "Who?", "completion": "Owls, é"}]
PLAIN_CALL = {
    "same.csv": (pd.DataFrame(OWLS).to_csv(index=False), None),
    "same.jsonl": ("\n" + lines(OWLS).replace("\n", "\r\n"), None),
    "semicolons.csv": (pd.DataFrame(OWLS).to_csv(index=False, sep=";"), "info"),
    "wrapped.json": (json.dumps({"data": OWLS}), "info"),
    "ids.jsonl": (lines([{"input_ids": [7, 8]}] * 2), None),
    "wrapped ids.json": (json.dumps({"data": [{"input_ids": [7, 8]}]}), "info"),
    "blank ids.jsonl": (lines([{"input_ids": [7, 8]}, {}]), "warning"),
    "bom.txt": ("\ufeffa\n", "info"),
    "quotes.tsv": ('prompt\tcompletion\n"Hi," I said\tx\n', "warning"),
    "nulls.csv": ("prompt,completion\na,None\nb,N/A\nc,d\n", "warning"),
    "numbers.csv": ("prompt;completion\na;007\nb;1.50\n", "warning"),
    "labels.csv": ("prompt,completion,label\na,007,TRUE\nb,1,FALSE\n", "warning"),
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


def test_what_only_late_rows_hold_is_read_or_named(read, tmp_path):
    asked = {"instruction": "Hi", "output": "Hello"}
    write(tmp_path / "a.jsonl", lines([asked] * 60 + [{**asked, "system": "Be kind"}]))
    assert read("a.jsonl").rows[60] == ANSWERED
    chat = {"messages": [USER, ASSISTANT], "system": ""}
    late = {"messages": [USER, {**ASSISTANT, "weight": 0}], "system": "Be kind"}
    write(tmp_path / "b.jsonl", lines([chat] * 1100 + [late]))
    data = read("b.jsonl")
    assert (data.unread_columns, list(data.misreadings[-1].rows)) == (["system"], [1100])


def test_one_refusal_numbers_the_faults_of_all_files(read, tmp_path):
    write(tmp_path / "a.jsonl", '{"text": "a"}\n{"text": "b\n{"text": null}\n')
    write(tmp_path / "b.csv", "text\na\nb,c\n")
    with pytest.raises(BadInput, match=r"line 2 is not.*row 2 has a null.*line 3 has more") as seen:
        read("a.jsonl", "b.csv")
    assert seen.value.rows == [1, 2, 4]


def test_the_call_is_given_beside_the_conversion(read, tmp_path):
    write(tmp_path / "a.json", json.dumps({"instances": [{"input": "Hi", "output": "Hello"}]}))
    call, conversion = (one.fix for one in read("a.json").misreadings)
    assert "field='instances'" in call and conversion.startswith("convert")


@pytest.mark.parametrize("more", [{}, {"id": 1}])
def test_parquet_files_that_load_dataset_cannot_join_are_named(read, tmp_path, more):
    write(tmp_path / "a.parquet", FRAME.to_parquet())
    write(tmp_path / "b.parquet", FRAME.assign(**more).to_parquet())
    data = read("*.parquet")
    assert (data.rows.to_list(), len(data.misreadings)) == (ROWS * 2, len(more))
    with pytest.raises(datasets.exceptions.DatasetGenerationError) if more else nullcontext():
        datasets.Dataset.from_parquet(str(tmp_path / "*.parquet"), cache_dir=str(tmp_path / "c"))
