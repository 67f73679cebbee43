"""Tiny models, data and command lines for LLaMA-Factory and ms-swift. .ci/frameworks installs each
in an environment of its own.
"""

import json
import os
import subprocess
from pathlib import Path

import kit

CHECKOUT = Path(__file__).parents[1]


def program(framework, name):
    root = Path(os.environ.get("FRAMEWORKS_ROOT", CHECKOUT))
    return root / f".venv-{framework}" / "bin" / name


def run(framework, command, folder):
    """Runs a program of the framework's environment, with no use of the network."""
    environment = kit.child_environment() | {
        "PATH": f"{program(framework, '')}{os.pathsep}{os.environ['PATH']}",
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_CACHE": str(folder / "cache"),
        "MODELSCOPE_CACHE": str(folder / "cache"),
        "USE_HF": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    arguments = [program(framework, command[0]), *map(str, command[1:])]
    return subprocess.run(
        arguments, cwd=folder, env=environment, capture_output=True, text=True, timeout=900
    )


def write_model_and_data(folder):
    """A tiny model with Qwen's layout, and rows as chats, preference pairs and plain texts."""
    tokenizer = kit.make_tokenizer("qwen")
    kit.make_model(tokenizer).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    wrong = {"role": "assistant", "content": "No."}
    files = {
        "chats": [{"messages": chat} for chat in kit.CHATS],
        "pairs": [
            {
                **{"messages": chat, "rejected_response": wrong["content"]},
                **{"turns": chat[:1], "chosen": chat[1], "rejected": wrong},
            }
            for chat in kit.CHATS
        ],
        "texts": [{"text": text} for text in kit.TEXTS],
    }
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tags = {"role_tag": "role", "content_tag": "content"}
    chat = {
        "formatting": "sharegpt",
        "tags": tags | {"user_tag": "user", "assistant_tag": "assistant"},
    }
    pair = {"messages": "turns", "chosen": "chosen", "rejected": "rejected"}
    info = {
        "chats": {**chat, "columns": {"messages": "messages"}},
        "pairs": {**chat, "ranking": True, "columns": pair},
        "texts": {"columns": {"prompt": "text"}},
    }
    info = {name: {"file_name": f"{name}.jsonl", **entry} for name, entry in info.items()}
    (folder / "dataset_info.json").write_text(json.dumps(info))


_COMMON = {
    "output_dir": "out",
    "max_steps": 3,
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 1,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "use_cpu": True,
    "dataloader_num_workers": 0,
}
#: Each framework's settings for a healthy run in the folder that `write_model_and_data` filled.
SETTINGS = {
    "llamafactory": {
        **_COMMON,
        **{"model_name_or_path": "model", "template": "chatml", "finetuning_type": "full"},
        **{"stage": "sft", "do_train": True, "dataset": "chats", "dataset_dir": "."},
        "overwrite_output_dir": True,
    },
    "swift": {
        **_COMMON,
        **{"model": "model", "model_type": "llama", "template": "chatml", "tuner_type": "full"},
        **{"dataset": "chats.jsonl", "torch_dtype": "float32", "bf16": False, "fp16": False},
        **{"check_model": False, "gradient_checkpointing": False},
    },
}


def as_options(settings):
    return [text for name, value in settings.items() for text in (f"--{name}", str(value))]
