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

# vLLM's many dependencies get an environment of their own, which also sees those of .venv.
VLLM := .venv/vllm/bin/python
VLLM_RELEASE := $(shell sed -n 's/^RELEASE = "\(.*\)"/\1/p' kernmill/integrations/vllm/__init__.py)
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: demo serve check test test-long test-targets test-vllm lint clean

demo: .venv/examples.installed
	$(BIN)/kernmill compile examples/layer.toml --target x86-amx,x86-avx512,x86-avx512vnni,x86-avx512f,x86-avxvnni,x86-avx2,x86-generic,arm-neon,cuda-sm90 --out dist
	$(BIN)/kernmill explain examples/layer.toml --target host,cuda-sm90
	$(BIN)/python examples/generate.py

serve: .venv/vllm/installed
	VLLM_NO_USAGE_STATS=1 $(VLLM) -m kernmill serve $(MODEL) $(ARGS)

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

test-vllm: .venv/dev.installed .venv/vllm/installed
	OMP_WAIT_POLICY=passive $(VLLM) -m pytest --numprocesses 2 --dist loadfile tests/serving $(ARGS)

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

# As pure Python. Without the override the archive calls itself "+empty", and pip refuses it.
.venv/vllm/installed: constraints.txt kernmill/integrations/vllm/__init__.py | .venv/examples.installed
	$(BIN)/python -m venv .venv/vllm
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$($(VLLM) -c 'import site; print(site.getsitepackages()[0])')/outer.pth"
	$(VLLM) -m pip install --upgrade setuptools setuptools-scm setuptools-rust wheel
	VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$(VLLM_RELEASE) $(VLLM) -m pip install \
		--constraint constraints.txt --no-build-isolation --no-binary vllm vllm==$(VLLM_RELEASE)
	touch $@
