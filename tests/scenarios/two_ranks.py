"""Run by torchrun for test_distributed.py. Each rank writes what it saw to a JSON file."""

import contextlib
import io
import json
import sys
import time
import warnings
from pathlib import Path

import kit_loops
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import kit
import safepad
from safepad.read import ranks, scan

SCANNED = []
#: While this holds something, the scan fails.
BROKEN = []


def counting(columns):
    def count(table, rows, lengths):
        if BROKEN:
            raise OSError("injected")
        SCANNED.append(len(rows))
        return columns(table, rows, lengths)

    return count


scan._columns = counting(scan._columns)


def scenarios(rank):
    def plain(rows=list, collator=None, pad="<pad>", **settings):
        def build(callbacks):
            tokenizer = kit.make_tokenizer(pad_token=pad)
            model, chosen = kit.make_model(tokenizer, "gpt2"), collator and collator(tokenizer)
            data = rows(kit.ended(tokenizer))
            return kit.make_trainer(tokenizer, model, data, chosen, callbacks=callbacks, **settings)

        return build

    def trl(kind):
        def build(callbacks):
            tokenizer = kit.make_tokenizer()
            return kit.trl_trainer(kind, tokenizer, kit.make_model(tokenizer), callbacks=callbacks)

        return build

    def spoilt(rows, place):
        return [
            *rows[:place],
            {"input_ids": [1, 9999, 2], "attention_mask": [1] * 3},
            *rows[place + 1 :],
        ]

    def sharded(callbacks):
        """On the CPU accelerate turns FSDP into DDP, so torch shards the model here."""
        left = lambda t: safepad.SafePadCollator(t, padding_side="left")  # noqa: E731
        trainer = plain(collator=left, max_grad_norm=0, optim="sgd")(callbacks)
        fully_shard(trainer.model, mesh=init_device_mesh("cpu", (2,)))
        trainer.accelerator.prepare_model = lambda model, **_: model
        return trainer

    def repaired(rows, **settings):
        def build(callbacks):
            """The run to compare with has a collator that needs no repair."""
            if not callbacks:
                return plain(rows, pad="</s>", **settings)(callbacks)
            trainer = plain(rows, kit.lm_collator, "</s>", **settings)(callbacks)
            safepad.repair(trainer)
            return trainer

        return build

    class PassesOn(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            return 2 * super().compute_loss(*args, **kwargs)

    class Corrects(transformers.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
            return super().compute_loss(model, inputs, **kwargs)

    def own_loss(cls):
        options = {"extra": {"cls": cls}, "gradient_accumulation_steps": 2}
        return plain(collator=kit.lm_collator, pad="</s>", **options)

    undispatched = {"accelerator_config": {"dispatch_batches": False}}
    padded = {"collator": lambda t: safepad.SafePadCollator(t, padding="max_length", max_length=24)}
    found = {
        "map": plain(save_strategy="steps", save_steps=2),
        "averaged": plain(lambda rows: rows[:8], max_steps=1, **padded),
        "workers": plain(dataloader_num_workers=1),
        "stream": plain(kit.Stream, **padded),
        "probed": plain(collator=kit.lm_collator, pad="</s>"),
        "sharded": sharded,
        "repaired": repaired(list),
        "repaired stream": repaired(kit.Stream, **undispatched),
        "loss passes on": own_loss(PassesOn),
        "loss corrects": own_loss(Corrects),
        "bad row under a loss": plain(
            lambda rows: [spoilt(rows, 0)[0]] * 8 if rank else rows[:8], extra={"cls": PassesOn}
        ),
        "defect on one rank": plain(),
        "bad last row": plain(lambda rows: spoilt(rows, 31)),
        "bad row on one rank": plain(lambda rows: spoilt(rows, 3) if rank else rows),
        "bad stream on one rank": plain(lambda rows: kit.Stream(spoilt(rows, 6)), **undispatched),
    }
    return found | {"SFT": trl("SFT"), "GRPO": trl("GRPO")}


class Late(transformers.TrainerCallback):
    """As `wandb.init` can make rank 0."""

    def on_train_begin(self, args, *_, **__):
        time.sleep(3 if args.process_index == 0 else 0)


def observe(name, build):
    callback = safepad.SafePadCallback(
        prompts=["What"], ignore=["stop-masked"] * (name == "probed")
    )
    with contextlib.redirect_stdout(io.StringIO()) as built:
        trainer = build([callback])
    printed, seen = io.StringIO(), {"raised": False, "repair": built.getvalue()}
    SCANNED.clear()
    BROKEN[:] = [True] if name == "defect on one rank" and trainer.args.process_index else []
    with contextlib.redirect_stdout(printed), warnings.catch_warnings(record=True):
        try:
            trainer.train()
        except safepad.SafePadError:
            seen["raised"] = True
    BROKEN.clear()
    if not seen["raised"]:
        plain = build([])
        plain.train()
        seen["same"] = kit.same_weights(trainer.model, plain.model)
    return {
        **seen,
        "faults": kit.faults(callback.report),
        "skipped": callback.report.skipped,
        "scanned": sum(SCANNED),
        "lines": [line for line in printed.getvalue().splitlines() if line.startswith("safepad")],
        **{key: kit.logged(trainer, f"safepad/{key}") for key in ("stop_prob", "pad_fraction")},
    }


def sharded_apart(model):
    """The head is a group of its own, so its weight is not whole when the gradient is read."""
    mesh = init_device_mesh("cpu", (2,))
    for part in (*model.model.layers, model.lm_head, model):
        fully_shard(part, mesh=mesh)
    return model


LOOPS = {
    f"{name} {wrap.__name__}": (wrap, loss_of)
    for wrap in (torch.nn.parallel.DistributedDataParallel, sharded_apart)
    for name, loss_of in (("sound", kit_loops.by_position), ("faulty", kit_loops.without_stops))
}


def own_loop(rank, wrap, loss_of):
    """Only rank 1 has the faulty loss."""
    tokenizer, loss_of = kit.make_tokenizer(), loss_of if rank else kit_loops.by_position
    data = list(kit_loops.batches(tokenizer))[rank::2]
    model, plain = (wrap(kit.make_model(tokenizer)) for _ in range(2))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        watcher = safepad.watch(model, tokenizer)
        try:
            kit_loops.train(model, data, loss_of)
        except safepad.SafePadError as error:
            return {"faults": kit.faults(error.report)}
    kit_loops.train(plain, data, loss_of)
    return {
        "same": kit.same_weights(model, plain),
        "faults": kit.faults(watcher.report),
        "complete": watcher.report.complete,
        "reports": printed.getvalue().count("safepad:"),
        "stop_prob": watcher.metrics()["safepad/stop_prob"],
    }


if __name__ == "__main__":
    rank = kit.arguments().process_index
    results = {name: observe(name, build) for name, build in scenarios(rank).items()}
    results |= {name: own_loop(rank, *how) for name, how in LOOPS.items()}
    build = scenarios(rank)["map"]
    results["late"] = observe("late", lambda ours: build([Late(), *ours] if ours else []))
    ranks._PATIENCE_SECONDS = 1
    callback = safepad.SafePadCallback()
    trainer = build([callback] if rank == 0 else [])
    trainer.train()
    results["rank 0 alone"] = len(kit.logged(trainer, "safepad/stop_prob"))
    results["skipped alone"] = callback.report and callback.report.skipped
    Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(results))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
