"""`safepad verify`."""

from typing import TYPE_CHECKING, Annotated

import typer

from safepad.cli import options
from safepad.cli.options import Level, data_files, finish, working
from safepad.report.errors import BadInput
from safepad.report.page import report_page
from safepad.verifying.server import TIMEOUT_SECONDS, is_url

if TYPE_CHECKING:
    from safepad.verifying.questions import Question

Target = Annotated[
    str,
    typer.Argument(
        metavar="MODEL|URL", help="A hub id, a folder, an adapter, or an OpenAI-compatible server."
    ),
]
Prompts = Annotated[
    list[str] | None,
    typer.Option("--prompt", metavar="TEXT", help="A prompt. It may be given several times."),
]
Samples = Annotated[int, typer.Option(min=1, help="How many answers to sample.")]
NewTokens = Annotated[
    int | None,
    typer.Option(min=1, help="The most tokens in an answer. By default 256, or more if need be."),
]
ServedModel = Annotated[
    str | None, typer.Option("--model", metavar="NAME", help="Which of a server's models to ask.")
]
Timeout = Annotated[float, typer.Option(min=0.001, help="Seconds to wait for a server's reply.")]


def verify(
    target: Target,
    more_data: options.MoreData = None,
    prompts: Prompts = None,
    data: options.DataNames = None,
    samples: Samples = 16,
    max_new_tokens: NewTokens = None,
    served_model: ServedModel = None,
    timeout: Timeout = TIMEOUT_SECONDS,
    split: options.SplitName = None,
    column: options.ColumnPairs = None,
    text_column: options.TextColumn = None,
    encoding: options.Encoding = None,
    as_json: options.AsJson = False,
    page: options.Page = None,
    fail_on: options.FailOn = Level.error,
    trust_remote_code: options.Trust = False,
) -> None:
    """Sample answers, and tell whether the model stops, why not, and whether to train again."""
    with working(as_json):
        options.require_output_path(page, "--html")
        names = options.all_data(data, more_data)
        if served_model is not None and not is_url(target):
            raise BadInput(f"--model is for a server, and {target} has no http:// or https://.")
        if not all(prompt.strip() for prompt in prompts or ()):
            raise BadInput("A --prompt is empty. Give it text, or leave it out.")
        from safepad.api.verifying import ask_model, ask_server, verification
        from safepad.report.libraries import hush_libraries
        from safepad.verifying.questions import Request, questions_in

        def read_questions(as_chat: bool) -> "list[Question]":
            if not names:
                return []
            from safepad.files.data.reading import read_rows

            files = data_files(names, split, column, text_column, encoding)
            return questions_in(read_rows(files, samples, as_chat), samples)

        hush_libraries()
        request = Request(list(prompts or ()), read_questions, samples, max_new_tokens)
        if is_url(target):
            seen = ask_server(target, request, served_model, timeout)
        else:
            seen = ask_model(target, None, request, trust_remote_code)
        report = verification(seen, on_command_line=True)
        if page is not None:
            options.write_page(page, report_page(target, report, {}, None))
    finish(report, as_json, fail_on)
