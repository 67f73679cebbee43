"""Rows for the models that TRL's SFTTrainer does not train: encoder-decoders and classifiers."""

import copy
from dataclasses import replace
from typing import Any

import transformers
from datasets import Dataset

from safepad.files.data.reading import Data
from safepad.files.jobs.traced_rows import processes_for, untraced
from safepad.model.structure import task_of
from safepad.read.example import example_in
from safepad.read.run import TRAIN, Run, Source
from safepad.report.errors import BadInput
from safepad.rows.settings import Settings


def tokenized_plainly(run: Run, data: Data, rows: Dataset, max_length: int | None) -> Run:
    """`run` with the `rows` of `data`, tokenized unless they have ids, and cut to `max_length`."""
    tokenizer, is_seq2seq = run.tokenizer, task_of(run.model) == "seq2seq"
    is_tokenized = data.form.columns == ("input_ids",)
    if is_seq2seq and ("labels" if is_tokenized else "completion") not in rows.column_names:
        raise BadInput(
            f"An encoder-decoder needs prompt and completion columns, and {data.name} has none. "
            "Name them with --column prompt=NAME --column completion=NAME."
        )
    processes = processes_for(rows)
    if not is_tokenized:
        options = {"column": data.form.columns[0], "tokenizer": tokenizer, "is_seq2seq": is_seq2seq}
        rows = rows.map(_tokenized, fn_kwargs=options, num_proc=processes)
    target = "labels" if is_tokenized else "target_ids"
    names = {"input_ids": "input_ids", **({"labels": target} if is_seq2seq else {})}
    rows = rows.map(
        lambda row: {new: row[old][:max_length] for new, old in names.items()}, num_proc=processes
    )
    rows = untraced(rows)
    kind = "DataCollatorForSeq2Seq" if is_seq2seq else "DataCollatorWithPadding"
    collator = getattr(transformers, kind)(_padding_on_the_right(tokenizer))
    source = Source(TRAIN, rows.select_columns(list(names)), collator, original=rows)
    return replace(run, sources=(source,), settings=Settings(max_length=max_length))


def _tokenized(row: Any, column: str, tokenizer: Any, is_seq2seq: bool) -> dict[str, list[int]]:
    example = example_in(row, text_column=column)
    if example is None:
        raise ValueError("the row holds neither text nor turns")

    def ids(content: Any, is_prompt: bool = False) -> list[int]:
        if example.is_chat:
            options = {"add_generation_prompt": is_prompt, **example.options}
            content = tokenizer.apply_chat_template(content, tokenize=False, **options)
        return list(tokenizer(content, add_special_tokens=not example.is_chat)["input_ids"])

    if not is_seq2seq:
        return {"input_ids": ids(example.wholes[0])}
    target = example.wholes[0] if example.is_chat else example.answers[0]
    return {"input_ids": ids(example.prompt, is_prompt=True), "target_ids": ids(target)}


def _padding_on_the_right(tokenizer: Any) -> Any:
    """The stock collators refuse a tokenizer with no pad token, which has its own finding."""
    twin = copy.deepcopy(tokenizer)
    twin.padding_side = "right"
    twin.pad_token = twin.pad_token or twin.convert_ids_to_tokens(0)
    return twin
