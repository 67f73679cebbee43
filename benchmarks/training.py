"""What safepad costs and saves in whole training steps."""

import contextlib
import io
import random
import statistics
import tempfile
import time
import warnings

import transformers as hf
from datasets import Dataset

from safepad import SafePadCallback, SafePadCollator

MODEL, WIDTH, STEPS, ROUNDS = "EleutherAI/pythia-70m", 256, 2, 3


class Clock(hf.TrainerCallback):
    def __init__(self):
        self.marks = []

    def on_step_begin(self, *_, **__):
        self.marks.append(time.perf_counter())


def timed_run(tokenizer, rows, collator, callbacks, folder):
    """Seconds from `train()` to step 1, and the median seconds of a step with its log."""
    model, clock = hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"), Clock()
    args = hf.TrainingArguments(
        folder,
        max_steps=STEPS + 2,
        per_device_train_batch_size=4,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = hf.Trainer(
        model, args, collator, rows, processing_class=tokenizer, callbacks=[clock, *callbacks]
    )
    with contextlib.redirect_stdout(io.StringIO()):
        start = time.perf_counter()
        trainer.train()
    steps = [
        after - before for before, after in zip(clock.marks[1:], clock.marks[2:], strict=False)
    ]
    return clock.marks[0] - start, statistics.median(steps)


def steps(folder):
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token, rng = "<|padding|>", random.Random(0)
    texts = ["The sky is blue. " * rng.randint(4, 16) + tokenizer.eos_token for _ in range(10_000)]
    rows = Dataset.from_dict(dict(tokenizer(texts, padding="max_length", max_length=WIDTH)))
    ours = SafePadCollator(tokenizer)
    runs = {
        "DataCollatorForLanguageModeling": (
            hf.DataCollatorForLanguageModeling(tokenizer, mlm=False),
            list,
        ),
        "SafePadCollator": (ours, list),
        "SafePadCollator and SafePadCallback": (ours, lambda: [SafePadCallback()]),
    }
    times = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, (collator, callbacks) in runs.items():
            times[name].append(timed_run(tokenizer, rows, collator, callbacks(), folder))
    print("| Run | Until step 1 | A step | Against the first |\n|---|---|---|---|")
    medians = {
        name: list(map(statistics.median, zip(*pairs, strict=True)))
        for name, pairs in times.items()
    }
    first = medians["DataCollatorForLanguageModeling"][1]
    for name, (start, step) in medians.items():
        print(f"| {name} | {start:.2f} s | {step:.2f} s | {first / step:.2f}× |")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        steps(scratch)
