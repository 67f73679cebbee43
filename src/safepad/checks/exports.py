"""Whether a saved model will stop in the runtimes that serve it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from safepad.checks.registry import Reads, Verdict, rule
from safepad.checks.remedies import fix_command
from safepad.checks.stop_ids import runs_past
from safepad.model.runtimes import LLAMA_CPP, TRANSFORMERS, runtime_stops
from safepad.model.saved_model import SavedModel
from safepad.read.stop_tokens import expected_stop
from safepad.report.remedy import Remedy

if TYPE_CHECKING:
    from safepad.read.evidence import Evidence
    from safepad.saved.gguf_file import Export

CONVERT_AGAIN = "run safepad fix on the model's folder, and convert that again"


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


@rule("prompt-ends-in-stop", Reads.EXPORT)
def llama_cpp_closes_prompts(export: Export) -> Verdict | None:
    if not export.generates or not export.appends_eos:
        return None
    option = "--override-kv tokenizer.ggml.add_eos_token=bool:false"
    return Verdict(
        "warning",
        "This file tells llama.cpp to append EOS to every prompt. The model takes the prompt for a "
        "finished text, and does not answer it.",
        Remedy(f"{CONVERT_AGAIN}; or start llama-server with {option}"),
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
