PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# The pinned torch has no wheels for Python 3.15, which gets the newest versions instead.
PINS = $(shell $(PYTHON) -c 'import sys; sys.version_info < (3, 15) and print("--constraint constraints.txt")')
UV_INSTALL = $(BIN)/uv pip install --quiet --python $(BIN)/python $(PINS)

.PHONY: install demo test test-all gpu-check lint format constraints check-constraints

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "longctx needs Python 3.11 or newer. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile $(PINS) uv
ifdef CPU # PyTorch's build without CUDA is several gigabytes smaller on Linux
	$(UV_INSTALL) --torch-backend cpu torch
else # pip's own settings say which build
	$(BIN)/python -m pip install --quiet --no-compile $(PINS) torch
endif
	$(UV_INSTALL) --compile-bytecode --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/longctx train
	$(BIN)/longctx eval perplexity
	$(BIN)/longctx generate --prompt 'def read(self, ' --max-new-tokens 120 --temperature 0.8 --top-p 0.9 --seed 0
	@echo

# The models are tiny, so a file for each core is faster than a thread for each.
# Many tests start Python anew, which should not have to compile the same files again.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test: install
	$(PYTEST) -m 'not slow'

# Also kills runs sixty times, downloads small models, and installs the package from a wheel and from git.
test-all: install
	$(PYTEST)

# Installs nothing: it uses the environment of `make install` if there is one, and otherwise PYTHON as it is.
# ONLY=TEXT runs the checks that have this text in their names.
gpu-check:
	@$(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) -m longctx.bench.gpu_check $(ONLY)

lint: install check-constraints
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# uv reads the published wheels' metadata, so a local build of torch cannot hide a conflict.
RESOLVE := $(BIN)/uv pip compile pyproject.toml --quiet --extra dev --python-version 3.11 --no-annotate

# Keeps the pins that still fit. UPGRADE=--upgrade takes the newest versions.
constraints: install
	$(RESOLVE) --universal $(UPGRADE) --custom-compile-command 'make constraints' --output-file constraints.txt

check-constraints: install
	$(RESOLVE) --constraint constraints.txt --python-platform x86_64-manylinux_2_28 > /dev/null
	MACOSX_DEPLOYMENT_TARGET=14.0 $(RESOLVE) --constraint constraints.txt --python-platform aarch64-apple-darwin > /dev/null
