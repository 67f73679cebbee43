"""safepad's predictions against llama.cpp's converter, llama-server and `transformers serve`.

Run these with `make test-servers`, which installs the three.
"""

import http.client
import os
import re
import shlex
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
import torch
import transformers as hf
from kit_verify import END, QUESTIONS, as_options, asked, codes, save, train, with_own_turn_end

import kit
from safepad.model.runtimes import LLAMA_CPP_NAMES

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
    torch.set_num_threads(2)  # With 49,152 output rows, training takes most of these tests' time.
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


@contextmanager
def serving(command, **environment):
    """The server's URL, and the path of its log."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.NamedTemporaryFile() as log:
        streams = {"stdout": log, "stderr": log, "stdin": subprocess.DEVNULL}
        with subprocess.Popen(command, env={**os.environ, **environment}, **streams) as server:
            try:
                deadline = time.monotonic() + 300
                while not is_healthy(port):
                    is_starting = server.poll() is None and time.monotonic() < deadline
                    assert is_starting, Path(log.name).read_text()
                    time.sleep(0.1)
                yield f"http://127.0.0.1:{port}", Path(log.name)
            finally:
                server.kill()


def is_healthy(port):
    with suppress(OSError):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
        connection.request("GET", "/health")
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


@pytest.mark.parametrize("left_out", [(), ("<|return|>", "<|flush|>", "<|tool_response>")])
def test_llama_cpp_stops_at_the_names_that_safepad_lists(folders, tmp_path, left_out):
    """The names take the place of ordinary tokens, in a copy of a converted file."""
    names = [name for name in LLAMA_CPP_NAMES if name not in left_out]
    # Of two names for the same role in fill-in-the-middle, llama.cpp takes either one.
    names.remove("<|repo_name|>")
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
