"""What a trainer does, told from its attributes and not from the module that defines it.

Unsloth's trainers are renamed copies of TRL's source, and LLaMA-Factory's and ms-swift's are
subclasses with arguments of their own. So trainers are typed `Any`: no one class describes them.
"""

from dataclasses import replace
from typing import Any

import torch
from transformers import Seq2SeqTrainer

from safepad.model.objective import Objective
from safepad.model.protocols import Model
from safepad.model.tokens import as_ids
from safepad.rows.settings import Settings

#: Each TRL trainer names its method in the class attribute `_name`, which copies keep.
_COMPARING_METHODS = {"DPO", "KTO", "CPO", "ORPO", "BCO", "Reward"}
#: The attributes in which trainers keep a model, or a list or dict of models, by role.
_OTHER_MODELS = {
    "reference": ("ref_model",),
    "reward": ("reward_model", "reward_funcs"),
    "teacher": ("teacher_model", "teacher_models"),
}


def settings_of(trainer: Any) -> Settings:
    args, methods = trainer.args, _methods_of(trainer)
    template = getattr(trainer, "chat_template", None)
    settings = Settings(
        own_loss=has_own_step(trainer) or callable(getattr(trainer, "compute_loss_func", None)),
        sharded=is_sharded(trainer),
        keeps_end=getattr(args, "truncation_mode", None) == "keep_end",
        groups_by_length=_groups_by_length(args),
        generates_in_training=_generates_in_training(trainer),
        generation_length=getattr(args, "generation_max_length", None),
        chat_template=template if isinstance(template, str) else None,
        has_reference_scores=bool(getattr(args, "precompute_ref_log_probs", False)),
        has_optimizer=trainer.optimizer is not None,
        remakes_model=getattr(trainer, "model_init", None) is not None,
    )
    if _rolls_out(trainer):
        return replace(
            settings,
            objective=Objective.ONLINE_RL,
            max_length=getattr(args, "max_prompt_length", None),
            rollout_stops=_rollout_stops(trainer),
            completion_limit=_completion_limit(args),
        )
    if "SFT" in methods:
        return _with_sft_settings(settings, trainer)
    if methods & _COMPARING_METHODS:
        return replace(
            settings,
            objective=Objective.REWARD if "Reward" in methods else Objective.PREFERENCE,
            max_length=getattr(args, "max_length", None),
            # TRL 0.x's DPOTrainer joins and cuts a prompt and its answer only inside the step.
            cuts_batches="DPO" in methods,
            appends_eos=True,
        )
    return settings


def _with_sft_settings(settings: Settings, trainer: Any) -> Settings:
    args = trainer.args
    prepares = not (args.dataset_kwargs or {}).get("skip_prepare_dataset")
    masks = ("assistant_only_loss", "completion_only_loss")
    return replace(
        settings,
        disables_cache=True,
        appends_eos=prepares,
        max_length=args.max_length if prepares else None,
        text_column=args.dataset_text_field,
        splits_documents=args.packing and args.packing_strategy not in ("bfd", "ffd"),
        ignores_completion_mask=not trainer.completion_only_loss,
        asks_for_mask=next((name for name in masks if getattr(args, name, None)), None),
    )


def other_models(trainer: Any) -> tuple[tuple[str, Model], ...]:
    """The models that the run uses and does not train, each after its role."""
    found: list[tuple[str, Any]] = []
    for role, names in _OTHER_MODELS.items():
        if role == "teacher" and getattr(trainer, "teacher_tokenizer", None) is not None:
            continue  # GOLD tokenizes the text again for such a teacher, so it never gets our ids.
        for held in (getattr(trainer, name, None) for name in names):
            if isinstance(held, dict):
                held = list(held.values())
            for model in held if isinstance(held, list | tuple) else [held]:
                known = [trainer.model, *(other for _, other in found)]
                if isinstance(model, torch.nn.Module) and model not in known:
                    found.append((role, model))
    return tuple(found)


