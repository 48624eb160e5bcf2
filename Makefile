# Each target sets up what it needs in $(VENV). See docs/contributing.md.

PYTHON ?= python3
VENV ?= .venv
# Tests mostly wait for a batch system, so more processes than cores pay off.
PROCESSES ?= 3
PIP_ARGS ?=
PYTEST_ARGS ?=
BENCH_ARGS ?=

BIN := $(abspath $(VENV))/bin
# The network tests need nft, which Debian keeps off an ordinary user's PATH.
PYTEST := PATH="$(BIN):$$PATH:/usr/sbin" "$(BIN)/python" -m pytest -n $(PROCESSES)

.PHONY: demo test test-slow test-compat lint docs bench

demo: $(VENV)/has-project
	"$(BIN)/python" examples/demo.py

test: $(VENV)/has-test
	$(PYTEST) $(PYTEST_ARGS)

test-slow: $(VENV)/has-test
	$(PYTEST) -m slow $(PYTEST_ARGS)

test-compat: $(VENV)/has-compat
	DRMAAPOOL_TEST_ROUTES=local $(PYTEST) -m "compat and not slow" $(PYTEST_ARGS)

# mypy reads the types of optional imports, which come with the test extra.
lint: $(VENV)/has-test $(VENV)/has-lint
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy" --strict drmaapool
	"$(BIN)/mypy" --strict --platform darwin drmaapool
	"$(BIN)/lint-imports" --no-cache

docs: $(VENV)/has-docs
	"$(BIN)/mkdocs" build --strict

bench: $(VENV)/has-bench
	PATH="$(BIN):$$PATH" "$(BIN)/python" -m benchmarks $(BENCH_ARGS)

$(VENV)/bin/pip:
	$(PYTHON) -m venv "$(VENV)"

$(VENV)/has-project: setup.cfg | $(VENV)/bin/pip
	"$(BIN)/python" -m pip install --quiet $(PIP_ARGS) --editable .
	touch "$@"

$(addprefix $(VENV)/has-,test compat lint docs bench): $(VENV)/has-%: setup.cfg | $(VENV)/bin/pip
	"$(BIN)/python" -m pip install --quiet $(PIP_ARGS) --editable ".[$*]"
	touch "$@"
