"""The whole audit, beside one `Dataset.filter` pass and beside reading 64 rows of speech."""

import contextlib
import functools
import itertools
import os
import statistics
import tempfile
import threading
import time
from pathlib import Path

import datasets
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import torch
import transformers as hf

from safepad import SafePadCollator, audit

TEXT_MODEL, SPEECH_MODEL = "openai-community/gpt2", "openai/whisper-tiny"
TOKENS, MEAN_LENGTH, EOS, ROWS_A_WRITE = 50_000_000, 500, 50_256, 1000
CLIPS, MELS, FRAMES, SPEECH_BATCH = 256, 80, 3000, 16
AUDITS_EACH_SIDE = 3
#: For a table on disk the peer reads this share of the rows, to keep the benchmark short.
ON_DISK = 0.1


def text_rows(path):
    """Rows of 250 to 750 tokens, with a masked prompt and a supervised EOS."""
    rng = np.random.default_rng(0)
    kinds = {"input_ids": pa.int32(), "attention_mask": pa.int8(), "labels": pa.int64()}
    schema = pa.schema({name: pa.list_(kind) for name, kind in kinds.items()})
    with pa.ipc.new_stream(str(path), schema) as writer:
        for _ in range(TOKENS // MEAN_LENGTH // ROWS_A_WRITE):
            offsets = np.cumsum([0, *rng.integers(250, 751, ROWS_A_WRITE)])
            ids = rng.integers(0, EOS, offsets[-1])
            ids[offsets[1:] - 1] = EOS
            labels = ids.copy()
            labels[offsets[:-1, None] + np.arange(100)] = -100
            lists = [pa.ListArray.from_arrays(offsets, v) for v in (ids, np.ones_like(ids), labels)]
            writer.write_table(pa.table(lists, names=schema.names).cast(schema))
    return datasets.Dataset.from_file(str(path))


def speech_rows(tokenizer):
    """Log-mel features and labels, stored as `Dataset.map` stores them. Rows repeat after CLIPS."""
    rng = np.random.default_rng(0)
    features = pa.array(rng.random(CLIPS * MELS * FRAMES, np.float32))
    for width in (FRAMES, MELS):
        features = pa.ListArray.from_arrays(np.arange(0, len(features) + 1, width), features)
    labels = tokenizer(["The sky is blue. " * (1 + clip % 7) for clip in range(CLIPS)]).input_ids
    table = pa.table({"input_features": features, "labels": labels})
    return datasets.Dataset(pa.concat_tables([table] * 8), fingerprint="speech")


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def megabytes(work):
    """The peak growth of this process and of its child, without mapped files."""
    process, done, readings = psutil.Process(), threading.Event(), [0]

    def own(one):
        memory = one.memory_info()
        return memory.rss - memory.shared

    def watch():
        while not done.wait(0.02):
            # A child starts with its parent's memory, so the larger of the two is the total.
            with contextlib.suppress(psutil.Error):
                readings.append(max(map(own, [process, *process.children()])) - before)

    before, watcher = own(process), threading.Thread(target=watch)
    watcher.start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return max(readings) / 1e6


def compare(name, peer_name, peer, parts, peers_share=1):
    """`peer` does only `peers_share` of the work, and its time is scaled up."""

    def whole_audit():
        report = audit(**parts)
        assert report.ok and report.complete, report
        assert report.coverage[0]["scanned"] == report.coverage[0]["rows"], report.coverage

    memory = megabytes(whole_audit)
    # The audits come before and after the peer, so that a noisy moment favours neither.
    audits = [whole_audit] * AUDITS_EACH_SIDE
    times = [seconds(work) for work in (*audits, peer, *audits)]
    theirs = times.pop(AUDITS_EACH_SIDE) / peers_share
    ours = statistics.median(times)
    print(
        f"| {name} | {ours:.2f} s | {memory:.0f} MB | {peer_name} | {theirs:.1f} s "
        f"| **{theirs / ours:.1f}×** |",
        flush=True,
    )


def has_a_label(row):
    return any(label != -100 for label in row["labels"])


def text(folder):
    tokenizer = hf.AutoTokenizer.from_pretrained(TEXT_MODEL)
    model = hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=32, n_layer=1, n_head=2))
    parts = {"tokenizer": tokenizer, "model": model, "collator": SafePadCollator(tokenizer)}
    stored = text_rows(Path(folder, "rows.arrow"))
    short = stored.with_format("arrow").filter(
        lambda rows: pc.less(pc.list_value_length(rows["input_ids"]), 650), batched=True
    )
    with pa.OSFile(stored.cache_files[0]["filename"]) as file:
        held = datasets.Dataset(pa.ipc.open_stream(file).read_all(), fingerprint="in memory")
    os.sync()  # So that writing these files cannot overlap with the timing.
    for name, rows, share in [
        ("in memory", held, 1),
        ("in memory, after `train_test_split`", held.train_test_split(0.1, seed=0)["train"], 1),
        ("on disk", stored, ON_DISK),
        ("on disk, after `shuffle`", stored.shuffle(seed=0), ON_DISK),
        ("on disk, after `filter`", short.with_format(None), ON_DISK),
    ]:
        some = rows.select(range(int(len(rows) * share)))
        peer = functools.partial(some.filter, has_a_label, keep_in_memory=True)
        given = {**parts, "dataset": rows}
        compare(f"{len(rows):,} rows {name}", "`Dataset.filter`", peer, given, share)


def speech():
    processor = hf.AutoProcessor.from_pretrained(SPEECH_MODEL)
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    sizes = {f"{side}_{name}": sizes[name] for side in ("encoder", "decoder") for name in sizes}
    config = hf.AutoConfig.from_pretrained(SPEECH_MODEL, d_model=8, **sizes)

    def collator(rows):
        features = [{"input_features": row["input_features"]} for row in rows]
        batch = processor.feature_extractor.pad(features, return_tensors="pt")
        targets = [{"input_ids": row["labels"]} for row in rows]
        padded = processor.tokenizer.pad(targets, return_tensors="pt")
        batch["labels"] = padded.input_ids.masked_fill(padded.attention_mask == 0, -100)[:, 1:]
        return batch

    rows = speech_rows(processor.tokenizer)
    loader = torch.utils.data.DataLoader(rows, SPEECH_BATCH, shuffle=True, collate_fn=collator)
    compare(
        f"{len(rows):,} Whisper rows",
        "loading 64 rows",
        lambda: list(itertools.islice(loader, 64 // SPEECH_BATCH)),
        {
            "tokenizer": processor,
            "model": hf.WhisperForConditionalGeneration(config),
            "dataset": loader,
        },
    )


if __name__ == "__main__":
    datasets.disable_progress_bars()
    datasets.disable_caching()
    print("| Audit of | Time | Own memory | Peer | Its time | Speed against it |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        text(scratch)
    speech()
