"""How long `verify` takes, against generating its samples one by one with stock `generate`."""

import argparse
import statistics
import time
from functools import partial

import torch
import transformers as hf

import safepad

#: The peer is slow, so it writes every fourth sample, and its time is multiplied by four.
PEER_STEP = 4
CASES = {
    "No arguments": {},
    "A long answer, cut at 24 tokens": {"prompts": "Tell me a long story.", "max_new_tokens": 24},
}


def one_by_one(model, tokenizer, samples):
    """The same prompts and sampling settings, and for each exactly as many tokens."""
    for sample in samples:
        prompt = tokenizer(sample["prompt"], add_special_tokens=False, return_tensors="pt")
        length = {"min_new_tokens": sample["tokens"], "max_new_tokens": sample["tokens"]}
        model.generate(
            **prompt.to(model.device), do_sample=True, temperature=0.7, top_k=50, **length
        )


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def main(name):
    hf.logging.set_verbosity_error()
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    safepad.verify(model, tokenizer, samples=1, max_new_tokens=2)  # The first call imports modules.
    print(f"{name}, on {torch.get_num_threads()} threads\n")
    print("| 16 samples | Stopped | Tokens | `verify` | One by one | Ratio |")
    print("|---|---|---|---|---|---|")
    for title, options in CASES.items():
        # One run comes before the peer and one after, so that a noisy moment favours neither.
        verify = partial(safepad.verify, model, tokenizer, **options)
        first, report = timed(verify)
        some, _ = timed(partial(one_by_one, model, tokenizer, report.samples[::PEER_STEP]))
        ours, theirs = statistics.fmean([first, timed(verify)[0]]), some * PEER_STEP
        tokens = sum(sample["tokens"] for sample in report.samples)
        times = f"{ours:.1f} s | {theirs:.1f} s | {theirs / ours:.1f}×"
        print(f"| {title} | {report.measures['stop_rate']:.0%} | {tokens} | {times} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    main(parser.parse_args().model)
