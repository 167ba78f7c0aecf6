# Every target creates .venv if it is missing, and installs what it needs at the versions of constraints.txt.

PYTHON ?= python3
BIN := .venv/bin
NEWEST_PYTHON ?= $(shell for n in 15 14 13 12 11; do python3.$$n -V >/dev/null 2>&1 && echo python3.$$n && break; done)
TORCH := $(shell grep ^torch== constraints.txt)

.PHONY: train test test-checked test-device test-gpu test-slow test-compat test-agilerl lint format docs bench results results-sb3

train: .venv/has-examples
	$(BIN)/marl-replay train idqn $(ARGS)

test: .venv/has-dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow" $(ARGS)

# The tests of the core again, with every access of every kernel checked.
test-checked: .venv/has-dev
	MARL_REPLAY_CHECKED=1 $(BIN)/python -m pytest -q -n 2 -m "not slow" tests/sampling tests/store tests/released tests/concurrency/test_waiting.py $(ARGS)

# The property tests again, with every store that can be on a torch device.
ON_DEVICE := -m pytest -q -n 2 -m hypothesis tests/batch tests/sampling tests/store --device
test-device test-gpu: export HYPOTHESIS_EXAMPLES ?= 50
test-device: .venv/has-dev
	$(BIN)/python $(ON_DEVICE) cpu $(ARGS)

# All that needs a CUDA device. It fails without one.
test-gpu: .venv/has-dev
	$(BIN)/python -m pytest -q -n 2 -m cuda --device cuda $(ARGS)
	$(BIN)/python $(ON_DEVICE) cuda $(ARGS)

test-slow: .venv/has-dev
	$(BIN)/python -m pytest -q -n 2 -m slow $(ARGS)

# At the floors of pyproject.toml, and on the newest Python. docs/architecture.md says what each environment leaves out.
COMPAT := -m pytest -q -n 2 --skip-missing tests/store tests/sampling tests/wrappers tests/released tests/concurrency/test_sharing.py
COMPAT_TOOLS := hypothesis lbforaging ml-dtypes pygame-ce pytest pytest-xdist rware scipy supersuit
test-compat: export HYPOTHESIS_EXAMPLES ?= 25
test-compat: .venv/lowest/is-ready .venv/newest/is-ready
	.venv/lowest/bin/python $(COMPAT) tests/batch tests/buffers tests/distributed tests/export tests/integrations tests/test_cli.py \
		tests/examples/test_tutorial.py
	.venv/newest/bin/python $(COMPAT)

test-agilerl: .venv/agilerl/is-ready
	WANDB_MODE=disabled .venv/agilerl/bin/python -m pytest -q tests/integrations/test_agilerl.py $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

format: .venv/has-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# The manual, with the API reference from the docstrings. Open site/index.html.
docs: .venv/has-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

bench: .venv/has-benchmarks .venv/agilerl/is-ready
	$(BIN)/python -m benchmarks $(ARGS)

results: .venv/has-examples
	$(BIN)/python -m benchmarks.learning $(ARGS)

results-sb3: .venv/has-benchmarks
	$(BIN)/python -m benchmarks.learning_in_sb3

.venv/has-%: pyproject.toml setup.py constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@

# PettingZoo's lowest version needs that Pymunk.
.venv/lowest/is-ready: pyproject.toml .ci/floors.py
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python .ci/floors.py > $(@D)/floors.txt
	$(@D)/bin/python -m pip install --quiet --constraint $(@D)/floors.txt $(TORCH) $(COMPAT_TOOLS) \
		pymunk==6.2.0 shimmy vmas --editable ".[d4rl,ray,sb3,tensordict,torchrl,vault]"
	touch $@

.venv/newest/is-ready: pyproject.toml .ci/floors.py
	$(NEWEST_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet $$($(@D)/bin/python .ci/floors.py --names) $(COMPAT_TOOLS)
	$(@D)/bin/python -m pip install --quiet --no-deps --editable .
	touch $@

.venv/agilerl/is-ready: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet $(TORCH) agilerl==2.58.0 peft==0.22.0 hypothesis pytest --editable ".[agilerl]"
	touch $@
