"""`verify`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from safepad.checks.judge import judge_run, judge_subject, once_each
from safepad.checks.registry import Reads
from safepad.model.encoding import encode, require_tokenizer
from safepad.model.objective import GENERATING
from safepad.model.structure import is_sharded, is_transformers_model, task_of, unwrap
from safepad.model.tokens import Tokens
from safepad.read.run import TRAIN, Run, Source
from safepad.report.errors import BadInput
from safepad.report.exceptions import Guard
from safepad.report.findings import Report, Skip, mark_incomplete, merge
from safepad.saved.gguf_file import is_gguf
from safepad.saved.runtimes import SavedModel
from safepad.verifying.generations import FAULTY_SHARE, End, Generations, Templating
from safepad.verifying.questions import Question, Request, as_prompts, questions_in
from safepad.verifying.served import sample_server
from safepad.verifying.server import TIMEOUT_SECONDS, Server, is_url

_FROM_OUTSIDE = (
    Skip("special-in-output", "most servers leave special tokens out of their replies"),
    Skip("stop_prob", "a server does not score reference answers"),
    Skip("what ended each reply", "a server reports its own stop strings as stops too"),
)


def verify(
    model: Any,
    tokenizer: Any = None,
    *,
    prompts: Any = None,
    dataset: Iterable[Any] | None = None,
    samples: int = 16,
    max_new_tokens: int | None = None,
) -> Report:
    """Sample answers, and tell whether the model stops, why not, and whether to train it again.

    `model` is a hub id, a folder, an adapter, a server's URL, or a model in memory, which is left
    as it was. A chat model needs no `prompts`. With `dataset`, the stop probability at the end of
    its reference answers is measured too. Bad input raises `ValueError`. The model was seen to stop
    if the report is both `ok` and `complete`.

    This model has random weights, so after four tokens it has neither stopped nor gone astray:

    >>> report = verify(model, tokenizer, prompts=["Hi"], samples=2, max_new_tokens=4)
    >>> report.ok, report.complete, report.measures
    (True, False, {'stop_rate': 0.0})
    """

    for name, value in (("samples", samples), ("max_new_tokens", max_new_tokens)):
        is_default = name == "max_new_tokens" and value is None
        if not is_default and (type(value) is not int or value < 1):
            raise ValueError(f"{name} is {value!r}. Give a whole number of 1 or more.")
    try:
        rows = [] if dataset is None else questions_in(dataset, samples)
        request = Request(as_prompts(prompts), lambda as_chat: rows, samples, max_new_tokens)
        seen = ask_server(model, request) if is_url(model) else ask_model(model, tokenizer, request)
    except BadInput as error:
        raise ValueError(str(error)) from error.__cause__
    return verification(seen)


def ask_server(
    url: str,
    request: Request,
    name: str | None = None,
    timeout: float = TIMEOUT_SECONDS,
) -> Generations:
    rows = request.read_rows(True)
    return sample_server(Server(url, name, timeout), request, rows)


def ask_model(
    model: Any,
    tokenizer: Any,
    request: Request,
    trust_remote_code: bool = False,
) -> Generations:
    # These import torch, which asking a server does not need.
    from safepad.saved.checkpoint import adapter_once_saved
    from safepad.saved.loading import load_to_generate
    from safepad.saved.weightless import open_checkpoint, skeleton
    from safepad.verifying.loaded import sample_model

    if tokenizer is not None:
        require_tokenizer(tokenizer)
    saved: SavedModel | None
    if isinstance(model, str | os.PathLike):
        if is_gguf(os.fspath(model)):
            raise BadInput(
                f"{model} is a GGUF file. Serve it with llama-server and give verify the URL, or "
                "read its stop tokens with safepad check."
            )
        checkpoint, own = open_checkpoint(os.fspath(model), trust_remote_code, tokenizer)
        tokenizer, saved, structure = own, checkpoint.describe(own), skeleton(checkpoint)
    elif is_transformers_model(unwrap(model)):
        checkpoint, saved, structure = None, adapter_once_saved(model), model
        if tokenizer is None:
            raise BadInput("A model in memory needs its tokenizer: verify(model, tokenizer).")
        if is_sharded(model):
            raise BadInput(
                "The weights are sharded over processes, so generating would wait for the others. "
                "Save the model, and verify its folder."
            )
    else:
        raise TypeError(f"model must be a name, a URL or a transformers model, not {model!r:.60}.")
    # Bad input is refused before the weights are loaded, which can take minutes.
    if task_of(structure) not in GENERATING or unwrap(structure).main_input_name != "input_ids":
        kind = type(unwrap(structure)).__name__
        raise BadInput(f"A {kind} does not answer text with text, so verify cannot ask it.")
    tokens = Tokens(tokenizer)
    rows = request.read_rows(tokens.has_template)
    if not (request.prompts or rows or tokens.has_template or task_of(structure) == "seq2seq"):
        raise BadInput(
            "The model has no chat template, so safepad cannot know how to ask it. Give prompts in "
            "the format that it was trained on, with --prompt or --data (in Python, prompts= or "
            "dataset=)."
        )
    of_files = Report()
    if checkpoint is not None:
        codes = {"weights-mismatch", "tokenizer-mismatch", "prompt-mismatch"}
        _audit_into(of_files, Run(tokenizer, structure, saved=saved), Reads.SAVED, codes)
        model = load_to_generate(checkpoint, tokenizer)
    if tokens.has_template and (rendered := _rendered_rows(tokens, rows)):
        run = Run(tokenizer, sources=(Source(TRAIN, rendered),))
        _audit_into(of_files, run, Reads.ROWS, {"prompt-mismatch"})
    return replace(sample_model(model, tokenizer, saved, request, rows), of_files=of_files)


def verification(seen: Generations, *, on_command_line: bool = False) -> Report:
    guard = Guard()
    findings = judge_subject(Reads.GENERATIONS, seen, guard, on_command_line=on_command_line)
    report = Report(
        summary=_summary(seen),
        complete=not guard.skipped,
        measures={"stop_rate": seen.stop_rate},
        samples=[
            {"prompt": one.prompt, "text": one.text, "end": one.end.value, "tokens": one.length}
            for one in seen.samples
        ],
    )
    if seen.stop_prob is not None:
        report.measures["stop_prob"] = seen.stop_prob
    skips = [*(_FROM_OUTSIDE if seen.tokens is None else ()), *guard.skipped]
    if seen.templating is Templating.UNKNOWN:
        skips.append(Skip("prompt-mismatch", "the server did not count a prompt's tokens"))
    merge(report, findings, skips)
    if report.ok and 1 - seen.stop_rate >= FAULTY_SHARE:
        mark_incomplete(report, "too few samples were seen to stop")
    merge(report, seen.of_files.findings, seen.of_files.skipped)
    guard.warn()
    return report


def _summary(seen: Generations) -> str:
    stopped, cut = seen.that(End.STOPPED), seen.that(End.LIMIT)
    summary = f"{len(stopped)} of {len(seen.samples)} samples stopped"
    if stops := sorted({one.stop_text for one in stopped if one.stop_text}):
        summary += f", on {' or '.join(map(repr, stops))}"
    if cut:
        summary += f"; {len(cut)} reached the token limit"
    if failed := seen.that(End.FAILED):
        summary += f"; the server failed on {len(failed)}"
    if seen.stop_prob is not None:
        summary += f"; the stop probability where the references end is {seen.stop_prob:.2g}"
    return f"{summary}."


def _audit_into(report: Report, run: Run, reads: Reads, codes: set[str]) -> None:
    # These import torch, which asking a server does not need.
    from safepad.read.gather import gather
    from safepad.read.ranks import Ranks

    guard = Guard()
    evidence = gather(replace(run, on_command_line=True), Ranks(), guard)
    faults, skipped = judge_run(evidence, guard, (reads,), codes) if evidence else ([], [])
    # Any rows are a sample, so their numbers are not those of the user's data.
    findings = [one.in_rows([], one.count, one.out_of) for one in once_each(faults)]
    merge(report, findings, [*skipped, *guard.skipped])
    guard.warn()


def _rendered_rows(tokens: Tokens, rows: list[Question]) -> list[dict[str, Any]]:
    """The rows that are text or ids. They may differ from what the chat template writes."""
    rendered = []
    for row in rows:
        if isinstance(row.prompt, str) and not isinstance(row.answer, list):
            rendered.append(encode(tokens.tokenizer, row.prompt + (row.answer or "")))
        elif row.is_whole and isinstance(row.prompt, list):
            rendered.append(row.prompt)
    return [{"input_ids": ids} for ids in rendered]
