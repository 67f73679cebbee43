"""Changes to live objects that can be taken back."""

from collections.abc import Callable
from functools import partial
from typing import Any

from safepad.repairing.change import Change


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
