"""safepad against llama.cpp's converter, llama-server, Ollama and `transformers serve`.

Run these with `make test-servers`, which installs them.
"""

import http.client
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import gguf
import peft
import pytest
import transformers as hf
import trl
from kit_verify import END, QUESTIONS, as_options, asked, codes, save, train, with_own_turn_end
from tokenizers import Regex, Tokenizer, pre_tokenizers

import kit
from safepad.saved.runtimes import FIM_NAMES, TURN_END_NAMES

pytestmark = pytest.mark.downloads
ASKING = [*as_options(QUESTIONS[:4]), "--samples", 8, "--max-new-tokens", 96]


def trained(tokenizer, rows, collator=None):
    model = kit.make_model(tokenizer, tie_word_embeddings=True, hidden_size=64)
    return train(tokenizer, model, rows, collator, steps=100)


def smol_tokenizer(**settings):
    """The converter takes only tokenizers that it knows."""
    return kit.real_tokenizer(kit.SMOL, **settings)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    tokenizer = with_own_turn_end(smol_tokenizer(pad_token="<empty_output>"))
    model = trained(tokenizer, kit.chat_rows(tokenizer))
    save(root / "unconfigured", tokenizer, model)
    # It stops under transformers, which reads the generation config.
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids([END, "<|endoftext|>"])
    save(root / "generation-config", tokenizer, model)
    assert kit.run("fix", root / "generation-config", "--out", root / "fixed")[0] == 0
    base = hf.AutoModelForCausalLM.from_pretrained(root / "unconfigured")
    lora = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM"))
    adapter = save(root / "adapter", tokenizer, lora)
    assert kit.run("fix", adapter, "--out", root / "merged", "--merge")[0] == 0

    # llama.cpp knows <|im_end|> by its name, although no file of this model names it as a stop.
    tokenizer = smol_tokenizer(pad_token="<|im_end|>", chat_template=kit.CHATML)
    save(root / "by-name", tokenizer, trained(tokenizer, kit.chat_rows(tokenizer)))
    rows = [{"input_ids": row["input_ids"][:-1]} for row in kit.chat_rows(tokenizer)]
    save(root / "masked", tokenizer, trained(tokenizer, rows, kit.lm_collator(tokenizer)))
    return root


def converted(folder):
    path = folder.with_suffix(".gguf")
    if not path.exists():
        converter = [sys.executable, os.environ["LLAMA_CPP_CONVERTER"]]
        subprocess.run([*converter, folder, "--outfile", path, "--outtype", "f32"], check=True)
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def running(command, port, health, environment):
    """The server's URL, and the path of its log."""
    with tempfile.NamedTemporaryFile() as log:
        streams = {"stdout": log, "stderr": log, "stdin": subprocess.DEVNULL}
        with subprocess.Popen(command, env={**os.environ, **environment}, **streams) as server:
            try:
                deadline = time.monotonic() + 300
                while not is_healthy(port, health):
                    is_starting = server.poll() is None and time.monotonic() < deadline
                    assert is_starting, Path(log.name).read_text()
                    time.sleep(0.1)
                yield f"http://127.0.0.1:{port}", Path(log.name)
            finally:
                server.terminate()  # Ollama then ends the runners that it started.
                with suppress(subprocess.TimeoutExpired):
                    server.wait(20)
                server.kill()


def serving(command, **environment):
    port = free_port()
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    return running(command, port, "/health", environment)


def is_healthy(port, path):
    with suppress(OSError):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
        connection.request("GET", path)
        return connection.getresponse().status == 200
    return False


def llama_server(path, *options):
    return serving(
        ["llama-server", "--model", path, "--jinja", "--threads", 1, "-c", 512, *options]
    )


def stop_ids_in(log):
    return sorted({int(one) for one in re.findall(r"EOG token\s+= (\d+)", log.read_text())})


@pytest.mark.parametrize(
    ("name", "stops"),
    [("generation-config", False), ("fixed", True), ("merged", True), ("by-name", True)],
)
def test_the_prediction_equals_what_llama_server_does(folders, name, stops):
    before = asked("check", folders / name)[1]["runtimes"]["llama.cpp"]
    path = converted(folders / name)
    predicted = asked("check", path)[1]
    with llama_server(path, "--verbose") as (url, log):
        status, served = asked("verify", url, *ASKING)
        assert predicted["runtimes"]["llama.cpp"]["stop_ids"] == stop_ids_in(log)
    assert before == predicted["runtimes"]["llama.cpp"]
    assert (before["ends_turns"], served["measures"]["stop_rate"]) == (stops, float(stops))
    assert codes(predicted) == ({} if stops else {"stop-not-configured": "warning"})
    assert (status, codes(served)) == ((0, {}) if stops else (1, {"stop-not-configured": "error"}))


