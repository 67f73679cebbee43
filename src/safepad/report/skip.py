"""Something that safepad did not check, and why."""

from typing import NamedTuple

#: The reason starts like this where the cause is an exception in safepad itself.
DEFECT = "safepad failed with"


class Skip(NamedTuple):
    """As text, it is one entry of `Report.skipped`.

    >>> print(Skip("too-long", "no model was given"))
    too-long: no model was given
    """

    #: A finding's code, a metric's name, or a few words for a larger part of the work.
    what: str
    reason: str

    def __str__(self) -> str:
        return f"{self.what}: {self.reason}" if self.reason else self.what
