PYTHON ?= python3
BIN := .venv/bin
# tasks.py makes .venv and keeps it up to date. Windows has no make, and calls it directly.
TASKS := $(PYTHON) tasks.py

.PHONY: run test install lint wheels benchmark frontier gpu-check

run test:
	@$(TASKS) $@

install:
	@$(TASKS) install $(EXTRAS)

# `make .venv/test` is short for `make install EXTRAS=test`.
.venv/%: always
	@$(TASKS) install $*
.PHONY: always
.PRECIOUS: .venv/%
.NOTPARALLEL:

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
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
