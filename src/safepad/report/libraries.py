"""Other libraries' output: their logs kept quiet, and datasets' progress bar."""

import logging
import os
from typing import Any

import datasets
import transformers
from datasets.utils import tqdm


def hush_libraries() -> None:
    """Their logs repeat our messages, and may quote the data with its terminal escapes."""
    transformers.logging.set_verbosity(logging.ERROR)
    datasets.logging.set_verbosity(logging.CRITICAL)
    for name in ("trl", "accelerate"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # Rows are tokenized in several processes, and tokenizers would warn of each one.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


def progress(title: str, total: int, shown: bool = True) -> Any:
    return tqdm(desc=title, total=total, unit=" rows", delay=1, leave=False, disable=not shown)
