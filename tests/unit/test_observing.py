"""A probe or a generation leaves the model and the tokenizer as they were."""

import copy
import os

import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model

import kit
from safepad.model.observing import observing

IDS = torch.tensor([[1, 9, 10, 11]])


def test_observers_of_quantization_aware_training_keep_their_ranges(model):
    mlp = model.model.layers[0].mlp
    mlp.act_fn = torch.nn.Sequential(mlp.act_fn, torch.ao.quantization.FakeQuantize())
    before, buffers = copy.deepcopy(model), list(model.buffers())
    with observing(model):
        model(IDS)
    assert kit.same_weights(model, before)
    assert all(now is then for now, then in zip(model.buffers(), buffers, strict=True))


def test_a_model_that_rescales_its_weights_for_inference_keeps_them():
    config = hf.RwkvConfig(vocab_size=16, hidden_size=8, num_hidden_layers=2, rescale_every=1)
    model = hf.RwkvForCausalLM(config).train()
    before = copy.deepcopy(model)
    with observing(model):
        logits = model(IDS).logits
    torch.testing.assert_close(logits, copy.deepcopy(model).eval()(IDS).logits, atol=1e-2, rtol=0)
    assert kit.same_weights(model, before) and not model.rwkv.layers_are_rescaled


WRITES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "through data": lambda layer: layer.weight.data[1:].add_(1),
    "by index": lambda layer: layer.weight.__setitem__(9, 0),
    "as an output": lambda layer: torch.exp(layer.weight, out=layer.weight.data),
    "by new data": lambda layer: setattr(layer.weight, "data", layer.weight.data / 2),
    "by max_norm": lambda layer: setattr(layer, "max_norm", 0.01),
}


@pytest.mark.parametrize("generates", [False, True])
@pytest.mark.parametrize("name", WRITES)
def test_a_model_that_writes_its_weights_in_every_pass_keeps_them(model, name, generates):
    before, layer = copy.deepcopy(model), model.get_input_embeddings()

    def write(layer, _):
        WRITES[name](layer)

    layer.register_forward_pre_hook(write)
    with observing(model, generates=generates):
        model.generate(IDS, max_new_tokens=2, min_new_tokens=2)
        assert not kit.same_weights(model, before)
    assert kit.same_weights(model, before)


def test_a_write_that_was_not_foreseen_is_not_silent(model):
    with pytest.raises(RuntimeError, match="wrote to its own"), observing(model, generates=True):
        model(IDS)
        model.lm_head.weight.zero_()


def test_a_switch_to_inference_is_undone_even_after_an_exception(tokenizer, model):
    model.gradient_checkpointing_enable()
    model.config.use_cache = False
    with pytest.raises(ZeroDivisionError), observing(model, tokenizer):
        model.gradient_checkpointing_disable()
        model.config.use_cache, model.flag_for_generation = True, True
        tokenizer.padding_side, os.environ["RETURN_LOGITS"] = "left", "1"
        tokenizer(["a", "a b"], padding=True)
        raise ZeroDivisionError
    assert model.is_gradient_checkpointing and model.training and not model.config.use_cache
    assert not hasattr(model, "flag_for_generation") and "RETURN_LOGITS" not in os.environ
    assert (tokenizer.padding_side, tokenizer.backend_tokenizer.padding) == ("right", None)


def test_asking_for_hidden_states_leaves_no_hook(model):
    for _ in range(2):
        with observing(model):
            assert len(model(IDS, output_hidden_states=True).hidden_states) == 2
        assert not any(module._forward_hooks for module in model.modules())


def test_compiled_code_gains_no_graph():
    graphs = []
    layer = torch.compile(torch.nn.Linear(2, 2), backend=lambda g, _: graphs.append(g) or g.forward)
    layer(torch.ones(3, 2))
    with observing(layer):
        layer(torch.ones(5, 2))
    layer(torch.ones(3, 2))
    assert len(graphs) == 1


def test_generation_under_peft_runs_in_the_trainers_precision(tokenizer, model):
    config = LoraConfig(task_type="CAUSAL_LM", modules_to_save=["lm_head"])
    model = get_peft_model(model.to(torch.bfloat16), config)
    model.get_output_embeddings().float()
    kit.make_trainer(tokenizer, model, kit.ended(tokenizer), bf16=True, max_steps=1).train()
    with observing(model):
        written = model.generate(input_ids=IDS, max_new_tokens=2, min_new_tokens=2)
    assert written.shape == (1, 6)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_seed_repeats_the_draws_and_does_not_reach_the_run(model, device):
    draws = []
    for outer_seed in (1, 2):
        torch.manual_seed(outer_seed)
        expected = torch.rand(3, device=device)
        torch.manual_seed(outer_seed)
        with observing(model.to(device), seed=0):
            draws.append(torch.rand(3, device=device))
        assert torch.equal(torch.rand(3, device=device), expected)
    assert torch.equal(*draws)


def test_4_bit_weights_are_not_repacked_for_inference(model, tmp_path):
    pytest.importorskip("bitsandbytes")
    model.save_pretrained(tmp_path)
    config = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config).train()
    weights = [weight.data.clone() for weight in model.parameters()]
    with observing(model) as device:
        model(IDS.to(device))
    assert all(map(torch.equal, weights, model.parameters()))


def test_copies_that_are_cached_for_inference_do_not_outlast_it(model):
    """Unsloth's `generate` caches them on the weights, to clear them only in training."""
    weight, found_training = model.lm_head.weight, []

    def generate():
        found_training.append(model.training)
        weight.cached_copy = getattr(weight, "cached_copy", weight.half())

    model.train().generate = generate
    with observing(model):
        assert not model.model.training
        model.generate()
    assert found_training == [True] and not hasattr(weight, "cached_copy")


def test_inputs_do_not_go_to_the_device_of_an_offloaded_embedding(model):
    from accelerate import cpu_offload

    cpu_offload(model.get_input_embeddings(), torch.device("cpu"))
    assert next(model.parameters()).is_meta
    with observing(model) as device:
        assert model.generate(IDS.to(device), max_new_tokens=1).shape == (1, 5)


def test_a_frozen_vector_and_a_list_that_a_pass_updates_are_put_back(model):
    norm = model.model.norm.requires_grad_(False)
    model.losses = [1.0]
    with observing(model):
        norm.weight.data += 1
        model.losses.append(2.0)
    assert model.losses == [1.0] and (norm.weight == 1).all()
