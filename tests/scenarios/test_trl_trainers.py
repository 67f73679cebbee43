"""Every TRL trainer: silent and bit-identical when healthy, and found out when not."""

import re

import pytest
import transformers as hf
import trl
from peft import LoraConfig

import kit
import safepad
from kit import faults, finding

MESSAGES = [{"messages": chat} for chat in kit.CHATS]
CHAT_COMPLETIONS = [{"prompt": chat[:1], "completion": chat[1:]} for chat in kit.CHATS]
CHAT_PREFERENCES = [
    {"prompt": chat[:1], "chosen": chat[1:], "rejected": kit.CHATS[0][1:]} for chat in kit.CHATS
]
HEALTHY = {
    "text": ("SFT", "llama2", None, {}),
    "completions": ("SFT", "gpt2", kit.COMPLETIONS, {}),
    "loss on the prompt": ("SFT", "plain", kit.COMPLETIONS, {"completion_only_loss": False}),
    "chat": ("SFT", "llama3", MESSAGES, {}),
    "chat completions": ("SFT", "gemma", CHAT_COMPLETIONS, {}),
    "assistant only": ("SFT", "qwen", MESSAGES, {"assistant_only_loss": True}),
    "bfd": ("SFT", "llama2", None, {"packing": True, "max_length": 48}),
    "bfd completions": ("SFT", "phi3", CHAT_COMPLETIONS, {"packing": True, "max_length": 80}),
    "wrapped": (
        "SFT",
        "llama2",
        None,
        {"packing": True, "packing_strategy": "wrapped", "max_length": 24},
    ),
    "padding free": ("SFT", "plain", None, {"padding_free": True, "max_length": None}),
    "GRPO": ("GRPO", "llama2", None, {}),
    "GRPO chat": ("GRPO", "qwen", [{"prompt": chat[:1]} for chat in kit.CHATS], {}),
    "RLOO": ("RLOO", "plain", None, {}),
    "DPO": ("DPO", "qwen", None, {}),
    "DPO chat": ("DPO", "qwen", CHAT_PREFERENCES, {}),
    "KTO": ("KTO", "plain", None, {}),
    "Reward": ("Reward", "llama2", None, {}),
}


