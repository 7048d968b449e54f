# PYTHON must be 3.11 or later. For a second version beside the first: make test PYTHON=python3.12 VENV=.venv312
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Set 0 on a machine with a GPU: an engine takes all of its free memory.
TEST_WORKERS ?= 2

# Megatron needs Python 3.12. pyenv's shim for it runs only if PYENV_VERSION chooses that version.
MEGATRON_PYTHON ?= PYENV_VERSION=3.12 python3.12
MEGATRON_VENV ?= .venv-megatron
MEGATRON_INSTALL := $(MEGATRON_VENV)/bin/uv pip install --quiet --python $(MEGATRON_VENV)/bin/python \
	--constraint tests/megatron/constraints.txt

.PHONY: demo test test-megatron test-benchmarks lint install

demo: install
	$(BIN)/avlm demo

test: install
	$(BIN)/python -m pytest --numprocesses $(TEST_WORKERS) --dist loadfile

test-megatron: $(MEGATRON_VENV)/installed
	$(MEGATRON_VENV)/bin/python -m pytest tests/megatron

test-benchmarks: install
	$(BIN)/python -m pytest --numprocesses $(TEST_WORKERS) tests/benchmarks

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --allow-untyped-defs --check-untyped-defs --follow-imports=silent --cache-dir=.mypy_cache/benchmarks benchmarks
	$(BIN)/lint-imports --no-cache --no-logo
	git ls-files -z '*.sh' .ci/run | xargs -0 $(BIN)/shellcheck --external-sources

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@

# Bridge pins an older transformers than ours. Of Transformer Engine, this is the Python layer without the kernels.
$(MEGATRON_VENV)/installed: pyproject.toml tests/megatron/constraints.txt
	$(MEGATRON_PYTHON) -m venv $(MEGATRON_VENV)
	$(MEGATRON_VENV)/bin/python -m pip install --quiet --constraint tests/megatron/constraints.txt uv
	$(MEGATRON_INSTALL) --editable '.[megatron]' hypothesis onnxscript pytest pytest-timeout
	$(MEGATRON_INSTALL) --no-deps megatron-bridge transformer-engine
	touch $@
