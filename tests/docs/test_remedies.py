"""For every check: follow the remedy that its bad example prints. It must go, and train."""

import re

import pytest
import transformers as hf
from kit_examples import CHECKS, bad_report, report_of, scope_of, trainer_of

import kit
import safepad

pytestmark = pytest.mark.filterwarnings("ignore::safepad.SafePadWarning")
BY_REPAIR = "safepad.repair(trainer), or "
ENDED = "rows = [tokenizer(text + tokenizer.eos_token) for text in texts]"
RETRAINED = f"""model = kit.make_model(tokenizer); {ENDED}; train(model, rows)
report = safepad.verify(model, tokenizer, prompts=["What colour is the sky?"])"""
#: A remedy that is a line of Python is run as it is printed. For one in words, these are the words
#: that must be there, and what a reader would type. `\1` is taken from the printed remedy.
IN_WORDS = {
    "eos-missing": (r"(safepad.repair\(tokenizer, model\)) .* end each text", rf"\1; {ENDED}"),
    "stop-absent": (r"tokenize text \+ tokenizer.eos_token", ENDED),
    "stop-truncated": (r"raise the max_length", ENDED),
    "no-labels": (
        r"make the response marker match",
        'for row in rows: row["completion_mask"][-3:] = [1, 1, 1]',
    ),
    "labels-shifted": (
        r"set labels to input_ids",
        'for row in rows: row["labels"] = row["input_ids"]',
    ),
    "bos-missing": (r"add_special_tokens=True", "rows = [tokenizer(text) for text in ended]"),
    "special-doubled": (
        r"(add_special_tokens=False)",
        r"rows = [tokenizer(text, \1) for text in ended]",
    ),
    "padding-waste": (r"pad each batch only to its longest row", "collator = None"),
    "placeholder-missing": (
        r"do not truncate",
        "rows = [tokenizer(text) for text in ended]; collator = None",
    ),
    "prompt-mismatch": (
        r"make the rows with tokenizer.apply_chat_template",
        "rows = kit.chat_rows(tokenizer)",
    ),
    "role-mismatch": (
        r"mask as many tokens as (tokenizer.\S+\(earlier_turns.*?\))",
        r"""earlier_turns = asked; start = len(\1)
rows = [{"input_ids": ids, "labels": [-100] * start + ids[start:]} for ids in whole]""",
    ),
    "template-drops": (
        r"rename the roles: '(\w+)' to '(\w+)'",
        r"""chats = [[{**m, "role": m["role"].replace("\1", "\2")} for m in c] for c in chats]
ids = tokenizer.apply_chat_template(chats, return_dict=False)
rows = [{"input_ids": one} for one in ids]
data = Dataset.from_dict({"messages": chats, "input_ids": ids})
report = safepad.audit(tokenizer=tokenizer, model=model, dataset=data)""",
    ),
    "prompt-ends-in-stop": (
        r"with a tokenizer that adds no EOS",
        f"tokenizer = kit.make_tokenizer(); {ENDED}",
    ),
    "tokenizer-mismatch": (
        r"load the tokenizer from the same checkpoint as the model",
        "model = kit.make_model(tokenizer)",
    ),
    "too-long": (
        r"max_length=(\d+), or drop the longer rows",
        r'rows = [row for row in rows + kit.ended(tokenizer) if len(row["input_ids"]) <= \1]',
    ),
    "token-untrained": (
        r"LoraConfig\((modules_to_save=\S+\])",
        r'model = get_peft_model(model.unload(), LoraConfig(task_type="CAUSAL_LM", \1))',
    ),
    "fragmented": (
        r"a model whose tokenizer knows",
        """tokenizer.add_tokens(["zqxj", "vkwz"])
model = kit.make_model(tokenizer)
rows = [tokenizer("zqxj vkwz " * 2 + tokenizer.eos_token) for _ in texts]""",
    ),
    "raw-conversation": (
        r"apply the chat template",
        """tokenizer.chat_template = "{{ bos_token + messages[0].content + eos_token }}"
rows = kit.chat_rows(tokenizer, chats)""",
    ),
    "rows-unreadable": (r"drop these rows", "del rows[7]"),
    "unk-heavy": (
        r"(tokenizer.add_tokens)\(.*\) and (model.resize\S+\)\))",
        r"""\1(["ʻ", "ā"]); \2
rows = [tokenizer(text + " ʻā" + tokenizer.eos_token) for text in texts]""",
    ),
    "rows-dropped": (r"max_length=(\d+) keeps", r'args["max_length"] = \1'),
    "trainer-fails": (r"remove the (\w+) column", r'for row in rows: del row["\1"]'),
    "padding-leaks": (r"give SafePadCollator (padding_side=\S+)", r"collator.\1"),
    "attention-leak": (
        r"set (is_decoder=True) for an encoder",
        r"model = BertLMHeadModel(BertConfig(vocab_size=len(tokenizer), \1, **sizes))",
    ),
    "rollout-mismatch": (
        r"raise temperature",
        "args.temperature = 1.0; trainer = GRPOTrainer(model, trainer.reward_funcs, args, "
        "trainer.train_dataset, processing_class=tokenizer)",
    ),
    "weights-mismatch": (r"again with (save_pretrained), from the model", r"model.\1(folder)"),
    "stops-at-once": (r"train again", RETRAINED),
    "special-in-output": (r"tokenize each answer with add_special_tokens=False", RETRAINED),
    "not-learning": (r"set learning_rate above 0", 'args["learning_rate"] = 1e-3'),
    "not-stopping": (r"data_(collator=SafePadCollator\(tokenizer\))", r"\1"),
    "loss-too-high": (
        r"load the model again, and add rows with (.*)",
        r"model = AutoModelForCausalLM.from_pretrained(model.name_or_path); \1",
    ),
}


def assert_cured(scope):
    report = report_of(scope)
    assert scope["code"] not in [finding.code for finding in report.findings]
    assert kit.faults(report) == {}
    if "trainer" in scope:
        assert scope["trainer"].state.global_step == scope["trainer"].args.max_steps


def rows_of(trainer):
    """Each row's real tokens with their labels. Which id pads makes no difference to the model."""
    hf.set_seed(0)
    rows = []
    for batch in trainer.get_train_dataloader():
        real, labels = batch["attention_mask"] != 0, batch["labels"]
        # The label of a row's first token is never used: nothing comes before it.
        for ids, mask, own in zip(batch["input_ids"], real, labels, strict=True):
            assert not own.ndim or (own[~mask] == -100).all()
            rows.append((ids[mask].tolist(), own[mask][1:].tolist() if own.ndim else int(own)))
    return sorted(rows)


@pytest.mark.parametrize("check", CHECKS)
def test_the_printed_remedy_works(check):
    remedy = kit.finding(bad_report(check), check.code).fix
    by_hand, scope = remedy.removeprefix(BY_REPAIR), scope_of(check.code, check.bad)
    if check.code in IN_WORDS:
        words, code = IN_WORDS[check.code]
        match = re.search(words, by_hand)
        assert match, remedy
        by_hand = match.expand(code)
    exec(by_hand.replace("data_collator", "collator"), scope)
    assert_cured(scope)
    if not remedy.startswith(BY_REPAIR):
        return

    scope = scope_of(check.code, check.bad)
    assert safepad.repair(trainer_of(scope))
    # These good examples end rows on a new token, where repair uses one that the model knows.
    if check.code not in ("eos-missing", "token-untrained"):
        assert rows_of(trainer_of(scope)) == rows_of(trainer_of(scope_of(check.code, check.good)))
    assert_cured(scope)
