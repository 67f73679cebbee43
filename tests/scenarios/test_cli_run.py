"""`safepad run`, around real commands. A launch that trains takes seconds, so each asserts much."""

import os
import signal
import socket
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import yaml
from kit_check import lines, report_in, write

import kit

SCRIPT = Path(__file__).with_name("unedited_script.py")
RUN = [sys.executable, "-m", "safepad", "run"]
#: The user's own. It also spares each process the time that collecting torch's objects takes.
SITECUSTOMIZE = "import atexit, gc; gc.disable(); atexit.register(gc.freeze); MINE = 'kept'"
posix_only = pytest.mark.skipif(os.name != "posix", reason="it needs POSIX signals or a shell")


@pytest.fixture
def folder(tmp_path):
    return kit.save(tmp_path / "model", "plain")


@pytest.fixture
def environment(tmp_path):
    (tmp_path / "tmp").mkdir()
    environment = kit.child_environment()
    write(tmp_path / "site/sitecustomize.py", SITECUSTOMIZE)
    environment["PYTHONPATH"] += f"{os.pathsep}{tmp_path / 'site'}"
    yield {**environment, "TMPDIR": str(tmp_path / "tmp"), "OMP_NUM_THREADS": "1"}
    assert not list((tmp_path / "tmp").glob("safepad*"))


@pytest.fixture
def run(environment, tmp_path):
    def run(*arguments, **options):
        command = [*RUN, "--json", "report.json", *map(str, arguments)]
        options |= {"capture_output": True, "text": True, "env": environment, "cwd": tmp_path}
        result = subprocess.run(command, timeout=600, **options)
        print(result.stdout, result.stderr)
        path = tmp_path / "report.json"
        return result, report_in(path.read_text("utf-8")) if path.exists() else None

    return run


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.launches
def test_python_with_repair_and_two_trainers(run, folder):
    result, report = run("--repair", "--", sys.executable, SCRIPT, folder, "faulty", "own-callback")
    assert result.returncode == 0
    assert "imported before the script: set()" in result.stdout
    assert "rank 0 ended step 2" in result.stdout
    assert "faulty has 1 SafePadCallback" in result.stdout
    assert "own-callback has 1 SafePadCallback" in result.stdout
    assert report.ok and report.summary.count("all end on a supervised '</s>'") == 2


@pytest.mark.launches
def test_repair_leaves_an_ignored_finding_alone(run, folder):
    options = ["--dry-run", "--repair", "--ignore", "stop-masked"]
    result, report = run(*options, "--", sys.executable, SCRIPT, folder, "faulty")
    assert (result.returncode, "repair changed nothing" in result.stdout) == (0, True)
    assert "supervised" not in report.summary


@pytest.mark.launches
def test_a_dry_run_under_torchrun_ends_before_the_first_step(run, folder):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    result, report = run("--dry-run", "--", *launcher, *address, SCRIPT, folder, "faulty")
    assert (result.returncode, kit.faults(report)) == (1, {"stop-masked": "error"})
    assert result.stdout.count("imported before") == 2
    assert result.stdout.count("error  stop-masked") == 1
    assert "ended step" not in result.stdout
    assert "Traceback" not in result.stderr


@pytest.mark.launches
def test_two_ranks_of_accelerate_launch_train_when_a_finding_is_ignored(run, folder):
    # Without MPI, --multi_gpu is how accelerate starts several ranks. The script keeps to the CPU.
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu"]
    ranks = ["--num_processes", 2, "--main_process_port", free_port()]
    result, report = run("--ignore", "stop-masked", *launcher, *ranks, SCRIPT, folder, "faulty")
    assert (result.returncode, report.ok, report.coverage[0]["rows"]) == (0, True, 32)
    assert all(f"rank {rank} ended step 2" in result.stdout for rank in (0, 1))
    assert result.stdout.count("faulty has 1 SafePadCallback") == 2


