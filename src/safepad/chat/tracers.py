"""Putting a unique word into each part of a conversation, to see which parts a template writes.

Searching the rendered text for the parts themselves would not do. Templates trim and escape them,
and a short answer or a tool's name may also stand in the prompt.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import Any

from safepad.chat.spelling import TAG
from safepad.model.templates import Message

#: The keys under which datasets and templates keep a turn's reasoning.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
#: The turn of a part that belongs to no turn.
NO_TURN = -1
_CLOSES_REASONING = re.compile(r"[<\[]\|?/.*(think|thought|reason)|<channel\|>", re.IGNORECASE)
_TRACER = re.compile(r"Qzx(\d+)Vk", re.IGNORECASE)


class PartKind(Enum):
    """What a part of a conversation is. The values are the words that messages use."""

    TEXT = "the text"
    CALL = "the tool calls"
    ARGUMENTS = "the arguments of the tool calls"
    REASONING = "the reasoning"
    TOOLS = "the list of tools"


@dataclass(frozen=True)
class Part:
    kind: PartKind
    turn: int
    #: As the row has it. For a tool or a call, this is the function's name.
    text: str


class Traced:
    """A copy of a conversation and of its tools, with a tracer in each part.

    >>> traced = Traced([{"role": "assistant", "content": "<think>Hm</think>Oslo"}], None)
    >>> traced.messages[0]["content"]
    '<think>HQzx0Vkm</think>OsQzx1Vklo'
    >>> [part.text for part in traced.found_in("OsQzx1Vklo")]
    ['Oslo']
    """

    def __init__(self, messages: Sequence[Message], tools: object) -> None:
        self.parts: list[Part] = []
        self.messages = [
            self._message(one, turn, may_reason=one.get("role") == "assistant")
            for turn, one in enumerate(messages)
        ]
        self.tools = self._functions(tools, PartKind.TOOLS, NO_TURN)

    def found_in(self, rendered: str) -> list[Part]:
        numbers = set(map(int, _TRACER.findall(rendered)))
        return [part for number, part in enumerate(self.parts) if number in numbers]

    def _tracer(self, kind: PartKind, turn: int, text: str) -> str:
        self.parts.append(Part(kind, turn, text))
        return f"Qzx{len(self.parts) - 1}Vk"

    def _message(self, message: Message, turn: int, may_reason: bool) -> Message:
        traced = dict(message)
        for key, value in message.items():
            if key in ("content", "text"):
                traced[key] = self._content(value, turn, may_reason)
            elif key in REASONING_KEYS and isinstance(value, str):
                traced[key] = self._words(value, PartKind.REASONING, turn)
            elif key in ("tool_calls", "function_call"):
                traced[key] = self._functions(value, PartKind.CALL, turn)
        return traced

    def _content(self, content: object, turn: int, may_reason: bool) -> object:
        if isinstance(content, list):  # Typed parts have the same keys as messages.
            return [
                self._message(one, turn, may_reason) if isinstance(one, Mapping) else one
                for one in content
            ]
        if not isinstance(content, str):
            return content
        # Templates cut text at tags such as </think>, so each stretch between tags is a part.
        pieces = re.split(f"({TAG.pattern})", content)
        closers = [at for at in range(1, len(pieces), 2) if _CLOSES_REASONING.match(pieces[at])]
        for at in range(0, len(pieces), 2):
            reasons = may_reason and closers and at < closers[-1]
            pieces[at] = self._words(
                pieces[at], PartKind.REASONING if reasons else PartKind.TEXT, turn
            )
        return "".join(pieces)

    def _words(self, text: str, kind: PartKind, turn: int) -> str:
        """The tracer goes in the middle, since templates test how a text starts and ends."""
        words = text.strip()
        if not words:
            return text
        middle = text.index(words) + len(words) // 2
        return text[:middle] + self._tracer(kind, turn, words) + text[middle:]

    def _functions(self, function: object, kind: PartKind, turn: int) -> object:
        """A tool's definition or a call, perhaps wrapped in `{"function": ...}`, or a list."""
        if isinstance(function, list):
            return [self._functions(one, kind, turn) for one in function]
        if not isinstance(function, Mapping):
            return function
        if isinstance(function.get("function"), Mapping):
            return {**function, "function": self._functions(function["function"], kind, turn)}
        name = function.get("name")
        if not isinstance(name, str):
            return function
        traced = {**function, "name": name + self._tracer(kind, turn, name)}
        if kind is PartKind.CALL and function.get("arguments"):
            traced["arguments"] = self._arguments(function["arguments"], turn, name)
        return traced

    def _arguments(self, arguments: Any, turn: int, name: str) -> object:
        """They keep their type: some templates write a dict and ignore a string of JSON."""
        if isinstance(arguments, str):
            with suppress(ValueError):
                return json.dumps(self._arguments(json.loads(arguments), turn, name))
        if not isinstance(arguments, Mapping) or not arguments:
            return arguments
        return {**arguments, "traced": self._tracer(PartKind.ARGUMENTS, turn, name)}
