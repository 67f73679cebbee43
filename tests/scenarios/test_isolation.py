"""Whatever a dataset or a collator does while it is sampled, the run cannot tell."""

import multiprocessing
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
import transformers as hf

import kit
import safepad
from kit import faults, finding
from safepad.read import budget, child, detaching

forks = pytest.mark.skipif(not child.CAN_FORK, reason="this platform does not fork")
HEALTHY = "32 rows checked, all end on a supervised '</s>'; padding is masked."


class Rows(torch.utils.data.Dataset):
    """Calls `on_read` with each index that is read."""

    def __init__(self, rows, on_read):
        self.rows, self.on_read = rows, on_read

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.on_read(index)
        return self.rows[index]


@pytest.fixture
def audit_with(tokenizer, model):
    """Audits healthy rows with a side effect, and checks that no process is left over."""
    before = psutil.Process().children()
    yield lambda on_read: kit.audit(tokenizer, model, Rows(kit.ended(tokenizer), on_read))
    assert psutil.Process().children() == before


def says(report, words):
    return any(words in entry for entry in report.skipped)


@forks
def test_an_open_file_is_read_from_its_offset_and_keeps_it(audit_with, tmp_path):
    (tmp_path / "rows").write_bytes(b"head" + b"." * 99)
    with (tmp_path / "rows").open("rb", buffering=0) as file:
        file.read(4)
        assert audit_with(lambda _: {b".": 1}[file.read(1)]).summary == HEALTHY
        assert file.tell() == 4


@forks
def test_nothing_reaches_an_open_log_or_the_terminal(audit_with, tmp_path, capfd):
    def noisy(_):
        print("reading", file=log, flush=True)
        print("reading")
        os.write(2, b"reading")

    with (tmp_path / "log").open("w") as log:
        log.write("still in the buffer")
        assert audit_with(noisy).summary == HEALTHY
    assert (tmp_path / "log").read_text() == "still in the buffer"
    assert capfd.readouterr() == ("", "")


@forks
def test_shared_memory_is_not_shared_with_the_audit(audit_with, tmp_path):
    value, tensor = multiprocessing.Value("i", 7), torch.zeros(1).share_memory_()
    mapped = np.memmap(tmp_path / "counts", np.int64, "w+", shape=1)

    def count(_):
        with value.get_lock():
            assert value.value >= 7
            value.value += 1
        tensor.add_(1)
        mapped[0] += 1

    assert audit_with(count).summary == HEALTHY
    assert (value.value, tensor.item(), mapped[0]) == (7, 0, 0)


@forks
def test_a_write_to_a_large_shared_cache_ends_the_sample(audit_with, tmp_path):
    cache = np.memmap(tmp_path / "cache", np.int8, "w+", shape=2**25)
    report = audit_with(lambda index: cache.put(index, 1))
    assert (report.complete, report.findings, cache[:32].any()) == (False, [], False)


@pytest.mark.skipif(not (child.CAN_FORK and detaching.landlock_version()), reason="no Landlock")
@pytest.mark.parametrize("save", [torch.save, lambda row, path: np.save(path, row)])
def test_a_cache_on_disk_is_not_filled_and_that_is_no_fault(audit_with, tmp_path, save):
    report = audit_with(lambda row: row == 7 and save(torch.rand(2), tmp_path / "7"))
    assert (list(tmp_path.iterdir()), report.findings) == ([], [])
    assert says(report, "outside the run's process")


