"""`check` and `show` through TRL's real trainers, with the user's own settings."""

import json
import os

import datasets
import pytest
from accelerate.state import AcceleratorState
from kit_check import check, forbid_loading_weights, lines, write

import kit
import safepad
from safepad.files.data.reading import DataFiles, read_data
from safepad.files.jobs import traced_rows

TEXTS = [{"text": text} for text in kit.TEXTS]
CHATS = [{"messages": chat} for chat in kit.CHATS]
SHAREGPT = [[{"from": one["role"], "value": one["content"]} for one in chat] for chat in kit.CHATS]
KTO = [{**row, "label": bool(number % 2)} for number, row in enumerate(kit.COMPLETIONS)]
#: The end of the assistant's turn is outside the template's {% generation %} block.
MASKS_THE_END = kit.chat_template("<|im_start|>%s\n", "<|im_end|>\n", masked_end=True)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return kit.save(tmp_path_factory.mktemp("plain"), "plain")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return kit.save(tmp_path_factory.mktemp("qwen"), "qwen")


@pytest.mark.parametrize(
    ("rows", "options", "name"),
    [
        (kit.COMPLETIONS, [], "SFT"),
        (kit.PREFERENCES, [], "DPO"),
        (KTO, [], "KTO"),
        (kit.PROMPTS, [], "GRPO"),
        (kit.PREFERENCES, ["--trainer", "reward"], "Reward"),
    ],
    ids=["sft", "dpo", "kto", "grpo", "reward"],
)
def test_each_trainer_gives_what_an_audit_of_the_real_run_gives(plain, rows, options, name):
    status, report = check(plain, rows, *options)
    assert (status, report.complete) == (0, True)
    assert report.coverage[0]["read_as"].endswith(f"{name}Trainer")
    tokenizer = kit.make_tokenizer()
    head = {"head": "SequenceClassification", "num_labels": 1} if name == "Reward" else {}
    trainer = kit.trl_trainer(name, tokenizer, kit.make_model(tokenizer, **head), rows)
    actual = safepad.audit(trainer)
    assert (report.summary, kit.faults(report)) == (actual.summary, kit.faults(actual))


def test_a_text_column_takes_the_eos_from_the_completion(plain):
    rows = [{**row, "text": "a note"} for row in kit.COMPLETIONS]
    _, report = check(plain, rows)
    assert kit.faults(report) == {"stop-absent": "warning"}
    assert "remove the text column" in kit.finding(report, "stop-absent").fix


@pytest.mark.parametrize(
    ("rows", "option"),
    [
        ([{**row, "prompt": "Hi"} for row in CHATS], "--text-column messages"),
        ([{"conversations": chat} for chat in kit.CHATS], "--column messages=conversations"),
        ([{"messages": chat} for chat in SHAREGPT], None),
    ],
    ids=["prompt beside messages", "roles in conversations", "ShareGPT in messages"],
)
def test_rows_on_which_trl_fails_are_a_finding_that_says_why(qwen, rows, option):
    status, report = check(qwen, rows)
    found = kit.finding(report, "trainer-fails")
    assert (status, report.complete) == (1, False)
    assert "TRL " in found.message.partition("It raises")[0]
    assert found.fix.endswith(option or "the roles user and assistant")
    status, report = check(qwen, rows, *option.split()) if option else check(qwen, CHATS)
    assert (status, kit.faults(report)) == (0, {})


def test_a_class_in_the_labels_column_is_an_error(plain):
    rows = [{**row, "labels": 1} for row in TEXTS]
    status, report = check(plain, rows)
    assert status == 1
    if kit.TRL >= (1, 20):  # Old releases fail later, in the collator.
        assert kit.finding(report, "trainer-fails").fix.endswith("--text-column text")
    assert check(plain, rows, "--text-column", "text")[0] == 0


def test_text_needs_a_tokenizer_that_has_an_eos(tmp_path):
    _, report = check(kit.save(tmp_path, "plain", eos_token=None), TEXTS)
    assert "eos-missing" in kit.faults(report)
    assert "eos-missing" in kit.finding(report, "trainer-fails").fix


def test_the_row_that_a_template_refuses_is_named(qwen, tmp_path):
    refusal = "{% if 'hat is green' in messages[1].content %}{{ raise_exception('No hats') }}"
    template = write(tmp_path / "a.jinja", f"{refusal}{{% endif %}}{kit.CHATML}")
    options = ["--chat-template", template]
    found = kit.finding(check(qwen, CHATS, *options)[1], "trainer-fails")
    assert (found.rows, "No hats" in found.message) == ([20], True)
    assert check(qwen, CHATS[:20], *options, "--ignore", "trainer-fails")[0] == 0
    assert check(qwen, CHATS, *options, "--ignore", "trainer-fails")[0] == 3


