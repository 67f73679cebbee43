"""Preparing and collating rows as SFTTrainer does, without needing TRL."""

from dataclasses import dataclass
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset
from packaging.version import Version

from safepad.collate.arrays import ones_then_zeros, pad_integers
from safepad.core.errors import BadInput, blamed_on
from safepad.core.objective import Task
from safepad.core.progress import progress
from safepad.core.schema import IGNORE
from safepad.evidence.text import render, with_eos
from safepad.model.encoding import encode_all
from safepad.model.tokens import Tokens
from safepad.sources.files import Data, Row

_ROWS_A_BATCH = 128
_IDS = pa.list_(pa.int64())
_PREPARED = pa.schema(
    {"input_ids": _IDS, "labels": _IDS, "uncut_length": pa.int64(), "text": pa.string()}
)
_LARGEST_ID = 2**63 - 1
_Prepared = tuple[list[int], list[int], str]


#: The first release of TRL whose SFTTrainer is known to do each of these.
DROPS_UNLABELLED, TRAINS_MERGED_TOKEN, ADDS_END_OF_TURN = (1, 9), (1, 14, 2), (1, 20)


def trl_does(since: tuple[int, ...]) -> bool:
    """With no TRL installed, rows are prepared as the newest one does it."""
    try:
        return Version(metadata.version("trl")).release >= since
    except metadata.PackageNotFoundError:
        return True


