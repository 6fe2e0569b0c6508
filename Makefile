PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo quick test sample sweep aarch64 versions lint bench

demo: $(VENV)/has-core
	$(BIN)/takeput demo

test: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8

quick sample sweep: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 -m $@

aarch64 versions:
	PYTHON=$(PYTHON) tests/platforms/$@.sh

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/has-benchmarks
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