def is_sharded(trainer: Any) -> bool:
    """Whether a forward pass, or reading a weight, needs every rank."""
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    if trainer.is_fsdp_enabled or getattr(parallelism, "non_data_parallel_size", 1) > 1:
        return True
    if not trainer.is_deepspeed_enabled:
        return False
    # ZeRO-1 and ZeRO-2 shard the optimizer's state and the gradients, and keep whole weights.
    config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
    stage = config.get("zero_optimization", {}).get("stage", 0)
    return stage not in (0, 1, 2) or config.get("tensor_parallel", {}).get("autotp_size", 1) > 1


def generates_to_evaluate(trainer: Any) -> bool:
    return isinstance(trainer, Seq2SeqTrainer) and getattr(
        trainer.args, "predict_with_generate", False
    )


def overrides(trainer: Any, method: str) -> bool:
    """Whether `method` comes from neither transformers nor TRL, nor from a copy of TRL's."""
    return method in vars(trainer) or not _is_stock(_owner(trainer, method))


def has_own_step(trainer: Any) -> bool:
    """Whether code of the user's own gets each batch before the model does."""
    owners = [trainer, *type(trainer).__mro__]
    return any(
        name in vars(owner) and not _only_calls_super(vars(owner)[name], name)
        for owner in owners
        if owner is trainer or not _is_stock(owner)
        for name in ("compute_loss", "training_step")
    )


def _only_calls_super(method: Any, name: str) -> bool:
    """Frameworks have such overrides. Code that names nothing else cannot reach into a batch."""
    code = getattr(method, "__code__", None)
    if code is None or set(code.co_freevars) - {"__class__"}:
        return False
    texts = {one for one in code.co_consts if isinstance(one, str)} - {method.__doc__}
    return set(code.co_names) == {"super", name} and not texts


def _is_stock(cls: type) -> bool:
    return cls.__module__.startswith(("transformers.", "trl.")) or "_name" in vars(cls)


def _methods_of(trainer: Any) -> set[str]:
    """The TRL methods that the trainer is or builds on, such as {"GKD", "SFT", "Base"}."""
    names = (vars(cls).get("_name") for cls in type(trainer).__mro__)
    return {name for name in names if isinstance(name, str)}


def _owner(trainer: Any, method: str) -> type:
    return next(cls for cls in type(trainer).__mro__ if method in vars(cls))


def _rolls_out(trainer: Any) -> bool:
    """Whether the model writes every answer that it is trained on.

    Such a trainer has a sampling temperature. Distillation trainers with an `lmbda` below 1 also
    train on the rows' own answers, so their labels are judged as usual.
    """
    args, methods = trainer.args, _methods_of(trainer)
    if methods & _COMPARING_METHODS:  # Their losses may have a temperature too.
        return False
    samples = "Base" in methods and hasattr(args, "temperature")
    return samples and getattr(args, "lmbda", 0 if "SFT" in methods else 1) == 1


def _rollout_stops(trainer: Any) -> tuple[int, ...]:
    holders = (
        (getattr(trainer, "generation_config", None), "eos_token_id"),
        (trainer, "eos_token_ids"),
        (trainer, "eos_token_id"),
        (trainer, "stop_token_id"),
    )
    found = (as_ids(getattr(holder, name, None)) for holder, name in holders)
    return tuple(next(filter(None, found), ()))


def _completion_limit(args: Any) -> tuple[str, int] | None:
    names = ("max_completion_length", "max_new_tokens", "response_length")
    return next(((name, limit) for name in names if (limit := getattr(args, name, None))), None)


def _groups_by_length(args: Any) -> bool:
    strategy = getattr(args, "train_sampling_strategy", None)
    return strategy == "group_by_length" or bool(getattr(args, "group_by_length", False))


def _generates_in_training(trainer: Any) -> bool:
    args = trainer.args
    if not generates_to_evaluate(trainer):
        return False
    predicts = trainer.compute_metrics is not None and not args.prediction_loss_only
    return predicts and bool(args.eval_strategy != "no" or args.eval_on_start)
