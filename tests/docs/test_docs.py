"""The code in the README and the manual runs. test_explanations.py runs docs/findings.md."""

import json
import re
import shlex
from pathlib import Path

import pytest
from transformers import Trainer

import kit
from safepad.checks import registry

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    return [
        pytest.param(code, id=page.name)
        for page in PAGES
        for code in re.findall(f"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
        if page.name != "findings.md" and (language == "python" or code.startswith("safepad"))
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_python(code, tokenizer, model, monkeypatch):
    # Copies, to add checks to.
    monkeypatch.setattr(registry, "_CHECKS", registry.all_checks())
    monkeypatch.setattr(registry, "_RULES", registry.rules_that_read(*registry.Reads))
    given = {"args": kit.arguments(), "dataset": kit.ended(tokenizer), "Trainer": Trainer}
    exec(code, {"tokenizer": tokenizer, "model": model, **given})


@pytest.mark.parametrize("commands", blocks("sh"))
def test_commands(commands, tokenizer, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save_pretrained("MODEL")
    tokenizer.save_pretrained("MODEL")
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, kit.COMPLETIONS)))
    for command in commands.splitlines():
        assert kit.run(*shlex.split(command)[1:])[0] == 0, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path
        assert target.exists(), path
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [one.lower().replace("`", "").replace(" ", "-") for one in headings]
