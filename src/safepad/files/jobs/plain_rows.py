"""Rows for the models that TRL's SFTTrainer does not train: encoder-decoders and classifiers."""

from dataclasses import dataclass
from typing import Any

import torch
import trl
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence

from safepad.files.data.reading import Data
from safepad.files.jobs.map_steps import processes_for
from safepad.model.protocols import Tokenizer
from safepad.read.run import TRAIN, Source
from safepad.report.errors import BadInput
from safepad.rows.schema import IGNORE


def plain_source(
    data: Data, rows: Dataset, tokenizer: Tokenizer, is_seq2seq: bool, max_length: int | None
) -> Source:
    """`rows` are those of `data`, tokenized here unless they have ids, and cut to `max_length`."""
    is_tokenized = data.columns == ("input_ids",)
    has_target = "labels" in rows.column_names if is_tokenized else "completion" in data.columns
    if is_seq2seq and not has_target:
        raise BadInput(
            f"An encoder-decoder needs prompt and completion columns, and {data.name} has none. "
            "Name them with --column prompt=NAME --column completion=NAME."
        )
    processes = processes_for(rows)
    if not is_tokenized:
        options = {"columns": data.columns, "tokenizer": tokenizer, "is_seq2seq": is_seq2seq}
        rows = rows.map(_tokenized, fn_kwargs=options, num_proc=processes)
    target = "labels" if is_tokenized else "target_ids"
    names = {"input_ids": "input_ids", **({"labels": target} if is_seq2seq else {})}
    rows = rows.map(
        lambda row: {new: row[old][:max_length] for new, old in names.items()}, num_proc=processes
    )
    collator = RightPadding(tokenizer.pad_token_id or 0)
    return Source(TRAIN, rows.select_columns(list(names)), collator, original=rows)


def _tokenized(
    row: Any, columns: tuple[str, ...], tokenizer: Tokenizer, is_seq2seq: bool
) -> dict[str, list[int]]:
    cells = [row[name] for name in columns if name != "label"]
    are_turns = isinstance(cells[0], list)
    start, whole = cells[0], cells[-1] if is_seq2seq else "" if are_turns else "".join(cells)
    if are_turns:
        turns = trl.maybe_convert_to_chatml({"messages": sum(cells, [])})["messages"]  # noqa: RUF017
        whole = tokenizer.apply_chat_template(turns, tokenize=False)
        start = tokenizer.apply_chat_template(
            turns[: len(start)], tokenize=False, add_generation_prompt=True
        )
    texts = {"input_ids": start, "target_ids": whole} if is_seq2seq else {"input_ids": whole}
    return {
        name: tokenizer(text, add_special_tokens=not are_turns)["input_ids"]
        for name, text in texts.items()
    }


@dataclass(frozen=True)
class RightPadding:
    """The stock collators refuse a tokenizer with no pad token, which has its own finding."""

    pad_id: int

    def __call__(self, rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        columns["attention_mask"] = [[1] * len(ids) for ids in columns["input_ids"]]
        pads = {"input_ids": self.pad_id, "labels": IGNORE, "attention_mask": 0}
        return {
            name: pad_sequence([torch.tensor(one).long() for one in cells], True, pads[name])
            for name, cells in columns.items()
        }
