"""Fine-tune Whisper with SafePadCollator. Made-up tones stand in for a dataset of speech."""

import sys

import numpy as np
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor, Trainer, TrainingArguments

from safepad import SafePadCallback, SafePadCollator

name = sys.argv[1] if len(sys.argv) > 1 else "openai/whisper-tiny"
processor = AutoProcessor.from_pretrained(name)
# transformers 4 leaves a language that is passed to from_pretrained out of the labels.
processor.tokenizer.set_prefix_tokens(language="en", task="transcribe")
model = AutoModelForSpeechSeq2Seq.from_pretrained(name)

rate = processor.feature_extractor.sampling_rate
tones = {110: "A very low tone.", 220: "A low tone.", 880: "A high tone.", 3520: "A whistle."}
rows = [
    processor(
        audio=np.sin(2 * np.pi * hertz * np.arange(rate) / rate), text=text, sampling_rate=rate
    )
    for hertz, text in tones.items()
]

callback = SafePadCallback()
trainer = Trainer(
    model,
    TrainingArguments("out/speech", per_device_train_batch_size=2, max_steps=4, report_to="none"),
    train_dataset=rows,
    processing_class=processor,
    data_collator=SafePadCollator(processor, model),
    callbacks=[callback],
)
trainer.train()
