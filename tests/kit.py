"""Small real tokenizers, tiny models and trainers for the tests."""

import copy
import functools
import importlib.metadata
import os
import sys
import tempfile
from pathlib import Path

import torch
import transformers
import trl
from datasets import Dataset
from packaging.version import Version
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast, set_seed
from typer.testing import CliRunner

import safepad
from safepad.cli.app import app

TRL = Version(importlib.metadata.version("trl")).release
SCRATCH = tempfile.TemporaryDirectory(prefix="safepad-tests-")
#: conftest.py sets this for each test.
MAY_DOWNLOAD = True

THINGS = ["apple", "old boat", "sky", "very small green frog", "door", "big round stone", "hat"]
COLOURS = ["red", "dark blue", "green", "a pale and dusty yellow", "black"]
PAIRS = [
    (f"What colour is the {thing}?", f" The {thing} is {colour}.")
    for colour in COLOURS
    for thing in THINGS
][:32]
TEXTS = [question + answer for question, answer in PAIRS]
CHATS = [
    [{"role": "user", "content": question}, {"role": "assistant", "content": answer.strip()}]
    for question, answer in PAIRS
]


def chat_template(start, end, *, bos="", last=None, after="", masked_end=False):
    """`start` has a %s for the role. `last` ends the final turn, and `after` follows it."""
    final = f"{{% if loop.last %}}{last or end}{{% else %}}{end}{{% endif %}}"
    inside, outside = ("", final) if masked_end else (final, "")
    return (
        f"{bos}{{% for m in messages %}}{start % '{{ m.role }}'}"
        f"{{% if m.role == 'assistant' %}}{{% generation %}}{{{{ m.content }}}}{inside}"
        f"{{% endgeneration %}}{outside}{{% else %}}{{{{ m.content }}}}{end}{{% endif %}}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}{start % 'assistant'}"
        f"{{% else %}}{after}{{% endif %}}"
    ).replace("\n", "{{ '\\n' }}")


CHATML = chat_template("<|im_start|>%s\n", "<|im_end|>\n")

# Each family's special tokens, their roles, its template, and the tokens that generation stops at.
_FAMILIES = {
    "plain": ("<unk> <s> </s> <pad>", "unk=<unk> bos=<s> eos=</s> pad=<pad>", None, None),
    "llama2": ("<unk> <s> </s>", "unk=<unk> bos=<s> eos=</s>", None, None),
    "gpt2": ("<|endoftext|>", "unk=<|endoftext|> bos=<|endoftext|> eos=<|endoftext|>", None, None),
    "llama3": (
        "<|begin_of_text|> <|end_of_text|> <|reserved_special_token_0|> "
        "<|finetune_right_pad_id|> <|start_header_id|> <|end_header_id|> <|eot_id|>",
        "bos=<|begin_of_text|> eos=<|eot_id|>",
        chat_template(
            "<|start_header_id|>%s<|end_header_id|>\n\n", "<|eot_id|>", bos="<|begin_of_text|>"
        ),
        "<|end_of_text|> <|eot_id|>",
    ),
    "qwen": (
        "<|endoftext|> <|im_start|> <|im_end|> <|image_pad|>",
        "eos=<|im_end|> pad=<|endoftext|>",
        CHATML,
        "<|im_end|> <|endoftext|>",
    ),
    "gemma": (
        "<pad> <eos> <bos> <unk> <unused0> <start_of_turn> <end_of_turn>",
        "pad=<pad> eos=<eos> bos=<bos> unk=<unk>",
        chat_template("<start_of_turn>%s\n", "<end_of_turn>\n", bos="<bos>"),
        "<eos> <end_of_turn>",
    ),
    "phi3": (
        "<|endoftext|> <|user|> <|assistant|> <|end|>",
        "eos=<|endoftext|> pad=<|endoftext|>",
        chat_template("<|%s|>\n", "<|end|>\n", after="<|endoftext|>"),
        "<|endoftext|> <|end|>",
    ),
    "gpt-oss": (
        "<|endoftext|> <|start|> <|message|> <|end|> <|return|>",
        "eos=<|return|> pad=<|endoftext|>",
        chat_template("<|start|>%s<|message|>", "<|end|>", last="<|return|>"),
        "<|return|> <|endoftext|>",
    ),
    "glm": (
        "<|endoftext|> <|user|> <|assistant|>",
        "eos=<|endoftext|> pad=<|endoftext|>",
        chat_template("<|%s|>\n", ""),
        "<|endoftext|> <|user|>",
    ),
}
CHAT_FAMILIES = [name for name, family in _FAMILIES.items() if family[2]]
_ADDS_BOS = ("plain", "llama2", "llama3", "gemma")


