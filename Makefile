PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
IPEX := .venv-ipex
# Each takes a run of neighbouring tests, which share their warm workers.
PYTEST := pytest --numprocesses 2 --dist worksteal

.PHONY: install demo test test-all lint benchmark install-ipex test-ipex

install: $(INSTALLED)

$(INSTALLED): setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/python examples/language_model.py

test: install
	$(BIN)/python -m $(PYTEST) -m "not slow"

test-all: install
	$(BIN)/python -m $(PYTEST)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

benchmark: install
	$(BIN)/pip install --quiet --editable ".[peers]"
	$(BIN)/python -m benchmarks

install-ipex: $(IPEX)/.installed

$(IPEX)/.installed: setup.cfg
	$(PYTHON) -m venv $(IPEX)
	$(IPEX)/bin/pip install --quiet --editable ".[ipex,test]"
	touch $@

test-ipex: install-ipex
	$(IPEX)/bin/python -m $(PYTEST)