@pytest.mark.launches
def test_trl_sft_is_stopped_by_a_warning_when_asked(run, folder, tmp_path, environment):
    write(tmp_path / "data/train.jsonl", lines(kit.COMPLETIONS))
    config = {"model_name_or_path": str(folder), "dataset_name": "data", "max_length": 13}
    config |= {"use_cpu": True, "bf16": False, "report_to": "none", "output_dir": "out"}
    write(tmp_path / "sft.yaml", yaml.safe_dump(config))
    environment |= {"HF_DATASETS_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    trl = Path(sys.executable).with_name("trl")
    result, report = run("--fail-on", "warning", "--", trl, "sft", "--config", "sft.yaml")
    assert (result.returncode, kit.faults(report)) == (1, {"stop-truncated": "warning"})
    assert "--ignore CODE" in result.stderr.splitlines()[-1]
    assert not list(tmp_path.glob("out/*.safetensors"))


@posix_only
def test_a_python_without_safepad_does_not_train_or_pass(run, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    python = tmp_path / "bare/bin/python"
    # Installing transformers there would take minutes, and only the name of its method matters.
    write(tmp_path / "transformers/trainer.py", "class Trainer:\n def train(_): print('trained')")
    script = "from transformers.trainer import Trainer; Trainer().train()"
    # The shell keeps only safepad's own entry of PYTHONPATH, and hides the script's exit status.
    line = f'PYTHONPATH="${{PYTHONPATH%%:*}}" "$0" -c "{script}"; true'
    result, report = run("sh", "-c", line, python)
    assert (result.returncode, result.stdout, report.complete) == (2, "", False)
    assert f"{python} cannot import" in result.stderr


def test_the_streams_the_status_and_the_users_sitecustomize_are_kept(run):
    script = (
        "import sys, sitecustomize; print(input(), sitecustomize.MINE, sys.argv[1:]); "
        "print([entry for entry in sys.path if 'safepad-run' in entry]); sys.exit(7)"
    )
    result, _ = run(sys.executable, "-c", script, "--dry-run", "a b", input="typed")
    assert (result.returncode, result.stdout) == (7, "typed kept ['--dry-run', 'a b']\n[]\n")


def test_a_command_that_starts_no_trainer_does_not_pass(run):
    result, report = run("--dry-run", "--", sys.executable, "-c", "pass")
    assert (result.returncode, report.complete) == (3, False)
    assert "no trainer started" in result.stderr


WAITS = """
import signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    print("ready", flush=True)
    time.sleep(60)
except KeyboardInterrupt:
    time.sleep(0.5)
    print("saved", flush=True)
    raise
"""


@posix_only
@pytest.mark.parametrize(("name", "last"), [("SIGINT", "saved\n"), ("SIGTERM", "")])
def test_a_signal_is_passed_on_and_ends_both(environment, name, last):
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    process = subprocess.Popen([*RUN, sys.executable, "-c", WAITS], env=environment, **options)
    assert process.stdout.readline() == "ready\n"
    process.send_signal(getattr(signal, name))
    assert (process.communicate(timeout=30)[0], process.returncode) == (
        last,
        -getattr(signal, name),
    )


@posix_only
def test_ctrl_c_in_a_terminal_reaches_the_command_once(environment):
    terminal, other_end = os.openpty()
    # The first terminal that a new session opens becomes the one that controls it.
    takes_terminal = (
        f"import os, sys; os.open({os.ttyname(other_end)!r}, os.O_RDWR); "
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    command = [sys.executable, "-c", takes_terminal, *RUN, sys.executable, "-c", WAITS]
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    process = subprocess.Popen(command, env=environment, **options)
    assert process.stdout.readline() == "ready\n"
    os.write(terminal, b"\x03")
    assert (process.communicate(timeout=30)[0], process.returncode) == ("saved\n", -signal.SIGINT)
    os.close(terminal)
    os.close(other_end)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--", "./no-such-program"], "Cannot start ./no-such-program"),
        (["--json", "train.py", "python"], "would overwrite train.py"),
        (["--ignore", "nope", "python"], "Unknown finding code"),
    ],
)
def test_bad_arguments(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "train.py", "pass")
    status, _, errors = kit.run("run", *arguments)
    assert (status, message in errors) == (2, True)
