"""Keeping other libraries' logs out of a command's output."""

import logging
import os

import datasets
import transformers


def hush_libraries() -> None:
    """Their logs repeat our messages, and may quote the data with its terminal escapes."""
    transformers.logging.set_verbosity(logging.ERROR)
    datasets.logging.set_verbosity(logging.CRITICAL)
    for name in ("trl", "accelerate"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # Rows are tokenized in several processes, and tokenizers would warn of each one.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
