"""The two ways in which work ends early: the input is bad, or some evidence cannot be had."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class BadInput(Exception):
    """Ends a command with status 2 and no traceback. The message names the cause and the remedy."""

    def __init__(self, message: str, rows: Sequence[int] = ()) -> None:
        super().__init__(message)
        #: The rows of the data that are at fault.
        self.rows = rows


@contextmanager
def blamed_on(what: str, remedy: str) -> Iterator[None]:
    """Turn whatever a library raises in the block into `BadInput`, with the library's reason.

    >>> with blamed_on("Cannot read a.json", "Save it again."):
    ...     raise ValueError("no closing bracket")
    Traceback (most recent call last):
    safepad.report.errors.BadInput: Cannot read a.json: no closing bracket. Save it again.
    """
    try:
        yield
    except BadInput:
        raise
    except Exception as error:
        if is_out_of_space(error):
            remedy = (
                "Free some disk space, or set TMPDIR if it is the temporary folder that is full."
            )
        raise BadInput(f"{what}: {reason_of(error):.400}. {remedy}") from error


def reason_of(error: Exception) -> str:
    # datasets wraps the error that tells why in one that does not.
    cause = error.__cause__ if type(error).__name__ == "DatasetGenerationError" else error
    return " ".join(str(cause or error).split()).rstrip(".") or type(error).__name__


def is_out_of_space(error: BaseException | None) -> bool:
    """Whether a full disk caused `error`, or the error that it wraps."""
    while error is not None and getattr(error, "errno", None) not in _NO_SPACE:
        error = error.__cause__
    return error is not None


class Unavailable(Exception):
    """Some evidence cannot be had, for the reason given. The check that asked is skipped."""
