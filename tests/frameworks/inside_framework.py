"""Run by a framework's own Python: `inside_framework.py FRAMEWORK CASES.json RESULTS.json`.

Each case is trained through the framework's own entry point, with the callback and without it.
"""

import json
import sys
import tempfile
import traceback
from pathlib import Path

import torch
import transformers

from safepad import SafePadCallback, SafePadError


def start(settings):
    if sys.argv[1] == "llamafactory":
        from llamafactory.train.tuner import run_exp

        run_exp(settings)
    else:
        from swift.pipelines import rlhf_main, sft_main

        options = [text for name, value in settings.items() for text in (f"--{name}", str(value))]
        (rlhf_main if "rlhf_type" in settings else sft_main)(options)


def masking_stops(collator, stop):
    """The commonest fault: a collator that masks the stop token by its id."""

    def collate(*args, **kwargs):
        batch = collator(*args, **kwargs)
        batch["labels"][batch["labels"] == stop] = -100
        return batch

    return collate


def train(settings, callbacks, masks_stops):
    """Returns the trainer, and whether safepad stopped it."""
    trainers, stock_train = [], transformers.Trainer.train

    def train_with_callbacks(trainer, *args, **kwargs):
        trainers.append(trainer)
        if masks_stops:
            stop = trainer.processing_class.eos_token_id
            trainer.data_collator = masking_stops(trainer.data_collator, stop)
        for callback in callbacks:
            trainer.add_callback(callback)
        return stock_train(trainer, *args, **kwargs)

    transformers.Trainer.train = train_with_callbacks
    transformers.set_seed(0)
    try:
        start({**settings, "output_dir": tempfile.mkdtemp(dir=".")})
    except SafePadError:
        return trainers[0], True
    finally:
        transformers.Trainer.train = stock_train
    return trainers[0], False


def observe(settings):
    masks_stops, callback = settings.pop("masks_stops", False), SafePadCallback(prompts=["What"])
    trainer, stopped = train(settings, [callback], masks_stops)
    seen = {"report": callback.report.to_dict(), "stopped": stopped}
    seen |= {"steps": trainer.state.global_step, "logs": trainer.state.log_history}
    if not stopped:
        plain, _ = train(settings, [], masks_stops)
        pairs = zip(trainer.model.parameters(), plain.model.parameters(), strict=True)
        seen["same"] = all(torch.equal(*pair) for pair in pairs)
    return seen


if __name__ == "__main__":
    cases_file, results_file = sys.argv[2:]
    results = {}
    for name, settings in json.loads(Path(cases_file).read_text()).items():
        try:
            results[name] = observe(settings)
        except Exception:
            results[name] = {"crash": traceback.format_exc()}
    Path(results_file).write_text(json.dumps(results))
