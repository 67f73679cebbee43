"""A fault that the first forward pass shows."""

import math
from statistics import fmean

from safepad.checks.history import History
from safepad.checks.registry import Reads, Topic, Verdict, check
from safepad.report.remedy import Remedy

#: How many times ln(vocabulary) a label's loss must be to count as far too high.
_FAR_ABOVE = 2.5
_FEWEST_LABELS = 8


@check(
    Reads.HISTORY,
    topic=Topic.TRAINING,
    level="warning",
    harm="""The first steps go into undoing the damage, and their large gradients wear away
        what the model knew. Where the broken rows are frozen, as under LoRA, it never recovers.""",
    bad="""
        from transformers import AutoModelForCausalLM, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        rows = [tokenizer(text + tokenizer.eos_token) for text in texts[:4]]
        tokenizer.add_special_tokens({"pad_token": "<pad>"})
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)""",
    good="""
        from transformers import AutoModelForCausalLM, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        rows = [tokenizer(text + tokenizer.eos_token) for text in texts[:4]]
        tokenizer.add_special_tokens({"pad_token": "<pad>"})
        model.resize_token_embeddings(len(tokenizer), mean_resizing=True)""",
    known_problems="""It is judged for causal models only, since healthy encoder-decoders can start
        that high. A model whose weights were lost altogether looks like a random initialisation,
        and is not named. Nor is a compiled or sharded model whose loss makes no logits.""",
)
def loss_too_high(history: History) -> Verdict | None:
    """In the first batch, most labels have a loss over 2.5 times ln(vocabulary), although the
    model ranks them in its top 5% of tokens. So it knows the text, and a few broken output rows
    take all the probability. A randomly initialised model ranks its labels by chance.
    """
    first = history.first_loss
    if first is None or len(first.losses) < _FEWEST_LABELS:
        return None
    guessing = math.log(first.vocabulary)
    pairs = zip(first.losses, first.is_likely, strict=True)
    misjudged = sum(is_likely and loss > _FAR_ABOVE * guessing for loss, is_likely in pairs)
    if misjudged <= len(first.losses) / 2:
        return None
    return Verdict(
        "warning",
        f"The loss of the first batch is about {fmean(first.losses):.0f}, and guessing at random "
        f"would give {guessing:.1f}. The model mostly predicts {first.favourite}, whatever the "
        "text. That happens when new embedding rows are drawn at random.",
        Remedy(
            "load the model again, and add rows with "
            "model.resize_token_embeddings(len(tokenizer), mean_resizing=True)"
        ),
    )
