"""Whether a model stops, judged by what it writes."""

import shlex
from collections import Counter
from statistics import fmean

from safepad.checks.registry import Reads, Verdict, rule
from safepad.checks.remedies import Remedy, fix_command
from safepad.checks.stop_ids import ADAPTERS_HAVE_NO_CONFIG, add_stop, runs_past
from safepad.model.tokens import Tokens, as_ids
from safepad.report.findings import Severity
from safepad.verifying.generations import FAULTY_SHARE, LOW_STOP_PROB, End, Generation, Generations

TRAIN_AGAIN = "train again, with safepad.repair(trainer) before trainer.train()"


def severity_of(seen: Generations, samples: list[Generation]) -> Severity:
    return "error" if seen.share(samples) >= FAULTY_SHARE else "info"


def of_all(seen: Generations, samples: list[Generation]) -> str:
    return f"{len(samples)} of {len(seen.samples)} samples"


def _severity_of_passing(seen: Generations) -> Severity:
    """A few samples that ran past a stop token are enough, if they are the only ones that ended."""
    passed = seen.that(End.PASSED_STOP)
    if passed and not seen.that(End.STOPPED, End.LOOP, End.NEXT_TURN):
        return "error"
    return severity_of(seen, passed)


@rule("stop-not-configured", Reads.GENERATIONS)
def runs_past_its_stop(seen: Generations) -> Verdict | None:
    passed, tokens = seen.that(End.PASSED_STOP), seen.tokens
    if not passed:
        return None
    token, text = Counter((one.stop_id, one.stop_text) for one in passed).most_common(1)[0][0]
    if tokens is None or token is None:
        what = repr(text) if text else f"a hidden token{'' if token is None else f' (id {token})'}"
        return Verdict(
            _severity_of_passing(seen),
            f"In {of_all(seen, passed)} the model writes {what}, and the server runs straight on. "
            "If that token ends the model's turns, no training is needed.",
            Remedy(
                "run safepad fix MODEL --out fixed on the model's folder, and serve or convert that"
            ),
        )
    message = runs_past(
        f"{of_all(seen, passed)} end their answer on", token, tokens.configured, tokens
    )
    if severity_of(seen, seen.that(End.LOOP, End.NEXT_TURN)) != "error":
        message += " No training is needed."
    if seen.saved is not None and seen.saved.is_adapter:
        message += ADAPTERS_HAVE_NO_CONFIG
    return Verdict(_severity_of_passing(seen), message, _stop_at(token, tokens, seen))


@rule("stop-not-configured", Reads.GENERATIONS)
def stops_only_until_it_is_saved(seen: Generations) -> Verdict | None:
    """An adapter in memory has the generation config of the run, and loses it when it is saved."""
    saved, tokens = seen.saved, seen.tokens
    stops = Counter(as_ids(one.stop_id for one in seen.that(End.STOPPED)))
    if saved is None or saved.name is not None or tokens is None or not stops:
        return None
    token = stops.most_common(1)[0][0]
    if token in saved.stop_ids:
        return None
    when = "It stops now. But once the adapter is saved and loaded, it ends its turns on"
    return Verdict(
        "warning",
        f"{runs_past(when, token, saved.stop_ids, tokens)} No training is needed.",
        Remedy("save the adapter and its tokenizer, then run: safepad fix ADAPTER --out fixed"),
    )


def _stop_at(token: int, tokens: Tokens, seen: Generations) -> Remedy:
    command = fix_command(seen.saved)
    if command and token not in (tokens.eos, tokens.reply_end):
        command += f" --stop {shlex.quote(tokens.text(token) or '')}"
    return Remedy(command or add_stop(token, tokens.configured), command)


