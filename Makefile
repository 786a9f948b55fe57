PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
NATIVE := $(shell find csrc -name '*.h' -o -name '*.cpp')
LIST_DEV := import tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
  print(*p['dependencies'], *p['optional-dependencies']['dev'], sep='\n')
LIST_THOROUGH := $(subst 'dev','thorough',$(LIST_DEV))
# Runs two commands side by side, and fails if either does. Ctrl-C ends both.
together = $(1) & trap "kill $$!; exit 130" INT; $(2); status=$$?; wait $$! && exit $$status

# Only what gets imported is compiled, so that must be kept: the tests start many processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run check test test-thorough sanitize lint format benchmark gpu-check

run: .venv/installed
	$(BIN)/outsize run HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" --ram 520MiB --max-tokens 64

# The tests that cover the most of the core for their time.
QUICK := tests/test_golden_bits.py tests/test_pool.py tests/test_kv_cache.py tests/test_surface.py \
  $(addprefix tests/kernels/test_,interface.py elementwise.py rowwise.py backward.py sampling.py)
check:
	$(MAKE) test PYTEST_ARGS="$(QUICK)"

# Collecting compiles the imports once for both workers. The temporary folder may be in memory,
# where nothing streams.
test: export OMP_NUM_THREADS = 1
test: .venv/developing
	$(call together,$(MAKE) lint,$(BIN)/pytest --collect-only -qq $(PYTEST_ARGS) > /dev/null || true)
	$(BIN)/pytest --basetemp .venv/scratch -n 2 --dist worksteal $(PYTEST_ARGS)

# It needs Debian's chromium, g++-aarch64-linux-gnu, qemu-user and valgrind, and for network namespaces iproute2 and root.
test-thorough: .venv/developing
	$(BIN)/python -c "$(LIST_THOROUGH)" > .venv/thorough.txt
	$(PIP) -r .venv/thorough.txt
	$(BIN)/pytest -m thorough -n 2
	$(MAKE) gpu-check SIMULATE=1

SANITIZED := tests/kernels tests/test_streaming.py tests/test_compression.py tests/test_replay.py tests/test_gguf.py \
  tests/test_in_place.py tests/test_memory.py::test_the_reader tests/measuring/test_profile.py \
  -k 'not on_their_models and not forked'
sanitize: sanitize-address sanitize-thread
sanitize-address: KINDS = address,undefined
sanitize-address: RUNTIME = asan
sanitize-thread: KINDS = thread
sanitize-thread: RUNTIME = tsan
sanitize-%: .venv/developing
	$(PIP) --no-deps --upgrade --target build/$@ -Cbuild-dir=build/$@-objects -Cinstall.strip=false \
	  -Ccmake.define.OUTSIZE_SANITIZE=$(KINDS) .
	OMP_NUM_THREADS=1 ASAN_OPTIONS=detect_leaks=0 TSAN_OPTIONS=halt_on_error=1 setarch -R env \
	  LD_PRELOAD="$$($(CXX) -print-file-name=lib$(RUNTIME).so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  $(BIN)/python tests/native/sanitized.py build/$@/outsize/_native*.so -q --capture=sys $(SANITIZED)

lint: .venv/developing
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/clang-format --dry-run --Werror $(NATIVE) tests/native/*.cpp tests/native/*.h

format: .venv/developing
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE) tests/native/*.cpp tests/native/*.h

# For example: make benchmark NAME=resident ARGS="--text wiki.test.raw"
NAME = resident
benchmark: .venv/installed
	$(PIP) --editable '.[benchmarks]'
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m benchmarks.$(NAME) $(ARGS)

# It is offline, and takes PyTorch, Triton and the build tools from $(PYTHON) as they are. With
# SIMULATE=1 it needs no GPU. For example: make gpu-check ARGS="--stages tests kernels"
ifdef SIMULATE
gpu-check: .venv/developing
	$(BIN)/python -m benchmarks.gpu --simulate $(ARGS)
else
gpu-check: export PYTHONPATH := $(CURDIR)/build/gpu-check:$(PYTHONPATH)
gpu-check:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'PyTorch finds no GPU'"
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --upgrade --target build/gpu-check .
	$(PYTHON) -m benchmarks.gpu $(ARGS)
endif

# The pip that comes with Python 3.11 takes twice as long to install everything.
$(BIN)/python:
	$(PYTHON) -m venv --upgrade-deps .venv

.venv/installed: pyproject.toml constraints.txt CMakeLists.txt $(NATIVE) | $(BIN)/python
	@echo "Installing Outsize and compiling its kernels. The first time takes a few minutes."
	$(PIP) --editable .
	touch $@

.venv/developing: pyproject.toml constraints.txt CMakeLists.txt $(NATIVE) | $(BIN)/python
	$(BIN)/python -c "$(LIST_DEV)" > .venv/requirements.txt
	$(call together,OUTSIZE_WERROR=ON $(PIP) --no-deps --editable .,$(PIP) --no-compile -r .venv/requirements.txt)
	touch $@ .venv/installed