@forks
def test_temporary_files_can_be_made_and_are_removed(audit_with, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert audit_with(lambda _: os.write(tempfile.mkstemp()[0], b"sound")).summary == HEALTHY
    assert not list(tmp_path.glob("safepad-*"))


@forks
def test_a_connection_is_not_used_and_that_is_no_fault(audit_with):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(b"." * 32)
        report = audit_with(lambda _: ours.recv(1))
        assert len(ours.recv(99)) == 32
    assert (report.complete, report.findings) == (False, [])
    assert says(report, "outside the run's process")


@forks
def test_an_open_database_can_be_read_but_not_written(audit_with, tmp_path):
    database = sqlite3.connect(tmp_path / "rows.db", isolation_level=None)
    database.execute("create table reads (row)")
    assert audit_with(lambda _: database.execute("select * from reads")).summary == HEALTHY
    report = audit_with(lambda row: database.execute("insert into reads values (?)", [row]))
    assert (report.complete, report.findings) == (False, [])
    assert database.execute("select * from reads").fetchall() == []
    database.close()


@forks
def test_threads_of_torch_and_of_the_tokenizer_do_not_hang_it(audit_with, tokenizer, monkeypatch):
    def in_parallel(_):
        tokenizer(kit.TEXTS)
        torch.ones(2**17).exp().sum()

    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    torch.set_num_threads(2)
    try:
        in_parallel(0)
        assert audit_with(in_parallel).summary == HEALTHY
        assert (torch.get_num_threads(), os.environ["TOKENIZERS_PARALLELISM"]) == (2, "true")
    finally:
        torch.set_num_threads(1)


@forks
def test_a_dataset_that_hangs_is_given_up_with_what_it_started(audit_with, monkeypatch):
    def hang(_):
        subprocess.Popen(decoder)
        threading.Event().wait()

    decoder = ["sleep", f"60.{os.getpid()}"]
    monkeypatch.setattr(child, "TIME_LIMIT_SECONDS", 3)
    report = audit_with(hang)
    assert not report.complete and says(report, "did not finish within 3 seconds")
    left = [one for one in psutil.process_iter(["cmdline"]) if one.info["cmdline"] == decoder]
    _, alive = psutil.wait_procs(left, timeout=1)
    assert all(one.status() == psutil.STATUS_ZOMBIE for one in alive)


@forks
@pytest.mark.parametrize("end", [sys.exit, os.abort])
def test_a_row_that_ends_the_process_costs_only_the_rest_of_the_sample(audit_with, end):
    reads = []
    report = audit_with(lambda index: reads.append(index) or (len(reads) > 16 and end()))
    assert report.complete and report.summary.startswith("16 of 32 rows checked")
    assert says(report, "the rest of the train sample")


@forks
def test_ctrl_c_reaches_the_user_and_ends_the_child(audit_with):
    # A shell starts a job in the background with this signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            audit_with(lambda _: (os.kill(os.getppid(), signal.SIGINT), time.sleep(60)))
    finally:
        signal.signal(signal.SIGINT, before)


@forks
def test_an_exception_that_cannot_be_pickled_is_reported(audit_with):
    class BadClip(Exception):
        def __init__(self, index, lock):
            super().__init__(f"clip {index} is corrupt")
            self.lock = lock

    def read(index):
        if index == 7:
            raise BadClip(index, threading.Lock())

    message = finding(audit_with(read), "rows-unreadable").message
    assert "row 7 raises BadClip: clip 7 is corrupt" in message


@forks
def test_a_slow_dataset_gives_a_smaller_sample(audit_with, monkeypatch):
    monkeypatch.setattr(budget, "SECONDS", 0.2)
    report = audit_with(lambda _: time.sleep(0.1))
    assert report.complete and 1 <= report.coverage[0]["sampled"] <= 4


def test_few_large_rows_are_read(tokenizer, model):
    collate = safepad.SafePadCollator(tokenizer)
    rows = [{**row, "pixels": np.zeros(200_000, np.int8)} for row in kit.ended(tokenizer) * 4]
    loader = torch.utils.data.DataLoader(
        rows, 64, collate_fn=lambda rows: collate([{"input_ids": r["input_ids"]} for r in rows])
    )
    report = safepad.audit(tokenizer=tokenizer, model=model, dataset=loader)
    assert report.summary.startswith("16 of 128 rows checked")


def stopped_run(tokenizer, rows, collator):
    """The report of a run whose collator masks the stop token."""
    model, callbacks = kit.make_model(tokenizer), [safepad.SafePadCallback()]
    with pytest.raises(safepad.SafePadError, match="stop-masked") as caught:
        kit.make_trainer(tokenizer, model, rows, collator, callbacks=callbacks).train()
    return caught.value.report


def test_rows_that_only_the_run_can_read_are_read_live():
    tokenizer, run = kit.make_tokenizer(pad_token="</s>"), os.getpid()

    def needs_the_gpu(_):
        if os.getpid() != run:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")

    rows = Rows(kit.ended(tokenizer), needs_the_gpu)
    report = stopped_run(tokenizer, rows, kit.lm_collator(tokenizer))
    assert report.complete and report.summary == "the first 4 rows checked."


def test_rows_that_cannot_share_a_batch_are_a_fault(tokenizer, model):
    def stack(rows):
        return {"input_ids": torch.stack([torch.tensor(row["input_ids"]) for row in rows])}

    report = kit.audit(tokenizer, model, kit.ended(tokenizer), stack)
    assert "RuntimeError: stack expects" in finding(report, "rows-unreadable").message


@forks
def test_one_row_that_torch_refuses_is_a_fault(audit_with):
    report = audit_with(lambda index: torch.tensor([None if index == 7 else 1]))
    assert finding(report, "rows-unreadable").rows == [7]


def test_rows_that_wait_for_set_epoch_are_read_live():
    class Curriculum(Rows):
        def set_epoch(self, epoch):
            self.on_read = lambda _: None

    tokenizer = kit.make_tokenizer(pad_token="</s>")
    rows = Curriculum(kit.ended(tokenizer), on_read=None)
    assert faults(stopped_run(tokenizer, rows, kit.lm_collator(tokenizer))) == {
        "stop-masked": "error"
    }


@forks
def test_some_rows_that_need_a_thread_of_the_run_are_no_fault(audit_with):
    def fetch(index):
        try:
            return index != 7 or pool.submit(int).result(timeout=0.01)
        except Exception as error:
            raise ValueError("the store did not answer") from error

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        report = audit_with(fetch)
    assert report.findings == [] and says(report, "outside the run's process")


@forks
def test_a_signal_during_the_fork_runs_no_handler_in_the_child(audit_with, monkeypatch, tmp_path):
    def fork_and_signal(fork=os.fork):
        if (pid := fork()) == 0:
            signal.raise_signal(signal.SIGUSR1)
        return pid

    monkeypatch.setattr(os, "fork", fork_and_signal)
    before = signal.signal(signal.SIGUSR1, lambda *_: (tmp_path / "checkpoint").touch())
    try:
        assert not audit_with(lambda _: None).complete
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert not (tmp_path / "checkpoint").exists()
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, ())


