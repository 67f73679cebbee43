import gc
import os

os.environ["TOKENIZERS_PARALLELISM"] = "false"

import datasets
import pytest
import torch
import transformers

import kit

# These are scripts that tests start. Looking for doctests in them would run them.
collect_ignore = ["tests/scenarios/unedited_script.py", "tests/scenarios/two_ranks.py"]

torch.set_num_threads(1)
datasets.disable_progress_bars()


@pytest.fixture(autouse=True, scope="module")
def _quick_garbage_collection():
    """Each `train()` collects garbage. Walking the libraries' objects would take longer than it."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _no_settings_from_earlier_tests(monkeypatch):
    # `Dataset.map` with several processes puts a copy in its place, which rich does not read.
    monkeypatch.setattr(os, "environ", os.environ)
    # transformers 4.57 keeps `bf16` and `torch_compile` in the environment, for later trainers.
    for name in list(os.environ):
        if name.startswith(("ACCELERATE_MIXED_PRECISION", "ACCELERATE_DYNAMO_")):
            del os.environ[name]


@pytest.fixture(autouse=True)
def _downloads_are_marked(request, monkeypatch):
    monkeypatch.setattr(kit, "MAY_DOWNLOAD", "downloads" in request.keywords)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.fixture
def tokenizer():
    """UNK 0, BOS 1, EOS 2 and pad 3. It adds BOS and no EOS."""
    return kit.make_tokenizer()


@pytest.fixture
def model(tokenizer):
    return kit.make_model(tokenizer)


@pytest.fixture(autouse=True)
def _names_for_docstrings(request, doctest_namespace):
    """The examples in docstrings may use a tiny tokenizer and model, and training arguments."""
    if isinstance(request.node, pytest.DoctestItem):
        tokenizer = kit.make_tokenizer()
        doctest_namespace.update(
            tokenizer=tokenizer,
            model=kit.make_model(tokenizer),
            args=kit.arguments(),
            Trainer=transformers.Trainer,
            DataCollatorForLanguageModeling=transformers.DataCollatorForLanguageModeling,
        )