@functools.cache
def _backend(family):
    specials = _FAMILIES[family][0].split()
    if family in ("plain", "llama2"):
        backend = Tokenizer(models.BPE(unk_token="<unk>"))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        alphabet = [chr(code) for code in (10, *range(33, 127))]
    else:
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([*TEXTS, "user", "assistant", "The", "What"], trainer)
    return backend.to_str()


def make_tokenizer(family="plain", **settings):
    _, roles, template, stops = _FAMILIES[family]
    roles = {f"{role}_token": token for role, token in (one.split("=") for one in roles.split())}
    backend = Tokenizer.from_str(_backend(family))
    if family in _ADDS_BOS:
        bos = roles["bos_token"]
        backend.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
        )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=["input_ids", "attention_mask"], **roles
    )
    tokenizer.chat_template = template
    tokenizer.family_stops = tokenizer.convert_tokens_to_ids(stops.split()) if stops else None
    for name, value in settings.items():
        setattr(tokenizer, name, value)
    return tokenizer


@functools.cache
def _downloaded(name):
    return AutoTokenizer.from_pretrained(name)


def real_tokenizer(name, **settings):
    assert MAY_DOWNLOAD, "Mark this test with @pytest.mark.downloads."
    tokenizer = copy.deepcopy(_downloaded(name))
    for key, value in settings.items():
        setattr(tokenizer, key, value)
    return tokenizer


GPT2, T5, BERT = "distilbert/distilgpt2", "google-t5/t5-small", "google-bert/bert-base-uncased"
ROBERTA, PYTHIA = "FacebookAI/roberta-base", "EleutherAI/pythia-70m"
SMOL, SMOL_INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
OPENAI_GPT = "openai-community/openai-gpt"

_SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_CONFIGS = {
    "llama": {**_SIZES, "intermediate_size": 64},
    "gpt_neox": {**_SIZES, "intermediate_size": 64},
    "gpt2": {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 64},
    "openai-gpt": {"n_embd": 32, "n_layer": 1, "n_head": 2},
    "bloom": {"hidden_size": 32, "n_layer": 1, "n_head": 2},
    "bert": {**_SIZES, "intermediate_size": 64},
    "roberta": {**_SIZES, "intermediate_size": 64, "max_position_embeddings": 34},
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2},
}
_CONFIGS |= dict.fromkeys(["cohere", "gemma2", "granite"], _CONFIGS["llama"])


def make_model(tokenizer, kind="llama", head="CausalLM", **settings):
    """A randomly initialised model whose configs agree with `tokenizer`."""
    ids = {
        f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("pad", "bos", "eos")
    }
    if kind == "t5":
        head, ids["decoder_start_token_id"] = "Seq2SeqLM", tokenizer.pad_token_id
    config = {"vocab_size": len(tokenizer), **_CONFIGS[kind], **ids, **settings}
    set_seed(0)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(
        AutoConfig.for_model(kind, **config)
    )
    if model.can_generate() and vars(tokenizer).get("family_stops"):
        model.generation_config.eos_token_id = list(tokenizer.family_stops)
    return model


def ended(tokenizer, texts=TEXTS, **options):
    return [dict(tokenizer(text + tokenizer.eos_token, **options)) for text in texts]


def chat_rows(tokenizer, chats=CHATS, masks=False):
    options = {"return_dict": True, "return_assistant_tokens_mask": masks}
    return [dict(tokenizer.apply_chat_template(chat, **options)) for chat in chats]


