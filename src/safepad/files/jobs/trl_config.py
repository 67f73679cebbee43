"""The YAML file that TRL's own command takes, reduced to what decides the rows and the batches."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import datasets
import transformers
import trl
import yaml

from safepad.report.errors import BadInput, blamed_on

#: Of `TrainingArguments`, only these change a batch. The others are for hardware, the optimizer,
#: logs and uploads, and some would fail or act on this machine.
_FOR_BATCHES = {
    "per_device_train_batch_size",
    "per_device_eval_batch_size",
    "dataloader_drop_last",
    "remove_unused_columns",
    "group_by_length",
    "train_sampling_strategy",
    "label_smoothing_factor",
    "seed",
}
#: TRL's own settings with one of these words in their name need weights, hardware, a server or the
#: run's number of processes.
_NEEDS_MORE = (
    *("vllm", "liger", "offloading", "precompute", "init_kwargs", "ref_model", "hub_repo", "fp32"),
    *("use_transformers", "generate_during_eval", "reward_weights", "log_completions"),
    *("num_generations", "generation_batch_size", "steps_per_generation", "trust_remote_code"),
)
#: The command's other keys. `check` runs no reward function, and sets no environment variable.
_OTHER_KEYS = {"env", "reward_funcs", "reward_model_name_or_path"}


@dataclass(frozen=True)
class TrlConfig:
    name: str = "TRL's defaults"
    values: Mapping[str, Any] = field(default_factory=dict)

    @staticmethod
    def read(path: Path) -> "TrlConfig":
        with blamed_on(f"Cannot read {path}", "Give --config the YAML file that trl takes."):
            values = yaml.safe_load(path.read_bytes())
        if not isinstance(values, dict):
            raise BadInput(f"{path} holds no settings. Write them as in `max_length: 2048`.")
        return TrlConfig(str(path), {str(key): value for key, value in values.items()})

    @property
    def train_split(self) -> str:
        return str(self.values.get("dataset_train_split", "train"))

    @property
    def eval_split(self) -> str | None:
        """None if the run does not evaluate. YAML reads a bare `no` as False."""
        evaluates = self.values.get("eval_strategy") not in (None, False, "no")
        return self.values.get("dataset_test_split", "test") if evaluates else None

    def own_data(self) -> Any:
        """The `DatasetDict` that the file names, loaded as TRL's command loads it."""
        if self.values.get("dataset_streaming") or self.values.get("streaming"):
            raise BadInput(
                f"{self.name} streams its data, and checking it would download all of it. Pass a "
                "part of it with --data, or use safepad run --dry-run."
            )
        with blamed_on(f"Cannot load the data that {self.name} names", "Or pass --data."):
            if self.values.get("datasets"):
                return trl.get_dataset(self._parsed(trl.DatasetMixtureConfig))
            if name := self.values.get("dataset_name"):
                return datasets.load_dataset(name, self.values.get("dataset_config"))
        raise BadInput(f"{self.name} has no dataset_name and no datasets. Pass --data.")

    def arguments(self, kind: type, scratch: Path, **overrides: Any) -> Any:
        """A `kind`, such as `SFTConfig`, that needs no GPU and writes only to `scratch`."""
        general = _field_names(transformers.TrainingArguments) - _FOR_BATCHES
        values = {
            key: value
            for key, value in self.values.items()
            if key not in general and not any(word in key for word in _NEEDS_MORE)
        }
        here = {"output_dir": str(scratch), "use_cpu": True, "bf16": False, "report_to": "none"}
        with blamed_on(f"TRL refuses the settings in {self.name}", "Correct them there."):
            if kind.__name__ == "GRPOConfig":  # Any other beta would load a reference model.
                size = int(values.get("per_device_train_batch_size", 8))
                overrides |= {"beta": 0.0, "num_generations": 2, "generation_batch_size": 2 * size}
            return TrlConfig(self.name, values)._parsed(
                kind, gradient_checkpointing=False, **here, **overrides
            )

    def peft_config(self) -> Any:
        """None unless the file has `use_peft`."""
        if not self.values.get("use_peft"):
            return None
        with blamed_on(f"Cannot use the LoRA settings in {self.name}", "Correct them there."):
            return trl.get_peft_config(self._parsed(trl.ModelConfig))

    def unknown_keys(self, kind: type) -> list[str]:
        """TRL's command hands these to its launcher. A misspelt setting is among them."""
        kinds = (kind, trl.ScriptArguments, trl.ModelConfig, trl.DatasetMixtureConfig)
        known = _OTHER_KEYS.union(*map(_field_names, kinds))
        return [key for key in self.values if key not in known]

    def _parsed(self, kind: type, **overrides: Any) -> Any:
        """By TRL's parser, which makes a number of the "1e-5" that YAML leaves as text."""
        parser = trl.TrlParser(kind, exit_on_error=False)
        parser.set_defaults_with_config(**{**self.values, **overrides})
        return parser.parse_args_into_dataclasses([], look_for_args_file=False)[0]


def _field_names(kind: type) -> set[str]:
    return {one.name for one in fields(kind)}
