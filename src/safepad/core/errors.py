"""The two ways in which work ends early: the input is bad, or some evidence cannot be had."""

from collections.abc import Iterator
from contextlib import contextmanager


class BadInput(Exception):
    """Ends a command with status 2 and no traceback. The message names the cause and the remedy."""


@contextmanager
def blamed_on(what: str, remedy: str) -> Iterator[None]:
    """Libraries raise all kinds of errors for a bad file, and wrap the one that tells why."""
    try:
        yield
    except BadInput:
        raise
    except Exception as error:
        cause = error.__cause__ if type(error).__name__ == "DatasetGenerationError" else error
        reason = " ".join(str(cause or error).split()).rstrip(".") or type(error).__name__
        raise BadInput(f"{what}: {reason:.400}. {remedy}") from error


class Unavailable(Exception):
    """Some evidence cannot be had, for the reason given. The check that asked is skipped."""
