"""Whether a server gives the model the prompt that it was asked for."""

from __future__ import annotations

from safepad.checks.registry import Reads, Verdict, rule
from safepad.report.remedy import Remedy
from safepad.verifying.generations import Generations, Templating


@rule("prompt-mismatch", Reads.GENERATIONS)
def server_misapplies_its_template(seen: Generations) -> Verdict | None:
    if seen.templating is Templating.MISSING:
        return Verdict(
            "error",
            "The server applies no chat template: it counts no tokens for a conversation but those "
            "of its words. A chat model then gets a bare question, which it was not trained on. "
            "Ollama does this when the Modelfile has no TEMPLATE. If the model was trained on "
            "plain text, ask it with rows of that text.",
            Remedy(
                "give the server the model's chat template; for Ollama, run safepad fix MODEL "
                "--out fixed, then ollama create NAME -f fixed/Modelfile"
            ),
            explains=("not-stopping", "stop-not-configured", "stops-at-once"),
        )
    if seen.templating is Templating.AROUND_TEXT:
        return Verdict(
            "warning",
            "The server puts its chat template around plain text too, as Ollama does. So the model "
            "did not get these prompts as they stand in the data, and may answer them otherwise.",
            Remedy("give rows of messages, or serve a model for plain text with no template"),
        )
    return None
