# Each target sets up .venv for itself. PYTHON is the interpreter to make it from: 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt
# Idle OpenMP threads would spin on the cores that the other test processes need.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8
QUICK := integration/test_cli.py integration/test_docs.py integration/test_format1.py \
	ops/test_errors.py ops/test_ops.py unit/test_formats.py unit/test_imports.py \
	unit/test_jit.py unit/test_layouts.py unit/test_object_cache.py unit/test_spec_files.py \
	unit/test_weights.py

.PHONY: demo check test test-long test-targets lint clean

demo: .venv/examples.installed
	$(BIN)/kernmill compile examples/layer.toml --target x86-amx,x86-avx512,x86-avx512vnni,x86-avx512f,x86-avx2,x86-generic,arm-neon,cuda-sm90 --out dist
	$(BIN)/kernmill explain examples/layer.toml --target host,cuda-sm90
	$(BIN)/python examples/generate.py

check: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(PYTEST) -m 'not (long or targets or gpu or thorough)' $(addprefix tests/,$(QUICK)) $(ARGS)

test: .venv/dev.installed
	$(PYTEST) -m 'not long and not targets' $(ARGS)

test-long: .venv/dev.installed
	$(PYTEST) -m 'long and not targets' $(ARGS)

test-targets: .venv/dev.installed
	$(PYTEST) -m targets $(ARGS)

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	.ci/typecheck $(BIN)/python

clean:
	rm -rf .venv build dist *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[$*]'
	touch $@
