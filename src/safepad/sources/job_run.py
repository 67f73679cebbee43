"""From a saved model and a data file to a `Run`, without loading the model's weights."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from safepad.core.errors import BadInput, blamed_on, is_out_of_space
from safepad.core.preparation import Preparation, PreparedRun, TrainerFailure
from safepad.core.run import TRAIN, Run, Source
from safepad.core.settings import Settings
from safepad.model.structure import special_ids, task_of
from safepad.model.tokens import Tokens
from safepad.report.skip import Skip
from safepad.sources import trl_run
from safepad.sources.checkpoint import Checkpoint
from safepad.sources.data_origins import require_found
from safepad.sources.files import Data, scratch_folder
from safepad.sources.job import Job, read_splits
from safepad.sources.map_steps import MapSteps, RowFailed, described, processes_for
from safepad.sources.plain_rows import plain_source
from safepad.sources.quiet import hush_libraries
from safepad.sources.trainer import run_of_trainer
from safepad.sources.trl_config import TrlConfig
from safepad.sources.weightless import SavedRows, open_checkpoint, skeleton

#: SFTTrainer's default, for the models that it does not train.
_MAX_LENGTH = 1024


@contextmanager
def opened(job: Job) -> Iterator[Run]:
    """The run lasts as long as the scratch folder that holds its rows."""
    hush_libraries()
    for name in job.files.names:
        require_found(name)
    config = TrlConfig() if job.config_path is None else TrlConfig.read(job.config_path)
    with scratch_folder() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        run, peft_config = _run_without_data(job, config)
        if job.has_data:
            has_template = Tokens(run.tokenizer).has_template
            data, skipped = read_splits(job, config, has_template, scratch)
            run = replace(run, skipped=tuple(skipped))
            run = _with_data(run, job, config, data, peft_config, scratch)
        yield run


def _run_without_data(job: Job, config: TrlConfig) -> tuple[Run, Any]:
    """The run, and the LoRA config that its trainer will get."""
    checkpoint, tokenizer = open_checkpoint(job.model, job.trust_remote_code)
    peft_config = config.peft_config()
    with blamed_on(f"Cannot read the weights of {job.model}", "Download or save them again."):
        model, saved = skeleton(checkpoint), checkpoint.describe(tokenizer)
        output_rows = SavedRows(_once_trained(checkpoint, peft_config), model)
    template = job.chat_template or config.values.get("chat_template_path")
    if template and trl_run.use_chat_template(template, tokenizer, model):
        output_rows.unreadable = "the chat template adds tokens, which have no rows in it yet"
    run = Run(tokenizer, model, saved=saved, output_rows=output_rows, on_command_line=True)
    return run, peft_config


def _once_trained(checkpoint: Checkpoint, peft_config: Any) -> Checkpoint:
    """With LoRA settings, it is known which rows of the output embedding stay frozen."""
    if peft_config is None or checkpoint.adapter is not None:
        return checkpoint
    adapter = {**peft_config.to_dict(), "base_model_name_or_path": checkpoint.name}
    return replace(checkpoint, adapter=adapter)


def _with_data(
    run: Run, job: Job, config: TrlConfig, data: dict[str, Data], peft_config: Any, scratch: Path
) -> PreparedRun:
    task, train = task_of(run.model), data[TRAIN]
    name = job.trainer or trl_run.trainer_for(train.columns, task == "classification")
    if name == "reward":
        model = trl_run.as_reward_model(run.model, job.trust_remote_code)
        run = replace(run, model=model, output_rows=None)
    uses_trl = task == "causal" or name != "sft"
    steps = MapSteps({split: one.rows for split, one in data.items()})
    max_length, failure = job.max_length or config.values.get("max_length", _MAX_LENGTH), None
    if uses_trl:
        run, arguments = _with_arguments(run, job, config, name, train, scratch)
        max_length = getattr(arguments, "max_length", None)
    try:
        with steps.watching():
            if uses_trl:
                parts = (run.tokenizer, run.model, arguments, steps.splits, peft_config)
                trainer = trl_run.build_trainer(name, *parts)
                trainer.get_train_dataloader()  # It raises if the steps have left no column.
            else:
                parts = (steps.splits[TRAIN], run.tokenizer, task == "seq2seq", max_length)
                sources = (plain_source(train, *parts),)
    except Exception as error:
        if isinstance(error, BadInput) or is_out_of_space(error):
            raise
        failure = _failure(error)
    is_empty = any(one.split == TRAIN and one.count == one.total for one in steps.dropped)
    if failure is not None or is_empty:
        run = replace(run, sources=(Source(TRAIN, []),), settings=Settings(max_length=max_length))
    elif uses_trl:
        run = _as_trained(run, run_of_trainer(trainer))
    else:
        run = replace(run, sources=sources, settings=Settings(max_length=max_length))
    original_ids = tuple(special_ids(run.model))
    lengths = Counter(steps.lengths[TRAIN].tolist() if TRAIN in steps.lengths else ())
    preparation = Preparation(
        trl_run.class_name(name) if uses_trl else None,
        train.read_as,
        max_length,
        lengths,
        tuple(steps.dropped),
        None if is_empty else failure,
    )
    run = replace(
        run,
        sources=tuple(replace(one, unprepared=data[one.name].rows) for one in run.sources),
        settings=replace(run.settings, will_align_ids=True, original_ids=original_ids),
    )
    return PreparedRun(**vars(run), preparation=preparation)


def _with_arguments(
    run: Run, job: Job, config: TrlConfig, name: trl_run.TrainerName, train: Data, scratch: Path
) -> tuple[Run, Any]:
    """The trainer's arguments, and the run with a skip for each setting that is not used."""
    kind = trl_run.config_class(name)
    overrides = {"dataset_num_proc": processes_for(train.rows), "chat_template_path": None}
    if job.max_length is not None:
        overrides["max_length"] = job.max_length
    if job.files.text_column is not None:
        overrides["dataset_text_field"] = "text"
    arguments = config.arguments(kind, scratch, **overrides)
    unused = config.unknown_keys(kind)
    if job.max_length is not None and not hasattr(arguments, "max_length"):
        unused.append("--max-length")
    skipped = [Skip(", ".join(unused), f"{kind.__name__} has no such setting")] if unused else []
    return replace(run, skipped=(*run.skipped, *skipped)), arguments


def _as_trained(run: Run, of_trainer: Run) -> Run:
    return replace(
        of_trainer,
        saved=of_trainer.saved or run.saved,
        output_rows=run.output_rows,
        has_trainer=False,
        on_command_line=True,
        skipped=(*run.skipped, *of_trainer.skipped),
    )


def _failure(error: Exception) -> TrainerFailure:
    if isinstance(error, RowFailed):
        split, row, text = error.args
        return TrainerFailure(text, split, row)
    return TrainerFailure(described(error))
