"""What a repair reports."""

from dataclasses import dataclass, field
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
