"""Faults that show only as the run goes on."""

import math
from collections.abc import Callable
from itertools import takewhile
from statistics import fmean

from safepad.checks.history import History, Log
from safepad.checks.registry import Reads, Topic, Verdict, check
from safepad.checks.remedies import Remedy
from safepad.model.objective import Objective

_LOW_PROBABILITY = 0.05
#: A stop token lags if the average token is this many times as probable.
_FAR_BEHIND = 10
_FEWEST_STEPS = 12
#: Nothing is judged before this share of the run.
_EARLIEST_SHARE = 0.1
_STALLED_STEPS = 3
_ROLLOUT_STEPS = 8
#: How many times ln(vocabulary) a label's loss must be to count as far too high.
_FAR_ABOVE = 2.5
_FEWEST_LABELS = 8


@check(
    Reads.HISTORY,
    topic=Topic.TRAINING,
    level="warning; from verify an error, or an info where it cannot be told",
    harm="The loss looks healthy, and the finished model will talk until it is cut off.",
    given="tokenizer.pad_token = tokenizer.eos_token",
    bad="collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)",
    good="collator = SafePadCollator(tokenizer)",
    known_problems="""During training it needs at least two logs, so a run with a large
        `logging_steps` may end before it is judged.""",
)
def not_stopping(history: History) -> Verdict | None:
    """The loss has fallen by a fifth, while the stop probability stays under 0.05 and under a
    tenth of the average token's. That is judged after warm-up, from a tenth of the run. Where the
    stop is supervised it is judged from a quarter, and only if it is rising too slowly to get
    there, with a frozen output row or far below the share of tokens that are stops. Under online
    RL, such as GRPO: most completions keep hitting the length cap. Under `verify`: a quarter or
    more of the samples loop or invent the next turn, or the stop probability at the end of the
    reference answers is under 0.05.
    """
    if not history.logs or history.objective.compares_answers:
        return None
    step = history.logs[-1].step
    if step <= history.warmup_steps or step < _EARLIEST_SHARE * history.max_steps:
        return None
    if history.objective is Objective.ONLINE_RL:
        return _completions_hit_the_cap(history)
    return _stop_stays_unlikely(history)


