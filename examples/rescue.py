"""Train a ChatML LoRA that never stops, and cure it with one `safepad fix` command.

With --sound, the same LoRA is trained with its stop token in the loss, for comparison.
"""

import argparse
import itertools
import random
import subprocess
import sys
from pathlib import Path

import transformers as hf
from datasets import Dataset
from peft import LoraConfig, get_peft_model

import safepad

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHOPS = ["baker", "florist", "tailor", "grocer", "butcher", "chemist", "cobbler", "barber"]
TOWNS = ["Leeds", "Porto", "Lyon", "Graz", "Turin", "Ghent", "Cork", "Bergen"]
UNSEEN = 32


def chats():
    """Answers have one to three sentences, so a full stop does not tell where they end."""
    pick, made = random.Random(0), []
    for shop, town, sentences in itertools.product(SHOPS, TOWNS, (1, 2, 3)):
        asked = ["When does it open?", "When does it close?", "Which day is it shut?"]
        answers = [
            f"The {shop} opens at {pick.randint(6, 9)}.",
            f"It closes at {pick.randint(3, 7)}.",
            f"It is shut on {pick.choice(['Sunday', 'Monday', 'Friday'])}.",
        ]
        question = " ".join([f"I need the {shop} in {town}.", *asked[:sentences]])
        answer = " ".join(answers[:sentences])
        made.append(
            [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        )
    pick.shuffle(made)
    return made


def train(options, rows, adapter):
    hf.set_seed(0)
    tokenizer = hf.AutoTokenizer.from_pretrained(options.model)
    tokenizer.chat_template = CHATML
    tokenizer.pad_token = "<|im_end|>"  # The fault: the collator masks every token that equals pad.
    model = hf.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    trainer = hf.Trainer(
        get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")),
        hf.TrainingArguments(
            str(adapter),
            max_steps=options.steps,
            per_device_train_batch_size=4,
            learning_rate=2e-3,
            save_strategy="no",
            report_to="none",
        ),
        hf.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        [dict(tokenizer.apply_chat_template(chat, return_dict=True)) for chat in rows],
        processing_class=tokenizer,
    )
    if options.sound:
        safepad.repair(trainer)
    trainer.train()
    trainer.save_model()


def run(*arguments):
    print("\n$ safepad", *arguments, flush=True)
    return subprocess.run([sys.executable, "-m", "safepad", *arguments]).returncode


def main(options):
    rows, adapter, fixed = chats(), options.out / "adapter", options.out / "fixed"
    seen, unseen = options.out / "train.jsonl", options.out / "unseen.jsonl"
    options.out.mkdir(parents=True)
    Dataset.from_dict({"messages": rows[UNSEEN:]}).to_json(seen)
    Dataset.from_dict({"messages": rows[:UNSEEN]}).to_json(unseen)
    train(options, rows[UNSEEN:], adapter)
    run("verify", adapter, "--data", unseen)
    run("fix", adapter, "--merge", "--data", seen, "--out", fixed)
    return run("verify", fixed, "--data", unseen)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--out", type=Path, default=Path("out/rescue"), help="a new folder")
    parser.add_argument("--sound", action="store_true")
    sys.exit(main(parser.parse_args()))
