"""Whether generation stops on the token that ends the model's turns, now and once it is saved."""

from collections.abc import Collection
from contextlib import suppress

from safepad.chat.round_trip import round_trip
from safepad.checks.registry import SYSTEMATIC, Reads, Topic, Verdict, check, rule
from safepad.checks.remedies import Cure, Remedy, fix_command
from safepad.experiments.untrained import pretrained_stop
from safepad.model.objective import Objective
from safepad.model.tokens import Tokens
from safepad.read.evidence import Evidence
from safepad.read.stop_tokens import expected_stop, knows_generation, trained_stop, written_for
from safepad.report.errors import Unavailable
from safepad.rows.facts import Fact
from safepad.saved.gguf_file import Export
from safepad.saved.runtimes import LLAMA_CPP, TRANSFORMERS, SavedModel, runtime_stops

ADAPTERS_HAVE_NO_CONFIG = (
    " An adapter has no generation config, so it stops where its base model does."
)
CONVERT_AGAIN = "run safepad fix on the model's folder, and convert that again"


@check(
    Reads.RUN,
    topic=Topic.STOPS,
    level="warning; an error from verify; an info for a runtime other than transformers",
    harm="""The model learns to write its end-of-turn token, and generation runs straight past it.
        Checkpoints are checked too: a LoRA adapter is saved with no generation config, so after a
        reload it stops only where its base model does.""",
    bad="""
        tokenizer.add_tokens("<end_of_turn>", special_tokens=True)
        model.resize_token_embeddings(len(tokenizer))
        tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<end_of_turn>{% endfor %}"
        rows = [tokenizer(text + "<end_of_turn>") for text in texts]""",
    good="""
        tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<end_of_turn>{% endfor %}"
        safepad.repair(tokenizer, model)
        rows = [tokenizer(text + "<end_of_turn>") for text in texts]""",
)
def stop_not_configured(evidence: Evidence) -> Verdict | None:
    """Turns end on a token that is not among the ids at which generation stops."""
    tokens = evidence.tokens
    if not evidence.generates:
        return None
    for split in evidence.labelled_splits:
        count, fact = split.count(Fact.ENDS_ON_MARKER), Fact.ENDS_ON_MARKER
        if not count.at_least(0.5):
            count, fact = split.count(Fact.STOP_UNCONFIGURED), Fact.STOP_UNCONFIGURED
            if not knows_generation(evidence) or not count.at_least(SYSTEMATIC):
                continue
        occurrences = split.occurrences(fact)
        token = occurrences[0].token
        if written_for(token, evidence) != token:
            continue
        cure = Cure.MAKE_STOP_WORK if knows_generation(evidence) else None
        return Verdict(
            "warning",
            runs_past(f"{count} end a turn on", token, tokens.configured, tokens),
            Remedy(add_stop(token, tokens.configured), cure=cure),
            count,
            occurrences,
            explains=("stop-absent", "stop-truncated") if fact is Fact.ENDS_ON_MARKER else (),
            split=split.source.name,
        )
    if not knows_generation(evidence):
        raise Unavailable("no model was given")
    turn_ends_are_seen = any(
        one.count(Fact.CLOSED).share >= 0.5 for one in evidence.labelled_splits
    )
    if tokens.template.unresolved and not turn_ends_are_seen:
        raise Unavailable(tokens.template.unresolved)
    expected = expected_stop(evidence)
    if expected is None or expected in tokens.configured:
        return None
    fix = add_stop(expected, tokens.configured)
    if evidence.run.settings.objective is Objective.ONLINE_RL:
        fix = f"tokenizer.eos_token = {tokens.text(expected)!r}  # before the trainer is made"
    return Verdict(
        "warning",
        runs_past("A reply ends on", expected, tokens.configured, tokens),
        Remedy(fix, fix_command(evidence.run.saved), Cure.MAKE_STOP_WORK),
    )


