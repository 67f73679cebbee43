"""Turn a base model into a ChatML model with LoRA, and see whether what is shipped stops.

Run it with and without --repair. That one line is the only difference.
"""

import argparse
import itertools
from pathlib import Path

from datasets import Dataset
from peft import AutoPeftModelForCausalLM, LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import SFTConfig, SFTTrainer

import safepad

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
THINGS = "apple boat door hat kite lamp mug pen rug sock tent van wall bell coat desk"
OWNERS = "baker farmer pilot nurse judge tailor singer driver miner poet chef clerk"
COLOURS = itertools.cycle(["red", "blue", "green", "black", "white", "yellow", "brown"])
CHATS = [
    [
        {"role": "user", "content": f"What colour is the {owner}'s {thing}?"},
        {"role": "assistant", "content": f"The {thing} is {next(COLOURS)}."},
    ]
    for owner, thing in itertools.product(OWNERS.split(), THINGS.split())
]
HELD_OUT = 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--out", type=Path, default=Path("out/chat"))
parser.add_argument("--repair", action="store_true")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.chat_template = CHATML
trainer = SFTTrainer(
    AutoModelForCausalLM.from_pretrained(options.model, dtype="float32"),
    SFTConfig(
        options.out,
        max_steps=options.steps,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
    ),
    train_dataset=Dataset.from_dict({"messages": CHATS[HELD_OUT:]}),
    processing_class=tokenizer,
    peft_config=LoraConfig(task_type="CAUSAL_LM"),
    callbacks=[safepad.SafePadCallback()],
)
if options.repair:
    safepad.repair(trainer)
trainer.train()
trainer.save_model(options.out)

# From here on, only stock code.
tokenizer = AutoTokenizer.from_pretrained(options.out, padding_side="left")
prompts = tokenizer.apply_chat_template(
    [chat[:1] for chat in CHATS[:HELD_OUT]],
    add_generation_prompt=True,
    padding=True,
    return_dict=True,
    return_tensors="pt",
)
reloaded = AutoModelForCausalLM.from_pretrained(options.out, dtype="float32")
merged = AutoPeftModelForCausalLM.from_pretrained(options.out, dtype="float32").merge_and_unload()
for name, model in (("reloaded", reloaded), ("merged", merged)):
    set_seed(0)
    written = model.generate(**prompts, do_sample=True, max_new_tokens=24)
    answers = written[:, prompts["input_ids"].shape[1] :].tolist()
    stop = model.generation_config.eos_token_id
    stops = set(stop if isinstance(stop, list) else [stop])
    print(f"{name}: {sum(not stops.isdisjoint(one) for one in answers)} of {HELD_OUT} stop")
print(f"adapter: {(options.out / 'adapter_model.safetensors').stat().st_size / 1e6:.1f} MB")
