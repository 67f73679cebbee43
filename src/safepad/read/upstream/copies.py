"""What trainers copy or cache when they are made, which a later change must reach as well."""

from typing import Any, NamedTuple

from transformers import Trainer


class Assignment(NamedTuple):
    owner: object
    name: str
    value: object


def rollout_stop_copies(trainer: Trainer, stops: list[int]) -> list[Assignment]:
    """How to make a trainer end its completions on `stops`. TRL 0.x keeps one id: the last."""
    values = {"eos_token_ids": stops, "eos_token_id": stops[-1]}
    copies = [Assignment(trainer, name, values[name]) for name in values if name in vars(trainer)]
    config = getattr(trainer, "generation_config", None)
    return copies if config is None else [*copies, Assignment(config, "eos_token_id", stops)]


def pad_id_holders(trainer: Trainer, collator: object, pad: int | None) -> list[object]:
    """TRL's collators, and its older trainers, keep the pad id that the tokenizer had."""
    holders = [one for one in (collator, trainer) if "pad_token_id" in getattr(one, "__dict__", ())]
    return [one for one in holders if pad is not None and vars(one)["pad_token_id"] == pad]


def keeping_columns(trainer: Any, names: tuple[str, ...]) -> tuple[tuple[str, ...], Assignment]:
    """Those of `names` that the trainer drops before its collator, and how to keep them."""
    trainer._set_signature_columns_if_needed()
    kept = trainer._signature_columns
    dropped = tuple(
        name for name in names if name not in kept and trainer.args.remove_unused_columns
    )
    return dropped, Assignment(trainer, "_signature_columns", [*kept, *dropped])


def forget_dataloaders(trainer: Trainer) -> None:
    """With persistent workers, Trainer keeps each evaluation loader, and its collator with it."""
    vars(trainer).get("_eval_dataloaders", {}).clear()
