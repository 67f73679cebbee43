"""The round trip, beside TRL's preparation of the same rows, and on a dataset 50 times as large."""

import random
import statistics
import tempfile
import time
from dataclasses import replace

import datasets
import transformers as hf
import trl

from safepad.chat.drops import sampled_drops
from safepad.chat.round_trip import round_trip
from safepad.read.gather import gather
from safepad.read.ranks import Ranks
from safepad.read.trainer import run_of_trainer
from safepad.report.exceptions import Guard

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, LARGER, REPEATS = 512, 50, 3
WORDS = (hf.Trainer.__doc__ or "").split()


def conversations(turns):
    draw = random.Random(0)

    def turn(role, words):
        return {"role": role, "content": " ".join(draw.choices(WORDS, k=words))}

    chats = [
        [one for _ in range(turns) for one in (turn("user", 20), turn("assistant", 50))]
        for _ in range(ROWS)
    ]
    return datasets.Dataset.from_dict({"messages": chats})


def timed(work):
    times = []
    for _ in range(REPEATS):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return statistics.median(times)


def checking_time(trainer):
    """Both halves: the round trip of the collated rows, and the tracers through their sources."""
    split = gather(run_of_trainer(trainer), Ranks(), Guard()).splits[0]
    trip = round_trip(split)
    assert len(trip.chats) == trip.rows >= ROWS and not trip.breaches
    # A split keeps its round trip, so each repeat gets a new one.
    return timed(lambda: (round_trip(replace(split)), sampled_drops(split))), trip.rows


def compare(name, turns, keeps_source, folder):
    tokenizer, rows = hf.AutoTokenizer.from_pretrained(MODEL), conversations(turns)
    sizes = {"hidden_size": 18, "head_dim": 2, "intermediate_size": 8, "num_hidden_layers": 1}
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(MODEL, **sizes))
    settings = trl.SFTConfig(folder, use_cpu=True, bf16=False, report_to=[], max_length=2048)
    trainer = trl.SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer)
    theirs = timed(
        lambda: trainer._prepare_dataset(rows, tokenizer, settings, False, None, "train")
    )
    if not keeps_source:
        trainer.train_dataset = trainer.train_dataset.remove_columns("messages")
    ours, _ = checking_time(trainer)
    trainer.train_dataset = datasets.concatenate_datasets([trainer.train_dataset] * LARGER)
    larger, read = checking_time(trainer)
    print(
        f"| {name} | {ours:.2f} s | {theirs:.2f} s | **{ours / theirs:.2f}×** "
        f"| {larger:.2f} s for {read} rows |",
        flush=True,
    )


if __name__ == "__main__":
    datasets.disable_progress_bars()
    datasets.disable_caching()
    print(
        f"| {ROWS} rows | Round trip | TRL prepares them | Time against it | {LARGER}× the rows |"
    )
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        compare("one answer, beside its conversation", 1, True, scratch)
        compare("four answers, beside their conversation", 4, True, scratch)
        compare("four answers, token ids alone", 4, False, scratch)
