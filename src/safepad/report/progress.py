"""A progress bar that appears only once work has taken more than a moment."""

from typing import Any

from datasets.utils import tqdm


def progress(title: str, total: int, shown: bool = True) -> Any:
    return tqdm(desc=title, total=total, unit=" rows", delay=1, leave=False, disable=not shown)
