"""From a run to its report."""

from collections.abc import Iterable
from typing import Any

from safepad.checks.registry import known_codes
from safepad.checks.summary import report_on
from safepad.model.protocols import Collator, Model
from safepad.read.gather import gather
from safepad.read.ranks import Ranks
from safepad.read.trainer import read_run
from safepad.report.findings import Report
from safepad.report.guard import Guard


def audit(
    trainer: Any = None,
    *,
    tokenizer: Any = None,
    model: Model | None = None,
    dataset: Any = None,
    collator: Collator | None = None,
    ignore: Iterable[str] = (),
) -> Report:
    """Audit a run without training it. Nothing is changed, and no finding is raised.

    Give a trainer, or any of its parts. A part that is given beside a trainer replaces the
    trainer's own. `dataset` may be rows, a `DataLoader`, or a mapping of split names to either.

    >>> from tokenizers import Tokenizer, models
    >>> from transformers import PreTrainedTokenizerFast
    >>> words = models.WordLevel({"<pad>": 0, "</s>": 1, "yes": 2, "no": 3, "?": 4}, "?")
    >>> tokenizer = PreTrainedTokenizerFast(
    ...     tokenizer_object=Tokenizer(words), pad_token="<pad>", eos_token="</s>"
    ... )
    >>> rows = [{"input_ids": [2, 3, 1], "labels": [2, 3, -100]}] * 8
    >>> [finding.code for finding in audit(tokenizer=tokenizer, dataset=rows).findings]
    ['stop-masked']
    """
    codes, guard = known_codes(ignore), Guard()
    run = read_run(trainer, tokenizer=tokenizer, model=model, dataset=dataset, collator=collator)
    report = report_on(gather(run, Ranks(), guard), run, codes, guard)
    guard.warn()
    return report
