"""Preparing and collating rows as SFTTrainer does, without needing TRL."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import Features, Sequence, Value

from safepad.cli.errors import BadInput, blamed_on
from safepad.collate.arrays import ones_then_zeros, pad_integers
from safepad.encoding import encode_all
from safepad.evidence.text import render, with_eos
from safepad.models import Task
from safepad.tokens import IGNORE, Tokens

_ROWS_A_BATCH = 128
_IDS = Sequence(Value("int64"))


@dataclass
class Preparation:
    tokens: Tokens
    task: Task | None
    name: str
    columns: tuple[str, ...]
    max_length: int

    def apply(self, dataset: Any, scratch: Path) -> Any:
        """Adds `input_ids`, `labels` and each row's `uncut_length`."""
        made = {"input_ids": _IDS, "labels": _IDS, "uncut_length": Value("int64")}
        return dataset.map(
            self._batch,
            batched=True,
            batch_size=_ROWS_A_BATCH,
            with_indices=True,
            features=Features({**dataset.features, **made}),
            cache_file_name=str(scratch / "prepared.arrow"),
            new_fingerprint="prepared",  # Spares hashing the tokenizer.
            desc="safepad: tokenizing",
        )

    def _batch(self, batch: Mapping[str, list[Any]], index: list[int]) -> dict[str, Any]:
        rows = [dict(zip(batch, cells, strict=True)) for cells in zip(*batch.values(), strict=True)]
        if self.columns == ("input_ids",):
            pairs = [self._given(row, number) for row, number in zip(rows, index, strict=True)]
        else:
            pairs = self._tokenized(rows, index)
        return {
            "input_ids": [ids[: self.max_length] for ids, _ in pairs],
            "labels": [labels[: self.max_length] for _, labels in pairs],
            "uncut_length": [max(len(ids), len(labels)) for ids, labels in pairs],
        }

    def _given(self, row: dict[str, Any], number: int) -> tuple[list[int], list[int]]:
        masks = [
            "assistant_masks",
            *["completion_mask"] * ("prompt" in row and "completion" in row),
        ]
        names = ["input_ids", *(["labels"] if "labels" in row else set(masks) & set(row))]
        for name in names:
            if not isinstance(row[name], list) or not all(type(one) is int for one in row[name]):
                raise BadInput(
                    f"{self.name}: row {number} has {row[name]!r:.40} for {name!r}. "
                    "It must be a list of integers, which JSON Lines and Parquet can hold."
                )
        ids = row["input_ids"]
        if "labels" in row:
            return ids, row["labels"]
        columns = zip(*(row[name] for name in names), strict=False)
        return ids, [token if all(kept) else IGNORE for token, *kept in columns]

    def _tokenized(self, rows: list[Any], index: list[int]) -> list[tuple[list[int], list[int]]]:
        tokenizer = self.tokens.tokenizer
        texts = [self._texts(row, number) for row, number in zip(rows, index, strict=True)]
        specials = isinstance(rows[0][self.columns[0]], str)
        wholes = encode_all(tokenizer, [whole for _, whole in texts], specials=specials)
        if len(self.columns) == 1:
            return [(ids, ids) for ids in wholes]
        prompts = encode_all(tokenizer, [prompt for prompt, _ in texts], specials=specials)
        if self.task == "seq2seq":
            return list(zip(prompts, wholes, strict=True))
        shared = [_shared_length(*pair) for pair in zip(prompts, wholes, strict=True)]
        return [(ids, [IGNORE] * n + ids[n:]) for ids, n in zip(wholes, shared, strict=True)]

    def _texts(self, row: dict[str, Any], number: int) -> tuple[str, str]:
        """The prompt, and the whole text; for an encoder-decoder, the source and the target."""
        tokens, cells = self.tokens, [row[name] for name in self.columns]
        where = f"{self.name}: row {number}"
        wants_turns = self.columns[0] in ("messages", "conversations")
        if all(isinstance(cell, str) for cell in cells) and not wants_turns:
            if self.task == "seq2seq":
                return cells[0], cells[-1]
            whole = "".join(cells)
            return cells[0], with_eos(tokens, whole) if self.task == "causal" else whole
        for name, cell in zip(self.columns, cells, strict=True):
            if not _is_conversation(cell):
                raise BadInput(
                    f"{where} has {cell!r:.60} for {name!r}. Give every row "
                    f"{'' if wants_turns else 'text, or '}a list of turns with a role and content."
                )
        if not tokens.template_source:
            raise BadInput(
                f"{self.name} holds conversations, and the tokenizer has no chat template. Use an "
                "instruct model, or set tokenizer.chat_template and save the tokenizer."
            )
        with blamed_on(f"{where} is refused by the chat template", "Mend or drop that row."):
            prompt = render(tokens, cells[0], row, prompt=True) if len(cells) > 1 else ""
            return prompt, render(tokens, [turn for cell in cells for turn in cell], row)


def _shared_length(prompt: list[int], whole: list[int]) -> int:
    """A prompt's last token may merge with the answer's first, and then belongs to the answer."""
    pairs = enumerate(zip(prompt, whole, strict=False))
    return next((place for place, (one, other) in pairs if one != other), len(prompt))


def _is_conversation(cell: Any) -> bool:
    def is_turn(turn: Any) -> bool:
        given = {name for name in turn if turn[name] is not None} if isinstance(turn, dict) else ()
        return any(name in given for name in ("role", "from")) and any(
            name in given for name in ("content", "value", "tool_calls")
        )

    return isinstance(cell, list) and bool(cell) and all(map(is_turn, cell))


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