@rule("not-stopping", Reads.GENERATIONS)
def writes_no_stop(seen: Generations) -> Verdict | None:
    astray, cut = seen.that(End.LOOP, End.NEXT_TURN), seen.that(End.LIMIT)
    is_unconfigured = _severity_of_passing(seen) == "error"
    if astray and not is_unconfigured:  # Two ways of running on add up, though each is rare.
        astray += seen.that(End.PASSED_STOP)
    counts = Counter(one.end for one in astray)
    signs = " and ".join(f"{count} {end.value}" for end, count in counts.most_common())
    opening = f"Of {len(seen.samples)} samples, {signs}." if astray else ""
    is_unlikely = seen.stop_prob is not None and seen.stop_prob < LOW_STOP_PROB
    if is_unlikely:
        chance = (
            f"Where the reference answers end, a stop token has probability {seen.stop_prob:.2g}."
        )
        opening = f"{opening} {chance}".strip()
    # A sample that reached the limit counts against the model only beside other evidence.
    never_stops = seen.has_own_prompts and astray and len(astray + cut) == len(seen.samples)
    if seen.share(astray + cut if is_unlikely or never_stops else astray) >= FAULTY_SHARE:
        cause, remedy = _cause(seen)
        return Verdict(
            "error", f"{opening} The model does not stop where its answer ends. {cause}", remedy
        )
    length = fmean(one.length for one in seen.samples)
    if is_unlikely and length > 2 * seen.reference_length and not seen.that(End.PASSED_STOP):
        return Verdict(
            "warning",
            f"{opening} The model does stop, but after {length:.0f} tokens on average, and the "
            f"references have {seen.reference_length:.0f}. If it was trained on such rows, it has "
            "not learned where they end.",
            _teach_or_train(seen),
        )
    if not (astray or cut) or is_unconfigured:
        return None
    notes = [f"{opening} A sound model may do that now and then."] if astray else []
    if cut:
        longest = max(one.length for one in cut)
        notes.append(
            f"{of_all(seen, cut)} were still writing at the limit of {longest:,} tokens, with no "
            "loop and no invented turn. Whether they would stop cannot be told."
        )
    return Verdict("info", " ".join(notes), _look_further(seen, cut))


def _look_further(seen: Generations, cut: list[Generation]) -> Remedy:
    if not cut:
        more = 4 * len(seen.samples)
        return Remedy(f"pass samples={more}", f"pass --samples {more}")
    limit = 4 * max(seen.max_new_tokens, *(one.length for one in cut))
    if seen.tokens is None or seen.stop_prob is not None:
        return Remedy(f"pass max_new_tokens={limit}", f"pass --max-new-tokens {limit}")
    return Remedy(
        f"pass max_new_tokens={limit}, or dataset= with reference answers",
        f"pass --max-new-tokens {limit}, or --data with reference answers",
    )


def _cause(seen: Generations) -> tuple[str, Remedy]:
    """Why the model writes no stop token, where that shows, and whether to train it again."""
    tokens = seen.tokens
    if tokens is None:
        return (
            "From outside, it cannot be told whether the server hides a stop token and ignores it.",
            Remedy("run safepad verify on the model's folder, which names the cause"),
        )
    if setting := seen.blocking_setting:
        return (
            f"Its generation config keeps it from stopping, with {setting}. Remove that first.",
            Remedy(
                f"model.generation_config.{setting} = None",
                f"remove {setting} from generation_config.json",
            ),
        )
    stop = tokens.reply_end
    if seen.prompt_stop is not None:
        return ended_prompts(seen.prompt_stop, tokens, seen)
    if stop is None:
        cause = "Its tokenizer has no EOS (eos-missing), so it had no token to learn."
    elif seen.stop_is_untrained:
        cause = (
            f"The output row of {tokens.name(stop)} was never trained (token-untrained), as "
            "happens under LoRA on a base model."
        )
    elif tokens.pad == stop:
        cause = (
            f"Its pad token is its stop token, {tokens.name(stop)}. A collator that masks "
            "padding by id then masks every stop token too (stop-masked)."
        )
    else:
        cause = (
            f"In training, {tokens.name(stop)} was probably missing from the rows "
            "(stop-absent), cut off (stop-truncated) or masked (stop-masked)."
        )
    if stop is None or seen.is_seq2seq:
        return f"{cause} It must be trained again.", Remedy(TRAIN_AGAIN)
    return f"{cause} It can be taught to stop from its training rows.", _teach_or_train(seen)


def _teach_or_train(seen: Generations) -> Remedy:
    """`fix --data` needs only forward passes, so it comes first. It takes no encoder-decoder."""
    if seen.is_seq2seq:
        return Remedy(TRAIN_AGAIN)
    saved = seen.saved
    name = shlex.quote(saved.name) if saved is not None and saved.name else None
    command = f"safepad fix {name or 'MODEL'} --data FILE --out fixed"
    if saved is not None and saved.is_adapter:
        command += " --merge"
    first = command if name else f"save the model, then run: {command}"
    return Remedy(f"{first}; or {TRAIN_AGAIN}")


def ended_prompts(token: int, tokens: Tokens, seen: Generations) -> tuple[str, Remedy]:
    """The cause and the remedy where the model is given prompts that have ended already."""
    cause = f"Every prompt ends in {tokens.name(token)} (prompt-ends-in-stop)"
    if not tokens.adds_eos:
        return (
            f"{cause}, so to the model the text is over. No training is needed.",
            Remedy("end each prompt where the answer starts, as add_generation_prompt=True does"),
        )
    command = fix_command(seen.saved)
    return (
        f"{cause}, which the tokenizer appends. No training is needed.",
        Remedy(command or "save the model, then run: safepad fix MODEL --out fixed", command),
    )
