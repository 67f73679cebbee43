"""Asking an OpenAI-compatible server, and no other host."""

import json
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from safepad.report.errors import BadInput

TIMEOUT_SECONDS = 120.0
_BUSY, _PAUSES = (429, 502, 503, 504), (1, 2, 4, 8)
_LARGEST_REPLY = 2**26
_KEY_WORDS = re.compile(r"api.?key|authori[sz]|authenticat|bearer|credential", re.IGNORECASE)
_NOT_A_SERVER = "Check that the URL is that of an OpenAI-compatible API, which often ends in /v1."


def is_url(name: object) -> bool:
    return isinstance(name, str) and name.lower().startswith(("http://", "https://"))


class Refusal(BadInput):
    """The server answered with an HTTP error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Reply:
    text: str
    #: What a reasoning model wrote first, where the server sets that apart.
    reasoning: str
    finish_reason: str | None
    #: The server's own counts of tokens. 0 where it gives none.
    length: int
    prompt_length: int
    #: The id and the text of each token, where the server gives them. A hidden token's text is "".
    tokens: tuple[tuple[int | None, str], ...]


class Server:
    """One model of one server. Every failure is a `BadInput` that does not hold the key."""

    def __init__(self, url: str, model: str | None, timeout: float) -> None:
        self.url, self._timeout = _api_root(url), timeout
        self._key = os.environ.get("OPENAI_API_KEY", "").strip()
        #: The key goes here only once the server has asked for one.
        self._headers: dict[str, str] = {}
        self._gives_tokens = True
        self.model = model or self._only_model()

    def ask(self, prompt: str | list[Any], **settings: Any) -> Reply:
        """Turns go to the chat endpoint, and text goes to the completions endpoint as it is."""
        scored: dict[str, Any]
        with self._reading():
            if isinstance(prompt, str):
                whole = self._call("completions", {**settings, "prompt": prompt})
                choice = whole["choices"][0]
                message, scored = {"content": choice["text"]}, {}
            else:
                whole = self._chat({**settings, "messages": prompt})
                choice = whole["choices"][0]
                message, scored = choice["message"], choice.get("logprobs") or {}
            calls = "".join(call["function"]["name"] for call in message.get("tool_calls") or ())
            usage, listed = whole.get("usage") or {}, scored.get("content") or ()
            # mlx-lm lists ids and no text.
            has_text = any(one.get("token") for one in listed)
            return Reply(
                _text(message.get("content") or calls),
                _text(message.get("reasoning_content") or message.get("reasoning") or ""),
                choice["finish_reason"],
                int(usage.get("completion_tokens") or 0),
                int(usage.get("prompt_tokens") or 0),
                tuple(map(_token, listed)) if has_text else (),
            )

    def _chat(self, request: dict[str, Any]) -> Any:
        """Log-probabilities show special tokens that the text leaves out. Some servers refuse."""
        if self._gives_tokens:
            try:
                return self._call("chat/completions", {**request, "logprobs": True})
            except Refusal as refusal:
                if refusal.status not in (400, 422, 500, 501):
                    raise
                self._gives_tokens = refusal.status == 500  # That may be about this answer alone.
        return self._call("chat/completions", request)

    def _only_model(self) -> str:
        with self._reading():
            names = [_text(model["id"]) for model in self._call("models", None)["data"] or ()]
        if len(names) != 1:
            listed = f": {', '.join(map(repr, names[:10])):.400}" if names else ""
            raise BadInput(f"{self.url} has {len(names)} models{listed}. Name one with --model.")
        return names[0]

    def _call(self, path: str, request: dict[str, Any] | None) -> Any:
        pauses = iter(_PAUSES)
        while True:
            status, text, wait = self._send(path, request and {**request, "model": self.model})
            if status == 200:
                return json.loads(text)
            wants_key = _asks_for_key(status, text, request)
            if wants_key and self._key and not self._headers:
                if not (self._key.isascii() and self._key.isprintable()):
                    raise BadInput("OPENAI_API_KEY holds characters that no key has. Set it again.")
                self._headers = {"Authorization": f"Bearer {self._key}"}
            elif status in _BUSY and (pause := next(pauses, None)):
                time.sleep(min(int(wait) if wait.isdecimal() else pause, self._timeout))
            else:
                reason = " ".join(text.split()) or "no reason given"
                problem = f"{self.url} answered with HTTP {status}: {reason:.300}."
                raise Refusal(f"{problem} {_remedy_for(status, wants_key)}", status)

    def _send(self, path: str, request: dict[str, Any] | None) -> tuple[int, str, str]:
        """The status, the body and Retry-After. urllib3 reads no proxy from the environment."""
        import urllib3

        deadline = time.monotonic() + self._timeout
        try:
            with urllib3.request(
                "GET" if request is None else "POST",
                f"{self.url}/{path}",
                json=request,
                headers=self._headers,
                redirect=False,
                retries=False,
                timeout=urllib3.Timeout(total=self._timeout),
                preload_content=False,
            ) as response:
                # That timeout starts again at each byte, and some servers send blanks as they work.
                timer = threading.Timer(deadline - time.monotonic(), response.shutdown)
                timer.start()
                try:
                    text = response.read(_LARGEST_REPLY).decode(errors="replace")
                finally:
                    timer.cancel()
        except urllib3.exceptions.HTTPError as error:
            if time.monotonic() < deadline:
                raise BadInput(
                    f"{self.url} cannot be reached: {error.__cause__ or error}. Check that the "
                    "server is running, and the URL's host and port."
                ) from None
        if time.monotonic() >= deadline:
            raise BadInput(
                f"{self.url} did not answer within {self._timeout:g} s. Raise --timeout, or lower "
                "--max-new-tokens."
            )
        # Servers quote a key that they refuse. A few letters, such as "none", are no secret.
        text = text.replace(self._key, "[OPENAI_API_KEY]") if len(self._key) > 7 else text
        return response.status, text, response.headers.get("Retry-After", "")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            problem = f"{self.url} sent a malformed reply ({error})"
            raise BadInput(f"{problem:.300}. {_NOT_A_SERVER}") from None


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"it has a {type(value).__name__} where text belongs")
    return value


def _token(listed: dict[str, Any]) -> tuple[int | None, str]:
    """A part of a character has bytes and no text, and is not a hidden token."""
    text = _text(listed.get("token") or ("\ufffd" if listed.get("bytes") else ""))
    return None if listed.get("id") is None else int(listed["id"]), text


def _asks_for_key(status: int, text: str, request: object) -> bool:
    """A server may refuse for another reason, and may quote a prompt that speaks of keys."""
    own_words = [word for word in _KEY_WORDS.findall(text) if word not in str(request)]
    return status == 401 or (status in (400, 403) and bool(own_words))


def _remedy_for(status: int, wants_key: bool) -> str:
    if status < 400:
        return "safepad follows no redirect. Give the URL that it leads to."
    if wants_key:
        return "Set OPENAI_API_KEY to a key that this server accepts."
    if status in (404, 405):
        return f"Check --model, which a server that lists no models needs. {_NOT_A_SERVER}"
    return "See the server's log."


def _api_root(url: str) -> str:
    """
    >>> _api_root("http://localhost:8080"), _api_root("http://localhost/api/v1/chat/completions")
    ('http://localhost:8080/v1', 'http://localhost/api/v1')
    """
    try:
        parts = urlsplit(url)
        is_valid = bool(parts.hostname) and parts.port != 0 and url.isprintable()
    except ValueError:
        is_valid = False
    # The URL is not quoted, since it may hold a key.
    if not is_valid:
        raise BadInput("The URL has no valid host and port. Give one like http://localhost:8080.")
    if "@" in parts.netloc or parts.query:
        raise BadInput("Give the URL with no password and no query. A key goes in OPENAI_API_KEY.")
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"