@rule("stop-not-configured", Reads.SAVED)
def stop_is_lost_on_reload(evidence: Evidence, saved: SavedModel) -> Verdict | None:
    tokens, trained = evidence.tokens, written_stop(evidence)
    # On the command line, the saved model is where the run starts, not what it writes.
    starts_from_it = evidence.run.on_command_line and not saved.is_adapter
    if not evidence.generates or trained is None or trained in saved.stop_ids or starts_from_it:
        return None
    when = f"Loaded from {saved.name}" if saved.name else "Once it is saved and loaded"
    message = runs_past(f"{when}, the model ends its turns on", trained, saved.stop_ids, tokens)
    if saved.is_adapter:
        message += ADAPTERS_HAVE_NO_CONFIG
    fix = f"{add_stop(trained, saved.stop_ids)} after loading"
    # `safepad fix` finds the token in the saved tokenizer, as EOS or in the chat template.
    is_findable = saved.has_tokenizer and trained in (tokens.eos, tokens.reply_end)
    command = fix_command(saved) if is_findable else None
    is_curable = saved.name is None and replacement_stop(evidence, trained) is not None
    return Verdict(
        "warning",
        message,
        Remedy(
            f"{fix}; or run: {command}" if command else fix,
            command,
            Cure.MAKE_STOP_WORK if is_curable else None,
        ),
    )


def written_stop(evidence: Evidence) -> int | None:
    """The token on which the trained model ends its turns.

    TRL 0.x's DPOTrainer puts EOS after a conversation's end of turn, which still comes first.
    """
    end_of_turn = evidence.tokens.template.end_of_turn
    is_paired = evidence.run.settings.objective is Objective.PREFERENCE and end_of_turn is not None
    if is_paired and any(round_trip(one).chat_share == 1 for one in evidence.labelled_splits[:1]):
        return evidence.tokens.reply_end
    return trained_stop(evidence)


def replacement_stop(evidence: Evidence, stop: int) -> int | None:
    """The base model's own EOS, which can be the label of `stop`.

    None under DPO or GRPO, which take their targets from the ids and so teach no other ending.
    """
    tokens, saved = evidence.tokens, evidence.run.saved
    if evidence.run.settings.objective is not Objective.LABELS:
        return None
    with suppress(Unavailable):
        return pretrained_stop(evidence)
    known = saved.stop_ids if saved else ()
    return next((token for token in known if token != stop and token < tokens.size), None)


def runs_past(seen: str, token: int, stop_ids: Collection[int], tokens: Tokens) -> str:
    """The message for a turn that ends on `token`, which is not among `stop_ids`."""
    stops = " or ".join(map(tokens.name, sorted(stop_ids)))
    where = f"only at {stops}" if stops else "at no token"
    return (
        f"{seen} {tokens.name(token)}, but generation stops {where}. "
        "The model will write it and run straight on."
    )


def add_stop(token: int, stop_ids: Collection[int]) -> str:
    return f"model.generation_config.eos_token_id = {[*sorted(stop_ids), token]}"


@rule("stop-not-configured", Reads.SAVED)
def another_runtime_runs_on(evidence: Evidence, saved: SavedModel) -> Verdict | None:
    """Only for `check` without data: the model may never be exported, and training changes it."""
    command, stop = fix_command(saved), expected_stop(evidence)
    if not (evidence.run.on_command_line and evidence.generates) or command is None or stop is None:
        return None
    stops = runtime_stops(evidence.tokens, saved)
    # vLLM stops wherever transformers does, and a fault in transformers has its own finding.
    if stop not in stops[TRANSFORMERS] or stop in stops[LLAMA_CPP]:
        return None
    seen = "Once converted for llama.cpp, a reply ends on"
    return Verdict(
        "info",
        f"{runs_past(seen, stop, stops[LLAMA_CPP], evidence.tokens)} The converter takes the "
        "tokenizer's EOS, and ignores the generation config.",
        Remedy(command, command),
    )


@rule("stop-not-configured", Reads.EXPORT)
def llama_cpp_runs_on(export: Export) -> Verdict | None:
    tokens, stop = export.tokens, export.tokens.template.end_of_turn
    if not export.generates:
        return None
    if stop is not None and stop not in tokens.configured:
        option = f"--override-kv tokenizer.ggml.eot_token_id=int:{stop}"
        return Verdict(
            "warning",
            runs_past("In llama.cpp, a reply ends on", stop, tokens.configured, tokens),
            Remedy(f"{CONVERT_AGAIN}; or start llama-server with {option}"),
        )
    if marker := tokens.template.split_marker:
        return Verdict(
            "warning",
            f"The chat template ends a reply on {marker!r}, which is no special token in this "
            "file. llama.cpp does not stop at text, so the model will run straight on.",
            Remedy(f"give {marker!r} as a stop string in each request"),
        )
    if not tokens.configured:
        message = "This file names no EOS, so llama.cpp stops at no token."
        return Verdict("warning", message, Remedy(CONVERT_AGAIN))
    return None
