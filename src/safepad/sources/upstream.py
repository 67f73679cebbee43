"""The one module that leans on Trainer's and TRL's internals, and on how their versions differ.

tests/upstream/ pins each of them. Where one is lost, callers list a skip.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from transformers import Seq2SeqTrainer, Trainer

from safepad.core.objective import Objective
from safepad.core.settings import Settings
from safepad.model.tokens import as_ids

_ROLLS_OUT = {"GRPOTrainer", "RLOOTrainer"}
_COMPARES = {"DPOTrainer", "KTOTrainer", "RewardTrainer", "CPOTrainer", "ORPOTrainer"}
_KNOWN_LOSSES = {"Trainer", "SFTTrainer", *_ROLLS_OUT, *_COMPARES}


def calling_trainer(callback: Any) -> Any:
    """A callback is not given its trainer, so only the call stack leads there."""
    frame = inspect.currentframe()
    while frame is not None:
        owner = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames[:1] else None
        if isinstance(owner, Trainer) and callback in callbacks_of(owner):
            return owner
        frame = frame.f_back
    return None


def callbacks_of(trainer: Any) -> list[Any]:
    return list(getattr(getattr(trainer, "callback_handler", None), "callbacks", []))


def place_callback(trainer: Any, callback: Any, position: int) -> None:
    """Rebinds the list, since the handler may be going through the old one."""
    others = [other for other in callbacks_of(trainer) if other is not callback]
    if len(others) < len(callbacks_of(trainer)):
        others.insert(position, callback)
        trainer.callback_handler.callbacks = others


def settings_of(trainer: Any) -> Settings:
    args = trainer.args
    kinds = {cls.__name__ for cls in type(trainer).__mro__ if _is_upstream(cls)}
    settings = Settings(
        own_loss=_has_own_loss(trainer),
        sharded=is_sharded(trainer),
        keeps_end=getattr(args, "truncation_mode", None) == "keep_end",
    )
    if "SFTTrainer" in kinds:
        prepares = not (args.dataset_kwargs or {}).get("skip_prepare_dataset")
        return replace(
            settings,
            disables_cache=True,
            max_length=args.max_length if prepares else None,
            text_column=args.dataset_text_field,
            splits_documents=args.packing and args.packing_strategy not in ("bfd", "ffd"),
            ignores_completion_mask=not trainer.completion_only_loss,
        )
    if kinds & _COMPARES:
        return replace(
            settings,
            objective=Objective.REWARD if "RewardTrainer" in kinds else Objective.PREFERENCE,
            max_length=getattr(args, "max_length", None),
            # TRL 0.x's DPOTrainer joins and cuts a prompt and its answer only inside the step.
            cuts_batches="DPOTrainer" in kinds,
        )
    if kinds & _ROLLS_OUT:
        stops = (
            getattr(getattr(trainer, "generation_config", None), "eos_token_id", None)
            or getattr(trainer, "eos_token_ids", None)
            or trainer.eos_token_id
        )
        return replace(
            settings,
            objective=Objective.ONLINE_RL,
            max_length=getattr(args, "max_prompt_length", None),
            rollout_stops=tuple(as_ids(stops)),
        )
    return settings


def is_sharded(trainer: Any) -> bool:
    """Whether a forward pass, or reading a weight, needs every rank."""
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    split = getattr(parallelism, "non_data_parallel_size", 1) > 1
    return bool(trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or split)


def generates_to_evaluate(trainer: Any) -> bool:
    return isinstance(trainer, Seq2SeqTrainer) and getattr(
        trainer.args, "predict_with_generate", False
    )


def dataloader_of(trainer: Any, name: str | None, evaluation: bool) -> Any:
    # TRL 0.x runs the reference model over the whole set when asked for a dataloader.
    maker = Trainer if getattr(trainer, "precompute_ref_log_probs", False) else type(trainer)
    if not evaluation:
        return maker.get_train_dataloader(trainer)
    return maker.get_eval_dataloader(trainer, *filter(None, [name]))


def rollout_stop_rate(logs: Mapping[str, Any]) -> float | None:
    clipped = logs.get("completions/clipped_ratio")
    return None if clipped is None else 1 - float(clipped)


class _OneStep:
    """Stands in for `trainer.training_step`, and takes itself away before it runs."""

    def __init__(self, trainer: Any, observe: Callable[..., Any]) -> None:
        self.trainer, self.observe = trainer, observe
        self.hidden = vars(trainer).get("training_step")

    def remove(self) -> None:
        del self.trainer.training_step
        if self.hidden is not None:
            self.trainer.training_step = self.hidden

    def __call__(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self.remove()
        step = self.trainer.training_step
        return self.observe(model, inputs, lambda: step(model, inputs, *args, **kwargs))


def watch_next_step(trainer: Any, observe: Callable[..., Any]) -> None:
    """Have `observe(model, inputs, step)` run the next batch. Trainer has no event for an
    exception, so a wrapper that stayed in place could not be taken away after one.
    """
    stop_watching(trainer, observe)
    if not callable(trainer.training_step):
        raise TypeError("trainer.training_step is not a method")
    trainer.training_step = _OneStep(trainer, observe)


def stop_watching(trainer: Any, observe: Callable[..., Any]) -> None:
    waiting = vars(trainer).get("training_step")
    if isinstance(waiting, _OneStep) and waiting.observe == observe:
        waiting.remove()


def _is_upstream(owner: Any) -> bool:
    return str(owner.__module__).startswith(("transformers.", "trl."))


def _has_own_loss(trainer: Any) -> bool:
    if callable(getattr(trainer, "compute_loss_func", None)) or "compute_loss" in vars(trainer):
        return True
    if any(overrides(trainer, name) for name in ("compute_loss", "training_step")):
        return True
    return _owner(trainer, "compute_loss").__name__ not in _KNOWN_LOSSES


def overrides(trainer: Any, method: str) -> bool:
    return not _is_upstream(_owner(trainer, method))


def _owner(trainer: Any, method: str) -> type:
    return next(cls for cls in type(trainer).__mro__ if method in vars(cls))
