"""`watch` in loops that are written as other frameworks write theirs. Each has a faulty twin."""

import copy

import pytest
import torch
from kit_loops import padded, weighted
from torch.nn.functional import cross_entropy, logsigmoid
from torch.utils.checkpoint import checkpoint

import kit
import safepad
from kit import faults

pytestmark = pytest.mark.filterwarnings("ignore:(?!.*defect in safepad):safepad.SafePadWarning")
STOP, PAD = 2, 3


def pairs(tokenizer, step, size=4):
    """The ids of some prompts, and of their answers with a stop token."""
    part = kit.PAIRS[step * size : (step + 1) * size]
    answers = tokenizer([answer for _, answer in part], add_special_tokens=False).input_ids
    return tokenizer([one for one, _ in part]).input_ids, [[*one, STOP] for one in answers]


def left_padded(rows):
    return padded([row[::-1] for row in rows], PAD).flip(1)


def joined(prompts, answers):
    """Ids that are padded on the right, and which of them are answers."""
    rows = list(zip(prompts, answers, strict=True))
    is_answer = padded([[0] * len(p) + [1] * len(a) for p, a in rows], 0).bool()
    return padded([p + a for p, a in rows], PAD), is_answer


def scores(logits, targets):
    return -cross_entropy(logits.transpose(1, 2), targets, reduction="none")


def verl_actor(model, prompts, answers, hidden):
    """Prompts padded on the left, answers on the right, and a clipped ratio with a KL term."""
    responses = padded(answers, PAD)
    ids, width = torch.cat([left_padded(prompts), responses], 1), responses.shape[1]
    inputs = {"input_ids": ids, "attention_mask": (ids != PAD).long()}
    inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    with torch.no_grad():
        old = scores(model(**inputs).logits[:, -width - 1 : -1], responses)
    new = scores(model(**inputs, logits_to_keep=width + 1).logits[:, :-1], responses)
    ratio, advantages = (new - old).exp(), torch.tensor([[1.0], [0.0], [-1.0], [0.5]])
    loss = torch.max(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2))
    kl = (old - new).exp() - (old - new) - 1
    return ((loss + 0.01 * kl) * (responses != PAD) * (responses != hidden)).mean()


def verl_without_padding(model, prompts, answers, hidden):
    """One packed row, whose targets are rolled, and in which one answer has no advantage."""
    ids, is_answer = joined(prompts, answers)
    real = ids != PAD
    advantages = torch.tensor([[1.0], [0.0], [-1.0], [0.5]]) * is_answer * (ids != hidden)
    flat, positions = ids[real][None], (real.cumsum(1) - 1)[real][None]
    logits = model(flat, position_ids=positions, use_cache=False).logits
    return weighted(logits, flat.roll(-1, 1), advantages[real][None].roll(-1, 1))


def one_rollout_at_a_time(model, prompts, answers, hidden):
    """Each micro-batch has one sign, and some have no advantage. One answer was cut."""
    answers[3] = answers[3][:-2]
    for prompt, answer, advantage in zip(prompts, answers, (0, -1, 1, -1), strict=True):
        ids, is_answer = joined([prompt], [answer])
        weights = advantage * is_answer * (ids != hidden)
        weighted(model(ids).logits[:, :-1], ids[:, 1:], weights[:, 1:]).backward()


def sequence_scores(model, ids, is_answer, hidden):
    logits = model(ids, attention_mask=ids != PAD).logits[:, :-1]
    return (scores(logits, ids[:, 1:]) * (is_answer & (ids != hidden))[:, 1:]).sum(1)


def dpo_in_two_passes(model, prompts, answers, hidden):
    sides, reference = (
        [joined(prompts, one) for one in (answers, answers[::-1])],
        copy.deepcopy(model),
    )
    with torch.no_grad():
        margin = torch.sub(*(sequence_scores(reference, *side, hidden) for side in sides))
    chosen, rejected = (sequence_scores(model, *side, hidden) for side in sides)
    return -logsigmoid(0.1 * (chosen - rejected - margin)).mean()


def dpo_concatenated(model, prompts, answers, hidden):
    ids, is_answer = joined(prompts * 2, answers + answers[::-1])
    chosen, rejected = sequence_scores(model, ids, is_answer, hidden).chunk(2)
    return -logsigmoid(0.1 * (chosen - rejected)).mean() - 0.1 * chosen.mean()


def torchtune_packed(model, prompts, answers, hidden):
    """A block mask, padding whose positions go on, and a loss in checkpointed chunks."""
    ids, is_answer = joined(prompts, answers)
    real = ids != PAD
    pad = lambda column, value: torch.cat([column[real], torch.full((3,), value)])[None]  # noqa: E731
    labels = pad(ids.where(is_answer & (ids != hidden), -100), -100).roll(-1, 1)
    rows, positions = pad(torch.arange(4)[:, None].expand_as(ids), 4), pad(real.cumsum(1) - 1, 0)
    positions[0, -3:] = positions[0, -4] + torch.arange(1, 4)
    mask = (rows == rows.T).tril()[None, None]
    states = model.model(pad(ids, PAD), mask, positions).last_hidden_state[0]
    loss_of = lambda part, y: cross_entropy(model.lm_head(part), y, reduction="sum")  # noqa: E731
    chunks = zip(states.chunk(4), labels[0].chunk(4), strict=True)
    return sum(checkpoint(loss_of, *chunk, use_reentrant=False) for chunk in chunks) / 30