def test_the_remedy_that_needs_no_conversion(folders):
    path = converted(folders / "generation-config")
    options = asked("check", path)[1]["findings"][0]["fix"].partition("llama-server with ")[2]
    with llama_server(path, *shlex.split(options)) as (url, _):
        assert asked("verify", url, *ASKING)[1]["measures"] == {"stop_rate": 1}


def test_a_model_that_never_learned_to_stop(folders):
    assert codes(asked("verify", folders / "masked", *ASKING)[1]) == {"not-stopping": "error"}
    with llama_server(converted(folders / "masked")) as (url, _):
        assert codes(asked("verify", url, *ASKING)[1]) == {"not-stopping": "error"}


def test_a_split_file_and_a_server_that_wants_a_key(folders, tmp_path, monkeypatch):
    whole = converted(folders / "fixed")
    split = ["llama-gguf-split", "--split-max-tensors", "4", whole, tmp_path / "model"]
    subprocess.run(split, check=True)
    first, *_, last = sorted(tmp_path.iterdir())
    assert asked("check", last) == asked("check", whole)
    with llama_server(first, "--api-key", "made-up-key") as (url, _):
        monkeypatch.delenv("OPENAI_API_KEY", raising=False)
        assert "Set OPENAI_API_KEY" in kit.run("verify", url, *ASKING)[2]
        monkeypatch.setenv("OPENAI_API_KEY", "made-up-key")
        assert asked("verify", url, *ASKING)[0] == 0


@pytest.mark.parametrize(
    ("left_out", "fim_pad"),
    [((), "[PAD]"), (("<|return|>", "<|flush|>", "<|tool_response>"), "<|fim_pad|>")],
)
def test_llama_cpp_stops_at_the_names_that_safepad_lists(folders, tmp_path, left_out, fim_pad):
    """The names take the place of ordinary tokens, in a copy of a converted file."""
    # Of two names for one role in fill-in-the-middle, llama.cpp takes either. So each role gets
    # one, and the vocabulary has <reponame> already.
    names = [*(name for name in TURN_END_NAMES if name not in left_out), fim_pad, *FIM_NAMES[-1]]
    reader, path = gguf.GGUFReader(converted(folders / "fixed")), tmp_path / "names.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    for key, field in reader.fields.items():
        value = field.contents()
        if key == "tokenizer.ggml.tokens":
            new = [name for name in names if name not in value]
            value[1000 : 1000 + len(new)] = new
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, value, *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with llama_server(path, "--verbose") as (_, log):
        assert asked("check", path)[1]["runtimes"]["llama.cpp"]["stop_ids"] == stop_ids_in(log)


def test_transformers_serve(folders):
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", "--device", "cpu"]
    environment = {"PYTHONPATH": os.environ["SERVING_PACKAGES"], "HF_HUB_OFFLINE": "1"}
    with serving(command, **environment) as (url, _):
        for name, is_sound in [("fixed", True), ("unconfigured", False), ("masked", False)]:
            status, report = asked("verify", url, "--model", folders / name, *ASKING)
            assert (status, report["measures"]["stop_rate"]) == ((0, 1) if is_sound else (1, 0))


class Ollama:
    """Serves one model at a time, under the name "m"."""

    def __init__(self, home):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self.environment = {
            "HOME": str(home),
            "OLLAMA_MODELS": str(home / "models"),
            "OLLAMA_HOST": f"127.0.0.1:{self.port}",
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_MAX_LOADED_MODELS": "1",
            "NO_PROXY": "127.0.0.1",
        }

    def create(self, folder, text=None):
        """From the folder's Modelfile, or from `text`. More threads only slow a tiny model."""
        text = text or (folder / "Modelfile").read_text()
        (path := folder / "Modelfile.test").write_text(text + "PARAMETER num_thread 1\n")
        options = {"env": {**os.environ, **self.environment}, "capture_output": True, "text": True}
        done = subprocess.run(["ollama", "create", "m", "-f", path], timeout=300, **options)
        assert done.returncode == 0, done.stderr[-500:]

    def chat(self, messages, tokens=32, **settings):
        body = {"model": "m", "messages": messages, "stream": False, **settings}
        body["options"] = {"temperature": 0, "num_predict": tokens}
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        connection.request("POST", "/api/chat", json.dumps(body))
        reply = json.load(connection.getresponse())
        assert "error" not in reply, reply
        return reply


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    server = Ollama(tmp_path_factory.mktemp("ollama"))
    with running(["ollama", "serve"], server.port, "/api/version", server.environment):
        yield server


