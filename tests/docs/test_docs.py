"""The code in the README and the manual runs. test_explanations.py runs docs/findings.md."""

import json
import re
import shlex
from pathlib import Path

import pytest
from kit_examples import report_of, scope_of
from transformers import Trainer

import kit
import safepad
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
    given["texts"] = kit.TEXTS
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


@pytest.mark.filterwarnings("ignore::safepad.SafePadWarning")
def test_the_example_check_of_the_architecture_page_works(tokenizer, model, monkeypatch):
    monkeypatch.setattr(registry, "_CHECKS", registry.all_checks())
    monkeypatch.setattr(registry, "_RULES", registry.rules_that_read(*registry.Reads))
    (example,) = [one.values[0] for one in blocks("python") if one.id == "architecture.md"]
    exec(example, {})
    added = registry.all_checks()["padded-left"]
    bad, good = (report_of(scope_of(added.code, code)) for code in (added.bad, added.good))
    assert (kit.faults(bad), kit.faults(good)) == ({"padded-left": "warning"}, {})


def test_the_architecture_page_lists_the_parts_in_the_order_that_is_enforced():
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    layers = (ROOT / "pyproject.toml").read_text("utf-8").partition("layers = [")[2]
    enforced = re.findall(r'"(\w+)"', layers.partition("]")[0])
    assert re.findall(r"^\| `(\w+)/`", page, re.MULTILINE) == enforced[::-1]


@pytest.mark.parametrize("name", safepad.__all__)
def test_each_public_name_has_an_example_and_is_on_the_api_page(name):
    assert ">>>" in getattr(safepad, name).__doc__
    assert f"`{name}`" in (ROOT / "docs" / "api.md").read_text("utf-8")


def test_the_readme_shows_the_finding_that_is_printed():
    printed = (ROOT / "tests" / "scenarios" / "stop_masked.txt").read_text("utf-8")
    assert printed in (ROOT / "README.md").read_text("utf-8")
