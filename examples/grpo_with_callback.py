"""Under GRPOTrainer, safepad/stop_rate is the share of the trainer's own completions that end."""

import sys

from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

from safepad import SafePadCallback

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
rows = [{"prompt": [{"role": "user", "content": f"What comes after {n}?"}]} for n in range(64)]


def brevity(completions, **_):
    return [-len(turns[0]["content"]) / 100 for turns in completions]


options = {"logging_steps": 1, "bf16": False, "save_strategy": "no", "report_to": "none"}
GRPOTrainer(
    model=AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
    reward_funcs=brevity,
    args=GRPOConfig(
        "out/grpo", max_steps=3, num_generations=4, max_completion_length=32, **options
    ),
    train_dataset=Dataset.from_list(rows),
    callbacks=[SafePadCallback()],
).train()
