"""What a repair reports, and changes to live objects that can be taken back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any


@dataclass(frozen=True)
class Change:
    """One thing that `repair` changed, or would change.

    >>> print(Change("tokenizer.pad_token", None, "<pad>"))
    tokenizer.pad_token: None -> '<pad>'
    """

    what: str
    before: Any
    after: Any
    #: What the change costs, or what else it alters.
    note: str = field(default="", compare=False)

    def __str__(self) -> str:
        line = f"{self.what}: {self.before!r} -> {self.after!r}"
        return f"{line}. {self.note}" if self.note else line


class Edits:
    """Every edit goes through here, so that a failed repair or a dry run leaves nothing behind.

    >>> from types import SimpleNamespace
    >>> config, edits = SimpleNamespace(pad_token_id=None), Edits()
    >>> edits.set(config, "pad_token_id", 3, shown_as="config")
    >>> edits.changes
    [Change(what='config.pad_token_id', before=None, after=3, note='')]
    >>> edits.undo()
    >>> config
    namespace(pad_token_id=None)
    """

    def __init__(self) -> None:
        self.changes: list[Change] = []
        self._undoings: list[Callable[[], Any]] = []

    def set(self, owner: Any, name: str, value: Any, shown_as: str = "", note: str = "") -> None:
        """Set an attribute. Without `shown_as`, it is a detail of a listed change."""
        before = getattr(owner, name, None)
        if before is value or before == value:
            return
        if hasattr(owner, name):
            self.on_undo(partial(setattr, owner, name, before))
        else:
            self.on_undo(partial(delattr, owner, name))
        setattr(owner, name, value)
        if shown_as:
            self.changes.append(Change(f"{shown_as}.{name}", before, value, note))

    def on_undo(self, undoing: Callable[[], Any]) -> None:
        self._undoings.append(undoing)

    def undo(self) -> None:
        while self._undoings:
            self._undoings.pop()()


@contextmanager
def editing(dry_run: bool) -> Iterator[Edits]:
    """Edits that are taken back if the block raises, and under `dry_run`."""
    edits, is_kept = Edits(), False
    try:
        yield edits
        is_kept = not dry_run
    finally:
        if not is_kept:
            edits.undo()
