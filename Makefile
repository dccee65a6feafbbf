# Needs only Python and make. Packages are installed inside this directory, in .venv and .tools.
# uv finds the Python that .python-version names, or downloads it.

PYTHON ?= python3
SCRIPTS := $(if $(filter Windows_NT,$(OS)),Scripts,bin)
BIN := .venv/$(SCRIPTS)
UV := $(if $(shell command -v uv),uv,.tools/$(SCRIPTS)/uv)
READY := .venv/.installed
# The wheel is also tried on the latest Python, for which onnxruntime, and so the test suite, has no build yet.
WHEEL_PYTHONS ?= $(shell cat .python-version) 3.15

.PHONY: setup setup-cuda-tests demo test lint check wheel clean

setup: $(READY)

# The CUDA compiler takes 750 MB. With it, `make test` compiles and simulates the GPU kernels, and needs no GPU.
setup-cuda-tests: $(READY)
	$(UV) pip install --python .venv --compile-bytecode --group cuda-tests

demo: $(READY)
	$(BIN)/schuss train examples/houses.csv --target price

test: $(READY)
	$(BIN)/pytest -n auto

lint: $(READY)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Formats, lints, checks the types and the layers, and tests.
check: $(READY)
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .
	$(MAKE) lint test

# Builds the wheel. On each Python, installs it alone outside the checkout, and trains and predicts there.
wheel: | $(filter .tools/%,$(UV))
	rm -rf dist
	$(UV) build --quiet
	set -e; directory=$$(mktemp -d); trap 'rm -rf "$$directory"' EXIT; \
	cp examples/*houses.csv tests/check_install.py "$$directory"; \
	for version in $(WHEEL_PYTHONS); do \
		$(UV) venv --quiet --python $$version "$$directory/$$version"; \
		$(UV) pip install --quiet --python "$$directory/$$version" dist/*.whl; \
		(cd "$$directory"; $$version/$(SCRIPTS)/python check_install.py); \
	done

clean:
	rm -rf .venv .tools dist

# `uv sync` would resolve every dependency group, the benchmarks' peers included.
# Bytecode is compiled here because, where Python may not write it, every command would start seconds later.
$(READY): pyproject.toml .venv/pyvenv.cfg | $(filter .tools/%,$(UV))
	$(UV) pip install --python .venv --compile-bytecode --editable ".[onnx,cluster]" --group dev
	$(BIN)/python -m compileall -q src
	touch $@

.venv/pyvenv.cfg: .python-version | $(filter .tools/%,$(UV))
	$(UV) venv --clear .venv

# Any Python can install uv. It runs outside the checkout, where pyenv does not ask for the one in .python-version.
# Some systems' Python has pip but not venv.
.tools/$(SCRIPTS)/uv:
	cd / && $(PYTHON) -m venv "$(CURDIR)/.tools" && "$(CURDIR)/.tools/$(SCRIPTS)/python" -m pip install --quiet uv \
		|| $(PYTHON) -m pip install --quiet --upgrade --target "$(CURDIR)/.tools" uv
