"""Finding, among the chat templates that the installed TRL ships, one that would cure a fault."""

import importlib.util
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from safepad.chat.conversations import Conversation, Renderer
from safepad.chat.spelling import TAG
from safepad.model.templates import DIALOGUE

#: Compiling a template takes a while, so only the likeliest are tried.
_TRIES = 12
_BRIEFED = [{"role": "system", "content": "Echo"}, DIALOGUE[0]]


def fitting_template(own: Renderer, cures: Callable[[Renderer], bool], needs: str) -> str | None:
    """The line that sets a template which writes a prompt as `own` does, and which `cures`.

    Its source must match the pattern `needs`.
    """
    spec, source = importlib.util.find_spec("trl"), own.source or ""
    paths = Path(spec.origin).parent.glob("chat_templates/*.jinja") if spec and spec.origin else ()
    texts = {path.name: path.read_text(encoding="utf-8") for path in sorted(paths)}
    asked = _BRIEFED if own.prompt(_BRIEFED) else DIALOGUE[:1]
    prompt = own.prompt(asked)
    tags, words = [tag for tag in TAG.findall(prompt) if tag in source], _words(source)
    likely = [
        name
        for name, text in texts.items()
        if text != source and re.search(needs, text) and all(tag in text for tag in tags)
    ]
    likely.sort(key=lambda name: len(words ^ _words(texts[name])))
    for name in likely[:_TRIES] if tags else ():
        other = replace(own, source=texts[name])
        if other.prompt(asked) == prompt and cures(other):
            return (
                f'{own.tokens.template_holder}.chat_template = importlib.resources.files("trl")'
                f'.joinpath("chat_templates/{name}").read_text("utf-8")'
            )
    return None


def starts_answers_as_prompted(renderer: Renderer) -> bool:
    exchange = Conversation(-1, renderer.tokens.template.readable(DIALOGUE[:2]))
    return renderer.text(exchange).startswith(renderer.text(exchange.prompt_of(1)))


def _words(source: str) -> set[str]:
    return set(re.findall(r"\w+", source))
