"""Tiny models that were really trained, rightly or wrongly, for the tests of `verify` and `fix`."""

import json

import numpy as np

import kit

QUESTIONS = [question for question, _ in kit.PAIRS[:8]]
#: llama.cpp does not know this name.
END = "<|end_of_turn|>"


def train(tokenizer, model, rows, collator=None, steps=80):
    """The trainer gets no tokenizer, so it leaves the ids in the model's configs as they are."""
    settings = {"max_steps": steps, "learning_rate": 1e-2, "per_device_train_batch_size": 8}
    extra = {"processing_class": None}
    trainer = kit.make_trainer(
        tokenizer, model, rows, collator, extra=extra, logging_strategy="no", **settings
    )
    trainer.train()
    return model


def with_own_turn_end(tokenizer):
    """`tokenizer` with a chat template that ends turns on END, and that writes `eos_token` too."""
    tokenizer.add_tokens(["<|turn|>", END], special_tokens=True)
    tokenizer.chat_template = "{{ eos_token }}" + kit.chat_template("<|turn|>%s\n", END)
    return tokenizer


def save(folder, tokenizer, model):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def asked(*arguments):
    """The exit status of a command, and the report that it printed as JSON."""
    status, out, errors = kit.run(*arguments, "--json")
    assert status != 2, errors
    return status, json.loads(out)


def codes(report):
    return {one["code"]: one["severity"] for one in report["findings"]}


def as_options(prompts):
    return [part for prompt in prompts for part in ("--prompt", prompt)]


def write_gguf(path, special, template=None, *, size=300, parts=1, add_eos=False, **ids):
    """A GGUF with `special` as its first tokens. `ids` are such as eos=0."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama", split_max_tensors=1 if parts > 1 else 0)
    words = [f"word{number}" for number in range(size - len(special))]
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([*special, *words])
    writer.add_token_types([3] * len(special) + [1] * len(words))
    writer.add_token_merges([f"word {number}" for number in range(len(words))])
    for role, token in ids.items():
        writer.add_uint32(f"tokenizer.ggml.{role}_token_id", token)
    writer.add_add_eos_token(add_eos)
    if template:
        writer.add_chat_template(template)
    for part in range(parts):
        writer.add_tensor(f"weight{part}", np.zeros((64, 64), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
