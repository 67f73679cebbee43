"""One fine-tune twice: masked by id, as the common recipe does it, and with SafePadCollator."""

import argparse
import contextlib
import io
import random
import tempfile
import warnings
from pathlib import Path

import transformers as hf
from matplotlib.figure import Figure
from tqdm import tqdm

from safepad import SafePadCallback, SafePadCollator, SafePadError, verify

THINGS = "apple boat door hat kite lamp mug pen rug sock tent van wall bell coat desk flag gate"
COLOURS = "red blue green black white yellow brown grey"
OWNERS = (
    "baker farmer pilot nurse judge tailor singer driver miner poet chef clerk guard monk king spy"
)
HELD_OUT, NEW_TOKENS = 32, 32


def questions_and_answers():
    """256 pairs to train on and 32 to hold out, each about another thing."""
    rng, pairs = random.Random(0), []
    for owner in OWNERS.split():
        for thing in THINGS.split():
            ending = rng.choice(["", "", " today", ", as it always was"])
            answer = f" The {thing} is {rng.choice(COLOURS.split())}{ending}."
            pairs.append((f"Question: What colour is the {owner}'s {thing}?\nAnswer:", answer))
    rng.shuffle(pairs)
    held_out = [{"prompt": question, "completion": answer} for question, answer in pairs[:HELD_OUT]]
    return pairs[HELD_OUT:], held_out


class Progress(hf.TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        self.bar = tqdm(total=state.max_steps, unit="step", leave=False)

    def on_step_end(self, args, state, control, **kwargs):
        self.bar.update()

    def on_train_end(self, args, state, control, **kwargs):
        self.bar.close()


def make_trainer(options, tokenizer, rows, collator, callback, folder):
    model = hf.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    args = hf.TrainingArguments(
        folder,
        max_steps=options.steps,
        learning_rate=5e-5,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = hf.Trainer(
        model,
        args,
        collator,
        rows,
        processing_class=tokenizer,
        callbacks=[callback, Progress()],
    )
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


def generate(model, tokenizer, questions):
    batch = tokenizer(questions, padding=True, padding_side="left", return_tensors="pt")
    ids = model.eval().generate(
        **batch.to(model.device), max_new_tokens=NEW_TOKENS, do_sample=False
    )
    eos, rows = tokenizer.eos_token_id, ids[:, batch["input_ids"].shape[1] :].tolist()
    return [row[: row.index(eos) + 1] if eos in row else row for row in rows]


def plot(histories, path):
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    titles = {"loss": "Training loss", "safepad/stop_prob": "Probability of stopping"}
    for axes, (metric, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for (name, logs), colour in zip(histories.items(), ("#d55e00", "#0072b2"), strict=True):
            points = [(log["step"], log[metric]) for log in logs if metric in log]
            axes.plot(*zip(*points, strict=True), "o-", markersize=3, color=colour, label=name)
        axes.set(title=title, xlabel="step", ylabel=metric)
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main(options, folder):
    hf.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    tokenizer = hf.AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.eos_token
    pairs, held_out = questions_and_answers()
    questions = [row["prompt"] for row in held_out]
    rows = [tokenizer(question + answer + tokenizer.eos_token) for question, answer in pairs]
    stock = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)

    print("1. The common recipe: pad = EOS, with DataCollatorForLanguageModeling.\n", flush=True)
    trainer = make_trainer(options, tokenizer, rows, stock, SafePadCallback(), folder)
    try:
        trainer.train()
    except SafePadError:
        print(f"\nSafePadCallback stopped the run after {trainer.state.global_step} steps.")

    print("\n2. That recipe trained anyway, and the same run with SafePadCollator.", flush=True)
    histories, saved = {}, {}
    for collator in (stock, SafePadCollator(tokenizer)):
        name, printed = type(collator).__name__, io.StringIO()
        print(f"\n{name}", flush=True)
        callback = SafePadCallback(fail_on=None)
        trainer = make_trainer(options, tokenizer, rows, collator, callback, folder)
        with contextlib.redirect_stdout(printed):  # The report was shown above.
            trainer.train()
        histories[name] = logs = trainer.state.log_history
        answers = generate(trainer.model, tokenizer, questions)
        stopped = sum(answer[-1] == tokenizer.eos_token_id for answer in answers)
        print(f"  last loss              {[log['loss'] for log in logs if 'loss' in log][-1]:.2f}")
        print(f"  generations that stop  {stopped} of {len(answers)}")
        print(f"  {questions[0]!r} -> {tokenizer.decode(answers[0])!r}")
        print(f"  {printed.getvalue().splitlines()[-1]}")
        saved[name] = Path(folder, name)
        trainer.save_model(saved[name])
    plot(histories, options.plot)
    print(f"\nBoth runs are plotted in {options.plot}.")

    print("\n3. safepad.verify on both saved models, with questions that they were not trained on.")
    for name, path in saved.items():
        print(f"\n{name}\n", flush=True)
        print(verify(path, dataset=held_out, max_new_tokens=2 * NEW_TOKENS))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--plot", type=Path, default=Path("out/demo.png"))
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), scratch)
