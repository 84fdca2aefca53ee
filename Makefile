PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test test-newest install-check bench

run: $(VENV)/.ready
	$(BIN)/witness reproduce --out results

test: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2 --dist loadfile

# Python 3.11 gets the oldest JAX that is supported, and later Pythons the newest.
test-newest:
	@newest=$$(.ci/newest-python); \
	if [ -z "$$newest" ]; then echo "There is no Python 3.12 or later to test with."; exit 0; fi; \
	$(MAKE) .venv-newest/.ready PYTHON="$$newest" VENV=.venv-newest && .venv-newest/bin/pytest -n 2 --dist loadfile

install-check:
	.ci/install-check $(PYTHON) $$(.ci/newest-python)

bench: $(VENV)/.ready
	$(BIN)/python -m benchmarks setup

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[test]"
	touch $@
