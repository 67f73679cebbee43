"""SFTTrainer pads by position already, so the callback is all that it needs."""

import sys

from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

from safepad import SafePadCallback, show

name = sys.argv[1] if len(sys.argv) > 1 else "EleutherAI/pythia-70m"
rows = [{"prompt": f"Q: What comes after {n}?\nA:", "completion": f" {n + 1}."} for n in range(64)]

trainer = SFTTrainer(
    AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
    SFTConfig("out/sft", num_train_epochs=1, logging_steps=2, bf16=False, report_to="none"),
    train_dataset=Dataset.from_list(rows),
    callbacks=[SafePadCallback()],
)
show(trainer, rows=2)
trainer.train()
