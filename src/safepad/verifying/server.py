"""Asking an OpenAI-compatible server, and no other host."""

from __future__ import annotations

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from safepad.report.errors import BadInput

TIMEOUT_SECONDS = 120.0
#: The client would also send an organisation, a project and headers from the environment.
_SENT_HEADERS = ("host", "accept", "content-type", "content-length", "user-agent")
_NOT_A_SERVER = "Check that the URL is that of an OpenAI-compatible API, which often ends in /v1."


def is_url(name: object) -> bool:
    return isinstance(name, str) and name.lower().startswith(("http://", "https://"))


@dataclass(frozen=True)
class Reply:
    text: str
    #: What a reasoning model wrote first, where the server sets that apart.
    reasoning: str
    #: False if the server cut the reply at the token limit.
    has_stopped: bool
    length: int | None
    #: The id and the text of each token, where the server gives them. A hidden token's text is "".
    tokens: tuple[tuple[int | None, str], ...]


class Server:
    """One model of one server. Every failure is a `BadInput` that does not hold the key."""

    def __init__(self, url: str, model: str | None, timeout: float) -> None:
        import openai

        self.url, self._timeout = _api_root(url), timeout
        self._key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise BadInput("OPENAI_API_KEY holds characters that no key has. Set it again.")
        # A proxy or a redirect would take the prompts and the key to another host.
        http = openai.DefaultHttpxClient(
            trust_env=False,
            follow_redirects=False,
            verify=_trusted_certificates(),
            event_hooks={"request": [self._set_headers]},
        )
        self._client = openai.OpenAI(
            base_url=self.url, api_key="unused", timeout=timeout, max_retries=0, http_client=http
        )
        self._gives_tokens = True
        self.model = model or self._only_model()

    def close(self) -> None:
        self._client.close()

    def ask(self, prompt: str | list[Any], **settings: Any) -> Reply:
        """Turns go to the chat endpoint, and text goes to the completions endpoint as it is."""
        with self._asking():
            if isinstance(prompt, str):
                whole = self._client.completions.create(model=self.model, prompt=prompt, **settings)
                return self._reply(whole, whole.choices[0].text, "", ())
            whole = self._chat(model=self.model, messages=prompt, **settings)
            message, scored = whole.choices[0].message, whole.choices[0].logprobs
            reasoning = getattr(message, "reasoning_content", None)
            reasoning = reasoning or getattr(message, "reasoning", None)
            calls = "".join(str(call.function.name) for call in message.tool_calls or ())
            listed = getattr(scored, "content", None) or ()
            tokens = tuple((getattr(one, "id", None), self._token_text(one)) for one in listed)
            return self._reply(whole, message.content or calls, reasoning or "", tokens)

    def _chat(self, **request: Any) -> Any:
        """Log-probabilities show special tokens that the text leaves out. Some servers refuse."""
        import openai

        if self._gives_tokens:
            try:
                return self._client.chat.completions.create(**request, logprobs=True)
            except openai.APIStatusError as error:
                if error.status_code not in (400, 422, 500, 501):
                    raise
                self._gives_tokens = False
        return self._client.chat.completions.create(**request)

    def _token_text(self, token: Any) -> str:
        """A part of a character has bytes and no text, and is not a hidden token."""
        return self._without_key(token.token or ("\ufffd" if token.bytes else ""))

    def _reply(
        self, whole: Any, text: str, reasoning: str, tokens: tuple[tuple[int | None, str], ...]
    ) -> Reply:
        reason = whole.choices[0].finish_reason
        if reason not in ("stop", "eos_token", "stop_sequence", "tool_calls", "length"):
            raise ValueError(f"its finish_reason is {reason!r}")
        length = getattr(whole.usage, "completion_tokens", None)
        text, reasoning = self._without_key(text), self._without_key(reasoning)
        return Reply(text, reasoning, reason != "length", length and int(length), tokens)

    def _only_model(self) -> str:
        with self._asking(f"{_NOT_A_SERVER} If it lists no models, name one with --model."):
            names = [self._without_key(model.id) for model in self._client.models.list().data]
        if len(names) != 1:
            listed = f": {', '.join(map(repr, names[:10])):.400}" if names else ""
            raise BadInput(f"{self.url} has {len(names)} models{listed}. Name one with --model.")
        return names[0]

    def _set_headers(self, request: Any) -> None:
        for name in [name for name in request.headers if name.lower() not in _SENT_HEADERS]:
            del request.headers[name]
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"

    def _without_key(self, text: str) -> str:
        """Servers quote a key that they refuse. A few letters, such as "none", are no secret."""
        if not isinstance(text, str):
            raise TypeError(f"it has a {type(text).__name__} where text belongs")
        return text.replace(self._key, "[OPENAI_API_KEY]") if len(self._key) > 5 else text

    @contextmanager
    def _asking(self, if_not_found: str = f"Check --model. {_NOT_A_SERVER}") -> Iterator[None]:
        import openai

        try:
            yield
            return
        except openai.APITimeoutError:
            problem = f"did not answer within {self._timeout:g} s"
            remedy = "Raise --timeout, or lower --max-new-tokens."
        except openai.APIConnectionError as error:
            problem = f"cannot be reached: {error.__cause__ or error}"
            remedy = "Check that the server is running, and the URL's host and port."
        except openai.APIStatusError as error:
            problem = f"answered with HTTP {error.status_code}: {error.body or 'no reason given'}"
            remedy = _remedy_for(error.status_code, if_not_found)
        except (openai.APIError, AttributeError, LookupError, TypeError, ValueError) as error:
            problem, remedy = f"sent a malformed reply ({error})", _NOT_A_SERVER
        problem = " ".join(self._without_key(problem).split())
        # Raised here, so that no traceback leads back to an error that holds the key.
        raise BadInput(f"{self.url} {problem:.300}. {remedy}")


def _trusted_certificates() -> ssl.SSLContext | bool:
    """A client that ignores proxy settings also ignores these, which name a private authority."""
    is_named = os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")
    return ssl.create_default_context() if is_named else True


def _remedy_for(status: int, if_not_found: str) -> str:
    if status < 400:
        return "safepad follows no redirect. Give the URL that it leads to."
    if status in (401, 403):
        return "Set OPENAI_API_KEY to a key that this server accepts."
    return if_not_found if status in (404, 405) else "See the server's log."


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
