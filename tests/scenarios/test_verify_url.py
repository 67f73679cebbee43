"""`verify URL` against replies that a sound server never gives. tests/servers/ has real servers."""

import json
import shutil
import socket
import ssl
import subprocess
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from kit_verify import asked, codes

import kit
import safepad

KEY = "sk-made-up-for-this-test"


def listing(*names):
    return 200, {"data": [{"id": name} for name in names]}


def reply(text, finish="stop", tokens=None, length=None, **message):
    scored = tokens and {"content": [{"id": 7, "token": one, "bytes": []} for one in tokens]}
    choice = {"message": {"content": text, **message}, "text": text, "logprobs": scored}
    usage = {"completion_tokens": length}
    return 200, {"choices": [{**choice, "finish_reason": finish}], "usage": usage}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, dict(self.headers), None))
        self.send(*self.server.models)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, dict(self.headers), body))
        self.send(*self.server.answer(body))

    def send(self, status, body, headers=()):
        self.send_response(status)
        kind = "text/html" if isinstance(body, str) else "application/json"
        for name, value in [("Content-Type", kind), *headers]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    started = []

    def serve(answer, models=("tiny",), tls=None):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.answer = answer if callable(answer) else lambda body: answer
        server.models, server.requests = listing(*models), []
        if tls is not None:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        started.append(server)
        return server

    yield serve
    for server in started:
        server.shutdown()
        server.server_close()


def refused(*arguments):
    status, out, errors = kit.run("verify", *arguments)
    assert (status, out) == (2, "")
    return errors


def test_a_sound_server_passes_and_the_report_says_what_it_could_not_see(serve):
    server = serve(reply("Paris."))
    report = safepad.verify(server.url)
    assert (report.findings, report.measures) == ([], {"stop_rate": 1})
    assert "leave special tokens out" in str(report)
    assert [path for path, _, _ in server.requests] == [
        "/v1/models",
        *["/v1/chat/completions"] * 16,
    ]
    assert len({body["seed"] for _, _, body in server.requests[1:]}) == 16


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (reply("Paris.<|im_end|>Rome is", "length"), {"stop-not-configured": "error"}),
        (
            reply("Paris. Rome", "length", ["Paris", ".", "", " Rome"]),
            {"stop-not-configured": "error"},
        ),
        (reply("Paris.", "length", length=256), {"stop-not-configured": "error"}),
        (
            reply("Paris.user\nHi", "length", ["Paris.", "", "user", "\n"]),
            {"not-stopping": "error"},
        ),
        (reply("Paris.\nuser\nAnd Italy?"), {"not-stopping": "error"}),
        (reply("It is Paris. " * 40, "length"), {"not-stopping": "error"}),
        (reply("Paris.<turn|>Rome is", "length"), {"stop-not-configured": "error"}),
        (reply("Paris.<|end|>Rome is"), {"stop-not-configured": "error"}),
        (reply("Paris.", tokens=["<|channel|>", "analysis", "<|end|>", "Paris", "."]), {}),
        (reply("Paris.<|im_end|>\n<|endoftext|>"), {}),
        (reply("| City |\n|" + "-" * 99 + "|\n| Paris |"), {}),
        (reply(kit.__doc__ + " the" * 31, None), {"not-stopping": "error"}),
        (reply("It is Paris. " * 64, "stop", length=256), {"not-stopping": "error"}),
        (reply("It is Paris. " * 99, "stop"), {"not-stopping": "error"}),
        (reply(""), {"stops-at-once": "error"}),
        (reply("Paris <unk>"), {"special-in-output": "error"}),
        (reply("Paris.", tokens=["Paris", ".", "<|im_end|>"]), {}),
        (reply(None, "tool_calls", tool_calls=[{"function": {"name": "look"}}]), {}),
    ],
)
def test_what_a_reply_shows(serve, answer, expected):
    status, report = asked("verify", serve(answer).url, "--samples", 2)
    assert (status, codes(report)) == (int("error" in expected.values()), expected)


WORDS = [f" word{number}" for number in range(60)]


def scored(entries):
    status, body = reply("".join(WORDS), "length", length=60)
    body["choices"][0]["logprobs"] = {"content": entries}
    return status, body


