"""Something that safepad did not check, and why."""

from typing import Any


class Skip(str):
    """Becomes one entry of `Report.skipped`, the string "what: reason".

    >>> skip = Skip("too-long", "no model was given")
    >>> skip == "too-long: no model was given", skip.what
    (True, 'too-long')
    """

    #: A finding's code, a metric's name, or a few words for a larger part of the work.
    what: str
    reason: str

    def __new__(cls, what: str, reason: str) -> "Skip":
        skip = super().__new__(cls, f"{what}: {reason}")
        skip.what, skip.reason = what, reason
        return skip

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.what, self.reason)


class Defect(Skip):
    """A skip whose cause is an exception in safepad itself."""
