"""`watch` in loops that have no Trainer."""

import copy
import functools
import itertools
import pickle

import pytest
import torch
import transformers as hf
from kit_loops import batches, by_position, hooks_on, train, watched, weighted, without_stops
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode

import kit
import safepad
from kit import faults

pytestmark = pytest.mark.filterwarnings("ignore:(?!.*defect in safepad):safepad.SafePadWarning")
PROB = "safepad/stop_prob"


def models_own(model, ids, mask, hides=lambda ids, mask: mask == 0):
    return model(ids, mask, labels=ids.masked_fill(hides(ids, mask), -100)).loss


def shifted_by_hand(model, ids, mask, stop_weight=1):
    """The inputs hold no stop token: it is only a target."""
    inputs = ids.masked_fill(ids == 2, 3)[:, :-1]
    weights = mask[:, 1:] * torch.where(ids[:, 1:] == 2, stop_weight, 1)
    return weighted(model(inputs, (inputs != 3).long()).logits, ids[:, 1:], weights)


def fused(model, ids, mask):
    hidden, kept = model.model(ids, mask)[0][:, :-1], mask[:, 1:] == 1
    return torch.nn.functional.cross_entropy(
        hidden[kept] @ model.lm_head.weight.T, ids[:, 1:][kept]
    )


def with_z_loss(model, ids, mask, stop_weight=1):
    logits = model(ids, mask).logits
    weights = mask[:, 1:] * torch.where(ids[:, 1:] == 2, stop_weight, 1)
    weights[:, :4] = 0
    return (
        weighted(logits[:, :-1], ids[:, 1:], weights) + 1e-4 * logits.logsumexp(-1).square().mean()
    )


def with_entropy_bonus(model, ids, mask):
    logits = model(ids, mask).logits
    entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean()
    return weighted(logits[:, :-1], ids[:, 1:], mask[:, 1:]) - 0.01 * entropy


def with_advantages(model, ids, mask):
    advantages = torch.tensor([[1.0], [0.0], [-1.0], [-0.5]])
    return weighted(model(ids, mask).logits[:, :-1] / 0.7, ids[:, 1:], mask[:, 1:] * advantages)


def from_embeddings(model, ids, mask):
    logits = model(inputs_embeds=model.get_input_embeddings()(ids), attention_mask=mask).logits
    return weighted(logits[:, :-1], ids[:, 1:], mask[:, 1:])


def packed(model, ids, mask):
    positions = (mask.cumsum(1) - 1)[mask == 1][None]
    ids = ids[mask == 1][None]
    logits = model(ids, position_ids=positions, use_cache=False).logits
    return weighted(logits[:, :-1], ids[:, 1:], positions[:, 1:] != 0)


def packed_and_shifted(model, ids, mask):
    kept = mask[:, 1:] == 1
    positions, inputs = (kept.cumsum(1) - 1)[kept][None], ids[:, :-1][kept][None]
    logits = model(inputs, position_ids=positions, use_cache=False).logits
    return weighted(logits, ids[:, 1:][kept][None], torch.ones_like(inputs))


def in_two_passes(model, ids, mask):
    stops = weighted(model(ids, mask).logits[:, :-1], ids[:, 1:], ids[:, 1:] == 2)
    return stops + without_stops(model, ids, mask)


def smoothed(model, ids, mask):
    logits, labels = model(ids, mask).logits[:, :-1], ids.masked_fill(mask == 0, -100)[:, 1:]
    return torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels, label_smoothing=0.1)


def shifted_twice(model, ids, mask):
    return model(ids[:, :-1], mask[:, :-1], labels=ids.masked_fill(mask == 0, -100)[:, 1:]).loss


def not_shifted(model, ids, mask):
    return weighted(model(ids, mask).logits, ids, mask)


def mask_not_shifted(model, ids, mask):
    return weighted(model(ids, mask).logits[:, :-1], ids[:, 1:], mask[:, :-1])


