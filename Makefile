# Each target does its own set-up, inside this folder, and needs no root.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile
PYTEST_ARGS ?=
DEMO_ARGS ?=
BENCH_ARGS ?=
# The tests start hundreds of processes, and each would compile the same sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-slow lint site docs bench setup tools engines

demo: $(VENV)/.package
	$(BIN)/gradlens-otel demo $(DEMO_ARGS)

test: $(VENV)/.test
	$(PYTEST) -m 'not extended and not slow' $(PYTEST_ARGS)

test-all: setup tools engines
	$(PYTEST) $(PYTEST_ARGS)

test-slow: setup engines
	$(BIN)/python scripts/fetch_tools.py --slow
	$(BIN)/python -m pytest -m slow $(PYTEST_ARGS)

lint: setup site
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

site: setup
	$(BIN)/mkdocs build --strict

docs: setup
	$(BIN)/python -m scripts.generate

# trainscope's own requirements would change the server that the tests use.
bench: setup
	$(PIP) --no-deps trainscope==1.8.1 scipy==1.17.1
	$(BIN)/python -m benchmarks.overhead $(BENCH_ARGS)

setup: $(VENV)/.dev

engines: $(VENV)/.engines

tools: $(BIN)/python
	$(BIN)/python scripts/fetch_tools.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

# torch goes first and alone, so that no other package's range chooses a different build.
$(VENV)/.package: pyproject.toml requirements-test.txt | $(BIN)/python
	@echo "Installing gradlens-otel into $(VENV)"
	$(PIP) $$(grep '^torch==' requirements-test.txt)
	$(PIP) --constraint requirements-test.txt --editable .
	@touch $@

$(VENV)/.test: $(VENV)/.package
	@echo "Installing what the tests need into $(VENV)"
	$(PIP) --requirement requirements-test.txt
	@touch $@

$(VENV)/.dev: $(VENV)/.test requirements-dev.txt
	@echo "Installing the development tools into $(VENV)"
	$(PIP) --requirement requirements-dev.txt
	@touch $@

# In a folder of their own, since Transformers and Accelerate change their ways when they can import these.
$(VENV)/.engines: $(VENV)/.package requirements-engines.txt
	@echo "Installing DeepSpeed and megatron-core into $(VENV)/engines"
	rm -rf $(VENV)/engines
	$(PIP) --no-deps --no-compile --target $(VENV)/engines --requirement requirements-engines.txt
	@touch $@
