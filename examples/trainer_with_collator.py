"""Trainer with SafePadCollator: pad may be EOS, or absent, and the model still learns to stop."""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from safepad import SafePadCallback, SafePadCollator

name = sys.argv[1] if len(sys.argv) > 1 else "EleutherAI/pythia-70m"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")

texts = [f"Q: What comes after {n}?\nA: {n + 1}." for n in range(80, 144)]
rows = [tokenizer(text + tokenizer.eos_token) for text in texts]

Trainer(
    model,
    TrainingArguments("out/trainer", num_train_epochs=1, logging_steps=2, report_to="none"),
    train_dataset=rows,
    processing_class=tokenizer,
    data_collator=SafePadCollator(tokenizer),
    callbacks=[SafePadCallback(prompts=["Q: What comes after 200?\nA:"])],
).train()
