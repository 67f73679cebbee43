"""From a saved model and a data file to a `Run`, without loading the model's weights."""

import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets

from safepad.files.data.origins import require_found
from safepad.files.data.reading import Data, scratch_folder
from safepad.files.jobs import trl_run
from safepad.files.jobs.job import Job, read_splits
from safepad.files.jobs.plain_rows import tokenized_plainly
from safepad.files.jobs.traced_rows import Trace, processes_for, traced, untraced
from safepad.files.jobs.trl_config import TrlConfig
from safepad.model.structure import special_ids, task_of
from safepad.model.tokens import Tokens
from safepad.read.preparation import Preparation
from safepad.read.run import TRAIN, Run, Source
from safepad.read.trainer import run_of_trainer
from safepad.report.errors import BadInput, blamed_on, is_out_of_space
from safepad.report.findings import Skip
from safepad.report.libraries import hush_libraries
from safepad.rows.settings import Settings
from safepad.saved.checkpoint import Checkpoint
from safepad.saved.weightless import SavedRows, open_checkpoint, skeleton

#: SFTTrainer's default, for the models that it does not train.
_MAX_LENGTH = 1024
#: From this size, preparing the rows takes long enough to show progress bars.
_SLOW_BYTES = 1_000_000


@contextmanager
def opened(job: Job) -> Iterator[Run]:
    """The run lasts as long as the scratch folder that holds its rows."""
    hush_libraries()
    for name in job.files.names:
        require_found(name)
    config = TrlConfig() if job.config_path is None else TrlConfig.read(job.config_path)
    if job.max_length is not None:
        config = replace(config, values={**config.values, "max_length": job.max_length})
    with scratch_folder() as scratch, warnings.catch_warnings(), trl_run.as_only_process():
        warnings.simplefilter("ignore")
        run = _run_without_data(job, config)
        if job.has_data:
            has_template = Tokens(run.tokenizer).has_template
            data, skipped = read_splits(job, config, has_template, scratch)
            if job.save_rows is not None:
                with blamed_on(f"Cannot write {job.save_rows}", "Give --save-rows another file."):
                    data[TRAIN].rows.to_parquet(job.save_rows)
            if data[TRAIN].rows.data.nbytes > _SLOW_BYTES and sys.stderr.isatty():
                datasets.enable_progress_bars()
            run = replace(run, skipped=tuple(skipped))
            run = _with_data(run, job, config, data, scratch)
        yield run


def _run_without_data(job: Job, config: TrlConfig) -> Run:
    checkpoint, tokenizer = open_checkpoint(job.model, job.trust_remote_code)
    peft_config = config.peft_config()
    with blamed_on(f"Cannot read the weights of {job.model}", "Download or save them again."):
        model, saved = skeleton(checkpoint), checkpoint.describe(tokenizer)
        output_rows = SavedRows(_once_trained(checkpoint, peft_config), model)
    template = job.chat_template or config.values.get("chat_template_path")
    if template and trl_run.use_chat_template(template, tokenizer, model):
        output_rows.unreadable = "the chat template adds tokens, which have no rows in it yet"
    return Run(tokenizer, model, saved=saved, output_rows=output_rows, on_command_line=True)


def _once_trained(checkpoint: Checkpoint, peft_config: Any) -> Checkpoint:
    """With LoRA settings, it is known which rows of the output embedding stay frozen."""
    if peft_config is None or checkpoint.adapter is not None:
        return checkpoint
    adapter = {**peft_config.to_dict(), "base_model_name_or_path": checkpoint.name}
    return replace(checkpoint, adapter=adapter)


def _with_data(run: Run, job: Job, config: TrlConfig, data: dict[str, Data], scratch: Path) -> Run:
    task, train = task_of(run.model), data[TRAIN]
    name = job.trainer or trl_run.trainer_for(train.form.columns, task)
    if name == "reward":
        model = trl_run.as_reward_model(run.model, job.trust_remote_code)
        run = replace(run, model=model, output_rows=None)
    traces = {split: Trace(split, one) for split, one in data.items()}
    splits = {split: traced(one.rows, traces[split]) for split, one in data.items()}
    if task == "causal" or name != "sft":
        run, arguments = _with_arguments(run, job, config, name, train, scratch)
        trainer = trl_run.class_name(name)
        max_length = getattr(arguments, "max_length", None)
        prepare = partial(_by_trl, run, name, arguments, splits, config.peft_config())
    else:
        trainer, max_length = None, config.values.get("max_length", _MAX_LENGTH)
        prepare = partial(tokenized_plainly, run, train, splits[TRAIN], max_length)
    # This stays the run if no row comes through.
    run = replace(run, sources=(Source(TRAIN, []),), settings=Settings(max_length=max_length))
    failure = None
    try:
        prepared = prepare()
    except Exception as error:
        if isinstance(error, BadInput) or is_out_of_space(error):
            raise
        # Where every row was dropped, that is the cause, and the exception only follows from it.
        if len(traces[TRAIN].kept):
            failed = next((one for one in traces.values() if one.errors), traces[TRAIN])
            failure = failed.failure(error)
    else:
        run = prepared if len(traces[TRAIN].kept) else run
    lengths = traces[TRAIN].lengths
    preparation = Preparation(
        trainer,
        train.form.read_as,
        None if run.settings.splits_documents else max_length,
        Counter(() if lengths is None else lengths.tolist()),
        tuple(filter(None, map(Trace.dropped, traces.values()))),
        failure,
        {split: trace.file_split() for split, trace in traces.items()},
    )
    sources = [replace(one, unprepared=traces[one.name].unprepared()) for one in run.sources]
    original_ids = tuple(special_ids(run.model))
    settings = replace(run.settings, will_align_ids=True, original_ids=original_ids)
    return replace(run, sources=tuple(sources), settings=settings, preparation=preparation)


def _by_trl(run: Run, name: str, arguments: Any, splits: dict[str, Any], peft_config: Any) -> Run:
    trainer = trl_run.build_trainer(name, run.tokenizer, run.model, arguments, splits, peft_config)
    trainer.train_dataset = untraced(trainer.train_dataset)
    trainer.eval_dataset = untraced(trainer.eval_dataset)
    if name == "grpo" and "prompt" not in splits[TRAIN].column_names:
        raise KeyError("prompt")  # As its first step would.
    trainer.get_train_dataloader()  # It raises if the steps have left no row or no column.
    of_trainer = run_of_trainer(trainer)
    return replace(
        of_trainer,
        saved=of_trainer.saved or run.saved,
        output_rows=run.output_rows,
        has_trainer=False,
        on_command_line=True,
        skipped=(*run.skipped, *of_trainer.skipped),
    )


def _with_arguments(
    run: Run, job: Job, config: TrlConfig, name: str, train: Data, scratch: Path
) -> tuple[Run, Any]:
    """The trainer's arguments, and the run with a skip for each setting that is not used."""
    kind = trl_run.config_class(name)
    overrides: dict[str, Any] = {"dataset_num_proc": processes_for(train.rows)}
    overrides["chat_template_path"] = None  # The tokenizer has that template by now.
    if job.files.text_column is not None:
        overrides["dataset_text_field"] = "text"
    arguments = config.arguments(kind, scratch, **overrides)
    unused = config.unknown_keys(kind)
    skipped = [Skip(", ".join(unused), f"{kind.__name__} has no such setting")] if unused else []
    return replace(run, skipped=(*run.skipped, *skipped)), arguments
