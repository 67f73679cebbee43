"""Writing text for a terminal, so that the terminal never acts on what a user's data holds."""

import sys
import textwrap
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

_WIDTH = 100
_JOINERS = "\u200c\u200d"


def printable(text: str) -> str:
    r"""`text` with whatever a terminal or a page would act on written as an escape.

    >>> print(printable("a\x1b[2Jé\n"))
    a\x1b[2Jé\n
    """
    return "".join(c if c.isprintable() or c in _JOINERS else ascii(c)[1:-1] for c in text)


def say(text: Text | str, *, to_errors: bool = False) -> None:
    stream = sys.stderr if to_errors else sys.stdout
    console = Console(file=stream, soft_wrap=True, force_jupyter=False)
    with console.capture() as captured:
        console.print(Text(text) if isinstance(text, str) else text)
    # A log file in a narrow encoding must not end the run.
    encoded = captured.get().encode(console.encoding, "backslashreplace")
    print(encoded.decode(console.encoding), end="", file=stream, flush=True)


def paragraph(text: str, indent: str = "  ") -> str:
    return textwrap.fill(
        printable(text),
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def listed(numbers: Sequence[int | str]) -> str:
    """The first twenty, and how many more there are.

    >>> listed([4, 17]), listed(range(25))[-17:]
    ('4, 17', '18, 19 and 5 more')
    """
    more = f" and {len(numbers) - 20:,} more" if len(numbers) > 20 else ""
    return ", ".join(map(str, numbers[:20])) + more


def counted(number: int, noun: str) -> str:
    """The number with its noun, in the singular or the plural.

    >>> counted(1, "row"), counted(1200, "row")
    ('1 row', '1,200 rows')
    """
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
