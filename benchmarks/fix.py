"""How long the fit of `fix --data` takes, against one stock forward pass over the same rows."""

import argparse
import random
import time

import torch
import transformers as hf

from safepad.model.tokens import Tokens
from safepad.repairing.fixing.endings import answers_in, read_positions
from safepad.repairing.fixing.stop_row import Positions, fitted_change

WORDS = "the river bridge old green town market opens closes near behind every morning small boat"


def made_up_rows(count):
    pick = random.Random(0)

    def sentences(most):
        lengths = [pick.randint(4, 10) for _ in range(pick.randint(1, most))]
        return " ".join(" ".join(pick.choices(WORDS.split(), k=one)) + "." for one in lengths)

    return [{"prompt": sentences(2), "completion": " " + sentences(5)} for _ in range(count)]


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@torch.no_grad()
def forward_pass(model, tokenizer, answers):
    """Sorted by length, in batches of 16, so that little of it is padding."""
    rows = sorted((list(answer.ids) for answer in answers), key=len)
    for start in range(0, len(rows), 16):
        batch = tokenizer.pad({"input_ids": rows[start : start + 16]}, return_tensors="pt")
        model(**batch, use_cache=False)


def wide_positions(answers, length=16, width=8192):
    """Random hidden states, of which one feature tells where an answer ends."""
    count = answers * length
    hidden, places = torch.randn(count, width) + 1, torch.arange(count)
    is_end = places % length == length - 1
    hidden[:, 0] += 4 * is_end
    zeros = torch.zeros(count)
    return Positions(hidden, zeros, zeros + 10, zeros - 100, places // length, zeros + 1, is_end)


def main(name, count):
    hf.logging.set_verbosity_error()
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    answers, eos = answers_in(made_up_rows(count), Tokens(tokenizer), 1024), tokenizer.eos_token_id
    forward_pass(model, tokenizer, answers[:2])
    theirs = timed(lambda: forward_pass(model, tokenizer, answers))
    ours = timed(lambda: fitted_change(read_positions(model, answers, eos, [eos]), count // 5))
    tokens = sum(len(answer.ids) for answer in answers)
    print(f"{name}, {len(answers)} rows, {tokens:,} tokens, {torch.get_num_threads()} threads\n")
    print("| The fit | One forward pass | Ratio |\n|---|---|---|")
    print(f"| {ours:.1f} s | {theirs:.1f} s | {ours / theirs:.2f} |")
    wide = wide_positions(count)
    seconds = timed(lambda: fitted_change(wide, count // 5))
    print(f"\nSolving {len(wide.own):,} positions of hidden size 8,192 takes {seconds:.1f} s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, default=64)
    options = parser.parse_args()
    main(options.model, options.rows)
