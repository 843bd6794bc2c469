PYTHON ?= python3
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard csrc/*.* csrc/isa/*.*)

.PHONY: run test lint benchmark

run: .venv/base
	@$(BIN)/hotcold run --temp 0 -n 200 -p "Explain in two sentences why the sky is blue."

test: .venv/test
	$(BIN)/pytest

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/test .venv/bench
	$(BIN)/python benchmarks/against_llama_cpp.py $(if $(TEXT),--text "$(TEXT)")

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Each stamp stands for an editable install, which a change to the C++ outdates.
.venv/base: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet --editable . >&2
	@touch $@

.venv/test .venv/bench: .venv/%: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@ .venv/base
