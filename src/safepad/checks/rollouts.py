"""Faults that show in the first rollouts of online RL."""

from safepad.checks.registry import Reads, Topic, Verdict, check, rule
from safepad.checks.remedies import Remedy
from safepad.experiments.rollouts import Rollouts

#: A few groups may be alike by chance, and equal rewards more easily than equal texts.
GROUPS_OF_COPIES, GROUPS_OF_EQUAL_REWARDS = 4, 8
_EXAMPLE = """
    from tempfile import mkdtemp
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    args = GRPOConfig(
        mkdtemp(), max_steps=2, num_generations=2, max_completion_length=4, temperature=%s,
        save_strategy="no", report_to=[], use_cpu=True, bf16=False,
    )
    trainer = GRPOTrainer(
        model, lambda completions, **_: [float(len(text)) for text in completions], args,
        Dataset.from_dict({"prompt": texts}), processing_class=tokenizer,
    )"""


@check(
    Reads.ROLLOUTS,
    topic=Topic.TRAINING,
    level="warning",
    harm="""The update assumes that the model wrote the scored completions, for the scored prompts,
        by sampling. If the generator read another prompt, or its tokens were changed on the way,
        the model learns from a policy that is not its own. If a group's completions are copies,
        it learns nothing.""",
    bad=_EXAMPLE % "1e-6",
    good=_EXAMPLE % "1.0",
    known_problems="""The first rollouts are read, where they come from the model's `generate` or
        from TRL's own vLLM generator.""",
)
def rollout_mismatch(rollouts: Rollouts) -> Verdict | None:
    """The loss scores other tokens than the generator read or wrote, or the completions of each
    prompt are all the same.
    """
    if found := rollouts.mismatch():
        sample, row, count = found
        has_completion, has_prompt, shared = sample.likeness(row)
        is_rewritten = has_prompt and not has_completion
        part, verb = ("completion", "wrote") if is_rewritten else ("prompt", "read")
        start = max(shared - 2, 0)
        sampled, scored = (
            [rollouts.tokens.text(token) for token in ids[start : start + 8]]
            for ids in (sample.ids, row)
        )
        return Verdict(
            "warning",
            f"In {count} of {len(rollouts.scored)} rollouts, the loss scores another {part} than "
            f"the generator {verb}. From token {start}, it has {sampled}, and the loss {scored}.",
            Remedy(
                "pass token ids to the generator and back unchanged: do not decode and encode "
                "them again, cut them, or end them at other stop tokens"
            ),
        )
    if len(rollouts.groups) < GROUPS_OF_COPIES or rollouts.completions_differ:
        return None
    return Verdict(
        "warning",
        f"For each of the first {len(rollouts.groups)} prompts, all completions are identical. "
        "None is better than another, so nothing is learned.",
        Remedy(
            "raise temperature, and see that no temperature, top_k, top_p, do_sample=False or "
            "seed, in generation_kwargs or the model's generation config, makes sampling greedy"
        ),
        explains=("not-learning",),
    )


@rule("not-learning", Reads.ROLLOUTS)
def rewards_never_differ(rollouts: Rollouts) -> Verdict | None:
    if len(rollouts.groups) < GROUPS_OF_EQUAL_REWARDS or rollouts.rewards_differ:
        return None
    return Verdict(
        "warning",
        f"For each of the first {len(rollouts.groups)} prompts, every completion got the same "
        "reward. None is better than another, so nothing is learned until that changes.",
        Remedy(
            "try the reward function on a few completions, and make it tell better ones from "
            "worse, as with partial credit; or start with easier prompts"
        ),
    )
