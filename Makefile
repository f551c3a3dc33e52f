PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test quick lint

demo: .venv/installed
	$(BIN)/python examples/train.py

# Tests start dozens of Pythons, and with PYTHONDONTWRITEBYTECODE set, each would compile the package anew.
test: .venv/installed
	$(BIN)/python -m compileall -q lightning_lazydata tests/support
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

quick: .venv/installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
