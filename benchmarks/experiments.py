"""What all the experiments on the model cost, in training steps of the same run.

They are run as the callback runs them: for a sampled batch, and then for the first real call.
Memory is the peak of what torch allocates beyond the weights and the optimizer's state. The model
is a Llama that reads bytes. The experiments skip the output layer, so a small one is the
worst case for them.
"""

import itertools
import statistics
import time
import warnings
from dataclasses import replace

import peft
import torch
import transformers as hf

from safepad import SafePadCollator
from safepad.checks.judge import judge_run
from safepad.read.gather import gather
from safepad.read.ranks import Ranks
from safepad.read.trainer import read_run
from safepad.report.exceptions import Guard

ROUNDS = 7
SIZES = {
    "hidden_size": 384,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
}
CODES = {"attention-leak", "padding-leaks", "pooling-pad-mismatch", "generation-mismatch"}
CODES.add("attention-mismatch")
#: The rows of a batch, their layout, whether only an adapter is trained, and the precision.
RUNS = {
    "8 rows": (8, "right", False, torch.float32),
    "2 rows padded left, LoRA": (2, "left", True, torch.float32),
    "2 rows padded left, LoRA, bfloat16": (2, "left", True, torch.bfloat16),
    "2 rows packed into one, LoRA": (2, "packed", True, torch.float32),
}


def seconds(work):
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def peak_bytes(work):
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [one for one in profile.profiler.kineto_results.events() if one.name() == "[memory]"]
    sizes = [one.nbytes() for one in sorted(events, key=lambda one: one.start_ns())]
    return max(itertools.accumulate(sizes))


def measure(size, layout, uses_lora, dtype):
    tokenizer = hf.ByT5Tokenizer()
    config = hf.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **SIZES)
    model = hf.LlamaForCausalLM(config).to(dtype).train()
    model.config.use_cache = False
    model.generation_config.suppress_tokens = [tokenizer.pad_token_id]  # A rule to rehearse.
    if uses_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    texts = [f"The boat by door {n} is a pale yellow. " * (3 + n % 3) for n in range(32)]
    rows = [dict(tokenizer(text)) for text in texts]
    collator = hf.DataCollatorWithFlattening()
    if layout != "packed":
        collator = SafePadCollator(tokenizer, padding_side=layout)
    loader = torch.utils.data.DataLoader(rows, size, collate_fn=collator)
    run = read_run(None, tokenizer=tokenizer, model=model, dataset=loader, collator=None)
    evidence, batch = gather(run, Ranks(), Guard()), dict(next(iter(loader)))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def step():
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def experiments():
        sampled, guard = replace(evidence, experiments={}), Guard()
        for one in (sampled, replace(sampled, call=batch)):
            assert judge_run(one, guard, only_codes=CODES) == ([], []) and not guard.skipped

    step(), experiments()
    return seconds(experiments) / seconds(step), peak_bytes(experiments) / peak_bytes(step)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    print("| A batch | Time, in steps | Memory, in steps |\n|---|---|---|")
    for name, settings in RUNS.items():
        print("| {} | {:.2f} | {:.2f} |".format(name, *measure(*settings)), flush=True)
