PYTHON ?= python3
BIN := .venv/bin
# tasks.py makes .venv and keeps it up to date. Windows has no make, and calls it directly.
TASKS := $(PYTHON) tasks.py

.PHONY: run test test-windows install lint wheels benchmark frontier gpu-check

run test:
	@$(TASKS) $@

test-windows:
	@$(TASKS) install test-base wheels
	$(BIN)/python -m tests.wine $(ARGS)

install:
	@$(TASKS) install $(EXTRAS)

# `make .venv/test` is short for `make install EXTRAS=test`.
.venv/%: always
	@$(TASKS) install $*
.PHONY: always
.PRECIOUS: .venv/%
.NOTPARALLEL:

# Without the package's __init__.py, which would have mypy read all of it again.
SYSTEM_ALONE := --package hotcold.system --shadow-file src/hotcold/__init__.py /dev/null
lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32 $(SYSTEM_ALONE)
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin $(SYSTEM_ALONE)
	$(BIN)/lint-imports

wheels: .venv/wheels
	$(BIN)/python -m tools.wheels $(ARGS)

benchmark: .venv/test .venv/bench
	$(BIN)/python -m benchmarks against-llama-cpp $(if $(TEXT),--text "$(TEXT)")

frontier: .venv/test .venv/bench
	$(BIN)/python -m benchmarks frontier $(if $(TEXT),--text "$(TEXT)") $(ARGS)

# Uses the PyTorch, Triton, pytest and build tools that $(PYTHON) already has, and no network.
gpu-check:
	$(PYTHON) -m benchmarks.gpu.check $(if $(DEVICE),--device $(DEVICE)) $(if $(JSON),--json "$(JSON)") $(ARGS)
