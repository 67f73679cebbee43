"""Fine-tune SmolVLM with SafePadCollator. Coloured squares stand in for a dataset of images."""

import sys

from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, Trainer, TrainingArguments

from safepad import SafePadCallback, SafePadCollator

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolVLM-256M-Instruct"
# One tile for each image, in place of 17, keeps this quick on a CPU.
processor = AutoProcessor.from_pretrained(name, do_image_splitting=False)
model = AutoModelForImageTextToText.from_pretrained(name, dtype="float32")


def make_row(colours):
    images = [{"type": "image", "image": Image.new("RGB", (64, 64), colour)} for colour in colours]
    answer = f"I see {' and '.join(colours) or 'no image'}."
    messages = [
        {"role": "user", "content": [*images, {"type": "text", "text": "What do you see?"}]},
        {"role": "assistant", "content": [{"type": "text", "text": answer}]},
    ]
    return processor.apply_chat_template(messages, tokenize=True, return_dict=True)


callback = SafePadCallback()
trainer = Trainer(
    model,
    TrainingArguments("out/vision", per_device_train_batch_size=2, max_steps=4, report_to="none"),
    train_dataset=[make_row(colours) for colours in (["red"], ["green", "blue"], [], ["yellow"])],
    processing_class=processor,
    data_collator=SafePadCollator(processor, model),
    callbacks=[callback],
)
trainer.train()
