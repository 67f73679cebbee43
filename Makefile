PYTHON ?= python3
BIN := .venv/bin
PYTEST := -m pytest -q -n auto --maxprocesses 4

.PHONY: demo test test-oldest test-wheel lint bench docs

demo: .venv/ready
	$(BIN)/python examples/demo.py

test: .venv/ready
	$(BIN)/python $(PYTEST)

test-oldest: .venv-oldest/ready
	.venv-oldest/bin/python $(PYTEST)

test-wheel: .venv/ready
	PYTHON=$(PYTHON) .ci/wheel

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check src tests examples benchmarks
	$(BIN)/mypy --strict src

bench: .venv/ready
	for name in collator audit training; do $(BIN)/python benchmarks/$$name.py || exit; done

docs: .venv/ready
	$(BIN)/python -X utf8 -c "from safepad.render.reference import markdown; print(markdown(), end='')" > docs/findings.md

.venv/ready: constraints.txt pyproject.toml
.venv-oldest/ready: constraints-oldest.txt constraints.txt pyproject.toml
.venv/ready .venv-oldest/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint $< --editable '.[dev]'
	touch $@
