"""Generation settings under which the model cannot write what it is trained to write."""

from typing import Any

from safepad.checks.registry import Reads, Topic, Verdict, check
from safepad.checks.remedies import Remedy
from safepad.experiments.generation import Departure, rehearse
from safepad.experiments.targets import targets_of
from safepad.model.objective import GENERATING
from safepad.model.structure import task_of
from safepad.model.tokens import Tokens
from safepad.read.evidence import Evidence
from safepad.read.split import Split

#: A rule against repeats or symbols is meant to catch a few texts.
_MANY = 0.2
_ABOUT_LENGTH = {"max_length", "max_new_tokens", "forced_eos_token_id"}


@check(
    Reads.RUN,
    topic=Topic.MODEL,
    level="warning from a fifth of the rows that are tried, else info",
    harm="""However well the model learns, `generate` makes it write something else: another
        language, a start that it never saw, or an answer that is cut short or cannot end. The loss
        does not show it, and the settings are saved with the model.""",
    bad="model.generation_config.suppress_tokens = [tokenizer.eos_token_id]",
    good="model.generation_config.suppress_tokens = None",
    known_problems="""Up to 8 rows are tried. Settings that you pass to `generate` yourself are
        not seen.""",
)
def generation_mismatch(evidence: Evidence) -> Verdict | None:
    """The generation settings force another token than the labels have, forbid one of theirs, or
    end an answer early.
    """
    task = task_of(evidence.model)
    splits = [one for one in evidence.labelled_splits if one.context.task == task]
    if task not in GENERATING or not splits:
        return None
    return evidence.once(Departure, lambda: _verdict(evidence, splits[0]))


def _verdict(evidence: Evidence, split: Split) -> Verdict | None:
    targets = targets_of(split, evidence.model)
    departures, causes = rehearse(evidence, targets)
    if not departures:
        return None
    first = departures[0]
    seen = _seen(evidence.tokens, first)
    named = ", ".join(f"{name}={value!r:.60}" for name, value in causes.items())
    return Verdict(
        "warning" if len(departures) >= _MANY * len(targets) else "info",
        f"In {len(departures)} of {len(targets)} rows that were tried, generate cannot write what "
        f"the model is trained to write. In row {first.target.index}, {seen}."
        + (f" That comes from {named} in the generation config." if causes else ""),
        Remedy(_remedy(first, causes, evidence.run.settings.generates_in_training)),
        split=split.source.name,
    )


def _seen(tokens: Tokens, departure: Departure) -> str:
    target, place, written = departure.target, departure.position, departure.written
    if departure.is_end:
        return f"it ends after {place} of the answer's {len(target.ids)} tokens"
    if written is None:
        return f"it forbids the answer's token {place + 1}, {tokens.name(target.ids[place])}"
    forced = tokens.name(written)
    if place < 0:
        return f"it starts the decoder on {forced}, and training on {tokens.name(target.prompt[0])}"
    return f"it forces {forced} where the labels have {tokens.name(target.ids[place])}"


def _remedy(departure: Departure, causes: dict[str, Any], evaluates: bool) -> str:
    config, target = "model.generation_config", departure.target
    if departure.position < 0:
        return f"{config}.decoder_start_token_id = {target.prompt[0]}"
    is_cut = departure.is_end or (departure.position and departure.written is not None)
    stated = [f"{config}.{name}" for name in ("max_new_tokens", "max_length") if name in causes]
    if is_cut and causes.keys() <= _ABOUT_LENGTH and (stated or evaluates):
        setting = stated[0] if stated else "generation_max_length"
        return f"raise {setting} above the longest answer; this one has {len(target.ids)} tokens"
    if forcing := [name for name, value in causes.items() if value == departure.written]:
        trained = target.ids[departure.position]
        return f"{config}.{forcing[0]} = {trained}  # or start the labels with the forced token"
    if departure.written is not None:
        return f"make the labels start with the tokens that {config} forces, or change it to match"
    if "eos_token_id" in causes:
        return f"take the tokens that answers hold out of {config}.eos_token_id"
    cleared = [f"{config}.{name} = None" for name in causes]
    return "; ".join(cleared) or f"remove that rule from {config}"
