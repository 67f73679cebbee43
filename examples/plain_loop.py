"""A loop with no Trainer, batches of tuples and a loss of its own. `watch` is its one new line."""

import sys

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import safepad

name = sys.argv[1] if len(sys.argv) > 1 else "EleutherAI/pythia-70m"
tokenizer = AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32").train()
texts = [f"Q: What comes after {n}?\nA: {n + 1}.{tokenizer.eos_token}" for n in range(64)]


def collate(batch):
    encoded = tokenizer(batch, padding=True, return_tensors="pt")
    return encoded.input_ids, encoded.attention_mask


watcher = safepad.watch(model, tokenizer)

optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
for ids, mask in DataLoader(texts, batch_size=8, shuffle=True, collate_fn=collate):
    logits = model(ids, attention_mask=mask).logits[:, :-1]
    # Where pad is EOS, `ids != tokenizer.pad_token_id` here would stop the run with stop-masked.
    trained = mask[:, 1:] == 1
    loss = cross_entropy(logits[trained], ids[:, 1:][trained])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print({"loss": loss.item(), **watcher.metrics()})
