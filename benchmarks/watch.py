"""What `watch` adds to a plain training step, the largest tensor that it makes, and the weights.

Whole steps differ by more than 1% from run to run. So the time is taken inside safepad's hooks,
and set against the rest of the same steps. The metrics are asked for at every step. Later steps
are scored once in 2,048 tokens, so their figure is the mean over that many.
"""

import contextlib
import functools
import io
import time

import torch
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode

import safepad
from safepad.live import loops, steps, tap, watcher

MODEL, BATCH, LENGTH, TOKENS = "EleutherAI/pythia-70m", 2, 128, 2048
HOOKS = {
    tap.Tap: ("_enter", "_leave", "_embed", "_start", "_finish", "_receive"),
    loops.Watch: ("_before_step", "_after_step"),
}


class Meter(TorchDispatchMode):
    seconds, largest, sees_tensors = 0.0, 0, False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not operation.is_view:
            self.largest = max(self.largest, result.numel())
        return result

    def around(self, hook):
        @functools.wraps(hook)
        def metered(*args):
            start = time.perf_counter()
            with self if self.sees_tensors else contextlib.nullcontext():
                hook(*args)
            self.seconds += time.perf_counter() - start

        return metered


def train(tokenizer, meter=None):
    """The model, and for each phase the seconds of a step and of safepad's part in it."""
    model = hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32").train()
    optimizer, times = torch.optim.AdamW(model.parameters(), 1e-5), {}
    text = tokenizer("The old boat by the door is a pale and dusty yellow. " * 32).input_ids
    ids = torch.tensor([[*text[: LENGTH - 1], tokenizer.eos_token_id]] * BATCH)
    watch = meter and safepad.watch(model, tokenizer)

    def run(count, name=None):
        start, before = time.perf_counter(), meter.seconds if meter else 0
        for _ in range(count):
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if watch:
                meter.around(watch.metrics)()
        if meter and name:
            whole, ours = time.perf_counter() - start, meter.seconds - before
            times[name] = whole / count, ours / count

    run(1, "The first step")
    if meter:
        meter.sees_tensors = True
    run(1)
    if meter:
        meter.sees_tensors = False
    run(1, "Another of the first steps")
    run(TOKENS // (BATCH * LENGTH), "A later step")
    return model, times


if __name__ == "__main__":
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    watcher.LIVE_BATCHES = steps.LIVE_BATCHES = 3  # In place of 32, to reach later steps sooner.
    meter, tokenizer = Meter(), hf.AutoTokenizer.from_pretrained(MODEL)
    for owner, names in HOOKS.items():
        for name in names:
            setattr(owner, name, meter.around(getattr(owner, name)))
    with contextlib.redirect_stdout(io.StringIO()):
        watched, times = train(tokenizer, meter)
    plain, _ = train(tokenizer)
    print("| Step | Without safepad | safepad | Share |\n|---|---|---|---|")
    for name, (whole, ours) in times.items():
        rest = whole - ours
        print(f"| {name} | {rest:.2f} s | {ours * 1000:.0f} ms | {ours / rest:.2%} |")
    logits = BATCH * LENGTH * watched.config.vocab_size
    print(f"\nThe largest tensor is {meter.largest / logits:.1%} of batch × length × vocabulary.")
    same = all(map(torch.equal, watched.parameters(), plain.parameters()))
    print(f"The weights are {'bit-identical' if same else 'DIFFERENT'}.")
