"""One of TRL's real trainers, built around a model that has no weights."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
import trl
from datasets import Dataset

from safepad.model.protocols import Model, Tokenizer
from safepad.read.run import TRAIN
from safepad.report.errors import blamed_on

EVAL = "eval"
_PREFIXES = {"sft": "SFT", "dpo": "DPO", "kto": "KTO", "reward": "Reward", "grpo": "GRPO"}
#: accelerate learns of the other processes of a job from variables whose names start like these.
_SET_BY_LAUNCHERS = ("WORLD_SIZE", "RANK", "LOCAL_RANK", "PMI_", "OMPI_", "MV2_", "ACCELERATE_")


class _NeedsNoWeights:
    """Comes before the trainer among a class's bases, and keeps its models on the meta device."""

    accelerator: Any

    def _move_model_to_device(self, model: Model, device: Any) -> None:
        self.accelerator.device_placement = False  # Or it would move the reference model.

    def _send_telemetry(self) -> None:
        """TRL reports each trainer to the Hub, and this one will never train."""


@contextmanager
def as_only_process() -> Iterator[None]:
    """On a node of a cluster job, a trainer would otherwise wait for the other ranks to join it."""
    others = {
        key: text for key, text in os.environ.items() if not key.startswith(_SET_BY_LAUNCHERS)
    }
    with patch.dict(os.environ, others, clear=True):
        yield


def trainer_for(columns: tuple[str, ...], task: str | None) -> str:
    """The trainer that takes these columns, for a model with this task.

    >>> trainer_for(("prompt", "chosen", "rejected"), "causal")
    'dpo'
    """
    if "chosen" in columns:
        return "reward" if task == "classification" else "dpo"
    if task != "causal":
        return "sft"
    if "label" in columns:
        return "kto"
    return "grpo" if columns == ("prompt",) else "sft"


def class_name(name: str) -> str:
    return f"{_PREFIXES[name]}Trainer"


def config_class(name: str) -> type:
    kind: type = getattr(trl, f"{_PREFIXES[name]}Config")
    return kind


def as_reward_model(model: Any, trust_remote_code: bool) -> Any:
    """The model with the head that `RewardTrainer` gives it when it is named by its path."""
    config = copy.deepcopy(model.config)
    config.num_labels = 1
    kind: Any = transformers.AutoModelForSequenceClassification
    with blamed_on("Cannot make a reward model", "Pass another --trainer."), torch.device("meta"):
        return kind.from_config(config, trust_remote_code=trust_remote_code)


def use_chat_template(source: str, tokenizer: Tokenizer, model: Model) -> list[int]:
    """Take the template from a file or another model, as TRL does. Return the new tokens' ids."""
    remedy = "Give a Jinja file, or a model that has a chat template."
    with blamed_on(f"Cannot take a chat template from {source}", remedy):
        if Path(source).is_file() or source.endswith((".jinja", ".j2")):
            tokenizer.chat_template = Path(source).read_text(encoding="utf-8-sig")
            return []
        # New rows start from the mean of the old ones, and there are no values to take it of.
        model.resize_token_embeddings = partial(model.resize_token_embeddings, mean_resizing=False)
        try:
            return list(trl.clone_chat_template(model, tokenizer, source)[2])
        finally:
            del model.resize_token_embeddings


def build_trainer(
    name: str,
    tokenizer: Any,
    model: Model | None,
    arguments: Any,
    splits: dict[str, Dataset],
    peft_config: Any,
) -> Any:
    """Raises whatever TRL raises."""
    extra: dict[str, Any] = {}
    if name in ("dpo", "kto") and peft_config is None:
        extra["ref_model"] = copy.deepcopy(model)  # Otherwise TRL would load one.
    if name == "grpo":  # It refuses to be built without a reward function, and calls none here.
        extra["reward_funcs"] = lambda **_: []
    if name == "kto" and tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token  # In TRL 0.x the script does this.
    kind = getattr(trl, class_name(name))
    return type(kind.__name__, (_NeedsNoWeights, kind), {})(
        model=model,
        args=arguments,
        train_dataset=splits[TRAIN],
        eval_dataset=splits.get(EVAL),
        processing_class=tokenizer,
        peft_config=peft_config,
        **extra,
    )
