"""SafePadCollator beside the stock collators, on the same batches in one run."""

import contextlib
import io
import random
import statistics
import tempfile
import time
import warnings

import numpy as np
import transformers as hf
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling as TRLCollator

from safepad import SafePadCollator, repair

SHAPES = [(8, 128), (32, 512), (16, 4096), (256, 64)]
ROUNDS, BATCHES = 15, 8


def make_rows(rng, count, longest, kind):
    rows = []
    for _ in range(count):
        length = rng.randint(longest // 2, longest)
        ids = [rng.randrange(1000, 50_000) for _ in range(length - 1)] + [50_256]
        row = {"input_ids": ids, "attention_mask": [1] * length}
        if kind in ("own labels", "NumPy rows"):
            row["labels"] = [-100] * (length // 4) + ids[length // 4 :]
        elif kind == "seq2seq":
            row["labels"] = ids[length // 2 :]
        elif kind == "classification":
            row["label"] = rng.randrange(2)
        if kind == "NumPy rows":
            row = {name: np.array(values) for name, values in row.items()}
        rows.append(row)
    return rows


def contenders(tokenizer, kind):
    """Each stock collator that serves such rows, with what it needs added to a row."""
    if kind == "classification":
        return {"WithPadding": (hf.DataCollatorWithPadding(tokenizer), dict)}
    stock = {"Seq2Seq": (hf.DataCollatorForSeq2Seq(tokenizer), with_labels)}
    if kind != "seq2seq":
        stock["TRL"] = (TRLCollator(tokenizer.pad_token_id), with_labels)
    if kind == "ids":
        stock["LM"] = (hf.DataCollatorForLanguageModeling(tokenizer, mlm=False), dict)
    return stock


def with_labels(row):
    return {"labels": row["input_ids"], **row}


def best_times(entrants, batches):
    """Rounds alternate among the entrants, so that a noisy moment favours none."""
    given = {
        name: [[prepare(row) for row in batch] for batch in batches]
        for name, (_, prepare) in entrants.items()
    }
    best = dict.fromkeys(entrants, float("inf"))
    for _ in range(ROUNDS):
        for name, (collator, _) in entrants.items():
            start = time.perf_counter()
            for batch in given[name]:
                collator(batch)
            best[name] = min(best[name], (time.perf_counter() - start) / len(batches))
    return best


def repaired_beside_stock(tokenizer, tokens=20_000):
    """One packed row of short documents, whose stop tokens the stock collator masks by id."""
    rows = make_rows(random.Random(0), 16, 20, "ids")
    packed = [token for row in rows for token in row["input_ids"]] * tokens
    stock = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    model = hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=8, n_layer=1, n_head=1))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        arguments = hf.TrainingArguments(folder, use_cpu=True, report_to=[])
        trainer = hf.Trainer(model, arguments, stock, rows, processing_class=tokenizer)
        assert repair(trainer)
    entrants = {"repaired": (trainer.data_collator, dict), "stock": (stock, dict)}
    times = best_times(entrants, [[{"input_ids": packed[:tokens]}]])
    ratio = times["repaired"] / times["stock"]
    return f"On {tokens:,} packed tokens, a repaired collator takes {ratio:.1f}× the stock time."


def main():
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    tokenizer = hf.AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.pad_token = tokenizer.eos_token
    print("| Rows | " + " | ".join(f"{n}×{length}" for n, length in SHAPES) + " | Geometric mean |")
    print("|---" * (len(SHAPES) + 2) + "|")
    for kind in ("ids", "own labels", "NumPy rows", "classification", "seq2seq"):
        rng, ratios, cells = random.Random(0), [], []
        for count, longest in SHAPES:
            batches = [make_rows(rng, count, longest, kind) for _ in range(BATCHES)]
            ours = SafePadCollator(tokenizer, task=kind if kind == "seq2seq" else None)
            times = best_times({"ours": (ours, dict), **contenders(tokenizer, kind)}, batches)
            own_time = times.pop("ours")
            fastest = min(times, key=times.get)
            ratios.append(times[fastest] / own_time)
            cells.append(f"{ratios[-1]:.1f}× {fastest} ({own_time * 1e6:,.0f} µs)")
        print(f"| {kind} | {' | '.join(cells)} | **{statistics.geometric_mean(ratios):.1f}×** |")
    print(f"\n{repaired_beside_stock(tokenizer)}")


if __name__ == "__main__":
    main()
