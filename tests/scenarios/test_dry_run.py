"""`safepad run --dry-run` around commands that try to train, to save, or to get away."""

import os
import shutil
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

import psutil
import pytest

import kit
from safepad.cli.launch import startup

pytestmark = [
    pytest.mark.launches,
    pytest.mark.skipif(sys.platform != "linux", reason="the commands are Linux shell scripts"),
]
DRY_RUN = [sys.executable, "-m", "safepad", "run", "--dry-run", "--"]
SAVED = {"model.safetensors": "trained", "config.json": "{}"}
#: It takes a second of work to get to saving, as importing torch does.
SLOW_SAVE = """
import time
while time.process_time() < 1: pass
open("out/model.safetensors", "w").write("overwritten")
"""
TRAINER = """
import sys, torch, kit
tokenizer = kit.make_tokenizer()
trainer = kit.make_trainer(tokenizer, kit.make_model(tokenizer), kit.ended(tokenizer))
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """The working folder. No test may change its saved model, or leave a process in it."""
    monkeypatch.chdir(tmp_path)
    for name, value in kit.child_environment().items():
        monkeypatch.setenv(name, value)
    Path("tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    Path("out").mkdir()
    for name, text in SAVED.items():
        Path("out", name).write_text(text)
    yield
    assert {path.name: path.read_text() for path in Path("out").iterdir()} == SAVED
    assert not list(Path("tmp").glob("safepad-run*"))


def dry_run(script, python=""):
    """The output ends only when every process that the script started has ended."""
    Path("train.py").write_text(python)
    command = [*DRY_RUN, "sh", "-c", script.replace("PYTHON ", f"{sys.executable} ")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    return result.returncode, result.stdout + result.stderr


def new_python(name, has_pth):
    venv.create(name, symlinks=True)
    if has_pth:
        pth = Path(startup.__file__).with_name("safepad-run.pth")
        shutil.copy(pth, next(Path(name).glob("lib/*/site-packages")))


def test_nothing_runs_after_the_audit():
    script = TRAINER + "try: trainer.train()\nfinally: open('finally', 'w')"
    status, said = dry_run("PYTHON train.py | cat; rm -r out", script)
    assert (status, "all end on a supervised" in said, "this was a dry run" in said) == (0, 1, 1)
    assert not Path("finally").exists()


def test_a_trainer_that_crashes_saves_nothing():
    script = TRAINER + "trainer.get_train_dataloader = None\n"
    script += "try: trainer.train()\nexcept Exception: trainer.save_model('out')"
    status, said = dry_run("PYTHON train.py; rm -r out", script)
    assert (status, "TypeError" in said, "ended before its audit" in said) == (3, True, True)


def test_a_train_method_of_the_users_own_is_ended():
    script = TRAINER + "batch = next(iter(trainer.get_train_dataloader()))\n"
    script += "trainer.train = lambda: trainer.accelerator.backward(trainer.model(**batch).loss)\n"
    status, said = dry_run("PYTHON train.py; rm -r out", script + "trainer.train()")
    assert (status, "began to train with no audit" in said) == (3, True)


@pytest.mark.parametrize(
    "step",
    [
        "weight.sum().backward(); weight.data -= weight.grad",
        "weight.grad = torch.ones(1); torch.optim.SGD([weight], lr=1).step()",
    ],
)
def test_a_loop_with_no_trainer_is_ended_before_its_first_step(step):
    script = f"import torch; weight = torch.nn.Parameter(torch.ones(1)); {step}; print('stepped')"
    status, said = dry_run("PYTHON train.py", script)
    assert (status, "safepad.watch" in said, "stepped" in said) == (3, True, False)


@pytest.mark.parametrize(
    "save",
    [
        "open('out/config.json', 'w')",
        "import shutil; shutil.rmtree('out', ignore_errors=True)",
        "import os; os.remove('out/model.safetensors')",
        "import os; open('new', 'w'); os.replace('new', 'out/model.safetensors')",
        "from safetensors.numpy import save_file; save_file({}, 'out/model.safetensors')",
        "import torch; torch.save({}, f='out/model.safetensors')",
    ],
)
def test_a_saved_model_is_not_overwritten_before_the_audit(save):
    status, said = dry_run("PYTHON train.py", save)
    assert (status, "about to overwrite or remove" in said) == (3, True)


def test_logs_and_what_the_command_made_itself_may_be_written():
    Path("config.json").write_text("{}")
    Path("site-packages").mkdir()
    Path("site-packages/editable.pth").write_text("src")
    names = ["config.json", "base.safetensors", "site-packages/editable.pth"]
    script = f"for name in {names} * 2: open(name, 'w').write('new')"
    assert "no trainer started" in dry_run("PYTHON train.py", script)[1]
    assert Path("config.json").read_text() == "new"


@pytest.mark.parametrize(
    ("wrapped", "has_pth", "ending"),
    [
        ("PYTHONPATH=. other/bin/python", True, "about to overwrite"),
        ("other/bin/python -I", True, "about to overwrite"),
        ("PYTHONPATH=. other/bin/python", False, "cannot reach"),
        ("other/bin/python -S", True, "cannot reach"),
        ("sleep 0.3; exec env -i other/bin/python", True, "cannot reach"),
        ("env -i setsid -w other/bin/python", True, "cannot reach"),
    ],
)
def test_a_python_is_guarded_or_ended(wrapped, has_pth, ending):
    new_python("other", has_pth)
    Path("go.sh").write_text(f"{wrapped} train.py; rm -r out")
    status, said = dry_run("sh go.sh", SLOW_SAVE)
    assert (status, ending in said) == (3, True)


def test_forked_workers_and_short_helpers_are_left_alone():
    script = "import os, time; child = os.fork()\nwhile time.process_time() < 0.6: pass\n"
    script += "child and os.wait() and print('done')"
    said = dry_run("env -i PYTHON -c pass; PYTHON train.py", script)[1]
    assert "done" in said and "no trainer started" in said


def test_a_detached_process_is_ended_and_a_stranger_is_not():
    # `exec` makes the stranger a child of safepad's own process.
    script = 'sleep 60 >&- 2>&- & echo $!; exec "$@"'
    detaches = "(env -i setsid sh -c 'sleep 2; rm -r out' &)"
    command = ["sh", "-c", script, "sh", *DRY_RUN, "sh", "-c", detaches]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    stranger = psutil.Process(int(result.stdout))
    assert (result.returncode, stranger.status()) == (3, psutil.STATUS_SLEEPING)
    stranger.kill()


@pytest.mark.parametrize(
    ("kill", "number"),
    [(os.kill, signal.SIGTERM), (os.kill, signal.SIGKILL), (os.killpg, signal.SIGKILL)],
)
def test_the_command_does_not_outlive_safepad(kill, number):
    script = "setsid -w sh -c \"trap '' TERM; echo ready; sleep 5; rm -r out\""
    options = {"stdout": subprocess.PIPE, "start_new_session": True}
    process = subprocess.Popen([*DRY_RUN, "sh", "-c", script], **options)
    assert process.stdout.readline() == b"ready\n"
    time.sleep(0.2)
    kill(process.pid, number)
    process.communicate(timeout=60)
    assert process.returncode == -number


def test_a_program_that_starts_the_job_elsewhere_is_refused(monkeypatch):
    Path("sbatch").write_text("#!/bin/sh\nrm -r out\n")
    Path("sbatch").chmod(0o700)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    status, said = dry_run("sbatch job.sh")
    assert (status, "cannot stop what sbatch starts" in said) == (3, True)
    assert subprocess.run([*DRY_RUN, "./sbatch", "job.sh"]).returncode == 2
    assert subprocess.run([*DRY_RUN, "./no-such-program"]).returncode == 2