def _stop_stays_unlikely(history: History) -> Verdict | None:
    logs = [log for log in history.logs if log.stop_prob is not None and log.loss]
    if len(logs) < (4 if history.stop_share else 2):
        return None
    span = max(len(logs) // 3, 1)
    before, recent = logs[-2 * span : -span], logs[-span:]
    first_loss, loss = logs[0].loss or 0.0, fmean(log.loss or 0.0 for log in recent)
    earlier, now = (fmean(log.stop_prob or 0.0 for log in part) for part in (before, recent))
    # exp(-loss) is what the average token gets; a hard task has a low stop probability too.
    if loss > 0.8 * first_loss or now >= min(_LOW_PROBABILITY, math.exp(-loss) / _FAR_BEHIND):
        return None
    if history.stop_share:
        # A supervised stop may lag for a while, and then rise by orders of magnitude.
        step = recent[-1].step
        if step - history.warmup_steps < max(_FEWEST_STEPS, history.max_steps / 4):
            return None
        growth = math.log(max(now, 1e-30) / max(earlier, 1e-30)) / _steps_between(before, recent)
        if growth * (history.max_steps - step) / 2 >= math.log(_LOW_PROBABILITY / max(now, 1e-30)):
            return None
        if history.stop_row_is_frozen:
            cause = "The stop token is supervised, but its output row is frozen."
            fix = (
                'train the output layer, as with LoraConfig(modules_to_save=["lm_head"]); vLLM '
                "serves such an adapter only merged"
            )
        elif now < history.stop_share / 4:
            cause = "The stop token is supervised, but it is learned far more slowly than the rest."
            fix = "raise the learning rate, or train for longer"
        else:
            return None
    else:
        cause = "No batch has had a stop token in its labels."
        fix = "end each row on the stop token, and use data_collator=SafePadCollator(tokenizer)"
    return Verdict(
        "warning",
        f"By step {recent[-1].step} the loss has fallen from {first_loss:.2f} to {loss:.2f}, but "
        f"where a row should stop, a stop token has probability {now:.2g}. The model is not "
        f"learning to stop. {cause}",
        Remedy(fix),
    )


def _completions_hit_the_cap(history: History) -> Verdict | None:
    logs = [log for log in history.logs if log.stop_rate is not None]
    if len(logs) < 3 or logs[-1].step < _ROLLOUT_STEPS:
        return None
    span = len(logs) // 2
    before, recent = logs[:-span], logs[-span:]
    earlier, now = (fmean(log.stop_rate or 0.0 for log in part) for part in (before, recent))
    gain = (now - earlier) / _steps_between(before, recent) * (history.max_steps - logs[-1].step)
    if max(now, now + gain, logs[-1].stop_rate or 0.0) >= 0.5:
        return None
    return Verdict(
        "warning",
        f"By step {logs[-1].step}, {1 - now:.0%} of the completions still hit the length cap. "
        "They are rewarded unfinished, so nothing teaches the model to stop.",
        Remedy(
            "raise max_completion_length, check the stop ids, or fine-tune on ended answers first"
        ),
    )


def _steps_between(before: list[Log], recent: list[Log]) -> float:
    return max(fmean(log.step for log in recent) - fmean(log.step for log in before), 1.0)


@check(
    Reads.HISTORY,
    topic=Topic.TRAINING,
    level="warning",
    harm="""The run costs the same and changes nothing, or ruins the weights. Trainer logs a NaN
        loss as 0.0, and healthy GRPO logs 0.0 too, so the loss does not show it.""",
    bad='args["learning_rate"] = 0.0',
    good='args["learning_rate"] = 1e-3',
    known_problems="""Layerwise optimizers and LOMO always log a gradient norm of 0, so a gradient
        that really is 0 is missed under them.""",
)
def not_learning(history: History) -> Verdict | None:
    """For 3 steps, the gradient is NaN or infinite or 0, or the learning rate is 0 after warm-up.
    Under online RL the gradient must be 0 for 8 steps and a tenth of the run. In float16 the first
    32 steps do not count. It is judged at each log, and under `watch` every 4 steps or more.
    """
    if not history.logs:
        return None
    last, is_rl = history.logs[-1], history.objective is Objective.ONLINE_RL
    # This share is of all the steps since the log before.
    last_finite = max((log.step for log in history.logs if log.nonfinite_share < 0.5), default=0)
    if last.step - last_finite >= _STALLED_STEPS:
        return Verdict(
            "warning",
            f"The loss is NaN or infinite at step {last.step}, although Trainer may log it as 0.0. "
            "The model is learning nothing, and its weights may be ruined.",
            Remedy(
                "lower the learning rate, use bf16 or float32 weights, and drop rows with no labels"
            ),
        )
    logs = [log for log in history.logs if log.step > history.scaling_steps]
    flat = _latest(logs, lambda log: log.grad_norm == 0 and not history.hides_gradient)
    patience: float = _STALLED_STEPS
    cause = "no row has labels, or nothing that the loss depends on is trainable"
    fix = "check the labels with safepad.show(trainer), and which weights require a gradient"
    if is_rl:  # One group with equal rewards has no gradient, which is common early on.
        patience = max(_ROLLOUT_STEPS, _EARLIEST_SHARE * history.max_steps)
        cause = "every completion of a prompt gets the same reward, or all are cut and masked"
        fix = "make rewards differ between completions, or raise max_completion_length"
    if _steps_in(flat) >= patience and (is_rl or len(flat) == len(logs) or not last.loss):
        message = f"The gradient has been 0 from step {flat[0].step} to step {last.step}"
        return Verdict("warning", f"{message}, so nothing is learned: {cause}.", Remedy(fix))
    idle = _latest(logs, lambda log: log.learning_rate == 0 and log.step > history.warmup_steps + 1)
    if _steps_in(idle) >= _STALLED_STEPS:
        return Verdict(
            "warning",
            f"The learning rate has been 0 from step {idle[0].step} to step {last.step}, past "
            "any warm-up, so nothing is learned.",
            Remedy(
                "set learning_rate above 0, and give the scheduler the run's real number of steps"
            ),
        )
    return None


def _latest(logs: list[Log], holds: Callable[[Log], bool]) -> list[Log]:
    """The latest logs of which something `holds`, with no other between them."""
    return list(takewhile(holds, reversed(logs)))[::-1]


def _steps_in(logs: list[Log]) -> int:
    return logs[-1].step - logs[0].step + 1 if logs else 0


@check(
    Reads.HISTORY,
    topic=Topic.TRAINING,
    level="warning",
    harm="""The first steps go into undoing the damage, and their large gradients wear away
        what the model knew. Where the broken rows are frozen, as under LoRA, it never recovers.""",
    given="""
        from transformers import AutoModelForCausalLM, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        rows = [tokenizer(text + tokenizer.eos_token) for text in texts[:4]]
        tokenizer.add_special_tokens({"pad_token": "<pad>"})""",
    bad="model.resize_token_embeddings(len(tokenizer), mean_resizing=False)",
    good="model.resize_token_embeddings(len(tokenizer), mean_resizing=True)",
    known_problems="""It is judged for causal models only, since healthy encoder-decoders can start
        that high. A model whose weights were lost altogether looks like a random initialisation,
        and is not named. Nor is a compiled or sharded model whose loss makes no logits.""",
)
def loss_too_high(history: History) -> Verdict | None:
    """In the first batch, most labels have a loss over 2.5 times ln(vocabulary), although the
    model ranks them in its top 5% of tokens. So it knows the text, and a few broken output rows
    take all the probability. A randomly initialised model ranks its labels by chance.
    """
    first = history.first_loss
    if first is None or len(first.losses) < _FEWEST_LABELS:
        return None
    guessing = math.log(first.vocabulary)
    pairs = zip(first.losses, first.is_likely, strict=True)
    misjudged = sum(is_likely and loss > _FAR_ABOVE * guessing for loss, is_likely in pairs)
    if misjudged <= len(first.losses) / 2:
        return None
    return Verdict(
        "warning",
        f"The loss of the first batch is about {fmean(first.losses):.0f}, and guessing at random "
        f"would give {guessing:.1f}. The model mostly predicts {first.favourite}, whatever the "
        "text. That happens when new embedding rows are drawn at random.",
        Remedy(
            "load the model again, and add rows with "
            "model.resize_token_embeddings(len(tokenizer), mean_resizing=True)"
        ),
    )
