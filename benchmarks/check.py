"""`safepad check --data` against TRL's own preparation of the same file.

Each measurement has a process of its own, forked once the libraries are imported. The peer loads
the file with `load_dataset` and builds an `SFTTrainer` on a one-layer model, as a script would.
Memory is the peak of anonymous memory in the largest of its processes, above that at the start.
The pages of mapped Arrow files are left out, since the kernel drops them when it needs to.
"""

import io
import json
import multiprocessing
import os
import sys
import tempfile
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path

import datasets
import psutil
import transformers as hf
from trl import SFTConfig, SFTTrainer

import safepad.api.checking  # noqa: F401  The import is not what is measured.
from safepad.cli.app import app

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = int(sys.argv[1]) if len(sys.argv) > 1 else 2500
CORES = len(os.sched_getaffinity(0))


def text_row(number):
    return {"text": f"Row {number} goes on. " * 45}


def chat_row(number):
    turns = [("user", f"What is in row {number}?"), ("assistant", text_row(number)["text"])]
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def long_row(number):
    return {"text": f"Row {number:3} goes on. " * 35_000}


def by_check(model, path):
    with redirect_stdout(io.StringIO()) as out:
        app(["check", model, "--data", path, "--json"], standalone_mode=False)
    assert json.loads(out.getvalue())["complete"]


def by_trl(model, path, processes=None):
    with tempfile.TemporaryDirectory() as cache:
        rows = datasets.load_dataset("json", data_files=path, split="train", cache_dir=cache)
        args = SFTConfig(cache, use_cpu=True, bf16=False, report_to=[], dataset_num_proc=processes)
        SFTTrainer(model, args, train_dataset=rows)


def own_memory(process):
    sizes = []
    for one in (process, *process.children(recursive=True)):
        with suppress(OSError, IndexError):
            status = Path(f"/proc/{one.pid}/status").read_text()
            sizes.append(int(status.split("RssAnon:")[1].split()[0]))
    return max(sizes) / 1000


def measured(work, *arguments):
    """Seconds, the cores that were busy, and megabytes."""
    child = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    me, before, start = psutil.Process(), os.times(), time.perf_counter()
    readings = [own_memory(me)]
    child.start()
    while child.is_alive():
        readings.append(own_memory(me))
        child.join(0.25)
    seconds, after = time.perf_counter() - start, os.times()
    assert child.exitcode == 0
    busy = sum(after[2:4]) - sum(before[2:4])
    return seconds, busy / seconds, max(readings) - readings[0]


def save_model(folder):
    tokenizer = hf.AutoTokenizer.from_pretrained(TOKENIZER)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    hf.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def main(folder):
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    datasets.disable_progress_bars()
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    model = f"{folder}/model"
    save_model(model)
    print(f"| File | `check` | Busy cores | Own memory | TRL | TRL, `dataset_num_proc={CORES}` |")
    print("|---|---|---|---|---|---|")
    # On a small file, starting processes only slows the peer.
    for name, row, count, processes in (
        ("rows of text", text_row, ROWS, [None]),
        ("conversations", chat_row, ROWS, [None]),
        ("rows of text", text_row, 10 * ROWS, [None, CORES]),
        ("rows of 0.6 MB", long_row, 3, []),
    ):
        path = Path(folder, "rows.jsonl")
        with path.open("w") as file:
            file.writelines(json.dumps(row(number)) + "\n" for number in range(count))
        seconds, cores, memory = measured(by_check, model, str(path))
        peers = [measured(by_trl, model, str(path), n)[0] for n in processes]
        cells = [f"{peer:.1f} s, ratio **{seconds / peer:.2f}**" for peer in peers]
        cells += [""] * (2 - len(cells))
        print(
            f"| {count:,} {name} | {seconds:.1f} s | {cores:.1f} of {CORES} | {memory:.0f} MB | "
            f"{' | '.join(cells)} |",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