def build(kind, family, rows, settings, lora=False, callbacks=()):
    tokenizer = kit.make_tokenizer(family)
    head = {"head": "SequenceClassification", "num_labels": 1} if kind == "Reward" else {}
    model = kit.make_model(tokenizer, attention_dropout=0.1, **head)
    task = "SEQ_CLS" if kind == "Reward" else "CAUSAL_LM"
    extra = {"peft_config": LoraConfig(task_type=task)} if lora else {}
    return kit.trl_trainer(
        kind, tokenizer, model, rows, callbacks=callbacks, extra=extra, **settings
    )


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("case", HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_run_is_silent_and_unchanged(case, lora):
    callback = safepad.SafePadCallback()
    watched = build(*case, lora, [callback])
    assert faults(safepad.audit(watched)) == {}
    watched.train()
    plain = build(*case, lora)
    plain.train()
    assert faults(callback.report) == {}
    assert callback.report.skipped == []
    assert callback.report.coverage[0]["sampled"] > 0
    assert kit.same_weights(watched.model, plain.model)
    logged = {name for entry in watched.state.log_history for name in entry}
    assert "safepad/pad_fraction" in logged
    # A completion that was cut shows nothing of where the model should stop.
    all_cut = set(kit.logged(watched, "safepad/stop_rate")) == {0}
    assert ("safepad/stop_prob" in logged) == (case[0] != "Reward" and not all_cut)


@pytest.mark.parametrize("packing", [False, True])
def test_truncation_is_found_and_its_length_keeps_the_rows(packing):
    rows = [{"text": text * (1 + number % 3)} for number, text in enumerate(kit.TEXTS)]
    report = safepad.audit(build("SFT", "plain", rows, {"max_length": 30, "packing": packing}))
    assert faults(report) == {"stop-truncated": "warning"}
    if not packing:
        length = int(finding(report, "stop-truncated").fix.split("=")[1].split()[0])
        whole = build("SFT", "plain", rows, {"max_length": length})
        assert safepad.audit(whole, ignore="padding-waste").findings == []


def test_rows_that_are_all_cut_are_no_pretraining_blocks():
    report = safepad.audit(build("SFT", "plain", None, {"max_length": 8}))
    assert faults(report) == {"stop-truncated": "warning"}


@pytest.mark.parametrize("kind", ["DPO", "KTO"])
def test_preference_answers_that_are_cut(kind):
    long = " The sky is blue." * 8
    rows = [{**row, "chosen": long} for row in kit.PREFERENCES]
    if kind == "KTO":
        rows = [
            {**r, "completion": long * (n % 2) + "red", "label": n > 9}
            for n, r in enumerate(kit.PROMPTS)
        ]
    cuts_prompts = hasattr(getattr(trl, f"{kind}Config"), "max_prompt_length")
    limits = {"max_prompt_length": 16} if cuts_prompts else {}
    limits |= {"truncation_mode": "keep_start"} if kind == "DPO" else {}
    report = safepad.audit(build(kind, "qwen", rows, {"max_length": 24, **limits}))
    # The old KTOTrainer adds EOS after it has cut a row.
    adds_eos = kind == "KTO" and kit.TRL < (1, 3)
    assert faults(report) == ({} if adds_eos else {"stop-truncated": "warning"})


def test_the_old_dpo_trainer_leaves_out_bos():
    report = safepad.audit(build("DPO", "plain", None, {}))
    assert faults(report) == ({"bos-missing": "warning"} if kit.TRL < (0, 29) else {})


def test_an_assistant_mask_that_closes_early():
    tokenizer = kit.make_tokenizer("qwen")
    tokenizer.chat_template = kit.chat_template("<|im_start|>%s\n", "<|im_end|>\n", masked_end=True)
    model = kit.make_model(tokenizer)
    report = safepad.audit(
        kit.trl_trainer("SFT", tokenizer, model, MESSAGES, assistant_only_loss=True)
    )
    assert faults(report) == {"stop-masked": "error"}
    assert "{% generation %}" in finding(report, "stop-masked").fix


def test_rows_that_arrive_padded_lose_their_mask(tokenizer, model):
    rows = kit.ended(tokenizer, padding="max_length", max_length=32)
    assert faults(safepad.audit(kit.trl_trainer("SFT", tokenizer, model, rows))) == {
        "pad-in-loss": "error"
    }
    extra = {"data_collator": safepad.SafePadCollator(tokenizer)}
    assert faults(safepad.audit(kit.trl_trainer("SFT", tokenizer, model, rows, extra=extra))) == {}


def test_rendered_text_gets_a_second_bos():
    texts = kit.make_tokenizer("llama3").apply_chat_template(kit.CHATS, tokenize=False)
    report = safepad.audit(build("SFT", "llama3", [{"text": text} for text in texts], {}))
    assert faults(report) == {"special-doubled": "warning"}


def test_grpo_that_runs_past_the_end_of_turn():
    tokenizer = kit.make_tokenizer("gemma")
    rows = [{"prompt": chat[:1]} for chat in kit.CHATS]

    def report():
        options = {"generation_kwargs": {"eos_token_id": tokenizer.eos_token_id}}
        return safepad.audit(
            kit.trl_trainer("GRPO", tokenizer, kit.make_model(tokenizer), rows, **options)
        )

    found = finding(report(), "stop-not-configured")
    exec(found.fix.removeprefix("safepad.repair(trainer), or "), {"tokenizer": tokenizer})
    assert faults(report()) == {}


def test_a_processor_stands_in_for_the_tokenizer():
    class Processor(hf.ProcessorMixin):
        attributes = ("tokenizer",)
        tokenizer_class = "AutoTokenizer"

        def __init__(self, tokenizer=None, chat_template=None):
            super().__init__(tokenizer, chat_template=chat_template)

    tokenizer = kit.make_tokenizer("gemma")
    model, rows = kit.make_model(tokenizer), kit.chat_rows(tokenizer)
    processor, tokenizer.chat_template = Processor(tokenizer, tokenizer.chat_template), None
    assert faults(safepad.audit(kit.make_trainer(processor, model, rows))) == {}
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    report = safepad.audit(kit.make_trainer(processor, model, rows))
    assert faults(report) == {"stop-not-configured": "warning"}


@pytest.mark.parametrize("short", ["trained", "reward"])
def test_a_completion_that_may_outgrow_a_position_table(tokenizer, short):
    def build(limit):
        sizes = {"trained": 64, "reward": 64, short: 16}
        head = {"head": "SequenceClassification", "num_labels": 1}
        reward = kit.make_model(tokenizer, "gpt2", n_positions=sizes["reward"], **head)
        model = kit.make_model(tokenizer, "gpt2", n_positions=sizes["trained"])
        extra = {"reward_funcs": reward, "reward_processing_classes": tokenizer}
        return kit.trl_trainer("GRPO", tokenizer, model, extra=extra, max_completion_length=limit)

    found = kit.finding(safepad.audit(build(30)), "too-long")
    assert found.severity == "warning" and f"the {short} model" in found.message
    limit = int(re.search(r"max_completion_length=(\d+)", found.fix)[1])
    assert kit.faults(safepad.audit(build(limit))) == {}
