"""What a repair reports."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Change:
    """One setting that `repair` changed, or would change."""

    what: str
    before: Any
    after: Any

    def __str__(self) -> str:
        return f"{self.what}: {self.before!r} -> {self.after!r}"
