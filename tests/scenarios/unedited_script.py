"""Somebody's training script, which knows nothing of safepad. test_cli_run.py launches it."""

import sys

print("imported before the script:", {"torch", "transformers", "safepad"} & set(sys.modules))

import transformers as hf  # noqa: E402

folder, *stages = sys.argv[1:]
tokenizer = hf.AutoTokenizer.from_pretrained(folder)
tokenizer.pad_token = tokenizer.eos_token
rows = [dict(tokenizer("The sky is" + " red" * (n % 5) + "</s>")) for n in range(32)]


class Steps(hf.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        print(f"rank {args.process_index} ended step {state.global_step}", flush=True)


for stage in stages:
    callbacks = [Steps()]
    # This collator masks every EOS, since pad is EOS.
    collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    if stage == "own-callback":
        from safepad import SafePadCallback, SafePadCollator

        callbacks, collator = [SafePadCallback()], SafePadCollator(tokenizer)
    args = hf.TrainingArguments(
        f"{folder}/out", max_steps=2, use_cpu=True, save_strategy="no", report_to=[]
    )
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    trainer = hf.Trainer(
        model, args, collator, rows, processing_class=tokenizer, callbacks=callbacks
    )
    trainer.train()
    names = [type(one).__name__ for one in trainer.callback_handler.callbacks]
    print(f"{stage} has {names.count('SafePadCallback')} SafePadCallback", flush=True)