def seq2seq_rows(tokenizer, **options):
    return [dict(tokenizer(question, text_target=answer, **options)) for question, answer in PAIRS]


def arguments(cls=transformers.TrainingArguments, **settings):
    defaults = {
        "output_dir": tempfile.mkdtemp(dir=SCRATCH.name),
        "max_steps": 3,
        "per_device_train_batch_size": 4,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "disable_tqdm": True,
    }
    return cls(**{**defaults, **settings})


def as_dataset(rows):
    return Dataset.from_list(rows) if isinstance(rows, list) else rows


def make_trainer(tokenizer, model, rows, collator=None, *, callbacks=(), extra=None, **settings):
    generates = "predict_with_generate" in settings
    prefix = "Seq2Seq" * generates
    extra = {"processing_class": tokenizer, **(extra or {})}
    return extra.pop("cls", getattr(transformers, f"{prefix}Trainer"))(
        model,
        arguments(getattr(transformers, f"{prefix}TrainingArguments"), **settings),
        data_collator=collator or safepad.SafePadCollator(tokenizer, model),
        train_dataset=as_dataset(rows),
        callbacks=list(callbacks),
        **extra,
    )


def _length_reward(completions, **_):
    return [float(sum(map(ord, str(completion))) % 7) for completion in completions]


PROMPTS = [{"prompt": question} for question, _ in PAIRS]
COMPLETIONS = [{"prompt": question, "completion": answer} for question, answer in PAIRS]
PREFERENCES = [{"prompt": q, "chosen": a, "rejected": " The door is red."} for q, a in PAIRS]
_TRL_ROWS = {
    "SFT": [{"text": text} for text in TEXTS],
    "GRPO": PROMPTS,
    "RLOO": PROMPTS,
    "DPO": PREFERENCES,
    "Reward": PREFERENCES,
    "KTO": [{**row, "label": bool(number % 2)} for number, row in enumerate(COMPLETIONS)],
}


def trl_trainer(kind, tokenizer, model, rows=None, *, callbacks=(), extra=None, **settings):
    extra = dict(extra or {})
    if kind in ("GRPO", "RLOO"):
        settings = {"num_generations": 2, "max_completion_length": 6, "beta": 0.0, **settings}
        extra.setdefault("reward_funcs", _length_reward)
    if kind in ("DPO", "KTO") and "peft_config" not in extra:
        extra.setdefault("ref_model", copy.deepcopy(model))
    return getattr(trl, f"{kind}Trainer")(
        model=model,
        args=arguments(getattr(trl, f"{kind}Config"), **settings),
        train_dataset=as_dataset(_TRL_ROWS[kind] if rows is None else rows),
        processing_class=tokenizer,
        callbacks=list(callbacks),
        **extra,
    )


def audit(tokenizer, model, rows, collator=None):
    collator = collator or safepad.SafePadCollator(tokenizer, model)
    dataset = as_dataset(rows)
    return safepad.audit(tokenizer=tokenizer, model=model, dataset=dataset, collator=collator)


def faults(report):
    """The level of each warning and error, by code."""
    return {one.code: one.severity for one in report.findings if one.severity != "info"}


def finding(report, code):
    (found,) = [one for one in report.findings if one.code == code]
    return found


class Stream(torch.utils.data.IterableDataset):
    """Can be read once."""

    def __init__(self, rows):
        self.rows = iter(rows)

    def __iter__(self):
        return self.rows


def lm_collator(tokenizer):
    return transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def same_weights(one, other):
    pairs = zip(one.state_dict().values(), other.state_dict().values(), strict=True)
    return all(torch.equal(left, right) for left, right in pairs)


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.stdout, result.stderr


def child_environment():
    """For a process that imports this module, or that talks to other ranks on loopback."""
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "GLOO_SOCKET_IFNAME": loopback}


def save(folder, family, **settings):
    tokenizer = make_tokenizer(family, **settings)
    make_model(tokenizer).to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
