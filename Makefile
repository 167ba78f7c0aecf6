# Every target creates .venv if it is missing, and installs what it needs at the versions of constraints.txt.

PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test test-checked test-slow lint format bench results

train: .venv/has-examples
	$(BIN)/python examples/idqn.py $(ARGS)

test: .venv/has-dev
	$(BIN)/python -m pytest -q -n 2 -m "not slow" $(ARGS)

# The tests of the core again, with every access of every kernel checked.
test-checked: .venv/has-dev
	MARL_REPLAY_CHECKED=1 $(BIN)/python -m pytest -q -n 2 -m "not slow" tests/sampling tests/store tests/released $(ARGS)

test-slow: .venv/has-dev
	$(BIN)/python -m pytest -q -n 2 -m slow $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

format: .venv/has-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: .venv/has-benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

results: .venv/has-examples
	$(BIN)/python -m benchmarks.learning $(ARGS)

.venv/has-%: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