@pytest.mark.parametrize(
    "answer",
    [
        reply("".join(WORDS), "length", length=60),
        # vLLM gives no text for the first bytes of a character, and mlx-lm gives only ids.
        scored([{"token": one, "bytes": []} for one in [*WORDS, "", "", "🙂", " Yes", ""]]),
        scored([{"id": number, "logprob": -1.0} for number in range(60)]),
    ],
)
def test_a_long_answer_is_neither_a_fault_nor_a_pass(serve, answer):
    status, report = asked("verify", serve(answer).url, "--samples", 2)
    assert (status, report["complete"], codes(report)) == (3, False, {"not-stopping": "info"})


@pytest.mark.parametrize("other", [reply("Paris is", "length"), (500, {}), reply("Paris", None)])
@pytest.mark.parametrize(("others", "status"), [(1, 0), (2, 3)])
def test_over_three_quarters_must_be_seen_to_stop(serve, other, others, status):
    server = serve(lambda body: other if body["seed"] < others else reply("Paris."))
    assert asked("verify", server.url, "--samples", 8)[0] == status
    assert server.requests[-1][2]["logprobs"]


@pytest.mark.parametrize("status", [429, 500, 503])
def test_one_failed_request_is_made_again(serve, status):
    replies = iter([(status, {}, [("Retry-After", "0")])])
    server = serve(lambda body: next(replies, reply("Paris.")))
    assert safepad.verify(server.url, samples=2).measures == {"stop_rate": 1}


def counting(fixed, each_question, each_answer, around_text=0):
    """A server whose template adds that many tokens to the words, which are one token each."""

    def answer(body):
        status, whole = reply("Paris.")
        count = len(body.get("prompt", "").split()) + around_text
        for turn in body.get("messages", ()):
            count += len(turn["content"].split())
            count += each_question if turn["role"] == "user" else each_answer
        whole["usage"]["prompt_tokens"] = fixed + count
        return status, whole

    return answer


@pytest.mark.parametrize(
    ("template", "is_missing"),
    [((0, 0, 0), True), ((1, 0, 0), True), ((0, 1, 1), False), ((0, 0, 1), False)],
)
def test_a_server_that_applies_no_chat_template(serve, template, is_missing):
    url = serve(counting(*template)).url
    assert kit.faults(safepad.verify(url, samples=2)) == (
        {"prompt-mismatch": "error"} if is_missing else {}
    )
    assert safepad.verify(url, prompts="Question: Why?\nAnswer:", samples=2).findings == []


@pytest.mark.parametrize(("around", "faults"), [(0, {}), (8, {"prompt-mismatch": "warning"})])
def test_a_server_that_puts_its_template_around_plain_text(serve, around, faults):
    url = serve(counting(1, 4, 4, around)).url
    assert kit.faults(safepad.verify(url, dataset=kit.COMPLETIONS, samples=2)) == faults


@pytest.mark.parametrize(
    ("passing", "looping", "others", "errors"),
    [
        (3, 0, "length", ["stop-not-configured"]),
        (3, 3, "length", ["not-stopping"]),
        (3, 3, "stop", ["not-stopping"]),
        (1, 1, "stop", []),
    ],
)
def test_rare_ways_of_running_on_add_up(serve, passing, looping, others, errors):
    replies = [reply("Paris.<|im_end|>Rome is", "length")] * passing
    replies += [reply("It is Paris. " * 40, "length")] * looping + [reply("Paris is", others)] * 16
    report = safepad.verify(serve(lambda body: replies[body["seed"]]).url)
    assert [one.code for one in report.findings if one.severity == "error"] == errors


def test_a_reasoning_model_is_asked_again_with_more_room(serve):
    def answer(body):
        if body["max_tokens"] < 1000:
            return reply(None, "length", reasoning_content="Let me think about France.")
        return reply("Paris.", reasoning_content="France has one capital.")

    assert safepad.verify(serve(answer).url, samples=2).findings == []


def test_a_server_that_refuses_logprobs_is_asked_without(serve):
    server = serve(lambda body: (400, {}) if "logprobs" in body else reply("Paris."))
    assert safepad.verify(server.url, samples=3).measures == {"stop_rate": 1}
    assert len(server.requests) == 5


