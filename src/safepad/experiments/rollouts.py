"""The law that what is scored is what was sampled, and that a group's samples differ."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from safepad.chat.spelling import shared_length
from safepad.model.tokens import Tokens

Ids = tuple[int, ...]


@dataclass(frozen=True)
class Rollout:
    prompt: Ids
    #: Up to the token at which generation stopped.
    completion: Ids
    #: Its reward, less any amount that its group shares. NaN if that is not known.
    advantage: float = math.nan

    @property
    def ids(self) -> Ids:
        return self.prompt + self.completion

    def likeness(self, row: Ids) -> tuple[bool, bool, int]:
        """Whether `row` has this completion and this prompt, and how far the two start alike."""
        shared = shared_length(self.ids, row)
        return row[-len(self.completion) :] == self.completion, shared >= len(self.prompt), shared


@dataclass
class Rollouts:
    """The first rollouts of a run."""

    tokens: Tokens
    #: What the generator was given, and what it wrote.
    sampled: list[Rollout] = field(default_factory=list)
    #: The real tokens of each row that the loss read.
    scored: list[Ids] = field(default_factory=list)
    #: The rewarded completions of each prompt, where it has several.
    groups: list[list[Rollout]] = field(default_factory=list)

    def add_groups(self, rollouts: list[Rollout], size: int) -> None:
        """A dataset may hold a prompt twice, and a rank may get only a part of a group."""
        by_prompt = defaultdict(list)
        for rollout in rollouts:
            by_prompt[rollout.prompt].append(rollout)
        groups = (
            own[at : at + size] for own in by_prompt.values() for at in range(0, len(own), size)
        )
        self.groups += [group for group in groups if len(group) > 1]

    @property
    def completions_differ(self) -> bool:
        return any(len({one.completion for one in group}) > 1 for group in self.groups)

    @property
    def rewards_differ(self) -> bool:
        """Also true where they are not known. Equal rewards can leave a rounding error."""
        advantages = ([one.advantage for one in group] for group in self.groups)
        return any(not np.ptp(own) <= 1e-6 for own in advantages)

    def mismatch(self) -> tuple[Rollout, Ids, int] | None:
        """A sample, the row that was scored in its place, and how many rows were never sampled.

        Some methods drop samples, and some score another model's beside their own. So it takes
        both a row that was not sampled and a sample that was not scored.
        """
        rows = [row for row in self.scored if not any(self._holds(row, s) for s in self.sampled)]
        lost = [s for s in self.sampled if not any(self._holds(row, s) for row in self.scored)]
        pairs = [(sample, row, len(rows)) for row in rows for sample in lost]
        if len(rows) < len(self.scored):  # Beside sound rows, it must share a part with its sample.
            pairs = [pair for pair in pairs if any(pair[0].likeness(pair[1])[:2])]
        return max(pairs, key=lambda pair: pair[0].likeness(pair[1]), default=None)

    def _holds(self, row: Ids, sample: Rollout) -> bool:
        """A trainer may mask a completion that was cut, or add a stop token or a tool's result."""
        if row == sample.prompt:
            return True
        rest = row[len(sample.ids) :]
        is_padded = len(rest) > 1 and set(rest) == {self.tokens.pad}
        return row[: len(sample.ids)] == sample.ids and not is_padded
