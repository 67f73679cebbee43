"""Keeping other libraries' logs out of a command's output."""

import logging

import datasets
import transformers


def hush_libraries() -> None:
    """Their logs repeat our messages, and may quote the data with its terminal escapes."""
    transformers.logging.set_verbosity(logging.ERROR)
    datasets.logging.set_verbosity(logging.CRITICAL)