def prompt_ids(tokenizer, messages):
    options = {"add_generation_prompt": True, "return_dict": True}
    return tokenizer.apply_chat_template(messages, **options)["input_ids"]


@pytest.mark.parametrize("name", ["fixed", "merged"])
def test_ollama_prompts_what_fix_wrote_as_it_was_trained_and_stops(folders, ollama, name):
    ollama.create(folders / name)
    tokenizer = hf.AutoTokenizer.from_pretrained(folders / name)
    for chat in kit.CHATS[:4]:
        reply = ollama.chat(chat[:1])
        assert reply["prompt_eval_count"] == len(prompt_ids(tokenizer, chat[:1]))
        assert (reply["done_reason"], reply["message"]["content"][-1]) == ("stop", ".")
    assert asked("verify", ollama.url, "--model", "m", *ASKING)[0] == 0


def test_a_refitted_model_stops_in_llama_cpp_and_in_ollama(folders, ollama, tmp_path):
    rows, out = tmp_path / "rows.jsonl", tmp_path / "refitted"
    rows.write_text("\n".join(json.dumps({"messages": chat}) for chat in kit.CHATS))
    assert kit.run("fix", folders / "masked", "--data", rows, "--out", out)[0] == 0
    with llama_server(converted(out)) as (url, _):
        assert asked("verify", url, *ASKING)[1]["measures"]["stop_rate"] == 1
    ollama.create(out)
    assert asked("verify", ollama.url, "--model", "m", *ASKING)[1]["measures"]["stop_rate"] == 1


def test_ollama_takes_nothing_from_a_checkpoint_in_the_folder(folders, ollama, tmp_path):
    run = shutil.copytree(folders / "generation-config", tmp_path / "run")
    shutil.copytree(folders / "masked", run / "checkpoint-100")
    assert kit.run("fix", run, "--out", tmp_path / "fixed")[0] == 0
    ollama.create(folders / "fixed")
    expected = ollama.chat(kit.CHATS[0][:1])["message"]
    ollama.create(tmp_path / "fixed")
    reply = ollama.chat(kit.CHATS[0][:1])
    assert (reply["done_reason"], reply["message"]) == ("stop", expected)


def test_verify_names_an_ollama_that_has_no_template(folders, ollama):
    ollama.create(folders / "fixed", "FROM .\n")
    status, report = asked("verify", ollama.url, "--model", "m", *ASKING)
    assert (status, codes(report)["prompt-mismatch"]) == (1, "error")


def count_in_ollama(tokenizer, text):
    """Ollama does not know how SmolLM2 splits words, and by default parts punctuation from them."""
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    punctuation = pre_tokenizers.Split(Regex(r"[\p{P}$+<=>^~|]+"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([punctuation, backend.pre_tokenizer])
    return len(backend.encode(text, add_special_tokens=False))


AWKWARD = kit.chat_template('"""%s""" \\ `é`\t', "<|im_end|>", bos="{{ bos_token }}{{ '{{' }}")


@pytest.mark.parametrize(
    ("template", "adds_bos"),
    [("qwen2_5", False), ("qwen3", False), ("gemma3", False), ("llama3_1", True), (None, True)],
)
def test_ollama_renders_the_modelfile_as_jinja_renders_the_template(
    folders, ollama, tmp_path, template, adds_bos
):
    path = Path(trl.__file__).with_name("chat_templates") / f"{template}.jinja"
    folder, out = shutil.copytree(folders / "by-name", tmp_path / "model"), tmp_path / "fixed"
    (folder / "chat_template.jinja").write_text(path.read_text() if template else AWKWARD)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"add_bos_token": adds_bos}))
    assert kit.run("fix", folder, "--out", out)[0] == 0
    ollama.create(out)
    system, turns = {"role": "system", "content": "Be brief."}, [*kit.CHATS[0], kit.CHATS[1][0]]
    for messages in (turns[:1], turns, [system, *turns]):
        ids = prompt_ids(tokenizer, messages)
        shown = ollama.chat(messages, _debug_render_only=True)["_debug_info"]["rendered_template"]
        assert tokenizer.bos_token * adds_bos + shown == tokenizer.decode(ids)
    # The count shows what the text cannot: that Ollama adds a BOS just where it was left out.
    counted = ollama.chat(messages, tokens=1)["prompt_eval_count"]
    assert counted == count_in_ollama(tokenizer, tokenizer.decode(ids))
