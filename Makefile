PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

DEVICE ?= gpu
WHEELS ?= .bench/wheels
COMMA := ,
NUMERICAL_TESTS := $(addprefix tests/,jaxkan/test_layer.py jaxkan/test_accelerators.py jaxkan/test_fused.py \
	witness/test_states.py witness/test_ppt.py)

.PHONY: run test test-slow test-newest install-check bench compile-check gpu-wheels gpu

run: $(VENV)/.ready
	$(BIN)/witness reproduce --out results

test: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-slow: $(VENV)/.ready
	$(BIN)/pytest -n 2 --dist loadfile -m slow

# Python 3.11 gets the oldest JAX that is supported, and later Pythons the newest.
test-newest:
	@newest=$$(.ci/newest-python); \
	if [ -z "$$newest" ]; then echo "There is no Python 3.12 or later to test with."; exit 0; fi; \
	$(MAKE) .venv-newest/.ready PYTHON="$$newest" VENV=.venv-newest && .venv-newest/bin/pytest -n 2 --dist loadfile

install-check:
	.ci/install-check $(PYTHON) $$(.ci/newest-python)

bench: $(VENV)/.ready
	$(BIN)/python -m benchmarks setup

# Compiles for an H100 with no device. The CUDA wheels take 3 GB, so they have an environment of their own.
compile-check: export JAXKAN_BENCH = .bench/cuda
compile-check: .venv-cuda/.ready
	-.venv-cuda/bin/python -m benchmarks setup srigas --system-site-packages
	.venv-cuda/bin/python -m benchmarks accelerator

.venv-cuda/.ready: pyproject.toml
	@newest=$$(.ci/newest-python); \
	if [ -z "$$newest" ]; then echo "The fused kernels need Python 3.12 or later."; exit 1; fi; \
	"$$newest" -m venv .venv-cuda
	.venv-cuda/bin/python -m pip install --quiet --editable ".[cuda]" "jax>=0.11.2" psutil
	touch $@

gpu-wheels:
	$(PYTHON) -m benchmarks setup torch srigas --download $(WHEELS)

# Offline, with the packages that $(PYTHON) has. DEVICE=cpu rehearses it. A failed test does not stop the timing.
gpu: export JAXKAN_BENCH = .bench/$(DEVICE)
gpu: export JAX_PLATFORMS = $(if $(filter gpu,$(DEVICE)),cuda$(COMMA))cpu
gpu: export XLA_PYTHON_CLIENT_PREALLOCATE = false
gpu:
	$(PYTHON) -c "import jax; print(jax.__version__, jax.devices())"
	-$(PYTHON) -m benchmarks setup torch srigas --system-site-packages --wheels $(WHEELS)
	timeout 240 $(PYTHON) -m pytest -n auto --maxprocesses 12 $(NUMERICAL_TESTS); passed=$$?; \
	$(PYTHON) -m benchmarks gpu --device $(DEVICE) --out $(or $(OUT),results) && exit $$passed

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[test]"
	touch $@