def nanogpt_blocks(model, prompts, answers, hidden):
    stream = torch.tensor([token for p, a in zip(prompts, answers, strict=True) for token in p + a])
    blocks = torch.cat([stream, stream]).unfold(0, 33, 27)
    x, y = blocks[:, :-1], blocks[:, 1:]
    return cross_entropy(model(x).logits.flatten(0, 1), y.flatten(), ignore_index=hidden)


def left_padded_with_noise(model, prompts, answers, hidden):
    ids = left_padded([p + a for p, a in zip(prompts, answers, strict=True)])
    labels = ids.masked_fill((ids == PAD) | (ids == hidden) | (ids == 1), -100)
    vectors = model.get_input_embeddings()(ids)
    vectors, mask = vectors + 0.01 * torch.randn_like(vectors), (ids != PAD).long()
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    return model(None, mask, positions, inputs_embeds=vectors, labels=labels).loss


def after_a_soft_prompt(model, prompts, answers, hidden):
    ids, is_answer = joined(prompts, answers)
    vectors = torch.cat([torch.ones(4, 3, 32), model.get_input_embeddings()(ids)], 1)
    mask = torch.cat([torch.ones(4, 3), ids != PAD], 1)
    logits = model(inputs_embeds=vectors, attention_mask=mask).logits[:, 3:-1]
    return weighted(logits, ids[:, 1:], (is_answer & (ids != hidden))[:, 1:])


def embeds_prompt_and_answer_apart(model, prompts, answers, hidden):
    parts = left_padded(prompts), padded(answers, PAD)
    vectors = torch.cat([model.get_input_embeddings()(part) for part in parts], 1)
    logits = model(inputs_embeds=vectors, attention_mask=torch.cat(parts, 1) != PAD).logits
    weights = (parts[1] != PAD) & (parts[1] != hidden)
    return weighted(logits[:, parts[0].shape[1] - 1 : -1], parts[1], weights)


def with_evaluation_and_samples(model, prompts, answers, hidden):
    """The evaluation forgets `no_grad`, and its rows have no stop token."""
    ids, is_answer = joined(prompts, answers)
    model.eval()
    model(left_padded(prompts), labels=left_padded(prompts)).loss.item()
    model.generate(torch.tensor(prompts[:1]), max_new_tokens=2)
    with torch.inference_mode():
        model(ids)
    return -sequence_scores(model.train(), ids, is_answer, hidden).mean()


def head_in_a_graph_of_its_own(model, prompts, answers, hidden):
    """Each chunk's logits are freed by a backward pass of their own."""
    ids, is_answer = joined(prompts, answers)
    states = model.model(ids, ids != PAD).last_hidden_state
    cut, weights = states.detach().requires_grad_(), is_answer & (ids != hidden)
    for n in range(len(ids)):
        weighted(model.lm_head(cut[[n], :-1]), ids[[n], 1:], weights[[n], 1:]).backward()
    states.backward(cut.grad)


def two_backward_passes(model, prompts, answers, hidden):
    """One forward pass has a loss for the words, and then one for the stop token."""
    ids, is_answer = joined(prompts, answers)
    logits, targets = model(ids, ids != PAD).logits[:, :-1], ids[:, 1:]
    weighted(logits, targets, is_answer[:, 1:] & (targets != STOP)).backward(retain_graph=True)
    return weighted(logits, targets, (targets == STOP) & (targets != hidden))


def frozen_backbone(model, prompts, answers, hidden):
    model.model.requires_grad_(False)
    return -sequence_scores(model, *joined(prompts, answers), hidden).mean()


def with_a_value_head(model, prompts, answers, hidden):
    """A critic shares the last hidden states, and is also trained on the prompts."""
    ids, is_answer = joined(prompts, answers)
    output = model(ids, ids != PAD, output_hidden_states=True)
    values = output.hidden_states[-1] @ torch.linspace(-0.1, 0.1, 32)
    weights = torch.tensor([[1.0], [0.3], [-1.0], [0.5]]) * is_answer * (ids != hidden)
    critic = ((values[:, :-1] - 1).square() * (is_answer & (ids != hidden))[:, 1:]).mean()
    return weighted(output.logits[:, :-1], ids[:, 1:], weights[:, 1:]) + 0.01 * critic


def focal(model, prompts, answers, hidden):
    ids, is_answer = joined(prompts, answers)
    own = scores(model(ids, ids != PAD).logits[:, :-1], ids[:, 1:])
    return -((1 - own.exp()) ** 2 * own * (is_answer & (ids != hidden))[:, 1:]).mean()


def calls_forward(model, prompts, answers, hidden):
    ids, is_answer = joined(prompts, answers)
    return model.forward(ids, ids != PAD, labels=ids.where(is_answer & (ids != hidden), -100)).loss


