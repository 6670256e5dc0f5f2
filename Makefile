PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/dev
	$(BIN)/tensmith bench example:mobilenetv2

test: .venv/dev
	$(BIN)/pytest -q -n auto

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/bench
	$(BIN)/python -m benchmarks

# Each of these files records that an extra is installed.
.venv/dev .venv/bench: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -c constraints.txt -e ".[$(@F)]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
