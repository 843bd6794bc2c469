PYTHON ?= python3
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard csrc/*.* csrc/isa/*.*)

.PHONY: run test lint benchmark frontier gpu-check environment

run: .venv/base
	@$(BIN)/hotcold run --temp 0 -n 200 -p "Explain in two sentences why the sky is blue." </dev/null

# A file stays with one worker, so its fixtures are made once. tests/conftest.py sets the order.
test: .venv/test
	$(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist loadfile --no-loadscope-reorder

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/test .venv/bench
	$(BIN)/python -m benchmarks against-llama-cpp $(if $(TEXT),--text "$(TEXT)")

frontier: .venv/test .venv/bench
	$(BIN)/python -m benchmarks frontier $(if $(TEXT),--text "$(TEXT)") $(ARGS)

# Uses the PyTorch, Triton, pytest and build tools that $(PYTHON) already has, and no network.
gpu-check:
	$(PYTHON) -m benchmarks.gpu.check $(if $(DEVICE),--device $(DEVICE)) $(if $(JSON),--json "$(JSON)") $(ARGS)

# Keeps a .venv that can install hotcold, and otherwise makes one, if $(PYTHON) is new enough.
NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < (3, 11))'
environment:
	@if ! { test -x $(BIN)/pip && $(BIN)/python $(NEW_ENOUGH); } 2>/dev/null; then \
		$(PYTHON) $(NEW_ENOUGH) || { \
			echo "hotcold needs Python 3.11 or later: try make PYTHON=python3.12" >&2; exit 1; }; \
		$(PYTHON) -m venv --clear .venv; \
	fi

# Each stamp stands for an editable install, which a change to the C++ outdates.
.venv/base: $(BUILD_INPUTS) | environment
	$(BIN)/pip install --quiet --editable . >&2
	@touch $@

.venv/test .venv/bench: .venv/%: $(BUILD_INPUTS) | environment
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@ .venv/base