@pytest.fixture
def no_fork(monkeypatch):
    """As on macOS and Windows."""
    monkeypatch.setattr(child, "CAN_FORK", False)


class Counting:
    """A collator of the user's own, which counts its calls and edits its rows."""

    def __init__(self, tokenizer):
        self.inner, self.calls = kit.lm_collator(tokenizer), 0

    def __call__(self, rows):
        self.calls += 1
        for row in rows:
            row.pop("attention_mask", None)
        return self.inner(rows)


@pytest.mark.usefixtures("no_fork")
def test_with_no_fork_the_callback_runs_none_of_the_users_code_ahead():
    tokenizer, reads = kit.make_tokenizer(pad_token="</s>"), []
    rows, stock, own = kit.ended(tokenizer), kit.lm_collator(tokenizer), Counting(tokenizer)
    assert stopped_run(tokenizer, rows, stock).summary == "32 rows checked."
    assert stopped_run(tokenizer, rows, own).summary == "the first 4 rows checked."
    assert stopped_run(tokenizer, Rows(rows, reads.append), stock).summary.startswith("the first")
    assert (own.calls, len(reads)) == (2, 8)  # accelerate fetches one batch ahead.


@pytest.mark.usefixtures("no_fork")
def test_with_no_fork_audit_uses_copies_or_says_that_it_cannot():
    tokenizer, reads = kit.make_tokenizer(pad_token="</s>"), []
    rows, own, model = tuple(kit.ended(tokenizer)), Counting(tokenizer), kit.make_model(tokenizer)
    assert faults(kit.audit(tokenizer, model, rows, own)) == {"stop-masked": "error"}
    assert (own.calls, rows) == (0, tuple(kit.ended(tokenizer)))
    report = kit.audit(tokenizer, model, Rows(rows, reads.append), own)
    assert (report.complete, reads) == (False, []) and says(report, "pass a list of rows")


@pytest.mark.usefixtures("no_fork")
def test_with_no_fork_a_seeded_collator_draws_as_if_unread(tokenizer):
    tokenizer.mask_token = "<unk>"
    used, fresh = (hf.DataCollatorForLanguageModeling(tokenizer, seed=3) for _ in range(2))
    assert safepad.audit(dataset=kit.ended(tokenizer), collator=used).complete
    assert torch.equal(used(kit.ended(tokenizer)).labels, fresh(kit.ended(tokenizer)).labels)
