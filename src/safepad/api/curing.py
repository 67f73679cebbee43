"""`repair`."""

from collections.abc import Iterable
from typing import Any

from transformers import Trainer

from safepad.checks.registry import known_codes
from safepad.live.events import SafePadCallback
from safepad.model.encoding import text_tokenizer
from safepad.model.structure import is_transformers_model, unwrap
from safepad.read.upstream.loop import callbacks_of
from safepad.repairing.edits import Change
from safepad.repairing.pair import repair_tokenizer_and_model
from safepad.repairing.rounds import RepairResult, repair_trainer
from safepad.report.as_text import report_text
from safepad.report.console import counted, paragraph, say


def repair(
    tokenizer: Any = None,
    model: Any = None,
    *,
    trainer: Any = None,
    dry_run: bool = False,
    ignore: Iterable[str] = (),
) -> list[Change]:
    """Cure a run's faults in place, and return what was changed. `dry_run` changes nothing.

    `repair(trainer)` goes after the trainer is made and before `train()`. It audits the run,
    applies each safe remedy, audits again, and prints what it changed and what is left. It never
    drops or cuts a row, and never changes a hyperparameter. It leaves alone the findings whose
    codes are in `ignore`.

    >>> tokenizer.pad_token = tokenizer.eos_token
    >>> collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    >>> trainer = Trainer(model, args, collator, [tokenizer("The sky is blue.</s>")] * 8)
    >>> changes = repair(trainer)
    safepad repair made 1 change:
      batches: 'stop tokens are masked' -> 'real stop tokens are trained'
    safepad: 8 rows checked, all end on a supervised '</s>'; padding is masked.

    `repair(tokenizer, model)` goes straight after loading the two. It gives them a pad token of
    their own, an EOS and the right stop ids, and raises ValueError where it cannot do so safely.

    >>> print(repair(tokenizer, model)[0])
    tokenizer.pad_token: '</s>' -> '<pad>'
    """
    codes = known_codes(ignore)
    if isinstance(tokenizer, Trainer) and trainer is None:
        tokenizer, trainer = None, tokenizer
    if trainer is not None:
        if not isinstance(trainer, Trainer) or tokenizer is not None or model is not None:
            raise TypeError(
                "Call repair(trainer) with a Trainer alone, or repair(tokenizer, model)."
            )
        outcome = repair_trainer(trainer, dry_run=dry_run, ignore=codes)
        if trainer.is_world_process_zero():
            _print_changes(outcome, dry_run)
            # Otherwise the callback prints the same report when training starts.
            if dry_run or not any(
                isinstance(one, SafePadCallback) for one in callbacks_of(trainer)
            ):
                say(report_text(outcome.report))
        return outcome.changes
    if codes:
        raise TypeError("ignore= is for repair(trainer). Use dry_run=True to list these changes.")
    if text_tokenizer(tokenizer) is None:
        raise TypeError(
            f"tokenizer must be a tokenizer or a processor, not {tokenizer!r:.60}. Call "
            "repair(trainer) or repair(tokenizer, model)."
        )
    if model is not None and not is_transformers_model(unwrap(model)):
        raise TypeError(f"model must be a transformers model, not {type(model).__name__}.")
    return repair_tokenizer_and_model(tokenizer, model, dry_run=dry_run)


def _print_changes(outcome: RepairResult, dry_run: bool) -> None:
    changes = counted(len(outcome.changes), "change")
    what = f"{'would make' if dry_run else 'made'} {changes}:"
    say(f"safepad repair {what if outcome.changes else 'changed nothing.'}")
    for change in outcome.changes:
        say(paragraph(str(change)))
    for code, brought in outcome.taken_back.items():
        say(paragraph(f"{code} is left, since its cure would bring {' and '.join(brought)}."))
