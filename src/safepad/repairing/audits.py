"""Auditing a trainer for `repair`, and comparing the audits before and after a cure."""

from dataclasses import dataclass, replace
from itertools import islice

from transformers import Trainer

from safepad.checks.judge import Fault, judge_run
from safepad.checks.remedies import MOVING_CURES, STOP_CODES, Cure
from safepad.read.child import call_in_child
from safepad.read.evidence import Evidence
from safepad.read.gather import gather
from safepad.read.isolation import is_stream
from safepad.read.ranks import Ranks
from safepad.read.run import Source
from safepad.read.trainer import read_run
from safepad.report.exceptions import Guard

#: Each of these hides the later ones, so curing it shows what was there already.
_STOP_FAULTS = ("eos-missing", *STOP_CODES, "token-untrained")
_STREAM_ROWS = 256
#: Two samples of the same run may differ by this much.
_NOISE = 0.05

FaultKey = tuple[str, Cure | None, str | None]


@dataclass(frozen=True)
class Audit:
    evidence: Evidence
    #: The warnings and errors, and those that were so before another cure made them an info.
    faults: list[Fault]
    #: The codes that could not be checked.
    unchecked: frozenset[str]


def audit_trainer(trainer: Trainer, ignore: frozenset[str], earlier: Audit | None = None) -> Audit:
    run = read_run(trainer, tokenizer=None, model=None, dataset=None, collator=None)
    if run.tokenizer is None:
        raise ValueError(
            "The trainer has no tokenizer, so repair cannot tell pad from EOS. Pass "
            "processing_class=tokenizer to the trainer."
        )
    # What is left after a repair must not be told to call repair again.
    run = replace(run, sources=tuple(map(_readable, run.sources)), has_trainer=False)
    guard = Guard()
    evidence = gather(run, Ranks(), guard)
    if evidence is None:
        raise RuntimeError(f"The run could not be audited, so nothing was changed: {guard.skipped}")
    found, skipped = judge_run(evidence, guard)
    known = set(map(key_of, earlier.faults if earlier else ()))
    faults = [one for one in found if one.finding.reaches("warning") or key_of(one) in known]
    faults = [one for one in faults if one.finding.code not in ignore]
    return Audit(evidence, faults, frozenset(skip.what for skip in skipped))


def key_of(fault: Fault) -> FaultKey:
    return fault.finding.code, fault.verdict.remedy.cure, fault.finding.split


def has_helped(cured: Fault, before: Audit, after: Audit) -> bool:
    """Whether the fault is gone, rarer or now an info, and every split can still be read."""
    left = [one for one in after.faults if key_of(one) == key_of(cured)]
    is_milder = not left or _share(left[0]) < _share(cured)
    is_milder = is_milder or not left[0].finding.reaches(cured.finding.severity)
    return is_milder and len(after.evidence.read_splits) >= len(before.evidence.read_splits)


def side_effects(cured: Fault, before: Audit, after: Audit) -> list[Fault]:
    """The faults that are new or worse, leaving out those that only could not be seen before."""
    code, hidden = cured.finding.code, {*before.unchecked, *cured.verdict.explains}
    if code in _STOP_FAULTS:
        hidden.update(_STOP_FAULTS[_STOP_FAULTS.index(code) :])
    if cured.verdict.remedy.cure not in MOVING_CURES:  # Only a row that grows can be cut anew.
        hidden.add("stop-truncated")
    return [
        fault
        for fault in after.faults
        if fault.finding.reaches("warning")
        and fault.finding.code not in hidden
        and not any(_is_as_bad(earlier, fault) for earlier in before.faults)
    ]


def _is_as_bad(earlier: Fault, fault: Fault) -> bool:
    one, other = earlier.finding, fault.finding
    is_same = (one.code, one.split) == (other.code, other.split)
    return is_same and one.reaches(other.severity) and _share(earlier) + _NOISE >= _share(fault)


def _share(fault: Fault) -> float:
    return 1.0 if fault.verdict.count is None else fault.verdict.count.share


def _readable(source: Source) -> Source:
    """A stream's first rows stand in for it. A child process reads them, so none is used up."""
    if not is_stream(source.dataset) or source.fetches_batches:
        return source
    try:
        head = call_in_child(lambda: list(islice(iter(source.dataset), _STREAM_ROWS)))
    except Exception:  # The report then says that the stream was not read.
        return source
    return replace(source, dataset=head, original=None)