@pytest.mark.parametrize(
    "loss_of",
    [
        *(by_position, models_own, shifted_by_hand, fused, with_z_loss, with_advantages),
        *(from_embeddings, packed, packed_and_shifted, in_two_passes, smoothed, with_entropy_bonus),
    ],
)
def test_a_sound_loop_is_read_and_silent(tokenizer, model, loss_of):
    report = watched(model, tokenizer, loss_of)
    assert (faults(report), report.complete) == ({}, True)
    assert report.summary.endswith("all end on a supervised '</s>'; padding is masked.")


@pytest.mark.parametrize(
    ("loss_of", "expected"),
    [
        (without_stops, {"stop-masked": "error"}),
        (functools.partial(with_z_loss, stop_weight=0), {"stop-masked": "error"}),
        (functools.partial(shifted_by_hand, stop_weight=0), {"stop-absent": "warning"}),
        (functools.partial(models_own, hides=lambda ids, _: ids < 0), {"pad-in-loss": "error"}),
        (functools.partial(models_own, hides=lambda ids, _: ids >= 0), {"no-labels": "error"}),
        (mask_not_shifted, {"pad-in-loss": "error"}),
        (shifted_twice, {"labels-shifted": "error"}),
        (not_shifted, {"labels-shifted": "error"}),
    ],
)
def test_a_faulty_loop_is_named(tokenizer, model, loss_of, expected):
    report = watched(model, tokenizer, loss_of, steps=1)
    assert faults(report) == expected
    assert all("repair(trainer)" not in one.fix for one in report.findings)


@pytest.mark.parametrize(
    ("loss_of", "expected"), [(by_position, {}), (shifted_twice, {"labels-shifted": "error"})]
)
def test_a_model_that_is_sure_of_most_tokens(tokenizer, model, loss_of, expected):
    train(model, itertools.cycle(batches(tokenizer)), by_position, steps=80)
    assert faults(watched(model, tokenizer, loss_of, steps=1)) == expected


@pytest.mark.parametrize(
    ("trains_stop", "expected"), [(True, {}), (False, {"stop-masked": "error"})]
)
def test_a_loop_that_samples_its_own_answers(trains_stop, expected):
    tokenizer = kit.make_tokenizer("qwen")
    model, stop = kit.make_model(tokenizer), tokenizer.eos_token_id
    asked = tokenizer.apply_chat_template(
        kit.CHATS[0][:1], add_generation_prompt=True, tokenize=False
    )
    prompts = tokenizer([asked] * 8, return_tensors="pt").input_ids

    def loss_of(model):
        options = {"do_sample": True, "max_new_tokens": 6, "min_new_tokens": 2}
        ids = model.generate(prompts, sequence_bias=[[[stop], 3.0]], **options)
        is_stop = ids[:, prompts.shape[1] :] == stop
        kept = is_stop.cumsum(1) - is_stop.long() == 0
        logits = model(ids, torch.cat([torch.ones_like(prompts), kept], 1)).logits
        weights = (kept & (trains_stop | ~is_stop)) * torch.linspace(-1, 1, 8)[:, None]
        return weighted(logits[:, prompts.shape[1] - 1 : -1], ids[:, prompts.shape[1] :], weights)

    assert faults(watched(model, tokenizer, loss_of, [()] * 3)) == expected


@pytest.mark.parametrize(("by_id", "expected"), [(False, {}), (True, {"stop-masked": "error"})])
def test_an_attention_mask_that_is_made_from_a_pad_that_is_eos(by_id, expected):
    def loss_of(model, ids, mask):
        return weighted(
            model(ids, ids != 2).logits[:, :-1], ids[:, 1:], (ids != 2 if by_id else mask)[:, 1:]
        )

    tokenizer = kit.make_tokenizer(pad_token="</s>")
    assert faults(watched(kit.make_model(tokenizer), tokenizer, loss_of)) == expected


def lora(model):
    return get_peft_model(
        model,
        LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, target_modules=["q_proj", "lm_head"]),
    )


def checkpointed(model):
    model.gradient_checkpointing_enable()
    return model


def head_only(model):
    model.model.requires_grad_(False)
    return model


