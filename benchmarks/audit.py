"""The whole audit beside one `Dataset.filter` pass, and the memory of the audit and of `check`."""

import json
import subprocess
import sys
import tempfile
import threading
import time
import timeit
from pathlib import Path

import datasets
import numpy as np
import psutil
import pyarrow as pa
import transformers as hf

from safepad import SafePadCollator, audit
from safepad.cli.app import app

MODEL, EOS, MEAN_LENGTH, ROWS_A_WRITE = "openai-community/gpt2", 50_256, 500, 1000
ROUNDS = 7


def write_rows(path, tokens):
    """Rows of 250 to 750 tokens, with a masked prompt and a supervised EOS."""
    rng = np.random.default_rng(0)
    schema = pa.schema(
        {
            "input_ids": pa.list_(pa.int32()),
            "attention_mask": pa.list_(pa.int8()),
            "labels": pa.list_(pa.int64()),
        }
    )
    with pa.ipc.new_stream(str(path), schema) as writer:
        for _ in range(tokens // MEAN_LENGTH // ROWS_A_WRITE):
            offsets = np.cumsum([0, *rng.integers(250, 751, ROWS_A_WRITE)])
            ids = rng.integers(0, EOS, offsets[-1])
            ids[offsets[1:] - 1] = EOS
            labels = ids.copy()
            labels[offsets[:-1, None] + np.arange(100)] = -100
            lists = [pa.ListArray.from_arrays(offsets, v) for v in (ids, np.ones_like(ids), labels)]
            writer.write_table(pa.table(lists, names=schema.names).cast(schema))


def measured(work):
    """Seconds, and the peak growth in MB of the process's own memory. Mapped files are not that."""
    process, done = psutil.Process(), threading.Event()

    def own():
        memory = process.memory_info()
        return (memory.rss - memory.shared) / 1e6

    def watch():
        while not done.wait(0.01):
            readings.append(own())

    readings = [own()]
    watcher = threading.Thread(target=watch)
    watcher.start()
    start = time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    done.set()
    watcher.join()
    return seconds, max(readings) - readings[0]


def audit_rows(path, peer, split):
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)
    model = hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=32, n_layer=1, n_head=2))
    rows, collator = datasets.Dataset.from_file(path), SafePadCollator(tokenizer)
    if split:
        rows = rows.train_test_split(0.1, seed=0)["train"]

    def whole_audit():
        report = audit(tokenizer=tokenizer, model=model, dataset=rows, collator=collator)
        assert report.ok and not report.skipped and report.coverage[0]["scanned"] == len(rows)

    def one_filter():
        rows.filter(lambda row: any(x != -100 for x in row["labels"]), load_from_cache_file=False)

    _, memory = measured(whole_audit)
    ours, theirs = [], []
    for _ in range(ROUNDS):  # In turns, so that a noisy moment favours neither.
        ours.append(timeit.timeit(whole_audit, number=1))
        theirs += [timeit.timeit(one_filter, number=1)] if peer else []
    seconds = min(ours)
    ratio = f"{min(theirs):.1f} s, **{min(theirs) / seconds:.0f}×**" if peer else ""
    millions = len(rows) * MEAN_LENGTH // 10**6
    work = f"audit, {millions}M tokens{' left by `train_test_split`' * split}"
    print(f"| {work} | {seconds:.2f} s | {memory:.0f} MB | {ratio} |")


def check_file(path):
    arguments = ["check", MODEL, "--data", path, "--json"]
    output, sys.stdout = sys.stdout, sys.stderr
    seconds, memory = measured(lambda: app(arguments, standalone_mode=False))
    size = Path(path).stat().st_size // 10**6
    print(
        f"| `check`, {size} MB of JSON Lines | {seconds:.0f} s | {memory:.0f} MB | |", file=output
    )


def in_fresh_process(*arguments):
    command = [sys.executable, __file__, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    print(result.stdout or result.stderr, end="", flush=True)
    result.check_returncode()


def main():
    print("| Work | Time | Own memory | `Dataset.filter` |\n|---|---|---|---|", flush=True)
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            write_rows(Path(folder, "rows.arrow"), scale * 50_000_000)
            in_fresh_process("audit", Path(folder, "rows.arrow"), *["peer"] * (scale == 1))
            in_fresh_process("audit", Path(folder, "rows.arrow"), "split", *["peer"] * (scale == 1))
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as folder, Path(folder, "rows.jsonl").open("w") as file:
            for number in range(scale * 40_000):
                print(json.dumps({"text": f"Row {number} goes on. " * 25}), file=file)
            file.flush()
            in_fresh_process("check", file.name)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    elif sys.argv[1] == "audit":
        audit_rows(sys.argv[2], peer="peer" in sys.argv, split="split" in sys.argv)
    else:
        check_file(sys.argv[2])