def test_a_base_model_takes_the_chat_template_of_another(plain, qwen):
    assert "--chat-template" in kit.finding(check(plain, CHATS)[1], "trainer-fails").fix
    status, report = check(plain, CHATS, "--chat-template", qwen)
    assert (status, kit.faults(report)) == (0, {})
    assert "all end on a supervised '<|im_end|>'" in report.summary


def test_assistant_only_loss_with_the_configs_template(qwen, tmp_path):
    template = str(write(tmp_path / "a.jinja", MASKS_THE_END))
    assert check(qwen, CHATS, chat_template_path=template)[0] == 0
    status, report = check(qwen, CHATS, chat_template_path=template, assistant_only_loss=True)
    assert (status, kit.faults(report)) == (1, {"stop-masked": "error"})


def test_a_config_for_other_hardware_with_its_own_data_and_evaluation(qwen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", kit.SCRATCH.name)
    write(tmp_path / "data/train.jsonl", lines(CHATS))
    write(tmp_path / "data/validation.jsonl", lines(CHATS[:5]))
    status, report = check(
        qwen,
        None,
        **{"dataset_name": "data", "dataset_test_split": "validation", "eval_strategy": "steps"},
        **{"packing": True, "eval_packing": False, "max_length": 128, "learning_rate": "2e-5"},
        **{"bf16": True, "tf32": True, "deepspeed": "zero3.json", "use_liger_kernel": True},
        **{"push_to_hub": True, "report_to": "wandb", "output_dir": "out", "load_in_4bit": True},
        **{"use_peft": True, "attn_implementation": "flash_attention_2", "max_lenght": 9},
        env={"SET_BY_THE_CONFIG": 1},
    )
    assert (status, kit.faults(report)) == (0, {})
    sizes = {entry["split"]: entry["rows"] for entry in report.coverage}
    assert sizes["eval"] == 5 and 1 < sizes["train"] < 16
    assert "max_lenght: SFTConfig has no such setting" in report.skipped
    assert (os.listdir(), "SET_BY_THE_CONFIG" in os.environ) == (["data"], False)


def test_a_config_with_a_mixture_of_datasets(qwen, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", kit.SCRATCH.name)
    part = {"path": "json", "data_files": str(write(tmp_path / "a.jsonl", lines(CHATS[:8])))}
    config = {"datasets": [part, {**part}], "test_split_size": 0.25, "eval_strategy": "epoch"}
    status, report = check(qwen, None, **config)
    assert (status, [entry["rows"] for entry in report.coverage]) == (0, [12, 4])


@pytest.mark.parametrize(
    ("more", "message"),
    [("", "TRL's command cannot read"), ("dataset_streaming: true", "would download all of it")],
)
def test_a_configs_own_data_is_not_converted_or_streamed(
    qwen, tmp_path, monkeypatch, more, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", kit.SCRATCH.name)
    write(tmp_path / "alpaca/train.jsonl", lines([{"instruction": "Hi", "output": "Hello"}]))
    config = write(tmp_path / "a.yaml", f"dataset_name: alpaca\n{more}")
    status, _, errors = kit.run("check", qwen, "--config", config)
    assert (status, message in errors) == (2, True)
    assert kit.run("check", qwen, "--config", config, "--data", "alpaca")[0] == 0


def test_the_files_of_a_folder_that_were_not_read_are_named(plain, tmp_path):
    # To load_dataset, this folder has a test split and no other.
    unread = write(tmp_path / "rows.jsonl", lines(TEXTS))
    write(tmp_path / "test.jsonl", lines(TEXTS[:2]))
    report = check(plain, None, "--data", tmp_path)[1]
    assert report.coverage[0]["rows"] == 2
    assert [one for one in report.skipped if one.startswith(f"{unread}: only one split")]
    unread.unlink()
    assert not [one for one in check(plain, None, "--data", tmp_path)[1].skipped if "split" in one]


def test_on_a_node_of_a_cluster_job_no_other_rank_is_awaited(plain, monkeypatch):
    AcceleratorState._reset_state(reset_partial_state=True)
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert (check(plain, TEXTS)[0], os.environ["WORLD_SIZE"]) == (0, "2")


def test_long_rows_are_stored_and_prepared_a_few_at_a_time(tmp_path):
    """A batch is held in memory whole, and a row takes far more there once it is tokenized."""
    path = write(tmp_path / "a.jsonl", lines([{"body": "a" * 600_000}] * 6))
    data = read_data(DataFiles((str(path),), text_column="body"), tmp_path)
    rows = traced_rows.traced(data.rows, traced_rows.Trace("train", data))
    mapped = rows.map(lambda row: {"text": row["text"].upper()})
    assert [max(map(len, one.data.to_batches())) for one in (rows, mapped)] == [1, 1]


def test_a_grpo_config_needs_no_vllm_and_no_reference_model(plain):
    config = {"use_vllm": True, "beta": 0.1, "num_generations": 7, "reward_funcs": ["no.such"]}
    status, report = check(plain, kit.PROMPTS, **config)
    assert (status, report.coverage[0]["sampled"]) == (0, 32)


def test_a_flag_overrides_the_config(plain):
    assert kit.faults(check(plain, TEXTS, max_length=13)[1]) == {"stop-truncated": "warning"}
    assert kit.faults(check(plain, TEXTS, "--max-length", 99, max_length=13)[1]) == {}


def test_pairs_that_the_reward_trainer_drops_are_counted(plain, tokenizer):
    lengths = [len(tokenizer(text)["input_ids"]) + 1 for text in kit.TEXTS]
    long = [number for number, length in enumerate(lengths) if length > 14]
    rows = [{"chosen": text, "rejected": "No."} for text in kit.TEXTS]
    _, report = check(plain, rows, "--trainer", "reward", max_length=14)
    found = kit.finding(report, "rows-dropped")
    assert (found.severity, found.rows) == ("warning", long[:5])
    assert (found.count, found.out_of, found.all_rows) == (len(long), 32, long)
    assert found.message.startswith(f"{len(long)} of 32 rows")
    assert report.coverage[0]["dropped"] == len(long)
    needed = int(found.fix.split()[0].removeprefix("max_length="))
    _, report = check(plain, rows, "--trainer", "reward", max_length=needed)
    assert (kit.faults(report), report.coverage[0]["dropped"]) == ({}, 0)
    assert check(plain, rows, "--trainer", "reward", max_length=2)[0] == 1


@pytest.mark.parametrize(("max_length", "severity"), [(5, "error"), (8, "info")])
def test_rows_with_no_label_are_reported_whether_or_not_trl_drops_them(plain, max_length, severity):
    rows = [row for row in kit.COMPLETIONS if "apple" in row["prompt"] or "sky" in row["prompt"]]
    _, report = check(plain, [*rows * 4, kit.COMPLETIONS[3]], "--max-length", max_length)
    assert kit.finding(report, "no-labels").severity == severity


def test_several_processes_give_the_same_report(plain, monkeypatch):
    expected = check(plain, TEXTS, "--max-length", 13)
    monkeypatch.setattr(traced_rows, "_BYTES_A_PROCESS", 800)
    assert check(plain, TEXTS, "--max-length", 13) == expected


def test_an_encoder_decoder_and_a_classifier(tmp_path, tokenizer):
    for name, model in {
        "t5": kit.make_model(tokenizer, "t5"),
        "classifier": kit.make_model(tokenizer, head="SequenceClassification"),
    }.items():
        model.save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
    # This tokenizer adds no EOS, and only SFTTrainer would append one.
    assert "stop-absent" in kit.faults(check(tmp_path / "t5", kit.COMPLETIONS)[1])
    ended = [{**row, "completion": row["completion"] + "</s>"} for row in kit.COMPLETIONS]
    assert "32 rows checked, all end" in check(tmp_path / "t5", ended)[1].summary
    status, report = check(tmp_path / "classifier", [{**row, "label": 1} for row in TEXTS])
    assert (status, kit.faults(report), report.coverage[0]["scanned"]) == (0, {}, 32)
    labelled = check(tmp_path / "classifier", KTO)[1]
    assert (labelled.complete, kit.faults(labelled)) == (True, {})
    pairs = check(tmp_path / "classifier", kit.PREFERENCES)[1]
    assert pairs.coverage[0]["read_as"].endswith("RewardTrainer")


def test_the_report_says_how_the_rows_were_read(qwen, tmp_path, monkeypatch):
    forbid_loading_weights(monkeypatch)
    rows = [{"instruction": question, "output": answer} for question, answer in kit.PAIRS]
    first, second = (write(tmp_path / name, json.dumps(rows)) for name in ("a.json", "b.json"))
    # As a shell passes --data *.json, and then one more.
    status, out, _ = kit.run("check", qwen, "--data", first, second, "--data", first)
    assert (status, "96 rows checked" in out) == (0, True)
    assert "read as another tool's rows ('instruction' as" in out.splitlines()[-1]


def test_show_folds_nothing_when_asked(plain, tmp_path):
    data = write(tmp_path / "a.jsonl", lines([{"prompt": " apple" * 200, "completion": " red"}]))
    assert kit.run("show", plain, "--data", data)[1].count(" apple") < 100
    out = kit.run("show", plain, "--data", data, "--full")[1]
    assert (out.count(" apple"), "more tokens" in out) == (200, False)


def test_show_says_why_there_is_nothing_to_show(plain, tmp_path):
    status, _, errors = kit.run("show", plain, "--data", write(tmp_path / "a.json", lines(CHATS)))
    assert (status, "has no chat template" in errors) == (2, True)


@pytest.mark.parametrize("limit", [2_000, 40_000], ids=["reading", "tokenizing"])
def test_a_full_scratch_disk_gets_a_message(plain, tmp_path, limit):
    resource = pytest.importorskip("resource")
    data = write(tmp_path / "a.jsonl", lines([{"text": "a b " * 5_000}]))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        status, _, errors = kit.run("check", plain, "--data", data)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert (status, "TMPDIR" in errors) == (2, True)


@pytest.mark.parametrize(
    ("options", "config", "message"),
    [
        (["--column", "prompt"], "{}", "--column prompt=question"),
        (["--encoding", "klingon"], "{}", "unknown encoding"),
        (["--chat-template", "no.jinja"], "{}", "Cannot take a chat template from no.jinja"),
        ([], "- a list", "holds no settings"),
        ([], "a: [", "Cannot read"),
        ([], "max_length: long", "invalid int value: 'long'"),
        (["--trainer", "grpo"], "per_device_train_batch_size: auto", "TRL refuses the settings"),
    ],
)
def test_bad_settings(plain, tmp_path, options, config, message):
    data, path = write(tmp_path / "a.txt", "Hi"), write(tmp_path / "a.yaml", config)
    status, _, errors = kit.run("check", plain, "--data", data, "--config", path, *options)
    assert (status, message in errors) == (2, True), errors


@pytest.mark.parametrize(("role", "is_named"), [("assistant", False), ("bot", True)])
def test_a_hand_written_header_in_a_file(tmp_path, role, is_named):
    turn = "<|im_start|>{}\n{}<|im_end|>"
    texts = [f"{turn.format('user', q)}\n{turn.format(role, a.strip())}" for q, a in kit.PAIRS]
    report = check(kit.save(tmp_path, "qwen"), [{"text": text} for text in texts])[1]
    assert kit.faults(report) == ({"prompt-mismatch": "warning"} if is_named else {})


def test_rows_keep_their_numbers_in_the_file_when_trl_drops_others(plain, tmp_path):
    rows = [{"prompt": " apple" * 40, "completion": " red"}] * 3 + kit.COMPLETIONS
    long = list(range(5, 26, 3))
    for number in long:
        rows[number] = {"prompt": "What", "completion": " red" * 40}
    _, report = check(plain, rows, "--max-length", 30)
    assert kit.finding(report, "no-labels").severity == "warning"
    assert kit.finding(report, "no-labels").all_rows == [0, 1, 2]
    cut = kit.finding(report, "stop-truncated")
    assert [row for row in cut.all_rows if row > 2] == long
    assert int(cut.excerpts[0].split()[1]) in cut.all_rows


@pytest.mark.parametrize(("every", "may_drop"), [(4, True), (1, False)])
def test_a_failure_that_rows_share_is_counted_and_its_cause_is_named(
    qwen, tmp_path, every, may_drop
):
    template = "{% for turn in messages %}{{ turn.role + turn.content }}{% endfor %}"
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    failing = list(range(0, 32, every))
    rows = [
        {"messages": [chat[0], call]} if n in failing else {"messages": chat}
        for n, chat in enumerate(kit.CHATS)
    ]
    report = check(qwen, rows, "--chat-template", write(tmp_path / "a.jinja", template))[1]
    found = kit.finding(report, "trainer-fails")
    assert (found.count, found.all_rows) == (len(failing), failing)
    assert ("'tool_calls' as a list" in found.message) == ("drop" in found.fix) == may_drop
    assert found.excerpts[0].startswith("row 0   {'messages'")


@pytest.mark.parametrize(("trainer", "needed"), [("grpo", "prompt"), ("kto", "completion")])
def test_the_columns_that_a_trainer_needs_are_named(qwen, trainer, needed):
    rows = [{"text": text} for text in kit.TEXTS]
    status, report = check(qwen, rows, "--trainer", trainer)
    assert (status, f"'{needed}'" in kit.finding(report, "trainer-fails").message) == (1, True)


def test_saved_rows_are_those_that_were_checked(qwen, tmp_path):
    rows = [
        {"messages": [{**chat[0], "name": "Ann"}, chat[1]], "label": True} for chat in kit.CHATS
    ]
    rows[0]["label"], saved = False, tmp_path / "rows.parquet"
    first = check(qwen, rows, "--save-rows", saved)[1]
    assert "--save-rows" in kit.finding(first, "template-drops").fix
    loaded = datasets.Dataset.from_parquet(str(saved), cache_dir=str(tmp_path / "cache"))
    turns = rows[0]["messages"]
    assert loaded[0] == {"prompt": turns[:1], "completion": turns[1:], "label": False}
    again = check(qwen, None, "--data", saved)[1]
    assert (again.coverage[0]["rows"], kit.faults(again)) == (32, {})
    assert check(qwen, rows, "--save-rows", saved)[0] == 2


def test_answers_beside_text_are_named_and_the_remedy_trains_them(plain):
    rows = [{"text": row["prompt"], "answer": row["completion"]} for row in kit.COMPLETIONS]
    report = check(plain, rows)[1]
    assert kit.faults(report) == {"template-drops": "warning"}
    options = kit.finding(report, "template-drops").fix.partition("pass ")[2].split()
    assert check(plain, rows, *options)[1] == check(plain, kit.COMPLETIONS)[1]


def test_cells_that_load_dataset_makes_null_are_a_warning_with_their_rows(plain, tmp_path):
    data = write(tmp_path / "a.csv", "text\nThe apple\nNone\nThe sky\nN/A\n")
    found = kit.finding(check(plain, None, "--data", data)[1], "trainer-fails")
    assert (found.severity, found.all_rows) == ("warning", [1, 3])
    assert "keep_default_na=False" in found.fix


def test_a_finding_names_the_files_rows_even_if_trl_drops_them_all(qwen, tmp_path):
    template = write(tmp_path / "a.jinja", "{{ messages[0].content }}")
    rows = [{"prompt": chat[:1], "completion": chat[1:]} for chat in kit.CHATS[:4]]
    report = check(qwen, rows, "--chat-template", template)[1]
    assert (report.ok, report.findings[0].all_rows) == (False, [0, 1, 2, 3])


@pytest.mark.skipif(kit.TRL < (1, 20), reason="old releases cut pairs after they are collated")
def test_a_preference_pair_counts_as_one_row(plain):
    long, short = " red" * 40, " sky"
    answers = [(long, long + short)] * 4 + [(long, short)] * 3 + [(" red", short)] * 9
    rows = [{"prompt": "What", "chosen": one, "rejected": other} for one, other in answers]
    found = kit.finding(check(plain, rows, "--max-length", 30)[1], "stop-truncated")
    assert (found.count, found.out_of, found.all_rows) == (7, 16, list(range(7)))
    assert found.message.startswith("7 of 16 rows")


@pytest.mark.parametrize("config", [{}, {"packing": True, "packing_strategy": "wrapped"}])
def test_what_a_template_drops_is_told_by_the_files_rows(qwen, tmp_path, config):
    rows = [{"messages": [*chat]} for chat in kit.CHATS]
    rows[9]["messages"].insert(0, {"role": "narrator", "content": "It is dark."})
    skipping = "{% set messages = messages | rejectattr('role', '==', 'narrator') | list %}"
    options = ["--chat-template", write(tmp_path / "a.jinja", skipping + kit.CHATML)]
    found = kit.finding(check(qwen, [{}, {}, *rows], *options, **config)[1], "template-drops")
    assert (found.all_rows, "in row 11" in found.message) == ([11], True)


def test_text_beside_a_prompt_is_not_told_to_lose_the_prompt(plain):
    rows = [{"prompt": row["prompt"], "text": row["completion"]} for row in kit.COMPLETIONS]
    assert "--column completion=NAME" in kit.finding(check(plain, rows)[1], "trainer-fails").fix
    assert check(plain, rows, "--column", "completion=text") == check(plain, kit.COMPLETIONS)


def test_tools_of_any_shape_pass_only_where_the_real_run_starts(qwen):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {}}}}
    rows = [{**row, "tools": [tool]} for row in CHATS[:3]]
    report = check(qwen, rows)[1]
    assert report.complete == (kit.TRL >= (1, 0))
    if not report.complete:
        assert "max_length=None" in kit.finding(report, "trainer-fails").fix
        assert check(qwen, rows, max_length=None)[1].complete