@dataclass
class Preparation:
    tokens: Tokens
    task: Task | None
    data: Data
    max_length: int
    trains_merged_token: bool

    def write(self, path: Path) -> Any:
        """The rows as a dataset on disk, with each one's text and its length before the cut."""
        numbered = enumerate(self.data.rows())
        with (
            pa.ipc.new_stream(str(path), _PREPARED) as writer,
            progress("safepad: tokenizing", self.data.size) as bar,
        ):
            while batch := dict(islice(numbered, _ROWS_A_BATCH)):
                ids, labels, texts = zip(*self._prepared(batch), strict=True)
                lengths = [max(map(len, pair)) for pair in zip(ids, labels, strict=True)]
                cut = ([row[: self.max_length] for row in column] for column in (ids, labels))
                writer.write_table(pa.table([*cut, lengths, texts], schema=_PREPARED))
                bar.update(len(batch))
        return Dataset.from_file(str(path))

    def _prepared(self, batch: dict[int, Row]) -> list[_Prepared]:
        if self.data.columns == ("input_ids",):
            return [self._given(row, number) for number, row in batch.items()]
        prepared = self._tokenized(batch)
        if self.task == "causal" and isinstance(self.data.first.get("labels"), list):
            own = [self._integers(row, "labels", number) for number, row in batch.items()]
            return [
                (ids, labels, text) for (ids, _, text), labels in zip(prepared, own, strict=True)
            ]
        return prepared

    def _given(self, row: Row, number: int) -> _Prepared:
        ids, first = self._integers(row, "input_ids", number), self.data.first
        if "labels" in first:
            return ids, self._integers(row, "labels", number), ""
        labels, completes = ids, "prompt" in first and "completion" in first
        for name in ("assistant_masks", *["completion_mask"] * completes):
            mask = self._integers(row, name, number) if name in first else [1] * len(ids)
            if len(mask) != len(ids):
                raise BadInput(
                    f"{self.data.name}: row {number} has {len(ids)} 'input_ids' but {len(mask)} "
                    f"{name!r}. Give it one value for each id."
                )
            labels = [label if kept else IGNORE for label, kept in zip(labels, mask, strict=True)]
        return ids, labels, ""

    def _integers(self, row: Row, name: str, number: int) -> list[int]:
        values = row.get(name)
        if not isinstance(values, list) or not all(
            isinstance(one, int) and abs(one) < _LARGEST_ID for one in values
        ):
            raise BadInput(
                f"{self.data.name}: row {number} has {values!r:.40} for {name!r}. "
                "It must be a list of integers, which JSON Lines and Parquet can hold."
            )
        return list(map(int, values))

    def _tokenized(self, batch: dict[int, Row]) -> list[_Prepared]:
        tokenizer, specials = self.tokens.tokenizer, not self.holds_conversations
        starts, texts = zip(*(self._texts(row, n) for n, row in batch.items()), strict=True)
        wholes = encode_all(tokenizer, list(texts), specials=specials)
        if len(self.data.columns) == 1:
            return list(zip(wholes, wholes, texts, strict=True))
        prompts = encode_all(tokenizer, list(starts), specials=specials)
        if self.task == "seq2seq":
            return list(zip(prompts, wholes, texts, strict=True))
        labels = [self._masked(*pair) for pair in zip(prompts, wholes, strict=True)]
        return list(zip(wholes, labels, texts, strict=True))

    def _masked(self, prompt: list[int], whole: list[int]) -> list[int]:
        """A prompt's last token may merge with the answer's first."""
        length = min(len(prompt), len(whole))
        if self.trains_merged_token:
            pairs = enumerate(zip(prompt, whole, strict=False))
            length = next((place for place, (one, other) in pairs if one != other), length)
        return [IGNORE] * length + whole[length:]

    @property
    def holds_conversations(self) -> bool:
        name = self.data.columns[0]
        listed = name != "input_ids" and isinstance(self.data.first[name], list)
        return listed or name in ("messages", "conversations")

    def _texts(self, row: Row, number: int) -> tuple[str, str]:
        """The prompt, and the whole text; for an encoder-decoder, the source and the target."""
        tokens, cells = self.tokens, [row[name] for name in self.data.columns]
        where = f"{self.data.name}: row {number}"
        for name, cell in zip(self.data.columns, cells, strict=True):
            self._require_form(cell, where, name)
        if not self.holds_conversations:
            start, text = cells[0], cells[-1] if self.task == "seq2seq" else "".join(cells)
            text = with_eos(tokens, text) if self.task == "causal" else text
        elif not tokens.template_source:
            raise BadInput(
                f"{self.data.name} holds conversations, and the tokenizer has no chat template. "
                "Use an instruct model, or set tokenizer.chat_template and save the tokenizer."
            )
        else:
            with blamed_on(f"{where} is refused by the chat template", "Mend or drop that row."):
                start = render(tokens, cells[0], row, prompt=True) if len(cells) > 1 else ""
                text = render(tokens, [turn for cell in cells for turn in cell], row)
        with blamed_on(f"{where} holds half of a character", "Mend or drop that row."):
            (start + text).encode()
        return start, text

    def _require_form(self, cell: Any, where: str, name: str) -> None:
        if not self.holds_conversations:
            wrong, form = [] if isinstance(cell, str) else [cell], "text"
        else:
            turns = cell if isinstance(cell, list) and cell else [cell]
            wrong = [turn for turn in turns if turn is cell or not _is_turn(turn)]
            form = "a list of turns, each with a role and content"
        if wrong:
            raise BadInput(f"{where} has {wrong[0]!r:.60} for {name!r}. Give every row {form}.")


def _is_turn(turn: Any) -> bool:
    given = {name for name in turn if turn[name] is not None} if isinstance(turn, dict) else set()
    return bool(given & {"role", "from"} and given & {"content", "value", "tool_calls"})


@dataclass
class SFTCollator:
    """Pads on the right, and mends nothing."""

    filler: int

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        batch = {}
        for name, filler in (("input_ids", self.filler), ("labels", IGNORE)):
            if name in rows[0]:
                values = [row[name] for row in rows]
                batch[name] = pad_integers(values, max(1, *map(len, values)), filler, left=False)
        lengths = [len(row["input_ids"]) for row in rows]
        batch["attention_mask"] = ones_then_zeros(lengths, batch["input_ids"].shape[1], left=False)
        return batch
