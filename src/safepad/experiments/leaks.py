"""The law that a row reads only itself, and all of itself.

Each experiment changes what a row must not read, or must, and sees whether its output changes.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby, product
from typing import Literal

from safepad.experiments.call import Call
from safepad.experiments.harness import Harness, View
from safepad.model.late import torch
from safepad.model.objective import GENERATING
from safepad.report.errors import Unavailable
from safepad.rows.schema import IGNORE

#: What a row's output depends on, and must not.
LeakSource = Literal["later", "later-unpadded", "left", "right", "packed", "beside"]

_TARGETS = ("decoder_input_ids", "labels", "decoder_attention_mask", "decoder_position_ids")
#: Where in a row it is tried. Rounding can send one token to another expert, so a leak counts
#: only if it shows at each place.
_PLACES = (0.1, 0.4, 0.7)
#: A model may be built to forget, or to slide a window, but not within this many tokens.
_REACH = 128
#: How many other words a text's start is tried with, before it counts as hidden.
_WORDS = 12


@dataclass(frozen=True)
class Leak:
    source: LeakSource
    #: The relative change of the row's output. Infinite where it becomes NaN.
    change: float
    #: The largest change that rounding could explain.
    tolerance: float


#: By the name of each experiment that was tried: what it found, or why it could not be run.
Results = dict[str, Leak | bool | str | None]


class Experiments:
    """The experiments on the shortest and the longest row of a batch."""

    def __init__(self, harness: Harness, call: Call, task: str | None, fixed: set[int]) -> None:
        """The ids in `fixed` are never replaced, since a model may count them or pool at them."""
        self._harness, self._task, self._fixed = harness, task, torch.tensor([IGNORE, *fixed])
        lengths = sum((call.real(side).sum(1) for side in call.sides), torch.zeros(len(call)))
        order = [row for row in lengths.argsort().tolist() if lengths[row] or not call.sides]
        if not order:
            raise Unavailable("the batch attends to no token")
        self._short, self._long = order[0], order[-1]
        self._call, self._has_separable_rows = call, False
        # `later_tokens` leaves these calls, whose outputs then save the others a pass.
        self._unpadded: Call | None = None
        self._long_ends_otherwise: Call | None = None
        self._rows_alone: dict[int, Call] = {}
        # A column of images may have as many entries as there are rows by chance.
        with suppress(Unavailable):
            rows = sorted({self._short, self._long})
            harness.is_pooled(both := call.rows(rows))  # This runs the model, whose output is kept.
            self._call, self._has_separable_rows = both, True
            self._short, self._long = rows.index(self._short), rows.index(self._long)

    def run(self) -> Results:
        """One fault would blur what the experiments after it show, so they are left out."""
        order = [self.other_rows, self.pooling_misses_the_end, self.misses_the_start]
        if self._task in GENERATING:
            order = [self.later_tokens, self.other_rows, self.misses_the_start]
        results: Results = {}
        for experiment in order:
            try:
                results[experiment.__name__] = found = experiment()
            except Unavailable as reason:
                results[experiment.__name__], found = str(reason), None
            if found:
                break
        return results

    def later_tokens(self) -> Leak | None:
        """A model may get its causal mask only with padding, so a row is also tried with none."""
        if leak := self._later(self._call, self._long, "later"):
            return leak
        is_padded = not self._call.is_packed and self._call.padding(self._short)
        if not is_padded or not self._has_separable_rows:
            return None
        # The short row costs less, and shows as much if it trains enough words.
        is_enough = len(self._trained_pairs(self._call, self._short)[1]) >= _REACH
        self._unpadded = self._alone(self._short if is_enough else self._long)
        return self._later(self._unpadded, 0, "later-unpadded")

    def other_rows(self) -> Leak | None:
        leak = self._other_rows() if self._call.sides else None
        if leak is None and self._call.media:
            raise Unavailable(f"padding is tried in text only, and not in {self._call.media[0]}")
        return leak

    def _other_rows(self) -> Leak | None:
        call = self._call
        if self._call.is_packed:
            return self._packed()
        reference = self._view(call, self._short)
        self._harness.read(reference)  # If the batch cannot be run at all, that is the reason.
        # Padding on the right comes later, which is the other experiment's subject.
        if (side := call.padding(self._short)) and (side == "left" or self._task != "causal"):
            alone = self._view(self._alone(self._short), 0)
            if leak := self._leak(side, alone, reference):
                return leak
        if len(call) == 1:
            return None
        if (other := self._long_ends_otherwise) is not None:
            ids, other_ids = (one.columns[call.sides[0]][self._long] for one in (call, other))
            # A layer may mix rows position by position, so the change must lie beside the row.
            if (beside := (ids != other_ids).cpu() & reference.positions).any():
                return self._leak(
                    "beside", *(View(one, self._short, beside) for one in (call, other))
                )
        others = (torch.arange(len(call)) != self._short)[:, None]
        for name in call.sides:
            call = self._replaced(call, name, others & self._is_text(call, name))
        return self._leak("beside", reference, self._view(call, self._short))

    def misses_the_start(self) -> bool:
        """Whether the output at a text's end is the very same when it starts on other words."""
        call = self._unpadded or self._call
        # With no attention there is no mask, and half precision can round a faint memory away.
        if not call.sides or not self._harness.has_attention:
            return False
        name, views, texts = call.sides[0], [], {}
        for row in {0} if self._unpadded else {self._short, self._long}:
            if len(text := self._longest_text(call, name, row)[:_REACH]) > 1:
                last = torch.arange(call.columns[name].shape[1]) == text[-1]
                texts[row] = text[:-1]
                views.append(
                    self._view(call, row) if self._task == "seq2seq" else View(call, row, last)
                )
        if not views:
            raise Unavailable("no row of the batch has two words in a row")
        changes = [self._at(call, name, {row: text[:1] for row, text in texts.items()})]
        # Rounding or sharp attention can pass over some words. Only a mask hides every one.
        where = torch.zeros_like(call.real(name))
        for row, text in texts.items():
            where[row, text[:3]] = True
        words = call.columns[name].cpu()[self._is_text(call, name)].unique()[:_WORDS]
        changes += [call.altered(name, where, word) for word in words.tolist()]
        if not self._harness.is_ignored(views, changes):
            return False
        # New tokens may share one embedding, and then not even their own positions change.
        has_positions = self._task != "seq2seq" and not self._harness.is_pooled(call)
        if has_positions and self._harness.is_ignored(
            [self._view(call, r) for r in texts], changes
        ):
            raise Unavailable("the model cannot tell the batch's first words apart yet")
        return True

    def pooling_misses_the_end(self) -> bool:
        """Whether a pooled output is the very same when the row ends on other words."""
        call, rows = self._call, {self._short, self._long}
        if call.is_packed or not call.sides or not self._harness.is_pooled(call):
            return False
        views = [self._view(call, row) for row in rows]
        return self._harness.is_ignored(views, self._other_endings(rows))

    def _other_endings(self, rows: set[int]) -> Iterator[Call]:
        """The last word is replaced first. Rounding can hide that, so then the whole ending is."""
        for words, with_markers in ((1, False), (3, False), (1, True)):
            call = self._call
            for name, row in product(call.sides, rows):
                text, real = _places(self._is_text(call, name)[row]), _places(call.real(name)[row])
                if not text:
                    raise Unavailable("a row holds only special tokens")
                ending = real[real.index(text[-1]) :] if with_markers else text[-words:]
                call = self._at(call, name, {row: ending})
            yield call

    def _longest_text(self, call: Call, name: str, row: int) -> list[int]:
        """The places of the most words with no special token between them, which might end a
        document that a model keeps apart on purpose.
        """
        documents = call.documents(name)[row] * self._is_text(call, name)[row]
        runs = groupby(range(len(documents)), documents.tolist().__getitem__)
        return max((list(places) for number, places in runs if number), key=len, default=[])

    def _at(self, call: Call, name: str, places: dict[int, list[int]]) -> Call:
        """The call with other words at these places of these rows."""
        for row, own in places.items():
            where = torch.zeros_like(call.real(name))
            where[row, own] = True
            call = self._replaced(call, name, where)
        return call

    def _trained_pairs(self, call: Call, row: int) -> tuple[str, list[int]]:
        """The column that the decoder reads, and where one trained word precedes another in it."""
        inputs = _TARGETS[:2] if self._task == "seq2seq" else call.sides
        if (name := next((one for one in inputs if one in call.columns), None)) is None:
            raise Unavailable("the batches hold no ids for the decoder")
        text, labels = self._is_text(call, name), call.columns.get("labels")
        trained = text[row].clone()
        if isinstance(labels, torch.Tensor) and labels.shape == text.shape:
            trained &= labels[row].cpu() != IGNORE
        if self._task == "causal" and trained.any():  # Of packed documents, take the longest.
            documents = call.documents(name)[row]
            trained &= documents == documents[trained].mode().values
        return name, _places(trained[:-1] & trained[1:])

    def _later(self, call: Call, row: int, source: LeakSource) -> Leak | None:
        """Only a trained position counts: a prefix LM reads its prompt both ways on purpose."""
        name, places = self._trained_pairs(call, row)
        if not places:
            raise Unavailable("no row of the batch has two trained words in a row")
        text = self._is_text(call, name)
        leaks, index = [], torch.arange(text.shape[1])
        for place in dict.fromkeys(places[int(share * len(places))] for share in _PLACES):
            where = torch.zeros_like(text)
            where[row] = text[row] & (index > place)
            other = self._replaced(call, name, where)
            if call is self._call and self._task == "causal":
                self._long_ends_otherwise = other
            views = (View(one, row, index == place) for one in (call, other))
            if (leak := self._leak(source, *views)) is None:
                return None
            leaks.append(leak)
        return min(leaks, key=lambda leak: leak.change)

    def _packed(self) -> Leak | None:
        """The second document is watched, while all the others change."""
        call, name = self._call, self._call.sides[0]
        documents = call.documents(name)
        row = int(documents.max(1).values.argmax())
        own = documents[row] == 2
        where = self._is_text(call, name)
        where[row] &= ~own
        other = self._replaced(call, name, where)
        return self._leak("packed", View(call, row, own), View(other, row, own))

    def _leak(self, source: LeakSource, reference: View, other: View) -> Leak | None:
        excess = self._harness.excess(reference, other)
        return excess and Leak(source, *excess)

    def _alone(self, row: int) -> Call:
        """The same call each time, since the harness keeps an output by its call."""
        if not self._has_separable_rows:
            raise Unavailable("one row cannot be taken out of the batch")
        apart = _TARGETS if self._task == "seq2seq" else ()
        return self._rows_alone.setdefault(row, self._call.alone(row, apart))

    def _view(self, call: Call, row: int) -> View:
        if self._task == "seq2seq" and "labels" in call.columns:
            return View(call, row, call.columns["labels"][row].cpu() != IGNORE)
        return View(call, row, call.real(call.sides[0])[row])

    def _is_text(self, call: Call, name: str) -> torch.Tensor:
        is_text = ~torch.isin(call.columns[name].cpu(), self._fixed)
        return is_text & call.real(name) if name in call.sides else is_text

    def _replaced(self, call: Call, name: str, where: torch.Tensor) -> Call:
        """The new token is one of the batch's own or a lower id, so the model has an embedding."""
        ids = call.columns[name].cpu()
        if not where.any():
            return call
        old, words = int(ids[where][0]), ids[self._is_text(call, name)].tolist()
        lower = (one for one in range(old)[::-1] if one not in self._fixed)
        if (new := next((one for one in chain(words, lower) if one != old), None)) is None:
            raise Unavailable("the batch holds only one word")
        return call.altered(name, where, new)


def _places(flags: torch.Tensor) -> list[int]:
    return flags.nonzero()[:, 0].tolist()