SETUPS = {
    "LoRA": (lora, {}),
    "prompt tuning": (
        lambda model: get_peft_model(
            model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        ),
        {},
    ),
    "checkpointing and accumulation": (checkpointed, {"accumulation": 2}),
    "bf16 weights": (lambda model: model.bfloat16(), {}),
    "autocast": (lambda model: model, {"around": lambda: torch.autocast("cpu")}),
    "only the head": (head_only, {}),
}


@pytest.mark.parametrize(("prepare", "options"), SETUPS.values(), ids=SETUPS)
def test_the_weights_are_the_same_and_a_fault_stops_the_run(tokenizer, prepare, options):
    def loss_of(model, ids, mask, hidden=3):
        return model(
            input_ids=ids,
            attention_mask=mask,
            labels=ids.masked_fill((ids == hidden) | (mask == 0), -100),
        ).loss

    plain, seen = (prepare(kit.make_model(tokenizer, attention_dropout=0.1)) for _ in range(2))
    report = watched(seen, tokenizer, loss_of, **options)
    assert (faults(report), report.complete) == ({}, True)
    train(plain, batches(tokenizer), loss_of, **options)
    assert kit.same_weights(plain, seen)
    safepad.watch(seen, tokenizer)
    with pytest.raises(safepad.SafePadError, match="stop-masked"):
        train(seen, batches(tokenizer), functools.partial(loss_of, hidden=2), **options)
    assert kit.same_weights(plain, seen) and hooks_on(seen) == 0


def test_float16_with_a_loss_scale_that_overflows_at_first(tokenizer, model):
    scaler, optimizer = (
        torch.amp.GradScaler("cpu", 2.0**26, backoff_factor=2.0**-6),
        torch.optim.SGD(model.parameters(), 0.1),
    )
    with safepad.watch(model, tokenizer, fail_on="warning") as watcher:
        for batch in batches(tokenizer):
            with torch.autocast("cpu", torch.float16):
                loss = by_position(model, *batch)
            scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    assert scaler.get_scale() < 2.0**26
    assert (faults(watcher.report), watcher.report.complete) == ({}, True)


@pytest.mark.parametrize("kind", ["t5", "bart"])
@pytest.mark.parametrize(
    ("hidden", "expected"),
    [((3,), {}), ((2, 3), {"stop-absent": "warning"}), ((), {"pad-in-loss": "error"})],
)
def test_an_encoder_decoder(tokenizer, kind, hidden, expected):
    if kind == "t5":
        model = kit.make_model(tokenizer, "t5", d_model=32)
    else:
        sizes = {
            "d_model": 32,
            "encoder_layers": 1,
            "decoder_layers": 1,
            "encoder_ffn_dim": 8,
            "decoder_ffn_dim": 8,
        }
        config = hf.BartConfig(vocab_size=len(tokenizer), pad_token_id=3, bos_token_id=1, **sizes)
        model = hf.BartForConditionalGeneration(config)

    def loss_of(model, ids, mask):
        labels = ids[:, 1:].masked_fill(torch.isin(ids[:, 1:], torch.tensor(hidden).long()), -100)
        return model(ids, mask, labels=labels).loss

    report = watched(model, tokenizer, loss_of)
    assert (faults(report), report.complete) == (expected, True)


