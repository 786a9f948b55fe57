PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
NATIVE := $(shell find csrc -name '*.h' -o -name '*.cpp')
# Only what gets imported is compiled, so that must be kept: the tests start many processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-processors lint format benchmark gpu-check

run: .venv/installed
	$(BIN)/outsize run HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" --ram 520MiB --max-tokens 64

# The temporary folder may be in memory, where nothing streams.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --basetemp .venv/scratch -n 2 --dist worksteal $(PYTEST_ARGS)

# It needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-processors: .venv/developing
	$(BIN)/pytest -m elsewhere tests/kernels/test_processors.py

lint: .venv/developing
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/clang-format --dry-run --Werror $(NATIVE) tests/native/*

format: .venv/developing
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE) tests/native/*

# For example: make benchmark NAME=resident ARGS="--text wiki.test.raw"
NAME = resident
benchmark: .venv/installed
	$(PIP) --editable '.[benchmarks]'
	$(BIN)/python -m benchmarks.$(NAME) $(ARGS)

# It is offline, and takes PyTorch, Triton and the build tools from $(PYTHON) as they are.
gpu-check: export PYTHONPATH := $(CURDIR)/build/gpu-check
gpu-check:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'PyTorch finds no GPU'"
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --upgrade --target build/gpu-check .
	$(PYTHON) -m pytest -m gpu --basetemp build/gpu-scratch tests/gpu/test_hardware.py
	$(PYTHON) -m benchmarks.gpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt CMakeLists.txt $(NATIVE) | $(BIN)/python
	@echo "Installing Outsize and compiling its kernels. The first time takes a few minutes."
	$(PIP) --editable .
	touch $@

.venv/developing: pyproject.toml constraints.txt CMakeLists.txt $(NATIVE) | $(BIN)/python
	OUTSIZE_WERROR=ON $(PIP) --no-compile --editable '.[dev]'
	touch $@ .venv/installed