def test_plain_rows_go_to_the_completions_endpoint(serve, tmp_path):
    server, data = serve(reply(" Red.")), tmp_path / "rows.jsonl"
    data.write_text(json.dumps(kit.COMPLETIONS[0]))
    assert asked("verify", f"{server.url}/v1/", "--data", data, "--samples", 1)[0] == 0
    assert (server.requests[1][0], server.requests[1][2]["prompt"]) == (
        "/v1/completions",
        kit.PAIRS[0][0],
    )


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((500, {"error": {"message": "out of memory\x1b[2J"}}), "HTTP 500"),
        ((503, {}, [("Retry-After", "0")]), "HTTP 503"),
        ((401, {}), "Set OPENAI_API_KEY"),
        ((404, "<html>"), "Check --model"),
        ((200, "<html>"), "malformed"),
        ((200, []), "malformed"),
        ((200, {"choices": []}), "malformed"),
        ((200, {"choices": [{"finish_reason": "stop"}]}), "malformed"),
        (reply("Paris.", None), "finish_reason is None"),
        (reply(["Paris."]), "malformed"),
    ],
)
def test_a_failure_is_never_a_pass(serve, answer, cause):
    errors = refused(serve(answer).url)
    assert cause in errors and "\x1b" not in errors


def test_a_refused_connection_and_a_timeout():
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{port.getsockname()[1]}"
        assert "cannot be reached" in refused(url)
        port.listen()
        assert "did not answer within 0.1 s" in refused(url, "--timeout", 0.1)


def test_the_timeout_is_for_the_whole_reply(serve, monkeypatch):
    def send_blanks(handler, *_):
        handler.send_response(200)
        handler.end_headers()
        with suppress(OSError):
            for _ in range(600):
                handler.wfile.write(b" ")
                time.sleep(0.05)
            finished.append(True)

    finished = []
    monkeypatch.setattr(Handler, "send", send_blanks)
    assert "did not answer within 0.3 s" in refused(serve(reply("")).url, "--timeout", 0.3)
    assert not finished


def test_several_models_need_a_name(serve):
    server = serve(reply("Paris."), models=["a", "b"])
    assert "2 models: 'a', 'b'. Name one with --model" in refused(server.url)
    assert asked("verify", server.url, "--model", "b", "--samples", 1)[0] == 0
    assert server.requests[-1][2]["model"] == "b"


def test_only_the_given_url_is_contacted(serve, monkeypatch):
    other = serve(reply("Paris."))
    for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY", "OPENAI_BASE_URL"):
        monkeypatch.setenv(name, other.url)
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    server = serve((307, {}, [("Location", f"{other.url}/v1/chat/completions")]))
    assert "follows no redirect" in refused(server.url)
    assert (len(server.requests), other.requests) == (2, [])


def test_a_key_goes_only_to_a_server_that_asks_and_is_never_printed(serve, monkeypatch):
    for name in ("HF_TOKEN", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY"):
        monkeypatch.setenv(name, "another-secret")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server = serve(reply(f"Your key is {KEY}"))
    assert KEY not in str(asked("verify", server.url, "--samples", 1))
    assert "secret" not in str(server.requests) and "Bearer" not in str(server.requests)
    for asking in [(401, {}), (400, "Missing Authorization header"), (403, "Not authenticated")]:
        replies = iter([asking])
        server = serve(lambda body, replies=replies: next(replies, reply("Paris.")))
        assert asked("verify", server.url, "--samples", 2)[0] == 0
        sent = [headers.get("Authorization") for _, headers, _ in server.requests]
        assert sent == [None, None, f"Bearer {KEY}", f"Bearer {KEY}"]
    for refusal in [(403, "Host not allowed"), (400, "Too long: What is an API key?")]:
        server = serve(refusal)
        assert "OPENAI_API_KEY" not in refused(server.url, "--prompt", "What is an API key?")
        assert "Bearer" not in str(server.requests)
    url = serve((401, {"error": f"{KEY} is wrong"})).url
    assert KEY not in refused(url)
    assert KEY not in refused(url.replace("//", f"//me:{KEY}@")) + refused(f"{url}?key={KEY}")
    with pytest.raises(ValueError) as caught:
        safepad.verify(url)
    assert KEY not in str(caught.getrepr(style="native"))


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_a_private_certificate_is_trusted_only_if_it_is_named(serve, monkeypatch, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = ["openssl", *request.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    server = serve(reply("Tokyo."), tls=tls)
    assert "cannot be reached" in refused(server.url)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert safepad.verify(server.url).measures == {"stop_rate": 1.0}
