import json
import subprocess
import sys

import datasets
import pandas as pd
import pytest
import transformers as hf
from kit_check import forbid_loading_weights, lines, write

import kit
import safepad
from kit import run, save
from safepad.checks.registry import all_checks

TEXTS = [{"text": text + " café" * (number % 9)} for number, text in enumerate(kit.TEXTS)]
SHAREGPT = [
    {"conversations": [{"from": turn["role"], "value": turn["content"]} for turn in chat]}
    for chat in kit.CHATS
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save(tmp_path_factory.mktemp("llama3"), "llama3")


def report(model, data, *options):
    status, out, errors = run(
        "check", model, "--data", data, "--max-length", 24, "--json", *options
    )
    assert status == 0, errors
    return json.loads(out)


@pytest.mark.downloads
def test_a_hub_id_is_checked_without_its_weights(monkeypatch):
    forbid_loading_weights(monkeypatch)
    status, out, _ = run("check", kit.SMOL_INSTRUCT, "--fail-on", "warning")
    assert (status, out.splitlines()[0]) == (0, "safepad: the tokenizer and the model checked.")


@pytest.mark.downloads
def test_an_untrained_row_is_read_from_safetensors(tmp_path):
    hf.AutoModelForCausalLM.from_pretrained(kit.SMOL).save_pretrained(
        tmp_path, max_shard_size="99MB"
    )
    kit.real_tokenizer(kit.SMOL_INSTRUCT).save_pretrained(tmp_path)
    findings = json.loads(run("check", tmp_path, "--json")[1])["findings"]
    assert {one["code"]: one["severity"] for one in findings} == {
        "stop-not-configured": "warning",
        "token-untrained": "info",
    }


CSV = pd.DataFrame(TEXTS).to_csv(index=False)
PLAIN = "".join(row["text"] + "\n" for row in TEXTS)
NUMBERED = ("rows", "all_rows", "excerpts")
FILES = {
    "rows.json": json.dumps(TEXTS, indent=2),
    "rows.csv": CSV,
    "rows.tsv": pd.DataFrame(TEXTS).to_csv(index=False, sep="\t"),
    "rows.txt": PLAIN,
    "rows.parquet": pd.DataFrame(TEXTS).to_parquet(),
    "données [v2] (1).JSONL": lines(TEXTS),
    **{
        f"{habit}{suffix}": change(content)
        for suffix, content in {
            ".jsonl": lines(TEXTS),
            ".csv": CSV,
            ".txt": PLAIN,
            ".json": json.dumps(TEXTS, indent=2),
        }.items()
        for habit, change in {
            "bom": lambda text: "\ufeff" + text,
            "crlf": lambda text: text.replace("\n", "\r\n"),
            "blank lines": lambda text: "\n" + text.replace("\n", "\n\n"),
        }.items()
    },
}


@pytest.fixture(scope="module")
def clean_report(saved, tmp_path_factory):
    found = report(saved, write(tmp_path_factory.mktemp("data") / "rows.jsonl", lines(TEXTS)))
    assert "stop-truncated" in [one["code"] for one in found["findings"]]
    return found


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(saved, clean_report, tmp_path, name):
    found = report(saved, write(tmp_path / name, FILES[name]))
    # That load_dataset needs to be told more is all that may be added.
    found["findings"] = [one for one in found["findings"] if one["code"] != "trainer-fails"]
    if name == "blank lines.txt":  # Its rows are numbered as its lines are.
        (cut, *others), expected = found["findings"], clean_report["findings"][0]
        assert cut["all_rows"] == [2 * row + 1 for row in expected["all_rows"]]
        found["findings"] = [{**cut, **{key: expected[key] for key in NUMBERED}}, *others]
    assert found == clean_report


def test_a_saved_dataset_and_another_column(saved, clean_report, tmp_path):
    rows = datasets.Dataset.from_list(TEXTS).rename_column("text", "body")
    datasets.DatasetDict(test=rows.select([0]), train=rows).save_to_disk(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    assert report(saved, tmp_path, "--text-column", "body") == clean_report
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("family", ["llama3", "gemma"])
@pytest.mark.parametrize(
    "rows",
    [
        TEXTS,
        kit.COMPLETIONS,
        [{"messages": chat} for chat in kit.CHATS],
        [{"prompt": chat[:1], "completion": chat[1:]} for chat in kit.CHATS],
        SHAREGPT,
        [{"input_ids": [9] * (3 + number)} for number in range(16)],
        [{"text": json.dumps(chat)} for chat in kit.CHATS],
    ],
    ids=["text", "completions", "messages", "chat completions", "ShareGPT", "ids", "raw"],
)
def test_check_predicts_the_callback(tmp_path, family, rows):
    folder = save(tmp_path / "model", family, family_stops=None)
    predicted = report(folder, write(tmp_path / "rows.jsonl", lines(rows)))
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    settings = {"max_length": 24, "per_device_train_batch_size": 8}
    actual = safepad.audit(kit.trl_trainer("SFT", tokenizer, model, rows, **settings)).to_dict()

    def gist(found):
        keys = ("code", "severity", "message", "rows")
        return [[one[key] for key in keys] for one in found["findings"]]

    assert gist(predicted) == gist(actual)
    assert predicted["summary"] == actual["summary"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"body": "a"}', "the columns ['body'], and none is known"),
        ("a.jsonl", "", "is empty"),
        ("a.json", "[]", "is empty"),
        ("a.csv", "text\n", "is empty"),
        ("a.txt", "\n \n", "is empty"),
        ("a.jsonl", '{"text": "a"}\n{"text": null}', "row 1 has a null"),
        ("a.csv", "prompt,completion\na,b\nc,\n", "row 1 has a null or empty 'completion'"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b\n{"text": "c"}\n', "line 2 is not valid JSON"),
        ("a.jsonl", '{"prompt": "2+2", "completion": 4}', "has 4 for 'completion'"),
        ("a.jsonl", '{"text": "\\ud83d"}', "half of a character"),
        ("a.jsonl", '{"input_ids": [7, 8], "assistant_masks": [1]}', "but 1 'assistant_masks'"),
        ("a.csv", "text,text\na,b\n", "names a column twice"),
        pytest.param(
            "a.jsonl", "a" * 17_000_000, "line 1 is not valid JSON", id="too large a line"
        ),
        ("a.csv", "text\na\nb,c\n", "line 3"),
        ("a.csv", "text\na,b\nc,d\n", "fields"),
        ("a.csv", "text\né\n".encode("cp1252"), "UTF-8"),
        ("a.jsonl", '{"text": 3}', "row 0 has 3 for 'text'"),
        ("a.jsonl", '{"messages": "hello"}', "a list of turns"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": null}]}', "a list of turns"),
        ("a.csv", 'input_ids\n"[1, 2]"\n', "list of integers"),
        ("a.parquet", "not parquet", "Cannot read"),
        ("a.xlsx", "x", "Export a spreadsheet as CSV"),
        ("a.docx", "x", "Cannot tell the format"),
        pytest.param("a.txt", "a" * 17_000_000, "limit of 16 MB", id="too large"),
    ],
)
def test_bad_data_exits_with_two_and_names_the_cause(saved, tmp_path, name, content, message):
    status, out, errors = run("check", saved, "--json", "--data", write(tmp_path / name, content))
    written = json.loads(out)
    assert (status, written["ok"], written["complete"]) == (2, False, False)
    assert message in errors and message in written["error"]["message"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "./nowhere"], "./nowhere is not a folder"),
        (["check", "."], "Cannot load the model ."),
        (["check", ".", "--data", "no.jsonl"], "no.jsonl does not exist"),
        (["check", ".", "--ignore", "nope"], "Unknown finding code 'nope'"),
        (["check", ".", "--html", "no/page.html"], "a folder that exists"),
        (["explain", "\x1b[2J"], r"Unknown finding code '\x1b[2J'"),
    ],
)
def test_bad_arguments(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    status, _, errors = run(*arguments)
    assert status == 2
    assert message in errors


def test_a_model_saved_without_its_tokenizer(tmp_path, model):
    model.save_pretrained(tmp_path)
    status, _, errors = run("check", tmp_path)
    assert status == 2
    assert "tokenizer.save_pretrained" in errors


def test_remote_code_runs_only_when_asked(tmp_path):
    folder = save(tmp_path / "model", "plain")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    write(folder / "config.json", json.dumps(config))
    write(folder / "own.py", f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    status, _, errors = run("check", folder)
    assert (status, (tmp_path / "ran").exists()) == (2, False)
    assert "--trust-remote-code" in errors


def test_exit_status_follows_fail_on_and_ignore(saved, tmp_path):
    command = [
        "check",
        saved,
        "--data",
        write(tmp_path / "a.jsonl", lines(TEXTS)),
        "--max-length",
        12,
    ]
    assert run(*command)[0] == 0
    assert run(*command, "--fail-on", "warning")[0] == 1
    assert run(*command, "--fail-on", "warning", "--ignore", "stop-truncated")[0] == 0


def test_the_page_is_self_contained_and_text_stays_text(saved, tmp_path):
    rows = [{"text": "<img src=x>" * number} for number in range(1, 9)]
    data, page = write(tmp_path / "<b>.jsonl", lines(rows)), tmp_path / "page.html"
    report(saved, data, "--html", page)
    html = page.read_text(encoding="utf-8")
    assert "max_length 24" in html
    assert "6 of 8 rows are cut" in html
    assert "&lt;b&gt;.jsonl" in html
    assert not any(text in html for text in ("<img", "<script", "<link", "url("))


def test_show(saved, tmp_path):
    data = write(tmp_path / "a.jsonl", lines(kit.COMPLETIONS))
    status, out, _ = run("show", saved, "--data", data, "--rows", 2)
    assert (status, out.count("\nrow ")) == (0, 2)
    assert "‹<|begin_of_text|> What colour is the apple ?› The apple is red . ⟦<|eot_id|>⟧ ░" in out


def test_json_text_is_read_as_it_is_written(saved, tmp_path):
    rows = [{"text": "2024-01-02"}, {"text": "a " * 600_000, "late key": 1}]
    out = run("show", saved, "--data", write(tmp_path / "a.json", lines(rows)))[1]
    assert "2 0 2 4 - 0 1 - 0 2 ⟦" in out
    assert "row 1: 1,024 tokens" in out


def test_help_gives_each_description_whole():
    assert "..." not in run("--help")[1].partition("Commands:")[2]


def test_version():
    assert run("--version")[:2] == (0, f"safepad {safepad.__version__}\n")


def test_explain():
    assert [line.split()[0] for line in run("explain")[1].splitlines()] == list(all_checks())
    assert "SafePadCollator(tokenizer)" in run("explain", "stop-masked")[1]


@pytest.mark.parametrize("arguments", [["--help"], ["explain", "stop-masked"]])
def test_help_and_explain_do_not_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "safepad", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "safepad.report" in imported
    assert not imported & {"torch", "transformers", "datasets"}