def report_of(model, tokenizer, step_of, hidden=-100):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    with safepad.watch(model, tokenizer, fail_on=None) as watcher:
        for step in range(2):
            if (loss := step_of(model, *pairs(tokenizer, step), hidden)) is not None:
                loss.backward()
            optimizer.step(), optimizer.zero_grad()
    return watcher.report


STYLES = [
    *(verl_actor, verl_without_padding, one_rollout_at_a_time, with_a_value_head),
    *(dpo_in_two_passes, dpo_concatenated, torchtune_packed, nanogpt_blocks),
    *(left_padded_with_noise, after_a_soft_prompt, embeds_prompt_and_answer_apart),
    *(with_evaluation_and_samples, head_in_a_graph_of_its_own, two_backward_passes),
    *(frozen_backbone, focal, calls_forward),
]


@pytest.mark.parametrize("step_of", STYLES)
def test_a_sound_loop_is_quiet_and_its_twin_that_hides_the_stop_is_named(tokenizer, step_of):
    sound, faulty = (
        report_of(kit.make_model(tokenizer), tokenizer, step_of, hidden) for hidden in (-100, STOP)
    )
    assert (faults(sound), sound.complete) == ({}, True), str(sound)
    assert faults(faulty) == {"stop-masked": "error"}, str(faulty)


def test_a_loop_that_always_retains_its_graph_is_stopped_before_its_update(tokenizer, model):
    optimizer, before = torch.optim.AdamW(model.parameters()), copy.deepcopy(model)
    safepad.watch(model, tokenizer)
    focal(model, *pairs(tokenizer, 0), STOP).backward(retain_graph=True)
    with pytest.raises(safepad.SafePadError, match="stop-masked"):
        optimizer.step()
    assert kit.same_weights(model, before)


def before_a_soft_suffix(model, prompts, answers, hidden):
    ids, is_answer = joined(prompts, answers)
    vectors = torch.cat([model.get_input_embeddings()(ids), torch.ones(4, 3, 32)], 1)
    return weighted(model(inputs_embeds=vectors).logits[:, :-4], ids[:, 1:], is_answer[:, 1:])


def chooses_between_two_words(model, prompts, answers, hidden):
    ids = left_padded(prompts)
    logits = model(ids, ids != PAD, logits_to_keep=1).logits[:, 0, [20, 21]]
    return cross_entropy(logits, torch.tensor([0, 1, 0, 1]))


def ranks_answers(model, prompts, answers, hidden):
    ids, _ = joined(prompts, answers)
    states = model.model(ids, ids != PAD).last_hidden_state[range(4), (ids != PAD).sum(1) - 1]
    return -logsigmoid(torch.sub(*(states @ torch.linspace(-1, 1, 32)).chunk(2))).mean()


def masks_the_stop_under_a_kl_term(model, prompts, answers, hidden):
    ids, is_answer = joined(prompts, answers)
    logits = model(ids, ids != PAD).logits
    kl = -(torch.randn_like(logits).softmax(-1) * logits.log_softmax(-1)).sum(-1).mean()
    return weighted(logits[:, :-1], ids[:, 1:], (is_answer & (ids != STOP))[:, 1:]) + 0.1 * kl


@pytest.mark.parametrize(
    ("step_of", "why"),
    [
        (before_a_soft_suffix, "no token ids"),
        (chooses_between_two_words, "towards one token"),
        (ranks_answers, "towards one token"),
        (masks_the_stop_under_a_kl_term, "points to no token"),
    ],
)
def test_a_loop_that_cannot_be_read_gets_no_all_clear(tokenizer, model, step_of, why):
    report = report_of(model, tokenizer, step_of)
    assert (faults(report), report.complete) == ({}, False)
    assert any(why in entry for entry in report.skipped)


def test_a_sampled_answer_that_was_cut_and_earned_nothing_is_no_fault(tokenizer, model):
    def rewards_ended_answers(model, prompts, answers, hidden):
        model.generate(torch.tensor(prompts[:1]), max_new_tokens=1)
        ids, is_answer = joined(prompts, [answers[0], *(one[:3] for one in answers[1:])])
        is_rewarded = is_answer & (ids == STOP).any(1, keepdim=True)
        return -sequence_scores(model, ids, is_rewarded, hidden).mean()

    assert faults(report_of(model, tokenizer, rewards_ended_answers)) == {}


def test_a_module_of_ones_own_may_take_its_mask_by_any_name(tokenizer):
    class Own(torch.nn.Sequential):
        def forward(self, tokens, keep):
            return self[1]((self[0](tokens) * keep[..., None]).cumsum(1))

    def left(model, prompts, answers, hidden):
        ids = left_padded([p + a for p, a in zip(prompts, answers, strict=True)])
        return weighted(model(ids, ids != PAD)[:, :-1], ids[:, 1:], ids[:, :-1] != PAD)

    model = Own(torch.nn.Embedding(len(tokenizer), 32), torch.nn.Linear(32, len(tokenizer)))
    report = report_of(model, tokenizer, left)
    assert (faults(report), report.complete) == ({}, True)
