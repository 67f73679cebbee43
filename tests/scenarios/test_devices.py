"""Half precision, 4-bit weights and compiled models. Each test runs on the CPU, and on a GPU where
there is one.
"""

import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model

import kit
from kit import faults, logged
from safepad import SafePadCallback, SafePadCollator

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch):
    """Without this, two equal runs on a GPU need not end on equal weights."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(torch.cuda.is_available())
    yield
    torch.use_deterministic_algorithms(False)


def trained(make_model, device, callback=None, **settings):
    """Sampled generations, dropout and left padding bring in the random state and every probe."""
    tokenizer = kit.make_tokenizer()
    model, rows = make_model(tokenizer), kit.ended(tokenizer)
    model.generation_config.do_sample = True
    trainer = kit.make_trainer(
        *(tokenizer, model, rows, SafePadCollator(tokenizer, padding_side="left")),
        callbacks=[callback] if callback else [],
        extra={"eval_dataset": rows[:4]},
        **{"use_cpu": device == "cpu", "eval_strategy": "steps", "eval_steps": 1, **settings},
    )
    trainer.train()
    return trainer


def assert_measured_and_unchanged(make_model, device, **settings):
    callback = SafePadCallback(prompts=["What"])
    watched = trained(make_model, device, callback, **settings)
    assert next(watched.model.parameters()).device.type == device
    assert faults(callback.report) == {} and callback.report.skipped == []
    assert len(logged(watched, "safepad/stop_prob")) == 3
    assert len(logged(watched, "safepad/stop_rate")) == 4
    assert kit.same_weights(watched.model, trained(make_model, device, **settings).model)


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_bf16(device, weights):
    def make_model(tokenizer):
        return kit.make_model(tokenizer, attention_dropout=0.1).to(weights)

    assert_measured_and_unchanged(make_model, device, bf16=True)


def test_4_bit_lora_with_a_trained_output_layer(device, tmp_path):
    """That layer is float32 among bfloat16 ones, so generation works only under autocast."""
    pytest.importorskip("bitsandbytes")

    def make_model(tokenizer):
        kit.make_model(tokenizer, hidden_size=64).save_pretrained(tmp_path)
        bits = hf.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
        )
        base = hf.AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=bits, dtype=torch.bfloat16, device_map={"": device}
        )
        lora = LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, modules_to_save=["lm_head"])
        model = get_peft_model(base, lora)
        model.lm_head.float()
        return model

    assert_measured_and_unchanged(make_model, device, bf16=True)


@pytest.mark.parametrize("how", ["wrapped", "in place"])
def test_a_compiled_model_gains_only_the_break_before_its_head(device, how):
    graphs = []

    def backend(graph, example_inputs):
        graphs[-1] += 1
        # On the CPU, generating code would take a minute and add nothing to the count.
        name = "inductor" if device == "cuda" else "eager"
        return torch._dynamo.lookup_backend(name)(graph, example_inputs)

    def make_model(tokenizer):
        torch.compiler.reset()
        graphs.append(0)
        model = kit.make_model(tokenizer)
        if how == "wrapped":
            return torch.compile(model, backend=backend)
        model.compile(backend=backend)
        return model

    settings = {"remove_unused_columns": False, "label_names": ["labels"], "eval_strategy": "no"}
    callback = SafePadCallback(prompts=["What"])
    watched = trained(make_model, device, callback, max_steps=1, **settings)
    plain = trained(make_model, device, max_steps=1, **settings)
    assert graphs == [2, 1]
    assert set(callback.report.measures) == {"stop_prob", "stop_rate"}
    assert kit.same_weights(watched.model, plain.model)
