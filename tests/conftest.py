import os

os.environ["TOKENIZERS_PARALLELISM"] = "false"

import datasets
import pytest
import torch

import kit

torch.set_num_threads(1)
datasets.disable_progress_bars()


@pytest.fixture
def tokenizer():
    """UNK 0, BOS 1, EOS 2 and pad 3. It adds BOS and no EOS."""
    return kit.make_tokenizer()


@pytest.fixture
def model(tokenizer):
    return kit.make_model(tokenizer)
