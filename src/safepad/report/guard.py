"""A defect in safepad must not end somebody's run."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from safepad.report.exceptions import SafePadWarning
from safepad.report.skip import DEFECT, Skip


class Guard:
    """Turns what goes wrong in its blocks into skips, and the first of them into a warning."""

    def __init__(self) -> None:
        self.skipped: list[Skip] = []
        self._warned = False

    @contextmanager
    def __call__(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            entry = Skip(what, f"{DEFECT} {error!r:.300}")
            if entry not in self.skipped:
                self.skipped.append(entry)

    def warn(self) -> None:
        """Call this outside the guard, which would swallow the warning under `-W error`."""
        if self.skipped and not self._warned:
            self._warned = True
            warnings.warn(
                f"{self.skipped[0]}. That is skipped, and the run goes on unchanged. "
                "Please report this as a defect in safepad.",
                SafePadWarning,
                stacklevel=2,
            )
