PYTHON ?= python3
BIN := .venv/bin
PYTEST := -m pytest -q -n auto --maxprocesses 4

.PHONY: demo test test-launchers test-oldest test-wheel test-servers test-frameworks lint bench docs

demo: .venv/ready
	$(BIN)/python examples/demo.py

test: .venv/ready
	$(BIN)/python $(PYTEST) -m "not launches"

test-launchers: .venv/ready
	$(BIN)/python $(PYTEST) -m launches

test-oldest: .venv-oldest/ready
	.venv-oldest/bin/python $(PYTEST)

test-wheel: .venv/ready
	PYTHON=$(PYTHON) .ci/wheel

test-servers: .venv/ready
	PYTHON=$(PYTHON) .ci/servers

test-frameworks: .venv/ready
	PYTHON=$(PYTHON) .ci/frameworks

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check conftest.py src tests examples benchmarks
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports --no-cache

bench: .venv/ready
	for file in benchmarks/*.py; do $(BIN)/python $$file || exit; done

docs: .venv/ready
	$(BIN)/python -X utf8 -c "from safepad.checks.reference import markdown; print(markdown(), end='')" > docs/findings.md

.venv/ready: constraints.txt pyproject.toml
.venv-oldest/ready: constraints-oldest.txt constraints.txt pyproject.toml
.venv/ready .venv-oldest/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint $< --editable '.[dev]'
	touch $@