class Plain(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(size, 32), torch.nn.Linear(32, size)

    def forward(self, tokens, attention_mask):
        return hf.modeling_outputs.CausalLMOutput(logits=self.head(self.table(tokens).tanh()))


class Actor(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.reference, self.policy = copy.deepcopy(model).requires_grad_(False), model

    def forward(self, ids, mask):
        return self.policy(ids, attention_mask=mask)


@pytest.mark.parametrize("kind", ["plain module", "actor", "opt"])
@pytest.mark.parametrize(
    ("loss_of", "expected"), [(by_position, {}), (without_stops, {"stop-masked": "error"})]
)
def test_other_models(tokenizer, model, kind, loss_of, expected):
    if kind == "opt":
        sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "ffn_dim": 8}
        model = hf.OPTForCausalLM(hf.OPTConfig(vocab_size=len(tokenizer), pad_token_id=3, **sizes))
    else:
        model = Actor(model) if kind == "actor" else Plain(len(tokenizer))
    report = watched(model, tokenizer, loss_of)
    assert (faults(report), report.complete) == (expected, True)


@pytest.mark.parametrize(
    ("loss_of", "why"),
    [
        (lambda model, ids, mask: model.model(ids, mask)[0].square().mean(), "towards one token"),
        (lambda model, ids, mask: 0 * by_position(model, ids, mask), "0 at every position"),
        (
            lambda model, ids, mask: model(inputs_embeds=torch.ones(1, 4, 32)).logits.sum(),
            "no token ids",
        ),
    ],
)
def test_a_step_that_cannot_be_read_says_why(tokenizer, model, loss_of, why, capsys):
    report = watched(model, tokenizer, loss_of)
    assert (faults(report), report.complete) == ({}, False)
    assert why in " ".join(capsys.readouterr().out.split())


def test_a_compiled_model_is_read_although_its_class_has_a_graph_which_is_kept(tokenizer):
    graphs, data = [], [next(batches(tokenizer))] * 2

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    plain = Plain(len(tokenizer))
    seen, plain = (torch.compile(one, backend=backend) for one in (copy.deepcopy(plain), plain))
    train(plain, data, by_position)
    report = watched(seen, tokenizer, by_position, data)
    assert (faults(report), report.complete) == ({}, True)
    assert kit.same_weights(plain, seen)
    graphs.clear()
    train(plain, data, by_position)
    assert not graphs
    safepad.watch(seen, tokenizer)
    with pytest.raises(safepad.SafePadError, match="stop-masked"):
        train(seen, data, without_stops, steps=1)


@pytest.mark.parametrize("passes", [1, 2])
def test_an_optimizer_that_steps_during_the_backward_pass(tokenizer, passes):
    def run(model, loss_of):
        for weight in model.parameters():
            own = torch.optim.AdamW([weight])
            weight.register_post_accumulate_grad_hook(
                lambda _, own=own: own.step() or own.zero_grad()
            )
        for batch in itertools.islice(batches(tokenizer), 2):
            halves = zip(*(column.chunk(passes) for column in batch), strict=True)
            sum(loss_of(model, *half) for half in halves).backward()

    plain, seen, faulty = (kit.make_model(tokenizer, tie_word_embeddings=False) for _ in range(3))
    safepad.watch(faulty, tokenizer)
    with pytest.raises(safepad.SafePadError, match="stop-masked"):
        run(faulty, without_stops)
    assert kit.same_weights(faulty, plain)
    with safepad.watch(seen, tokenizer) as watcher:
        run(seen, by_position), run(plain, by_position)
    assert kit.same_weights(plain, seen) and watcher.report.complete


def test_a_whole_graph_is_not_broken(tokenizer):
    torch.compiler.reset()
    compiled = torch.compile(Plain(len(tokenizer)), fullgraph=True, backend="eager")
    report = watched(compiled, tokenizer, by_position, steps=1)
    assert not report.complete and any("fullgraph" in entry for entry in report.skipped)


def test_a_row_that_would_crash_is_stopped_before_the_forward_pass(tokenizer, model):
    safepad.watch(model, tokenizer)
    with pytest.raises(safepad.SafePadError, match="id-out-of-range"):
        train(model, batches(tokenizer, [[1, 999, 2]] * 4), by_position)


def test_the_tokenizer_and_the_model_are_checked_at_once(tokenizer):
    with pytest.raises(safepad.SafePadError, match="eos-missing"):
        broken = kit.make_tokenizer(eos_token=None)
        safepad.watch(kit.make_model(broken), broken, fail_on="warning")
    with pytest.raises(TypeError, match="model must be"):
        safepad.watch(tokenizer, tokenizer)


@pytest.mark.parametrize("has_optimizer", [True, False])
def test_a_later_fault_warns_and_the_report_is_printed_once(
    tokenizer, model, has_optimizer, capsys
):
    watcher, optimizer = safepad.watch(model, tokenizer), torch.optim.SGD(model.parameters(), 0.1)
    with pytest.warns(safepad.SafePadWarning, match="stop-masked"):
        for step, batch in enumerate(batches(tokenizer)):
            (without_stops if step > 1 else by_position)(model, *batch).backward()
            with torch.no_grad():
                optimizer.step() if has_optimizer else [
                    w.sub_(0.1 * w.grad) for w in model.parameters()
                ]
            model.zero_grad()
    watcher.close()
    assert capsys.readouterr().out.count("safepad:") == 1


@pytest.mark.parametrize("loss_of", [by_position, shifted_by_hand, fused, without_stops])
def test_the_metrics_are_the_models_own_since_the_last_call(tokenizer, loss_of):
    model, (ids, mask) = kit.make_model(tokenizer, initializer_range=0.3), next(batches(tokenizer))
    chances = model(ids, mask).logits.softmax(-1)[range(4), mask.sum(1) - 2, 2]
    with safepad.watch(model, tokenizer, fail_on=None) as watcher:
        train(model, [(ids, mask)], loss_of)
    assert watcher.metrics()[PROB] == pytest.approx(chances.mean().item(), rel=1e-3)
    assert watcher.metrics() == {}


@pytest.mark.parametrize(
    ("loss_of", "expected"), [(by_position, {}), (without_stops, {"not-stopping": "warning"})]
)
def test_the_stop_curve_is_judged(tokenizer, model, loss_of, expected):
    with safepad.watch(model, tokenizer, ignore=["stop-masked"]) as watcher:
        train(model, itertools.cycle(batches(tokenizer)), loss_of, steps=40)
    assert faults(watcher.report) == expected


def test_no_copy_carries_the_hooks_and_a_second_watch_replaces_the_first(tokenizer, model):
    safepad.watch(model, tokenizer)
    hooks = hooks_on(model)
    watcher = safepad.watch(model, tokenizer)
    assert hooks_on(model) == hooks > 0
    assert b"safepad" not in pickle.dumps(model)
    train(copy.deepcopy(model), batches(tokenizer), without_stops)
    assert not watcher.report.complete
    watcher.close()
    assert hooks_on(model) == 0


def test_no_tensor_is_as_large_as_the_logits(tokenizer):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not operation.is_view:
                self.size = max(self.size, result.numel())
            return result

    def chunked(model, ids, mask):
        hidden = model.model(ids, mask)[0]
        return sum(
            weighted(model.lm_head(hidden[[n], :-1]), ids[[n], 1:], mask[[n], 1:])
            for n in range(len(ids))
        )

    model = kit.make_model(tokenizer, vocab_size=2000)
    ids, mask = next(batches(tokenizer, size=16))
    with safepad.watch(model, tokenizer) as watcher, Largest() as largest:
        chunked(model, ids, mask).backward()
    assert watcher.report.complete
    assert largest.size <= model.lm_head.weight.numel() < ids.numel() * 2000 / 4


def under_accelerate(model, data, loss_of):
    from accelerate import Accelerator, state

    state.AcceleratorState._reset_state(True)
    accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)
    try:
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        for batch in data:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, *batch))
                optimizer.step(), optimizer.zero_grad()
    finally:
        state.AcceleratorState._reset_state(True)


def under_lightning(model, data, loss_of):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, _):
            return loss_of(self.model, *batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, accumulate_grad_batches=2, **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader(list(data), batch_size=None))


@pytest.mark.parametrize("run", [under_accelerate, under_lightning])
def test_a_framework_runs_unchanged_and_is_stopped_for_a_fault(tokenizer, run, capsys):
    plain, seen, faulty = (kit.make_model(tokenizer) for _ in range(3))
    watcher = safepad.watch(seen, tokenizer, fail_on="warning")
    run(seen, batches(tokenizer), by_position)
    assert "safepad: the first 8 rows checked, all end on" in capsys.readouterr().out
    assert watcher.report.complete and 0 < watcher.metrics()[PROB] < 1
    run(plain, batches(tokenizer), by_position)
    assert kit.same_weights(plain, seen)
    safepad.watch(faulty, tokenizer)
    with pytest.raises(safepad.SafePadError, match="stop-masked"):
        run(faulty, batches(tokenizer), without_stops)
    assert kit.same_weights(faulty, kit.make_model(tokenizer))
