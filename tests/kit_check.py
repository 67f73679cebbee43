"""Running `safepad check` on rows that a test holds."""

import json
import tempfile
from pathlib import Path

import transformers as hf
import yaml

import kit
import safepad


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def check(model, rows, *options, **config):
    """The exit status and the report. `config` becomes the YAML file given to --config."""
    folder = Path(tempfile.mkdtemp(dir=kit.SCRATCH.name))
    if rows is not None:
        options += ("--data", write(folder / "rows.jsonl", lines(rows)))
    if config:
        options += ("--config", write(folder / "config.yaml", yaml.safe_dump(config)))
    status, out, errors = kit.run("check", model, "--json", *options)
    assert out, errors
    return status, report_in(out)


def forbid_loading_weights(monkeypatch):
    """`from_pretrained` may still be tried on tensors that have no values."""
    stock = hf.PreTrainedModel.from_pretrained.__func__

    def from_pretrained(cls, name, **options):
        assert name is None and all(one.is_meta for one in options["state_dict"].values())
        return stock(cls, name, **options)

    monkeypatch.setattr(hf.PreTrainedModel, "from_pretrained", classmethod(from_pretrained))


def report_in(text):
    return safepad.Report.from_dict(json.loads(text))


def report_of_example(names):
    """For the example of a finding that only `check` can make. `args` may name the trainer."""
    folder = tempfile.mkdtemp(dir=kit.SCRATCH.name)
    names["model"].save_pretrained(folder)
    names["tokenizer"].save_pretrained(folder)
    config = dict(names["args"])
    return check(folder, names["rows"], "--trainer", config.pop("trainer", "sft"), **config)[1]
